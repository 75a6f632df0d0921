"""The step size and burn-in of `LSA`, by the exact error at the horizon, or else by pilots."""

import math
from typing import Any

import jax
import numpy as np

from tts_jax import theory
from tts_jax._precision import float64_scope
from tts_jax.algorithms.base import Algorithm
from tts_jax.algorithms.lsa import LSA
from tts_jax.theory.arguments import copies_of
from tts_jax.theory.mean_fields import describe, private
from tts_jax.tuning.estimate import estimate_step_size
from tts_jax.tuning.pilots import FACTOR, Pilots, metric_among, rounded, search, seeds_for

# What the theory may spend on the threshold, and on one setting for each step of the horizon.
THRESHOLD_SECONDS, SECONDS_PER_STEP = 2.0, 2e-7
MAX_EXACT_SETTINGS = 24


def choose(
    problem: Any, steps: int, initial: Any, metric: Any, runs: int, seed: int, progress: bool | None
) -> LSA:
    template = LSA(problem, 0, initial=initial)
    metric, limit = metric_of(template, metric), threshold(template, seed)[0]

    def build(step_size: int, burn_in: int) -> LSA | None:
        # Above a third of the threshold, the errors' tails grow too heavy for a mean over seeds.
        if step_size > 1 or burn_in > 4:
            return None
        skipped = int(rounded(steps * FACTOR ** (burn_in - 4) / 2))
        return LSA(
            problem, rounded(limit * FACTOR ** (step_size - 2)), initial=initial, burn_in=skipped
        )

    def exactly(algorithms: list[Algorithm]) -> list[np.ndarray]:
        seconds = max(SECONDS_PER_STEP * steps, 0.02)
        return [
            theory.exact_mse(x, [steps], max_seconds=seconds)[metric].values for x in algorithms
        ]

    moves = (1, 0), (0, 1), (0, 3)
    try:
        best, _ = search(build, moves, exactly, MAX_EXACT_SETTINGS)
    except theory.TheoryError:
        seeds = seeds_for(np.size(template.initial))
        score = Pilots(metric, seed, progress).scorer(steps, seeds)
        best, _ = search(build, moves, score, runs // seeds)
    lsa = build(*best)
    assert lsa is not None
    return lsa


def metric_of(algorithm: Algorithm, metric: str | None) -> str:
    with float64_scope():
        return metric_among(describe(private(algorithm), jax.random.key(0))[1], metric)


def threshold(algorithm: Any, seed: int) -> tuple[float, bool]:
    """Return the largest step size that is stable in mean square, and whether it is exact."""
    try:
        if (limit := theory.max_step_size(algorithm, max_seconds=THRESHOLD_SECONDS)) < math.inf:
            return limit, True
    except theory.UnstableError:
        raise
    except theory.TheoryError:
        pass
    lsa = getattr(algorithm, "lsa", algorithm)
    limit = estimate_step_size(lsa.problem, seed=seed, initial=lsa.initial).threshold
    return limit / max(copies_of(algorithm)), False
