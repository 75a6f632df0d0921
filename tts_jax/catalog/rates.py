"""A scalar problem for each row of Zeng, Doan and Romberg's Table 1.

They share one pair of oracles. With independent random signs ξ and ζ, and m = clip(θ, −1, 1),

    G = ω − m + ξ        H = f'(θ) + |ω − m| + ζ.

So ω*(θ) = m, and the critic's error, of order √β_k, biases H at first order. That is what the
paper's bounds allow for, and its applications, whose H is smooth in ω, converge faster.

The metrics are `error`, θ², as 0 is the minimiser of each f; `gap`, f(θ); `grad_norm_sq`, f'(θ)²;
and `critic_error`, (ω − m)².
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tts_jax._arguments import shaped
from tts_jax._precision import exact
from tts_jax.problems.base import TwoTimeScaleProblem

OBJECTIVES = {
    "strongly convex": lambda theta: theta**2 / 2,
    "PL": lambda theta: theta**2 / 2 + 1.5 * jnp.sin(theta) ** 2,
    "non-convex": lambda theta: theta**2 / (2 + 2 * theta**2),
}


class Tracking(TwoTimeScaleProblem):
    structure: str = eqx.field(static=True)
    initial: np.ndarray

    def __init__(self, structure: str, initial: float):
        self.structure, self.initial = structure, shaped("initial", initial, (), "one number")

    def init(self, key: Array) -> tuple[Array, Array, Array]:
        return jnp.asarray(self.initial), jnp.zeros(()), self.sample(key, None, None)

    def sample(self, key: Array, x: Array | None, theta: Array | None) -> Array:
        bits = jax.random.bits(key, (), jnp.uint32)
        return jnp.where(bits & np.array([1, 2], np.uint32), 1.0, -1.0)

    def gradient(self, theta: Array, omega: Array, x: Array) -> Array:
        return self.mean_gradient(theta, omega) + x[0]

    def residual(self, theta: Array, omega: Array, x: Array) -> Array:
        return self.mean_residual(theta, omega) + x[1]

    @property
    def optimum(self) -> float:
        return 0.0

    @exact
    def objective(self, theta: Array) -> Array:
        return OBJECTIVES[self.structure](jnp.asarray(theta, float))

    @exact
    def exact_gradient(self, theta: Array) -> Array:
        return jax.grad(self.objective)(jnp.asarray(theta, float))

    @exact
    def exact_critic(self, theta: Array) -> Array:
        return jnp.clip(theta, -1, 1)

    @exact
    def mean_gradient(self, theta: Array, omega: Array) -> Array:
        return self.exact_gradient(theta) + jnp.abs(self.mean_residual(theta, omega))

    @exact
    def mean_residual(self, theta: Array, omega: Array) -> Array:
        return omega - self.exact_critic(theta)

    @exact
    def metrics(self, theta: Array, omega: Array) -> dict[str, Array]:
        return {
            "error": theta**2,
            "gap": self.objective(theta),
            "grad_norm_sq": self.exact_gradient(theta) ** 2,
            "critic_error": self.mean_residual(theta, omega) ** 2,
        }


def strongly_convex(initial: float = 1.0) -> Tracking:
    """Return f = θ²/2, whose `error` attains k^(−2/3), so that the paper's rate is sharp.

    With α_k = α₀/(k + k₀) and β_k of order k^(−b), b < 1, the mean error tends to
    (α₀/(α₀ − b/2))² β_k/π. Try `PowerLaw(4, 1, 23)` and `PowerLaw(8, 2 / 3, 23)`.

    >>> float(strongly_convex().objective(3))
    4.5
    """
    return Tracking("strongly convex", initial)


def polyak_lojasiewicz(initial: float = 3.0) -> Tracking:
    """Return f = (θ² + 3 sin²θ)/2, which is PL but not convex.

    Its `gap` attains k^(−2/3). Try `PowerLaw(1, 1, 23)` and `PowerLaw(8, 2 / 3, 23)`.
    """
    return Tracking("PL", initial)


def non_convex(initial: float = 1.0) -> Tracking:
    """Return f = θ²/(2 + 2θ²), which flattens out, and so is neither convex nor PL.

    Its `grad_norm_sq` attains k^(−2/5). Try `PowerLaw(0.25, 3 / 5)` and `PowerLaw(1, 2 / 5)`.
    """
    return Tracking("non-convex", initial)
