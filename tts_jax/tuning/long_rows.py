"""A ceiling on the threshold of a data set, from its longest rows.

One outlying row can decide the threshold, and a few thousand draws may well miss it. For
A_t = xxᵀ, 1/α_ms is the maximum over V of E[(xᵀVx)²] / 2E[xᵀV²x]. So for any unit vector v,

    α_ms ≤ 2 E[(x·v)²] / E[(x·v)⁴],        with near equality if v lies along such a row.
"""

import math

import numpy as np
import scipy.sparse

from tts_jax.problems.least_squares import LeastSquares

ROWS = 16


def ceiling(problem: LeastSquares) -> float:
    X = problem.X.matrix()
    lengths, least = np.sqrt((X * X).sum(1)), math.inf
    for i in np.argsort(lengths)[-ROWS:]:
        if lengths[i]:
            row = X[[i]].toarray()[0] if scipy.sparse.issparse(X) else X[i]
            squares = (X @ (row / lengths[i])) ** 2
            least = min(least, float(2 * squares.sum() / (squares @ squares)))
    return least
