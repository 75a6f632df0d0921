"""Least squares by SGD: minimise f(θ) = ‖Xθ − y‖² / 2n from one row of the data at a time.

Rows are drawn uniformly, with replacement. Row i gives A_t = x_i x_iᵀ and b_t = y_i x_i, so

    b_t − A_t θ = (y_i − x_i·θ) x_i        f(θ) − f* = ‖X(θ − θ*)‖² / 2n

If X has dependent columns, as wide data always do, the minimisers form a flat. SGD moves within
the span of the rows, and so tends to the minimiser nearest its start; that one is θ*.
Data that came in float32 may be dependent only up to its rounding. They are then made exactly so,
by a change of that size, as the minimiser would otherwise be huge and fit the rounding alone.

The field `X` is a `Rows`: `X.shape` is (n, d), and `X.matrix()` is the data on the host, as a
NumPy array or, if they were given sparse, a SciPy CSR array. `y` is a vector.
"""

import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from scipy.sparse.linalg import lsmr, norm

from tts_jax._arguments import shaped
from tts_jax._contents import digest
from tts_jax.problems.base import LinearProblem, Sealed
from tts_jax.problems.features import dense
from tts_jax.problems.frames import check_aligned, numbers
from tts_jax.problems.rows import Rows

# Sparse data of up to this many entries, zeros included, are solved as dense data are.
DENSE_ENTRIES = 2**21
MAX_ITERATIONS = 20_000
# Up to this many columns, the gap of tall data is measured on a triangular factor of X.
MAX_FACTOR_SIZE = 512

# Each setting of a sweep over step sizes asks `started_at` for the same solve.
_last_unseen: dict[tuple[Any, ...], np.ndarray] = {}


class LeastSquares(Sealed, LinearProblem):
    """SGD on a data set. Its metrics are `error`, ‖θ − θ*‖², and `gap`, f(θ) − f*.

    `X` has a row for each observation: an array, a pandas data frame or a SciPy sparse matrix.
    No intercept is added and nothing is rescaled. `optimum` is the minimiser of least norm.

    >>> LeastSquares([[1, 0], [1, 1], [1, 2]], [1, 2, 6]).optimum.round(12)
    array([0.5, 2.5])
    """

    X: Rows
    y: np.ndarray
    optimum: np.ndarray
    _factor: np.ndarray | None = eqx.field(repr=False)  # R, with ‖Re‖ = ‖Xe‖
    _inputs: ClassVar = ("X", "y")

    def __init__(self, X: Any, y: Any):
        rows, rounding = Rows.read("X", numbers("X", X)), _rounding(X)
        (count, size), matrix = rows.shape, rows.matrix()
        self.y = shaped("y", numbers("y", y), (count,), "one number for each row of X")
        check_aligned(X=X, y=y)
        if rounding and not _is_large(matrix):
            rows = Rows.read("X", matrix := _without_rounding(matrix, rounding))
        self.X, self.optimum = rows, _least_norm_solution(matrix, self.y, count)
        if rounding and _is_large(matrix):
            _check_rounding(matrix, self.y, self.optimum, rounding)
        tall = isinstance(matrix, np.ndarray) and size <= min(count / 2, MAX_FACTOR_SIZE)
        self._factor = np.array(np.linalg.qr(matrix, mode="r")) if tall else None
        self._seal()

    def init_sample(self, key: Array) -> Array:
        return jnp.int32(0)

    def next_sample(self, key: Array, x: Array) -> Array:
        return jax.random.randint(key, (), 0, len(self.y), jnp.int32)

    def direction(self, theta: Array, x: Array) -> Any:
        row = self.X[x]
        return (jnp.asarray(self.y)[x] - row @ theta) * row

    def metrics(self, theta: Array) -> dict[str, Array]:
        error = theta - jnp.asarray(self.optimum)
        misfit = (self.X if self._factor is None else jnp.asarray(self._factor)) @ error
        return super().metrics(theta) | {"gap": jnp.sum(misfit**2) / (2 * len(self.y))}

    def started_at(self, initial: np.ndarray) -> Self:
        """Return the problem whose `optimum` is the minimiser nearest to `initial`."""
        # θ* moves along the flat by the part of the offset that X cannot see.
        offset = initial - self.optimum
        key = self.X.shape, digest(offset), *map(digest, jax.tree.leaves(self.X))
        if (unseen := _last_unseen.get(key)) is None:
            matrix = self.X.matrix() if self._factor is None else self._factor
            unseen = offset - _least_norm_solution(matrix, matrix @ offset, len(self.y))
            _last_unseen.clear()
            _last_unseen[key] = unseen
        if np.linalg.norm(unseen) <= 1e-7 * np.linalg.norm(offset):
            return self
        return eqx.tree_at(lambda problem: problem.optimum, self, self.optimum + unseen)


