"""The softmax actor that both MDP problems train.

π(a | s) ∝ exp(logits(θ, s)_a), over the available actions. With a TD error δ from the critic,

    H = −δ ∇ log π(a | s).

Tabular logits are a row of θ, so H is that row alone: δ (π − e_a).
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from tts_jax._arguments import check_instance
from tts_jax._precision import exact
from tts_jax.problems.base import Cost, Sealed, TwoTimeScaleProblem
from tts_jax.problems.mdp.dynamics import Dynamics
from tts_jax.problems.mdp.model import FiniteMDP
from tts_jax.problems.sparse import Sparse

# The logit of an unavailable action. Its probability is 0, and unlike -inf it gives 0·log 0 = 0.
NEVER = -1e30


class Step(NamedTuple):
    """A sample x."""

    state: Array
    action: Array
    reward: Array
    next_state: Array
    terminated: Array
    absorbed: Any = None  # for discounted rewards: the episode had ended before this step


class ActorCritic(Sealed, TwoTimeScaleProblem):
    """Maximise J(θ), so f = −J. The methods here take θ to be tabular logits."""

    mdp: FiniteMDP
    _available: np.ndarray | None = eqx.field(repr=False)
    _dynamics: Dynamics = eqx.field(repr=False)
    _optimal_value: np.ndarray = eqx.field(repr=False)

    def _read_mdp(self, mdp: FiniteMDP) -> None:
        check_instance("mdp", mdp, FiniteMDP, "tts.FiniteMDP(transitions, rewards)")
        self.mdp = mdp
        self._available = None if mdp.available.all() else mdp.available

    def cost(self) -> Cost:
        return Cost(self._dynamics.nanoseconds(), 10 + 2.5 * self.mdp.num_actions)

    # The oracles.

    def _logits(self, theta: PyTree, state: Array) -> Array:
        return jnp.asarray(theta)[state]

    def _restricted(self, logits: Array, state: Any) -> Array:
        if self._available is None:
            return logits
        return jnp.where(jnp.asarray(self._available)[state], logits, NEVER)

    def _act(self, uniforms: Array, state: Array, theta: PyTree) -> Step:
        """Draw an action and its outcome, from three uniforms."""
        weights = _weights(self._restricted(self._logits(theta, state), state))[1]
        # Rounding may move a running total at a weight of 0, which must not give it a chance.
        totals = jnp.where(weights > 0, jnp.cumsum(weights), 0)
        action = jnp.argmax(totals > uniforms[0] * totals.max()).astype(jnp.int32)
        next_state, reward, terminated = self.mdp.draw(uniforms[1:], state, action)
        return Step(state, action, reward, next_state, terminated)

    def _choice(self, logits: Array, x: Step) -> tuple[Array, Array]:
        """Return log π(a | s), and its gradient in the logits."""
        shifted, weights = _weights(self._restricted(logits, x.state))
        chosen, total = jnp.arange(len(logits)) == x.action, weights.sum()
        return jnp.where(chosen, shifted, 0).sum() - jnp.log(total), chosen - weights * (1 / total)

    def _tabular_gradient(self, theta: Array, delta: Array, x: Step) -> Sparse:
        return Sparse(x.state, -delta * self._choice(self._logits(theta, x.state), x)[1])

    # The exact answers.

    @property
    def optimal_value(self) -> float:
        """J*, the most that any policy earns."""
        return float(self._optimal_value)

    @abc.abstractmethod
    def value(self, theta: PyTree) -> Array:
        """Return J(θ)."""

    def objective(self, theta: PyTree) -> Array:
        """Return f(θ), which is −J(θ)."""
        return -self.value(theta)

    @exact
    def probabilities(self, theta: PyTree) -> Array:
        """Return the policy, over (state, action)."""
        return jnp.exp(self._log_policy(theta))

    def _log_policy(self, theta: PyTree) -> Array:
        return jax.nn.log_softmax(self._restricted(self._all_logits(theta), ...))

    def _all_logits(self, theta: PyTree) -> Array:
        logits, shape = jnp.asarray(theta, float), (self.mdp.num_states, self.mdp.num_actions)
        if logits.shape != shape:
            raise ValueError(f"theta has shape {logits.shape}; logits are {shape}, by state")
        return jnp.maximum(logits, NEVER)


def mean_score(law: Array, policy: Array, errors: Array) -> Array:
    """Return the mean of −δ ∇ log π in the logits, given the mean δ of each state and action."""
    return law[:, None] * policy * (jnp.sum(policy * errors, axis=1, keepdims=True) - errors)


def _weights(logits: Array) -> tuple[Array, Array]:
    shifted = logits - logits.max()
    return shifted, jnp.exp(shifted)
