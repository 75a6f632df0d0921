"""Table 1: Theorems 1 to 3, each on the catalog's scalar problem for its kind of objective.

α₀ and β₀ meet the theorems' conditions. The schedules have an offset, without which such constants
make the first steps unstable. The theorems' own constants apply only after some 10¹² steps (see
`theory.FiniteTimeBound`), so it is their exponents that are tested.
"""

from typing import NamedTuple

from matplotlib.figure import Figure

import tts_jax as tts
from tts_jax.studies.papers import claims, figures
from tts_jax.theory.finite_time import EXPONENTS


class Row(NamedTuple):
    metric: str
    quantity: str
    label: str
    alpha: float
    beta: float
    offset: float


# λ is 1 for the first objective, and 0.0878 for the second.
ROWS = {
    "strongly convex": Row("error", "E‖θ − θ*‖²", r"\|\theta_k - \theta^*\|^2", 4, 8, 23),
    "PL": Row("gap", "E[f(θ) − f*]", r"[f(\theta_k) - f^*]", 23, 92, 1000),
    "non-convex": Row("grad_norm_sq", "E‖∇f(θ)‖²", r"\|\nabla f(\theta_k)\|^2", 0.25, 1, 1),
}
# Table 1's rates, for two time scales and for standard SGD.
RATES = {"strongly convex": (-2 / 3, -1), "PL": (-2 / 3, -1), "non-convex": (-2 / 5, -1 / 2)}


def build(structure: str) -> tts.TwoTimeScaleSGD:
    problem = {
        "strongly convex": tts.catalog.strongly_convex,
        "PL": tts.catalog.polyak_lojasiewicz,
        "non-convex": tts.catalog.non_convex,
    }[structure]()
    row, (a, b) = ROWS[structure], EXPONENTS[structure]
    alpha, beta = tts.PowerLaw(row.alpha, a, row.offset), tts.PowerLaw(row.beta, b, row.offset)
    return tts.TwoTimeScaleSGD(problem, alpha, beta)


def run(figure: Figure, quick: bool) -> list[claims.Claim]:
    steps, seeds = (10**5, 256) if quick else (10**6, 1024)
    headings = [
        (name[0].upper() + name[1:], "step $k$", rf"$\mathrm{{E}}\,{row.label}$")
        for name, row in ROWS.items()
    ]
    *curves, slopes = figures.panels(figure, *headings, ("Slopes", "", "slope of the last decade"))
    slopes.set(xscale="linear", yscale="linear", xticks=range(3), xticklabels=ROWS)
    found = []
    for i, (ax, (structure, row)) in enumerate(zip(curves, ROWS.items(), strict=True)):
        result = tts.run(
            build(structure), steps=steps, seeds=seeds, metrics=row.metric, progress=False
        )
        band, exponent = result.band().sel(step=slice(100, None)), RATES[structure][0]
        figures.curve(ax, band, None, figures.series(i))
        figures.guide(ax, exponent, band)
        slope = claims.slope(result, row.metric)
        figures.point(slopes, i, slope.value, slope.low, slope.high, figures.series(i))
        source = f"Zeng et al., Table 1 and Theorem {i + 1}"
        statement = f"For a {structure} f, {row.quantity} is Õ({claims.power('k', exponent)})"
        found.append(claims.rate_is_at_most(source, statement, slope, exponent))
    starts, stops = [-0.3, 0.7, 1.7], [0.3, 1.3, 2.3]
    claimed, standard = zip(*RATES.values(), strict=True)
    slopes.hlines(claimed, starts, stops, label="rate in Table 1", **figures.GUIDE)
    slopes.hlines(standard, starts, stops, label="standard SGD", ls=":", **figures.THEORY)
    figures.finish(figure, 2)
    return found
