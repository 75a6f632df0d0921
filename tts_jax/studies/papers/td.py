"""TD(0), GTD and GTD2 with a constant step size and averaging, on the five-state random walk.

As in Table 1, TD(0) is on-policy, the others are off-policy, and the transitions are i.i.d. Each
step size is half the mean-square threshold. The last panel leaves the paper's assumption:
along one trajectory the average has a bias, at which its error stops.
"""

from typing import NamedTuple

from matplotlib.figure import Figure

import tts_jax as tts
from tts_jax import theory
from tts_jax.studies.papers import claims, figures

SOURCE = "Lakshminarayanan and Szepesvári, Table 1 and Theorem 1"


class Case(NamedTuple):
    method: str
    right: float  # the target policy's chance of going right; the behaviour's is 0.5
    sampling: str
    steps: int  # enough to forget the start


CASES = {
    "TD(0)": Case("td", 0.5, "iid", 10**5),
    "GTD": Case("gtd", 0.6, "iid", 10**6),
    "GTD2": Case("gtd2", 0.6, "iid", 10**6),
    "TD(0) on a trajectory": Case("td", 0.5, "markov", 10**5),
}


def build(case: Case) -> tts.LSA:
    walk = tts.catalog.random_walk(
        "dependent", case.right, method=case.method, sampling=case.sampling
    )
    return tts.LSA(walk, theory.max_step_size(walk) / 2)


def run(figure: Figure, quick: bool) -> list[claims.Claim]:
    y = r"$\mathrm{E}\,\|\theta - \theta^*\|^2$"
    axes = figures.panels(figure, *((name, "step $t$", y) for name in CASES))
    found, labels = [], {"error": "average", "last_error": "last iterate"}
    for ax, (name, case) in zip(axes, CASES.items(), strict=True):
        lsa, (steps, seeds) = build(case), (10**5, 1024) if quick else (case.steps, 4096)
        result = tts.run(lsa, steps=steps, seeds=seeds, metrics=list(labels), progress=False)
        for i, (metric, label) in enumerate(labels.items()):
            figures.curve(ax, result.band(metric), label, figures.series(i) | figures.DOTS)
        exact = theory.exact_mse(lsa, result.data["step"].values)
        for metric in labels:
            figures.reference(ax, exact[metric], "exact")
        if case.sampling == "iid":
            figures.guide(ax, -1, result.band("error"), "t", below=True)
            statement = f"{name} with averaging has an error of O(1/t)"
            found.append(
                claims.rate_is_at_most(SOURCE, statement, claims.slope(result, "error"), -1)
            )
    figures.finish(figure, 3)
    return found
