"""Theorem 1's rate is attained, by `catalog.strongly_convex` under the theorem's step sizes.

With α_k = α₀/(k + k₀) and β_k = β₀/(k + k₀)^b, b < 1, its mean error tends to
(α₀/(α₀ − b/2))² β_k/π. So the rate is that of β, and it is sharp for the schedule alone: on this
problem a larger b does better.
"""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import tts_jax as tts
from tts_jax.studies.papers import claims, figures

ALPHA, BETA, OFFSET = 4, 8, 64
EXPONENTS = {"1/2": 1 / 2, "2/3": 2 / 3, "5/6": 5 / 6}


def build(b: float) -> tts.TwoTimeScaleSGD:
    alpha, beta = tts.PowerLaw(ALPHA, 1, OFFSET), tts.PowerLaw(BETA, b, OFFSET)
    return tts.TwoTimeScaleSGD(tts.catalog.strongly_convex(), alpha, beta)


def asymptote(b: float, steps: xr.DataArray) -> xr.DataArray:
    return (ALPHA / (ALPHA - b / 2)) ** 2 * BETA / (steps + OFFSET) ** b / np.pi


def run(figure: Figure, quick: bool) -> list[claims.Claim]:
    steps, seeds = (10**5, 512) if quick else (10**6, 2048)
    grid = tts.sweep(
        build, {"b": EXPONENTS}, steps=steps, seeds=seeds, metrics="error", progress=False
    )

    error = r"$\mathrm{E}\,\theta_k^2$"
    curves, scaled = figures.panels(
        figure,
        (r"The error follows $\beta_k$", "step $k$", error),
        ("Relative to the asymptote", "step $k$", f"{error} / asymptote"),
    )
    for i, (name, b) in enumerate(EXPONENTS.items()):
        band = grid.sel(b=name).band().sel(step=slice(100, None))
        limit = asymptote(b, band["step"])
        figures.curve(curves, band, rf"$\beta_k \propto k^{{-{name}}}$", figures.series(i))
        figures.reference(curves, limit, None)
        figures.curve(scaled, band / limit, None, figures.series(i))
    scaled.axhline(1, label="asymptote", **figures.THEORY)
    scaled.set_yscale("linear")
    figures.finish(figure, 4)

    paper, faster = (claims.slope(grid.sel(b=name), "error") for name in ("2/3", "5/6"))
    return [
        claims.rate_is(
            "Zeng et al., Theorem 1, which claims the upper bound alone",
            "With b = 2/3, the rate k^(-2/3) is attained",
            paper,
            -2 / 3,
        ),
        claims.claim(
            "Zeng et al., section 2, which calls it optimal, and may mean for the bound alone",
            "No b is faster than 2/3 on this one problem",
            "slope with b = 5/6",
            faster,
            least=-2 / 3 - claims.TOLERANCE,
        ),
    ]
