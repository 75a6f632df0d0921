"""Aθ = b, observed as one of finitely many pairs: (A_t, b_t) = (As[j], bs[j]) with j = z_t.

The z_t are i.i.d. with law π, or a Markov chain that starts from its stationary law π.
Either way A = Σ π_j As[j] and b = Σ π_j bs[j].
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from tts_jax._arguments import real_array, shaped
from tts_jax.problems.alias import AliasTable
from tts_jax.problems.base import LinearProblem, Sealed
from tts_jax.problems.markov import distributions, stationary_law


class FiniteLinear(Sealed, LinearProblem):
    """A linear system with finitely many samples. Its metric is `error`, ‖θ − θ*‖².

    Args:
        As: the matrices, with shape (n, d, d). A list of numbers means d = 1.
        bs: the vectors, with shape (n, d).
        probabilities: the law of i.i.d. samples, uniform by default.
        transitions: for Markov samples, the chance that sample j follows sample i, at [i, j].
            The field `probabilities` then holds the stationary law.

    >>> chain = FiniteLinear([1, 3], [2, 2], transitions=[[0.9, 0.1], [0.3, 0.7]])
    >>> chain.probabilities.round(12), chain.optimum.round(4)
    (array([0.75, 0.25]), array([1.3333]))
    """

    As: np.ndarray
    bs: np.ndarray
    probabilities: np.ndarray
    transitions: np.ndarray | None
    optimum: np.ndarray
    _draws: AliasTable = eqx.field(repr=False)  # row i follows sample i; the last row is π
    _inputs: ClassVar = ("As", "bs", "probabilities", "transitions")

    def __init__(self, As: Any, bs: Any, probabilities: Any = None, transitions: Any = None):
        self.As = matrices("As", As)
        count, size, _ = self.As.shape
        self.bs = shaped("bs", bs, (count, size), "a vector for each matrix of As")
        self.probabilities, self.transitions = _laws(probabilities, transitions, count)
        self.optimum = _solve(self.As, self.bs, self.probabilities)
        laws = np.vstack([x for x in (self.transitions, self.probabilities) if x is not None])
        self._draws = AliasTable(laws.ravel(), count * np.arange(len(laws) + 1))
        self._seal()

    def init_sample(self, key: Array) -> Array:
        return self._draw(key, len(self._draws.extents) - 1)

    def next_sample(self, key: Array, x: Array) -> Array:
        return self._draw(key, 0 if self.transitions is None else x)

    def direction(self, theta: Array, x: Array) -> Array:
        return jnp.asarray(self.bs)[x] - jnp.asarray(self.As)[x] @ theta

    def _draw(self, key: Array, row: Array | int) -> Array:
        return self._draws.draw(jax.random.uniform(key, (2,)), row) - row * len(self.As)


def matrices(name: str, value: Any) -> np.ndarray:
    """Return a stack of square matrices. Numbers count as 1 × 1 matrices."""
    array = real_array(name, value)
    stack = array.reshape(-1, 1, 1) if array.ndim == 1 else array
    if stack.ndim != 3 or stack.shape[1] != stack.shape[2] or stack.size == 0:
        raise ValueError(
            f"{name} has shape {array.shape}; it must be (n, d, d), a list of square matrices"
        )
    return stack


def _laws(probabilities: Any, transitions: Any, count: int) -> tuple[np.ndarray, np.ndarray | None]:
    if transitions is None:
        law = np.full(count, 1 / count) if probabilities is None else probabilities
        law = shaped("probabilities", law, (count,), "one for each matrix of As")
        return distributions("probabilities", law), None
    if probabilities is not None:
        raise ValueError(
            "probabilities and transitions are both given; pass probabilities for i.i.d. samples, "
            "or transitions for a Markov chain, which starts from its stationary law"
        )
    dense = transitions.toarray() if scipy.sparse.issparse(transitions) else transitions
    dense = shaped("transitions", dense, (count, count), "a row and a column for each matrix of As")
    matrix = distributions("transitions", dense)
    return stationary_law("transitions", matrix), matrix


def _solve(As: np.ndarray, bs: np.ndarray, law: np.ndarray) -> np.ndarray:
    A, size = np.tensordot(law, As, 1), bs.shape[1]
    # Terms that cancel leave rounding errors of their own size, however small the mean is.
    rounding = size * np.finfo(float).eps * np.linalg.norm(np.tensordot(law, np.abs(As), 1))
    rank = np.linalg.matrix_rank(A, rounding)
    if rank < size:
        raise ValueError(
            f"the mean of As is singular (rank {rank} of {size}), so Aθ = b has no unique "
            "solution; remove the redundant coordinates"
        )
    return np.linalg.solve(A, law @ bs)
