"""The four applications of section 3, with Table 1's exponents for the step sizes.

Their H is smooth in ω, so all converge faster than the bounds. The MDPs are a Garnet with ten
states and four actions, and gradient TD is off-policy on the random walk. All follow one
trajectory. Where a = 1, α₀ is above 1/(2λ) for the least curvature λ at the solution.
"""

import collections
from typing import Any, NamedTuple

import xarray as xr
from matplotlib.figure import Figure

import tts_jax as tts
from tts_jax.studies.papers import claims, figures
from tts_jax.theory.finite_time import EXPONENTS


class PrintedLQR(tts.LQR):
    """Equation (76) as printed, whose TD error lacks the value of the next step."""

    def update_omega(self, theta: Any, omega: Any, x: Any, beta: Any) -> Any:
        return super().update_omega(theta, omega, (x[0], 0 * x[1]), beta)


class Case(NamedTuple):
    panel: int
    source: str
    statement: str
    metric: str
    algorithm: tts.TwoTimeScaleSGD
    exponent: float = -2 / 3


def cases() -> dict[str, Case]:
    garnet = tts.catalog.garnet(10, 4)
    average = _sgd(tts.AverageRewardMDP(garnet), 3, 3, 30)
    control = _sgd(tts.catalog.paper_lqr(critic="implicit"), 1, 0.5, 1000)
    regularised = _sgd(tts.RegularizedMDP(garnet, discount=0.9, temperature=1), 15, 50, 2000)
    found = {
        "Average reward": Case(0, "section 3.1", "E‖∇J‖²", "grad_norm_sq", average, -2 / 5),
        "LQR": Case(1, "section 3.2 and Corollary 11", "the mean gap", "gap", control),
        "Regularised MDP": Case(2, "section 3.3", "the mean gap", "gap", regularised),
    }
    for method in "GTD", "GTD2", "TDC":
        walk = tts.catalog.random_walk("dependent", right=0.6, method=method.lower())
        found[method] = Case(3, "section 3.4", "E‖θ − θ*‖²", "error", _sgd(walk, 150, 5, 1000))
    return found


def printed(sgd: tts.TwoTimeScaleSGD) -> tts.TwoTimeScaleSGD:
    lqr: Any = sgd.problem
    # Equinox keeps LQR's constructor, where mypy expects a dataclass's.
    problem = PrintedLQR(lqr.A, lqr.B, lqr.Q, lqr.R, critic=lqr.critic)  # type: ignore[call-arg]
    return tts.TwoTimeScaleSGD(problem, sgd.alpha, sgd.beta)


def run(figure: Figure, quick: bool) -> list[claims.Claim]:
    steps, seeds = (10**5, 128) if quick else (3 * 10**6, 256)
    axes = figures.panels(
        figure,
        ("Average-reward actor-critic", "step $k$", r"$\mathrm{E}\,\|\nabla J(\theta_k)\|^2$"),
        ("LQR actor-critic", "step $k$", r"$\mathrm{E}\,[J(K_k) - J^*]$"),
        ("Regularised actor-critic", "step $k$", r"$\mathrm{E}\,[J^*_\tau - J_\tau(\theta_k)]$"),
        ("Gradient TD", "step $k$", r"$\mathrm{E}\,\|\theta_k - \theta^*\|^2$"),
    )
    found, settings, drawn = [], cases(), collections.defaultdict(list)
    for name, case in settings.items():
        result = tts.run(
            case.algorithm, steps=steps, seeds=seeds, metrics=case.metric, progress=False
        )
        ax, band = axes[case.panel], result.band().sel(step=slice(100, None))
        label, index = (name, len(ax.lines) + 2) if case.panel == 3 else ("actor-critic", 0)
        figures.curve(ax, band, label, figures.series(index))
        drawn[ax, case.exponent].append(band)
        statement = f"{name}: {case.statement} is Õ({claims.power('k', case.exponent)})"
        slope = claims.slope(result, case.metric)
        source = f"Zeng et al., {case.source}"
        found.append(claims.rate_is_at_most(source, statement, slope, case.exponent))
    for (ax, exponent), bands in drawn.items():
        figures.guide(ax, exponent, xr.concat(bands, "method").max("method"))

    stuck = tts.run(
        printed(settings["LQR"].algorithm), steps=steps, seeds=128, metrics="gap", progress=False
    )
    band = stuck.band(survivors=True).sel(step=slice(100, None))
    figures.curve(axes[1], band, "with (76) as printed", figures.series(1))
    figures.finish(figure, 5)
    gaps = stuck.data["gap"].values
    return [
        *found,
        claims.claim(
            "Zeng et al., Algorithm 2 and Corollary 11",
            "LQR, with equation (76) as printed: the gap closes",
            f"gap at step {steps:,} / first gap",
            claims.ratio(gaps[:, -1], gaps[:, 0]),
            most=1 / 2,
        ),
    ]


def _sgd(problem: Any, alpha: float, beta: float, offset: float) -> tts.TwoTimeScaleSGD:
    a, b = EXPONENTS[problem.structure]
    return tts.TwoTimeScaleSGD(
        problem, tts.PowerLaw(alpha, a, offset), tts.PowerLaw(beta, b, offset)
    )
