"""Aθ = b, observed as A_t = A + σ_A M_t and b_t = b + σ_b N_t with i.i.d. normal entries."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tts_jax import random
from tts_jax._arguments import magnitude, shaped, square_matrix
from tts_jax.problems.base import LinearProblem, Sealed


class GaussianLinear(Sealed, LinearProblem):
    """A linear system with Gaussian noise. Its metric is `error`, ‖θ − θ*‖².

    `matrix_noise` and `vector_noise` are the standard deviations of each entry of A_t and b_t.

    >>> GaussianLinear([[1, -10], [10, 1]], [-9, 11], matrix_noise=2).optimum.round(12)
    array([1., 1.])
    """

    A: np.ndarray
    b: np.ndarray
    matrix_noise: np.ndarray
    vector_noise: np.ndarray
    optimum: np.ndarray
    _inputs: ClassVar = ("A", "b")

    def __init__(
        self, A: ArrayLike, b: ArrayLike, matrix_noise: ArrayLike = 0, vector_noise: ArrayLike = 0
    ):
        self.A = square_matrix("A", A)
        self.b = shaped("b", b, self.A.shape[:1], "one entry for each row of A")
        self.matrix_noise = magnitude("matrix_noise", matrix_noise)
        self.vector_noise = magnitude("vector_noise", vector_noise)
        rank = np.linalg.matrix_rank(self.A)
        if rank < len(self.A):
            raise ValueError(
                f"A is singular (rank {rank} of {len(self.A)}), so Aθ = b has no unique solution; "
                "remove the redundant coordinates"
            )
        self.optimum = np.linalg.solve(self.A, self.b)
        self._seal()

    def init_sample(self, key: Array) -> tuple[Array, Array]:
        return jnp.asarray(self.A), jnp.asarray(self.b)

    def next_sample(self, key: Array, x: tuple[Array, Array]) -> tuple[Array, Array]:
        # The matrix uses the first blocks of the key and the vector its last: a split would
        # cost as much as four more draws.
        return (
            _perturb(key, self.A, self.matrix_noise),
            _perturb(jax.random.fold_in(key, np.uint32(2**32 - 1)), self.b, self.vector_noise),
        )

    def direction(self, theta: Array, x: tuple[Array, Array]) -> Array:
        matrix, vector = x
        return vector - matrix @ theta


def _perturb(key: Array, mean: np.ndarray, deviation: np.ndarray) -> Array:
    """Add noise. Draws are most of the cost of a step, so none is made for a deviation of 0."""
    return lax.cond(
        deviation > 0,
        lambda: mean + deviation * random.normal(key, mean.shape),
        lambda: jnp.asarray(mean),
    )
