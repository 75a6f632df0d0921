"""A unit vector u, pushed through I − pA_t to see whether the step size p is stable.

Two runs on the same samples differ by a vector that evolves as u does, so neither b_t, θ* nor
the origin plays any part. The growth g = ‖(I − pA_t)u‖² has E[g − 1] ≈ E log g + ½ Var log g:
it counts the noise against p, as mean-square stability does and the length of one path does not.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from tts_jax.problems.base import LinearProblem, shaped_like
from tts_jax.problems.sparse import dense_like

# So much of the first direction is mixed in at every step, lest a mode vanish for good.
NUDGE = 1e-7


def first_direction(shape: tuple[int, ...]) -> Array:
    """Return a fixed unit vector that is special to no problem."""
    vector = np.random.RandomState(0).standard_normal(shape)  # NumPy never changes this stream
    return jnp.asarray(vector / np.linalg.norm(vector))


def times_matrix(problem: LinearProblem, x: PyTree, vector: Array) -> Array:
    """Return A_t times a vector. A derivative has none of the rounding of b_t in it."""

    def direction(theta: Array) -> Array:
        value = shaped_like(theta, problem.direction(theta, x), "direction", "theta")
        return dense_like(theta, value)

    return -jax.jvp(direction, (jnp.zeros_like(vector),), (vector,))[1]


def excess_growth(vector: Array, image: Array, step_size: ArrayLike) -> Array:
    """Return g − 1 from u and A_t u, without the cancellation of a small step."""
    return (jnp.sum(image**2) * step_size - 2 * jnp.sum(vector * image)) * step_size


def pushed(vector: Array, image: Array, step_size: ArrayLike, nudge: ArrayLike = NUDGE) -> Array:
    """Return the next unit vector."""
    vector = vector - step_size * image + nudge * first_direction(vector.shape)
    return vector * (1 / jnp.sqrt(jnp.sum(vector**2)))
