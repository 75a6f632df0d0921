"""A constant step size with averaging, against the step size c/(c + t) without it.

With μ the least eigenvalue of A, the second has the rate t^(−min(1, 2μc)), so too small a c loses
the exponent. A constant step size that is stable changes the constant alone.
"""

import numpy as np
from matplotlib.figure import Figure

import tts_jax as tts
from tts_jax.studies.papers import claims, figures

SOURCE = "Lakshminarayanan and Szepesvári, section 7"
MU = 0.5
PRODUCTS = [0.05, 0.15, 0.3, 1.0, 3.0]  # μc
STEP_SIZES = [0.05, 0.1, 0.2, 0.5, 1.0]


def problem() -> tts.GaussianLinear:
    return tts.GaussianLinear(np.diag([MU, 1]), np.array([MU, 1]), matrix_noise=0.1, vector_noise=2)


def run(figure: Figure, quick: bool) -> list[claims.Claim]:
    steps, seeds = 10**5, 1024 if quick else 8192
    linear = problem()
    falling = tts.sweep(
        lambda product: tts.LSA(linear, tts.PowerLaw(product / MU, 1, product / MU)),
        {"product": PRODUCTS},
        steps=steps,
        seeds=seeds,
        metrics="last_error",
        progress=False,
    )
    constant = tts.sweep(
        lambda step_size: tts.LSA(linear, step_size),
        {"step_size": STEP_SIZES},
        steps=steps,
        seeds=seeds,
        metrics="error",
        progress=False,
    )
    error, slope = r"$\mathrm{{E}}\,\|{}\theta_t - \theta^*\|^2$", "slope of the last decade"
    axes = figures.panels(
        figure,
        (r"$\alpha_t = c/(c + t)$, last iterate", "step $t$", error.format("")),
        (r"Constant $\alpha$, averaged", "step $t$", error.format(r"\hat")),
        ("The exponent depends on $c$", r"$\mu c$", slope),
        (r"It does not depend on $\alpha$", r"$\alpha$", slope),
    )
    slopes = []
    for grid, curves, summary in zip((falling, constant), axes[:2], axes[2:], strict=True):
        summary.set_yscale("linear")
        (axis,), (metric,) = grid.axes, grid.metrics
        values = grid.data[axis].values.tolist()
        slopes.append([claims.slope(grid.sel({axis: value}), metric) for value in values])
        for i, (value, one) in enumerate(zip(values, slopes[-1], strict=True)):
            style = figures.shade(i, len(values))
            label = rf"$\mu c = {PRODUCTS[i]:g}$ or $\alpha = {STEP_SIZES[i]:g}$"
            figures.curve(curves, grid.sel({axis: value}).band(), label, style)
            figures.point(summary, value, one.value, one.low, one.high, style)
        summary.set_xticks(values, [f"{value:g}" for value in values])
        summary.set_xticks([], minor=True)
    axes[1].sharey(axes[0])
    axes[3].sharey(axes[2])
    products = np.geomspace(PRODUCTS[0], PRODUCTS[-1], 200)
    axes[2].plot(products, -np.minimum(1, products / 2), label="claimed", **figures.GUIDE)
    axes[2].plot(
        products, -np.minimum(1, 2 * products), label=r"$-\min(1, 2\mu c)$", **figures.THEORY
    )
    axes[3].axhline(-1, **figures.GUIDE)
    figures.finish(figure, 4)

    small, middle = PRODUCTS[0], PRODUCTS[2]
    found = [
        claims.claim(
            SOURCE,
            f"The step size c/(c + t) loses the rate 1/t if c is small, here μc = {small}",
            "slope",
            slopes[0][0],
            least=-1 + claims.TOLERANCE,
        ),
        claims.rate_is(
            SOURCE,
            f"Its rate is then t^(-μc/2) and no faster, here with μc = {middle}",
            slopes[0][2],
            -middle / 2,
        ),
    ]
    for i in 0, 2, 4:
        statement = (
            f"A constant step size with averaging has the rate 1/t, at α = {STEP_SIZES[i]:g}"
        )
        found.append(claims.rate_is(f"{SOURCE} and Theorem 1", statement, slopes[1][i], -1))
    return found
