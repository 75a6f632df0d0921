"""Least squares by SGD: minimise f(θ) = ‖Xθ − y‖² / 2n from one row of the data at a time.

Rows are drawn uniformly, with replacement. Row i gives A_t = x_i x_iᵀ and b_t = y_i x_i, so

    b_t − A_t θ = (y_i − x_i·θ) x_i        f(θ) − f* = ‖X(θ − θ*)‖² / 2n

If X has dependent columns, as wide data always do, the minimisers form a flat. SGD moves within
the span of the rows, and so tends to the minimiser nearest its start; that one is θ*.

The field `X` is a `Rows`: `X.shape` is (n, d), and `X.matrix()` is the data on the host, as a
NumPy array or, if they were given sparse, a SciPy CSR array. `y` is a vector.
"""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from scipy.sparse.linalg import lsmr

from tts_jax._arguments import shaped
from tts_jax._contents import digest
from tts_jax.problems.base import LinearProblem, Sealed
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
        self.X = Rows.read("X", numbers("X", X))
        (count, size), matrix = self.X.shape, self.X.matrix()
        self.y = shaped("y", numbers("y", y), (count,), "one number for each row of X")
        check_aligned(X=X, y=y)
        self.optimum = _least_norm_solution(matrix, self.y, count)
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


def _least_norm_solution(matrix: Any, y: np.ndarray, rows: int) -> np.ndarray:
    """Solve in the least-squares sense. The `rows` of the data set what counts as rounding."""
    if scipy.sparse.issparse(matrix) and np.prod(matrix.shape) <= DENSE_ENTRIES:
        matrix = matrix.toarray()
    if isinstance(matrix, np.ndarray):
        return np.linalg.lstsq(matrix, y, np.finfo(float).eps * max(rows, matrix.shape[1]))[0]
    # From zero, the iterates stay in the span of the rows, which makes the norm least.
    solution, stop, *_ = lsmr(matrix, y, atol=1e-14, btol=1e-14, conlim=0, maxiter=MAX_ITERATIONS)
    if stop >= 6:
        raise ValueError(
            f"X is too badly conditioned to find the minimiser in {MAX_ITERATIONS:,} sparse "
            "iterations; scale its columns to similar lengths, or pass it as a dense array"
        )
    return solution
