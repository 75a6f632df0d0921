"""Figure 1: Algorithm 2 against a loop with ten critic steps to each actor step, on system (83).

The paper gives no step sizes. Its ordering appears when both methods have the same schedules, as
the nested actor then covers a tenth of the distance. So each method is also tuned on one grid, for
the gap after the paper's 2,000 samples, and scored on seeds that the tuning did not see.
"""

import functools
import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import tts_jax as tts
from tts_jax.studies.papers import claims, figures

SOURCE = "Zeng et al., Figure 1"
SAMPLES, FLAT_FROM = 2000, 500
CRITIC_STEPS = {"online": 1, "nested loop": 10}
# One draw of a random stabilising gain.
INITIAL_GAIN = [[0.12, 0.31, -0.04], [0.41, -0.2, 0.11]]
# With these the paper's picture appears, its flat stretch included.
SHARED = {"alpha": 1, "first_beta": 3e-3, "offset": 1000}
GRID: dict[str, Any] = {
    "alpha": 10 ** (np.arange(-2, 8) / 3),
    "first_beta": 10 ** (np.arange(-12, -5) / 3),
    "offset": [30, 100, 300, 1000, 3000],
}
# The least ratio of two gaps that counts as a lead.
LEAD = 1.2
GAP = r"$\mathrm{E}\,[J(K_k) - J^*]$"


def build(
    problem: tts.LQR, critic_steps: int, alpha: float, first_beta: float, offset: float
) -> tts.NestedLoop:
    """With one critic step, this is `TwoTimeScaleSGD`."""
    beta = tts.PowerLaw(first_beta * offset ** (2 / 3), 2 / 3, offset)
    return tts.NestedLoop(problem, tts.PowerLaw(alpha, 1, offset), beta, critic_steps)


def envelope(step: Any) -> Any:
    """The paper's divisor, log²(k + 1)/(k + 1)^(2/3)."""
    return np.log(step + 1) ** 2 / (step + 1) ** (2 / 3)


def run(figure: Figure, quick: bool) -> list[claims.Claim]:
    pilots, seeds, long_steps, long_seeds = (
        (64, 1024, 10**5, 256) if quick else (1024, 8192, 10**6, 1024)
    )
    problem = tts.catalog.paper_lqr(initial_gain=INITIAL_GAIN, critic="implicit")
    make = functools.partial(build, problem)
    sweep = functools.partial(tts.sweep, steps=SAMPLES, metrics="gap", progress=False)
    search = sweep(make, {"critic_steps": CRITIC_STEPS, **GRID}, seeds=pilots, record=[SAMPLES])
    best = {name: search.sel(critic_steps=name).best() for name in CRITIC_STEPS}

    def scored(method: str, schedules: str) -> tts.NestedLoop:
        return make(CRITIC_STEPS[method], **(best[method] if schedules == "tuned" else SHARED))

    axes = {"method": list(CRITIC_STEPS), "schedules": ["shared", "tuned"]}
    scores = sweep(
        scored, axes, seeds=range(pilots, pilots + seeds), record=range(0, SAMPLES + 1, 20)
    )
    record = np.unique([*np.geomspace(10, long_steps, 41).round().astype(int), FLAT_FROM, SAMPLES])
    long = tts.run(
        scored("online", "shared"),
        steps=long_steps,
        seeds=long_seeds,
        record=record,
        metrics="gap",
        progress=False,
    )
    _draw(figure, search, scores, long)

    def lead(schedules: str, how: str) -> claims.Claim:
        online, nested = scores.data["gap"].sel(schedules=schedules, step=SAMPLES).values
        statement = f"Online beats the nested loop, with {how}"
        quantity = f"nested gap / online gap at {SAMPLES:,} samples"
        measured = claims.ratio(nested, online)
        return claims.claim(f"{SOURCE}, left", statement, quantity, measured, least=LEAD)

    def flat(statement: str, first: int, last: int) -> claims.Claim:
        early, late = (long.data["gap"].sel(step=k).values / envelope(k) for k in (first, last))
        quantity = f"its height at step {last:,} / at step {first:,}"
        measured = claims.ratio(late, early)
        return claims.claim(f"{SOURCE}, right", statement, quantity, measured, 1 / 2, 2)

    return [
        lead("shared", "the same step sizes for both"),
        lead("tuned", f"each tuned on {math.prod(map(len, GRID.values()))} settings"),
        flat("The gap over log²k / k^(2/3) is a flat line", FLAT_FROM, SAMPLES),
        flat(
            "That is the gap's rate, not only a bound, so the line stays flat", SAMPLES, long_steps
        ),
    ]


def _draw(figure: Figure, search: tts.Result, scores: tts.Result, long: tts.Result) -> None:
    shared, flat, tuned, sensitivity = figures.panels(
        figure,
        ("The same step sizes for both", "samples $k$", GAP),
        ("Online, run for longer", "samples $k$", r"gap / $(k^{-2/3} \log^2 k)$"),
        ("Each with its best step sizes", "samples $k$", GAP),
        (r"At the best $\beta$ and offset", r"actor's $\alpha_0$", f"gap at {SAMPLES:,} samples"),
    )
    tuned.sharey(shared)
    for i, name in enumerate(CRITIC_STEPS):
        for ax, schedules in (shared, "shared"), (tuned, "tuned"):
            ax.set_xscale("linear")
            band = scores.sel(method=name, schedules=schedules).band(survivors=True)
            figures.curve(ax, band, name, figures.series(i))
        band = search.sel(critic_steps=name).band().isel(step=0)
        least: Any = band["mean"].argmin(["first_beta", "offset"])
        figures.curve(sensitivity, band.isel(least), None, figures.series(i))
    band = long.band(survivors=True)
    figures.curve(flat, band / envelope(band["step"]), None, figures.series(0))
    flat.axvspan(
        FLAT_FROM, SAMPLES, color="0.85", lw=0, zorder=0, label="where the paper sees a flat line"
    )
    figures.finish(figure, 3)
