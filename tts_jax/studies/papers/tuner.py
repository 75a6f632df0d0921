"""Figure 1: Algorithm 1 halves its step size while the norm of the average grows.

The paper gives neither the law of the noise, α_max nor θ₀. Here they are those of
`catalog.noisy_rotation`, 1 and (1, 0). As printed, one blow-up keeps the average growing, and the
halving goes on until θ no longer moves. It works once a halving also restarts θ and the average.
"""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import tts_jax as tts
from tts_jax import theory
from tts_jax.studies.papers import claims, figures

SOURCE = "Lakshminarayanan and Szepesvári, Figure 1"
NOISES, STEPS, START = [0, 2, 5, 10, 20], 5000, [1, 0]
TUNERS: dict[str, dict] = {
    "as printed": {"test": "norm", "restart": False},
    "with restarts": {"test": "norm"},
    "default HalvingLSA": {},
}
# What "within a factor of the best" is taken to mean, and the share of runs that must manage it.
FACTOR, MOST = 32, 0.9


def build(tuner: dict, noise: float) -> tts.HalvingLSA:
    return tts.HalvingLSA(tts.catalog.noisy_rotation(noise), 1, initial=START, **tuner)


def run(figure: Figure, quick: bool) -> list[claims.Claim]:
    axes = {"tuner": TUNERS, "noise": NOISES}
    seeds = 1024 if quick else 4096
    grid = tts.sweep(
        build, axes, steps=STEPS, seeds=seeds, metrics=["error", "step_size"], progress=False
    )
    problems = [tts.catalog.noisy_rotation(noise) for noise in NOISES]
    limits = xr.DataArray(list(map(theory.max_step_size, problems)), {"noise": NOISES})
    _draw(figure, grid.data, limits)

    first, last = grid.data.isel(step=0), grid.data.isel(step=-1)
    outcomes = {
        f"finds a stable step size within a factor of {FACTOR} of the threshold": (
            (limits / FACTOR <= last["step_size"]) & (last["step_size"] < limits)
        ),
        "avoids the blow-up, and ends nearer θ* than it began": last["error"] < first["error"],
    }
    found = []
    for tuner in "as printed", "with restarts":
        for statement, outcome in outcomes.items():
            runs = outcome.sel(tuner=tuner)
            worst = runs.mean("seed").idxmin().item()
            measured = claims.share(runs.sel(noise=worst).values, f"least at σ_A = {worst:g}")
            statement = f"Algorithm 1 {tuner} {statement}"
            found.append(
                claims.claim(f"{SOURCE}, left", statement, "share of runs", measured, MOST)
            )

    def error(share: float) -> np.ndarray:
        lsas = (
            tts.LSA(p, share * x, initial=START)
            for p, x in zip(problems, limits.values, strict=True)
        )
        return np.array([theory.exact_mse(lsa, STEPS)["error"].item() for lsa in lsas])

    gain = claims.exact(np.min(error(1 / FACTOR) / error(1 / 4)), "least over σ_A")
    quantity = f"error at step {STEPS:,} with 1/{FACTOR} of the threshold / with 1/4 of it"
    statement = "A larger step size converges faster"
    return [*found, claims.claim(f"{SOURCE}, right", statement, quantity, gain, least=1)]


def _draw(figure: Figure, data: xr.Dataset, limits: xr.DataArray) -> None:
    y = r"median $\|\hat\theta_t - \theta^*\|^2$"
    path, ends, printed, repaired = figures.panels(
        figure,
        (r"Step sizes at $\sigma_A = 10$", "step $t$", r"median $\alpha$"),
        ("Step sizes that settle", r"$\sigma_A$", rf"median $\alpha$ at step {STEPS:,}"),
        ("Error as printed", "step $t$", y),
        ("Error with restarts, peaks cut off", "step $t$", y),
    )
    # A mean would show only the few runs that blew up the most.
    spread = data[["error", "step_size"]].quantile([0.5, 0.1, 0.9], "seed", method="nearest")
    spread = spread.assign_coords(quantile=["mean", "low", "high"])
    errors, step_sizes = (spread[name].to_dataset("quantile") for name in ("error", "step_size"))
    ends.set_xscale("linear")
    for i, tuner in enumerate(TUNERS):
        style = figures.series((1, 0, 3)[i])
        figures.curve(path, step_sizes.sel(tuner=tuner, noise=10), tuner, style)
        for noise in NOISES * (tuner != "as printed"):
            median, low, high = spread["step_size"].sel(tuner=tuner, noise=noise, step=STEPS).values
            figures.point(ends, noise + 0.5 * (i - 1.5), median, low, high, style)
    path.axhline(limits.sel(noise=10).item(), label="threshold", **figures.THEORY)
    ends.plot(NOISES, limits, **figures.THEORY)
    ends.set_xticks(NOISES)
    for i, noise in enumerate(NOISES):
        for ax, tuner in (printed, "as printed"), (repaired, "with restarts"):
            band = errors.sel(tuner=tuner, noise=noise)
            figures.curve(ax, band, rf"$\sigma_A = {noise}$", figures.shade(i, len(NOISES)))
    repaired.set_ylim(1e-4, 1e2)  # each blow-up before a restart runs off the top
    printed.fill_between([], [], color="0.5", alpha=0.25, lw=0, label="10% to 90%")
    figures.finish(figure, 5)
