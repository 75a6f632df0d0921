"""Two-time-scale SGD (Zeng, Doan and Romberg, Algorithm 1).

    θ' = θ − α_k H(θ, ω, x)        ω' = ω − β_k G(θ', ω, x)        x' ~ P(· | x, θ')

The problem supplies H, G and P. With α_k much smaller than β_k, ω tracks the root of the mean
of G, at which the mean of H is a descent direction.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from tts_jax._arguments import check_instance
from tts_jax.algorithms.base import Algorithm
from tts_jax.problems.base import TwoTimeScaleProblem, shaped_like
from tts_jax.schedules import StepSize, as_step_size, check_step_size, step_size_at


class TwoTimeScaleState(NamedTuple):
    theta: PyTree
    omega: PyTree
    x: PyTree


class TwoTimeScaleSGD(Algorithm):
    """Algorithm 1, with step size `alpha` for θ and `beta` for ω. Its metrics are the problem's.

    >>> import tts_jax as tts
    >>> sgd = TwoTimeScaleSGD(tts.catalog.paper_lqr(), alpha=1e-3, beta=tts.PowerLaw(0.1, 2 / 3))
    >>> first, second = jax.random.split(jax.random.key(0))
    >>> sgd.step(sgd.init(first), 0, second).theta.shape
    (2, 3)
    """

    problem: TwoTimeScaleProblem
    alpha: StepSize
    beta: StepSize

    def __init__(self, problem: TwoTimeScaleProblem, alpha: StepSize, beta: StepSize):
        check_instance("problem", problem, TwoTimeScaleProblem, "tts.LQR(...)")
        self.problem = problem
        self.alpha = as_step_size("alpha", alpha)
        self.beta = as_step_size("beta", beta)

    def init(self, key: Array) -> TwoTimeScaleState:
        start = self.problem.init(key)
        if not isinstance(start, tuple | list) or len(start) != 3:
            raise TypeError("init must return three things: theta, omega and x")
        if not all(map(eqx.is_array_like, jax.tree.leaves(start))):
            raise TypeError("init must return arrays alone; keep functions in the problem's fields")
        theta, omega, x = start
        theta, omega = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), (theta, omega))
        return TwoTimeScaleState(theta, omega, jax.tree.map(jnp.asarray, x))

    def step(self, state: TwoTimeScaleState, k: ArrayLike, key: Array) -> TwoTimeScaleState:
        """Move θ against H, then ω against G at the new θ, then draw the next sample."""
        theta, omega, x = state
        theta = self.problem.update_theta(theta, omega, x, step_size_at(self.alpha, k))
        omega = self.problem.update_omega(theta, omega, x, step_size_at(self.beta, k))
        x = shaped_like(x, self.problem.sample(key, x, theta), "sample", "the x from init")
        return TwoTimeScaleState(theta, omega, x)

    def measure(self, state: TwoTimeScaleState) -> dict[str, Array]:
        return self.problem.metrics(state.theta, state.omega)

    def iterates(self, state: TwoTimeScaleState) -> dict[str, PyTree]:
        return {"theta": state.theta, "omega": state.omega}

    def in_domain(self, state: TwoTimeScaleState) -> ArrayLike:
        return self.problem.in_domain(state.theta)

    def check(self, steps: np.ndarray) -> None:
        self.problem.check()
        check_step_size("alpha", self.alpha, steps)
        check_step_size("beta", self.beta, steps)