def _is_large(matrix: Any) -> bool:
    return scipy.sparse.issparse(matrix) and np.prod(matrix.shape) > DENSE_ENTRIES


def _rounding(X: Any) -> float:
    """Return the relative spacing of the coarsest floats in X, or 0 for float64."""
    frame = getattr(X, "ndim", None) == 2 and hasattr(X, "dtypes")
    types = set(X.dtypes) if frame else [X.dtype if hasattr(X, "dtype") else np.asarray(X).dtype]
    # The nullable types of pandas name NumPy's in `type`.
    floats = [x.type for x in types if jnp.issubdtype(x.type, jnp.floating)]
    return max((float(jnp.finfo(x).eps) for x in floats if jnp.finfo(x).bits < 64), default=0)


def _noise_level(shape: tuple[int, int], rounding: float) -> float:
    """Return the largest singular value that a few roundings give columns of length 1."""
    return 2 * rounding * (1 + math.sqrt(shape[1] / shape[0]))


def _without_rounding(matrix: Any, rounding: float) -> Any:
    """Remove what columns have of directions that are null but for rounding, in any units."""
    X = dense(matrix)
    lengths = np.linalg.norm(X, axis=0)
    scaled, level = X / np.where(lengths, lengths, 1), _noise_level(X.shape, rounding)
    values = np.linalg.svdvals(scaled)
    # Columns that are dependent in float64 too need no change, and so keep their zeros.
    if not np.any((1e-6 * rounding < values) & (values < level)):
        return matrix
    left, values, right = np.linalg.svd(scaled, full_matrices=False)
    X = X - (left * values)[:, values < level] @ right[values < level] * lengths
    return scipy.sparse.csr_array(X) if scipy.sparse.issparse(matrix) else X


def _check_rounding(matrix: Any, y: np.ndarray, optimum: np.ndarray, rounding: float) -> None:
    """Refuse a minimiser that lies far, along a direction of rounding, from a rougher one."""
    lengths, level = norm(matrix, axis=0), _noise_level(matrix.shape, rounding)
    rough = lsmr(matrix, y, atol=rounding, btol=rounding, conlim=0, maxiter=MAX_ITERATIONS)[0]
    change = optimum - rough
    moves = np.abs(change) * lengths
    if np.linalg.norm(matrix @ change) < level * np.linalg.norm(moves) > 0:
        columns = np.flatnonzero(moves > moves.max() / 10)
        raise ValueError(
            f"the columns {np.array2string(columns, threshold=8)} of X are dependent up to the "
            "rounding of its floats; drop one of them, compute X in float64, or pass it dense"
        )


def _least_norm_solution(matrix: Any, y: np.ndarray, rows: int) -> np.ndarray:
    """Solve in the least-squares sense. The `rows` of the data set what counts as rounding."""
    if not _is_large(matrix):
        return np.linalg.lstsq(dense(matrix), y, np.finfo(float).eps * max(rows, matrix.shape[1]))[
            0
        ]
    # From zero, the iterates stay in the span of the rows, which makes the norm least.
    solution, stop, *_ = lsmr(matrix, y, atol=1e-14, btol=1e-14, conlim=0, maxiter=MAX_ITERATIONS)
    if stop >= 6:
        raise ValueError(
            f"X is too badly conditioned to find the minimiser in {MAX_ITERATIONS:,} sparse "
            "iterations; scale its columns to similar lengths, or pass it as a dense array"
        )
    return solution
