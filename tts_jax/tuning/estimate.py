"""A constant step size for linear SA, from samples of A_t alone.

Mean-square stability depends on neither b_t, θ₀ nor θ*, so none of them is used.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from tts_jax._arguments import magnitude, one_of, whole_number
from tts_jax._precision import float64_scope
from tts_jax._warn import warn
from tts_jax.algorithms.lsa import LSA
from tts_jax.problems.base import LinearProblem, Problem
from tts_jax.problems.finite_linear import matrices
from tts_jax.problems.least_squares import LeastSquares
from tts_jax.tuning import long_rows, matrix_free, plug_in
from tts_jax.tuning.stream import Replay, Stream

# Up to this many unknowns, "auto" is "plug-in".
MAX_PLUG_IN_SIZE = 16
# The entries of all the matrices that the plug-in method may draw.
MAX_ENTRIES = 2**24
# Fewer recorded samples than this can agree by chance.
MIN_RECORDED = 256


@dataclasses.dataclass(frozen=True)
class StepSizeEstimate:
    """A `step_size`, the estimated mean-square `threshold` that it is a share of, and their basis.

    `samples` is the number used. `notes` gives each reason to doubt the threshold.
    """

    step_size: float
    threshold: float
    method: str
    samples: int
    notes: tuple[str, ...]

    def __float__(self) -> float:
        return self.step_size


def estimate_step_size(
    source: Any,
    *,
    method: str = "auto",
    safety: float = 0.5,
    seed: int = 0,
    max_samples: int = 2**18,
    initial: Any = None,
) -> StepSizeEstimate:
    """Estimate the largest step size that is stable in mean square, and take a share of it.

    The answer can be passed wherever a step size can.

    Args:
        source: a `LinearProblem`, which is only sampled, or an array of shape (n, d, d) that
            holds samples of A_t in the order in which they came. The longest rows of a
            `LeastSquares` count whether or not they are drawn.
        method: "plug-in" works from the samples' moments, at O(d⁴) a sample. "matrix-free" pushes
            a vector through `direction`, at the cost of a step. "auto" is "plug-in" up to d = 16.
        safety: the share of the threshold to take.
        max_samples: the most samples to draw.
        initial: any θ, for its size, if the problem has no `optimum`.
        seed: selects the draws.

    >>> import tts_jax as tts
    >>> problem = tts.GaussianLinear([[1, -10], [10, 1]], [-9, 11])  # stable below 2 / 101
    >>> estimate = estimate_step_size(problem)
    >>> round(2 / estimate.threshold, 6), estimate.method
    (101.0, 'plug-in')
    >>> lsa = tts.LSA(problem, estimate)
    """
    method = one_of("method", method, ["auto", "plug-in", "matrix-free"])
    if not 0 < magnitude("safety", safety) <= 1:
        raise ValueError(f"safety is {safety}; it must be a share above 0 and up to 1, such as 0.5")
    seed = whole_number("seed", seed, 0)
    max_samples = whole_number("max_samples", max_samples, 2**12, 2**31)
    lsa = _as_lsa(source, initial)
    with float64_scope():
        lsa.problem.check()
        stream = Stream(lsa, seed)
        size = math.prod(stream.shape)
        if method == "auto":
            method = "plug-in" if size <= MAX_PLUG_IN_SIZE else "matrix-free"
        recorded = lsa.problem.As if isinstance(lsa.problem, Replay) else None
        doubt, remedy = None, "raise max_samples" if recorded is None else "pass more samples"
        if method == "matrix-free":
            threshold = matrix_free.from_stream(stream, max_samples)
        elif recorded is None:
            if (most := _affordable(max_samples, size)) < max_samples:
                remedy = f"use method='matrix-free' and {remedy}"
            threshold, doubt = plug_in.from_stream(stream, most)
        else:
            threshold, doubt = plug_in.from_matrices(recorded)
    count = stream.count if recorded is None else min(len(recorded), stream.count or math.inf)
    if not threshold and isinstance(lsa.problem, LeastSquares):
        raise ValueError(
            f"{count:,} samples show no stable step size, as X is so badly conditioned; rescale "
            "its columns, and drop those that nearly repeat others"
        )
    if not threshold:
        raise ValueError(
            f"{count:,} samples show no stable step size: the mean of A_t is not Hurwitz (an "
            "eigenvalue has a real part of zero or less), or is too nearly so to tell through the "
            f"noise; if it is, {remedy}"
        )
    if isinstance(lsa.problem, LeastSquares):
        threshold = min(threshold, long_rows.ceiling(lsa.problem))
    if recorded is not None and count < MIN_RECORDED:
        doubt = doubt or "a rare large A_t, which would decide the threshold, may be missing"
    notes = (f"{count:,} samples are too few to trust: {doubt}",) if doubt else ()
    for note in notes:
        warn(note, UserWarning)
    return StepSizeEstimate(float(safety) * threshold, threshold, method, int(count), notes)


def _as_lsa(source: Any, initial: Any) -> LSA:
    if isinstance(source, LinearProblem):
        return LSA(source, 1, initial=initial)
    if isinstance(source, Problem) or not hasattr(source, "__len__"):
        raise TypeError(
            f"source is {type(source).__name__}; it must be a LinearProblem, or samples of A_t in "
            "an array of shape (n, d, d)"
        )
    As = matrices("source", source)
    if len(As) < 2:
        raise ValueError("source holds one matrix; pass two or more samples, ideally thousands")
    return LSA(Replay(As), 1, initial=np.zeros(As.shape[1]))


def _affordable(max_samples: int, size: int) -> int:
    if size**2 * plug_in.FIRST_SAMPLES > MAX_ENTRIES:
        raise ValueError(
            f"method is 'plug-in', which would hold thousands of {size} × {size} matrices; "
            "use 'matrix-free'"
        )
    return min(max_samples, MAX_ENTRIES // size**2)
