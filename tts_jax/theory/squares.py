"""The second moments of the last iterate and of the average, as a cascade of three parts.

Let S_t be the sum of the averaged errors before step t. Beside X = E[xxᵀ], follow

    W = E[x Sᵀ]          W ← E[(I − αÃ)(W + E[x eᵀ])]
    q = E[Sᵀ G S]        q ← q + 2 E[eᵀ G S] + E[eᵀ G e]

for the weight G of each metric. The columns of W all move as the mean does.
"""

import functools
import math

import numpy as np

from tts_jax.theory.arguments import Recursion
from tts_jax.theory.cascade import Cascade, Part
from tts_jax.theory.laws import Law
from tts_jax.theory.moments import (
    Triangles,
    by_state,
    mean_cost,
    mean_gain,
    square_cost,
    square_gain,
)

# X has settled when no entry moves by this share of its scale in a relaxation time.
TOLERANCE = 1e-11


def mean_part(law: Law, step_size: float, copies: int) -> Part:
    gain, cost = functools.partial(mean_gain, law, step_size), functools.partial(mean_cost, law)
    return Part(law.states * law.size, copies, gain, cost)


def square_cascade(run: Recursion) -> tuple[Cascade, np.ndarray]:
    """Return the cascade of X, W and q, and the first X."""
    law, step_size, triangles = run.law, run.step_size, Triangles(run.law, bordered=True)
    size, count = law.size - 1, len(run.metrics)
    run.budget.require("exact moments", 0, count * size * law.states * law.size)

    def gain(rows: np.ndarray) -> np.ndarray:
        return triangles.pack(square_gain(law, step_size, triangles.unpack(rows)))

    def carry(rows: np.ndarray) -> np.ndarray:
        columns = triangles.unpack(rows)[:, :, 1:].transpose(1, 2, 0, 3)
        columns = columns.reshape(-1, law.states * law.size)
        return (columns + mean_gain(law, step_size, columns)).reshape(len(rows), -1)

    # A metric sees only the totals over the states.
    weights = np.zeros((law.states, count, law.size, law.size))
    weights[0, :, 1:, 1:] = [F[:, 1:].T @ F[:, 1:] for F in run.metrics.values()]
    cascade = Cascade(
        [
            Part(triangles.size, 1, gain, functools.partial(square_cost, law)),
            mean_part(law, step_size, size),
            Part.constant(count),
        ],
        {
            (0, 1): carry,
            (0, 2): triangles.pack(weights * (2 - np.eye(law.size))).T,
            (1, 2): 2 * weights[:, :, 1:].transpose(2, 0, 3, 1).reshape(-1, count),
        },
        law.footprint,
        functools.cache(lambda: _relaxation(law, step_size)),
    )
    first = np.multiply.outer(law.start, np.outer(run.start, run.start))
    return cascade, triangles.pack(first[:, None])


def settled(
    run: Recursion, mean: np.ndarray, old: np.ndarray, new: np.ndarray
) -> np.ndarray | None:
    """Return the X to hold from now on, if it has stopped changing. `mean` is E[x] at the end."""
    if not np.isfinite(new).all():
        return np.full_like(new, np.nan)
    triangles = Triangles(run.law, bordered=True)
    X = triangles.unpack(new)
    # Without noise at θ* the error never stops falling, so a negligible one is taken as zero.
    squares, negligible = X[0, 0].diagonal(), 1e-100 * run.start[1:] @ run.start[1:]
    scale = np.sqrt(np.maximum(squares, negligible))
    if (np.abs(triangles.unpack(new - old)) > TOLERANCE * np.outer(scale, scale)).any():
        return None
    X *= np.outer(squares > negligible, squares > negligible)
    # An error in the mean would grow with t in the sum S, so the exact one replaces it.
    X[..., 0] = X[..., 0, :] = by_state(mean, run.law.size)
    return triangles.pack(X)


def _relaxation(law: Law, step_size: float) -> float:
    """Estimate it from the slowest mode of the mean matrix, or of the chain."""
    modes = 1 - step_size * np.linalg.eigvals(law.A)
    modes = np.append(modes, 1 + np.linalg.eigvals(law.generator[1:, 1:]))
    rate = -math.log(max(np.abs(modes).max(), 0.5))
    # A growing X counts as settled once it overflows, which takes some twelve times longer.
    return (1 if rate > 0 else -12) / rate if rate else math.inf
