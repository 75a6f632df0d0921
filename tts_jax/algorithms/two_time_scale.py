"""Two-time-scale SGD (Zeng, Doan and Romberg, Algorithm 1), and its nested-loop baseline.

    θ' = θ − α_k H(θ, ω, x)        ω' = ω − β_k G(θ', ω, x)        x' ~ P(· | x, θ')

The problem supplies H, G and P. With α_k much smaller than β_k, ω tracks the root of the mean
of G, at which the mean of H is a descent direction.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from tts_jax._arguments import check_instance, flag, is_traced, magnitude, step_count
from tts_jax._precision import FLOAT64_MARK
from tts_jax.algorithms.averaging import Averager, with_last
from tts_jax.algorithms.base import Algorithm
from tts_jax.problems.base import TwoTimeScaleProblem, shaped_like
from tts_jax.problems.sparse import dense_like, moved, squared_norm
from tts_jax.schedules import StepSize, as_step_size, check_step_size, step_size_at


class TwoTimeScaleState(NamedTuple):
    theta: PyTree
    omega: PyTree
    x: PyTree
    averager: Averager | None = None
    optimizer: PyTree = None


class TwoTimeScaleSGD(Algorithm):
    """Algorithm 1, with step size `alpha` for θ and `beta` for ω. Its metrics are the problem's.

    Args:
        warmup: the number of first samples that train ω alone.
        clip: the longest step that θ, or ω, may take. As the step sizes fall it stops binding,
            so the limit is unbiased, which it would not be if H or G were clipped.
        average: whether to take the metrics at the mean of θ since the warm-up. Those of the
            last iterate then have the prefix `last_`.
        optimizer: an optax optimiser for θ, which moves by α_k times its update. So give it a
            learning rate of 1, as in `optax.adam(1.0)`.

    >>> import tts_jax as tts
    >>> sgd = TwoTimeScaleSGD(tts.catalog.paper_lqr(), alpha=1e-3, beta=tts.PowerLaw(0.1, 2 / 3))
    >>> first, second = jax.random.split(jax.random.key(0))
    >>> sgd.step(sgd.init(first), 0, second).theta.shape
    (2, 3)
    """

    problem: TwoTimeScaleProblem
    alpha: StepSize
    beta: StepSize
    warmup: ArrayLike | None  # None for 0, which spares the step a branch
    clip: ArrayLike | None
    average: bool = eqx.field(static=True)
    optimizer: Any

    def __init__(
        self,
        problem: TwoTimeScaleProblem,
        alpha: StepSize,
        beta: StepSize,
        *,
        warmup: int = 0,
        clip: ArrayLike | None = None,
        average: bool = False,
        optimizer: Any = None,
    ):
        check_instance("problem", problem, TwoTimeScaleProblem, "tts.LQR(...)")
        problem.check_two_time_scale()
        self.problem = problem
        self.alpha = as_step_size("alpha", alpha)
        self.beta = as_step_size("beta", beta)
        count = step_count("warmup", warmup)
        self.warmup = count if is_traced(count) or count else None
        given = clip is not None and not is_traced(clip)
        self.clip = magnitude("clip", clip, allow_zero=False) if given else clip
        self.average = flag("average", average)
        self.optimizer = optimizer
        if optimizer is not None and not hasattr(optimizer, "init"):
            raise TypeError(f"optimizer is {optimizer!r:.60}; pass one such as optax.adam(1.0)")
        if optimizer is not None and self._overrides("update_theta"):
            raise ValueError(
                f"optimizer would bypass {type(problem).__name__}.update_theta; drop one of them"
            )

    def init(self, key: Array) -> TwoTimeScaleState:
        start = self.problem.init(key)
        if not isinstance(start, tuple | list) or len(start) != 3:
            raise TypeError("init must return three things: theta, omega and x")
        if not all(map(eqx.is_array_like, jax.tree.leaves(start))):
            raise TypeError(
                "init must return arrays alone; keep functions in the problem's fields, and split "
                "a network with eqx.partition(network, eqx.is_inexact_array)"
            )
        theta, omega, x = start
        theta, omega = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), (theta, omega))
        averager = Averager.start(theta) if self.average else None
        memory = None if self.optimizer is None else self.optimizer.init(theta)
        return TwoTimeScaleState(theta, omega, jax.tree.map(jnp.asarray, x), averager, memory)

    def step(self, state: TwoTimeScaleState, k: ArrayLike, key: Array) -> TwoTimeScaleState:
        """Move θ against H, then ω against G at the new θ, then draw the next sample."""
        theta, omega, x, averager, memory = state
        alpha, beta = step_size_at(self.alpha, k), step_size_at(self.beta, k)
        if averager is not None:
            averager = averager.at_step(k + 1 - (0 if self.warmup is None else self.warmup))
        resting = theta, averager, memory
        move = functools.partial(self._step_theta, state._replace(averager=averager), alpha)
        moves = self._moves_theta(k)
        theta, averager, memory = (
            move() if moves is True else lax.cond(moves, move, lambda: resting)
        )
        omega = self._step_omega(theta, omega, x, beta)
        x = shaped_like(x, self.problem.sample(key, x, theta), "sample", "the x from init")
        return TwoTimeScaleState(theta, omega, x, averager, memory)

    def _moves_theta(self, k: ArrayLike) -> Any:
        return self.warmup is None or jnp.greater_equal(k, self.warmup)

    def _step_theta(self, state: TwoTimeScaleState, alpha: Array) -> tuple[PyTree, Any, PyTree]:
        """Return the new θ, averager and state of the optimiser."""
        theta, omega, x, averager, memory = state
        if self._overrides("update_theta"):
            new = self._clipped("theta", theta, self.problem.update_theta(theta, omega, x, alpha))
            return new, averager and averager.record(jax.tree.map(jnp.subtract, new, theta)), None
        direction = shaped_like(theta, self.problem.gradient(theta, omega, x), "gradient", "theta")
        if self.optimizer is not None:
            direction, memory = self._optimised(dense_like(theta, direction), memory, theta)
        size = self._shortened(-alpha if self.optimizer is None else alpha, theta, direction)
        if averager is None:
            return moved(theta, size, direction), None, memory
        return *averager.move(theta, size, direction), memory

    def _optimised(self, gradient: PyTree, memory: PyTree, theta: PyTree) -> tuple[PyTree, PyTree]:
        try:
            return self.optimizer.update(gradient, memory, theta)
        except TypeError as error:
            if "required keyword-only argument" not in str(error):
                raise
            raise TypeError(
                f"optimizer needs more than a gradient ({error}), but a step has no values of the "
                "objective, as for a line search; pass one such as optax.adam(1.0)"
            ) from None

    def _step_omega(self, theta: PyTree, omega: PyTree, x: PyTree, beta: Array) -> PyTree:
        if self.clip is None or self._overrides("update_omega"):
            return self._clipped("omega", omega, self.problem.update_omega(theta, omega, x, beta))
        residual = shaped_like(omega, self.problem.residual(theta, omega, x), "residual", "omega")
        return moved(omega, self._shortened(-beta, omega, residual), residual)

    def _clipped(self, name: str, old: PyTree, new: PyTree) -> PyTree:
        """Check what one of the problem's updates returned, and cut its step to `clip`."""
        shaped_like(old, new, f"update_{name}", name)
        if self.clip is None:
            return new
        with jax.named_scope(FLOAT64_MARK):  # the change may be far smaller than either
            change = jax.tree.map(jnp.subtract, new, old)
        return moved(old, self._shortened(1.0, old, change), change)

    def _shortened(self, size: Any, tree: PyTree, direction: PyTree) -> Any:
        if self.clip is None:
            return size
        with jax.named_scope(FLOAT64_MARK):  # a square that overflowed would stop the run unseen
            excess = (size / self.clip) ** 2 * squared_norm(tree, direction)
            return size / jnp.sqrt(jnp.maximum(excess, 1))

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.problem), method) is not getattr(TwoTimeScaleProblem, method)

    def measure(self, state: TwoTimeScaleState) -> dict[str, Array]:
        last = self.problem.metrics(state.theta, state.omega)
        if state.averager is None:
            return last
        return with_last(self.problem.metrics(state.averager.mean(state.theta), state.omega), last)

    def iterates(self, state: TwoTimeScaleState) -> dict[str, PyTree]:
        kept = {"theta": state.theta, "omega": state.omega}
        if state.averager is not None:
            kept["average"] = state.averager.mean(state.theta)
        return kept

    def in_domain(self, state: TwoTimeScaleState) -> ArrayLike:
        return self.problem.in_domain(state.theta)

    def check(self, steps: np.ndarray) -> None:
        self.problem.check()
        check_step_size("alpha", self.alpha, steps)
        check_step_size("beta", self.beta, steps)


class NestedLoop(TwoTimeScaleSGD):
    """The paper's baseline: θ moves once for every `critic_steps` steps of ω.

    Steps, and the k of both schedules, count samples. So θ covers a `critic_steps`-th of the
    distance that it does in `TwoTimeScaleSGD` with the same `alpha`; scale `alpha` up to compare
    them fairly. The other options are those of `TwoTimeScaleSGD`.

    >>> import tts_jax as tts
    >>> nested = NestedLoop(tts.catalog.strongly_convex(), alpha=0.1, beta=0.5, critic_steps=10)
    >>> tts.run(nested, steps=9, seeds=1).final["theta"]
    array([1.])
    """

    critic_steps: ArrayLike

    def __init__(
        self,
        problem: TwoTimeScaleProblem,
        alpha: StepSize,
        beta: StepSize,
        critic_steps: int = 10,
        **options: Any,
    ):
        super().__init__(problem, alpha, beta, **options)
        self.critic_steps = step_count("critic_steps", critic_steps, low=1)

    def _moves_theta(self, k: ArrayLike) -> Any:
        return super()._moves_theta(k) & (jnp.remainder(k + 1, self.critic_steps) == 0)
