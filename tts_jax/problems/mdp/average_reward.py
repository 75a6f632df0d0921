"""Actor-critic for the average reward of an MDP (Zeng, Doan and Romberg, section 3.1).

J(θ) is the long-run mean reward, with each episode followed by the next. ω = (Ĵ, ψ) estimates it,
and the relative value of a state as φ(s)ᵀψ.

    δ = r − Ĵ + (φ(s') − φ(s))ᵀψ        G = (Ĵ − r, −δ φ(s))        H = −δ ∇ log π(a | s)

The paper prints the two parts of G with opposite signs, so that one of them always diverges.

The exact answers use the stationary law μ, D = diag μ, and the relative values V with μᵀV = 0. They
are computed on the chain's closed class, which is the same for every softmax policy.
"""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from tts_jax._precision import exact
from tts_jax._warn import warn
from tts_jax.problems import features as feature_tools
from tts_jax.problems import markov
from tts_jax.problems.base import Cost
from tts_jax.problems.mdp import planning
from tts_jax.problems.mdp.actor_critic import ActorCritic, Step, mean_score
from tts_jax.problems.mdp.dynamics import LongRun
from tts_jax.problems.mdp.model import FiniteMDP
from tts_jax.problems.mdp.network import Network
from tts_jax.problems.rows import Rows
from tts_jax.problems.sparse import squared_norm


class Critic(NamedTuple):
    """ω: the estimate Ĵ, and the weights ψ."""

    average_reward: Array
    weights: Any


class _Steady(NamedTuple):
    """A policy's steady state, on the closed class."""

    policy: Array
    law: Array
    gain: Array
    values: Array


class _Span(NamedTuple):
    """The directions of ψ that do more than add a constant to the values."""

    basis: np.ndarray  # orthonormal columns
    values: np.ndarray  # what each adds, on the closed class
    constant: np.ndarray  # a ψ that adds 1 everywhere, or else 0

    @classmethod
    def of(cls, features: np.ndarray) -> "_Span":
        mean, squares = features.mean(axis=0), np.sum(features**2, axis=0)
        null = feature_tools.whiten((features - mean).T @ (features - mean), squares)[1]
        basis, levels = feature_tools.complement(null), mean @ null
        spanned = len(features) * (levels @ levels) > 1e-14
        constant = null @ levels / (levels @ levels) if spanned else 0 * mean
        return cls(basis, features @ basis, constant)


def _warn_if_endings_do_not_count(means: planning.Means, regret: np.ndarray) -> None:
    best = (regret <= 1e-9 * np.abs(means.reward).max()) & means.available
    if not np.any(best & (means.ending > 0)):
        return
    # Keep the best actions that can go on for ever among themselves. Most MDPs settle at once.
    endless = best & (means.ending == 0)
    for _ in range(200):
        leaves = (means.moves @ ~endless.any(axis=1)).reshape(regret.shape) > 0
        if not np.any(endless & leaves):
            break
        endless &= ~leaves
    if endless.any() and not np.any(endless & leaves):
        warn(
            "in this mdp, idling for ever earns the same average reward as ending an episode, so "
            "an optimal policy need not reach the goal; use RegularizedMDP, or reward the goal",
            UserWarning,
        )


class AverageRewardMDP(ActorCritic):
    """The average reward of an MDP, learnt with a linear critic.

    Args:
        features: φ, a dense or SciPy sparse matrix with a row for each state. It is tabular by
            default. Its columns need not be independent.
        policy: an Equinox module that maps a state's φ, or else its index, to a logit for each
            action. θ is then its floating-point arrays. By default θ is a table of logits.

    The metrics are `gap`, J* − J(θ); `grad_norm_sq`, ‖∇J(θ)‖²; and `critic_error`,
    (Ĵ − J(θ))² + ‖ψ − ψ*(θ)‖² without the directions of ψ that add a constant to the values.
    A small gradient is no success on its own: a saturated softmax has one anywhere.

    >>> import tts_jax as tts
    >>> round(AverageRewardMDP(tts.catalog.forest()).optimal_value, 9)
    3.24
    """

    features: Rows
    policy: Network | None
    _states: np.ndarray = eqx.field(repr=False)  # the closed class
    _regret: np.ndarray = eqx.field(repr=False)
    _span: _Span | None = eqx.field(repr=False)  # None for tabular features
    _inputs: ClassVar = ("mdp", "features")
    structure: ClassVar = "non-convex"

    def __init__(self, mdp: FiniteMDP, features: Any = None, policy: Any = None):
        self._read_mdp(mdp)
        self.features = feature_tools.read(features, mdp.num_states)
        self.policy = None if policy is None else Network(policy, self.features, mdp.num_actions)
        means = mdp.means()
        chain = means.resetting_chain(means.uniform_policy())
        states = markov.recurrent_states("mdp, whatever the policy,", *chain)
        self._states = states[states < mdp.num_states]
        markov.check_not_absorbed("mdp, whatever the policy,", self._states, mdp.initial)
        means = means.within(self._states)
        gain, self._regret = planning.average_reward(means)
        self._dynamics, self._optimal_value = LongRun(means), np.array(gain)
        _warn_if_endings_do_not_count(means, self._regret)
        self._span = None
        if not self.features.is_identity:
            self._span = _Span.of(feature_tools.dense(self.features.matrix()[self._states]))
        self._seal()

    def cost(self) -> Cost:
        (metrics, step), states = super().cost(), len(self._states)
        if self._span is not None:  # ψ* takes a product with each feature, and a factorisation
            count = self._span.basis.shape[1]
            metrics += 0.05 * count * (self.mdp.outcomes.shape[0] + count * (states + count))
            step += self.features.longest
        weights = sum(np.size(x) for x in jax.tree.leaves(self.policy))
        return Cost(metrics + 0.2 * weights * states, step + 0.5 * weights)

    # The oracles.

    def init(self, key: Array) -> tuple[PyTree, Critic, Step]:
        """Start from ω = 0, and from the uniform policy or the module's own weights."""
        shape, uniforms = (self.mdp.num_states, self.mdp.num_actions), jax.random.uniform(key, (7,))
        theta = jnp.zeros(shape) if self.policy is None else self.policy.parameters()
        x = self._step_from(uniforms[:5], self.mdp.draw_initial(uniforms[5:]), theta)
        return theta, Critic(jnp.zeros(()), jnp.zeros(self.features.shape[1])), x

    def sample(self, key: Array, x: Step, theta: PyTree) -> Step:
        return self._step_from(jax.random.uniform(key, (5,)), x.next_state, theta)

    def gradient(self, theta: PyTree, omega: Critic, x: Step) -> PyTree:
        delta = self._temporal_difference(omega, x)
        if self.policy is None:
            return self._tabular_gradient(theta, delta, x)
        logits, pull_back = jax.vjp(lambda theta: self._logits(theta, x.state), theta)
        return pull_back(-delta * self._choice(logits, x)[1])[0]

    def residual(self, theta: PyTree, omega: Critic, x: Step) -> Critic:
        delta = self._temporal_difference(omega, x)
        return Critic(omega[0] - x.reward, -delta * self.features[x.state])

    def _temporal_difference(self, omega: Critic, x: Step) -> Array:
        gain, weights = omega
        now, then = (self.features[state] @ weights for state in (x.state, x.next_state))
        return x.reward - gain + then - now

    def _step_from(self, uniforms: Array, state: Array, theta: PyTree) -> Step:
        x = self._act(uniforms[:3], state, theta)
        if not self.mdp.episodic:
            return x
        fresh = self.mdp.draw_initial(uniforms[3:])
        return x._replace(next_state=jnp.where(x.terminated, fresh, x.next_state))

    def _logits(self, theta: PyTree, state: Array) -> Array:
        if self.policy is None:
            return super()._logits(theta, state)
        return self.policy.logits(theta, self.features, state)

    # The exact answers.

    @exact
    def value(self, theta: PyTree) -> Array:
        """Return J(θ)."""
        return self._steady(theta).gain

    @exact
    def gap(self, theta: PyTree) -> Array:
        """Return J* − J(θ) as the mean regret of the actions taken, in which nothing cancels."""
        return self._gap(self._steady(theta))

    @exact
    def stationary_law(self, theta: PyTree) -> Array:
        """Return μ."""
        return self._spread(self._steady(theta).law)

    @exact
    def exact_gradient(self, theta: PyTree) -> PyTree:
        """Return ∇f(θ), which is −∇J(θ)."""
        steady = self._steady(theta)
        return self._mean_gradient(theta, steady, steady.values)

    @exact
    def exact_critic(self, theta: PyTree) -> Critic:
        """Return ω*(θ), at which the mean of G is zero.

        If the features span a constant, ψ* is the root whose values have mean 0 under μ.
        """
        steady = self._steady(theta)
        return Critic(steady.gain, self._weights(steady))

    @exact
    def approximation_error(self, theta: PyTree) -> Array:
        """Return ε, the root mean square under μ of φᵀψ* − V."""
        steady = self._steady(theta)
        return jnp.sqrt(steady.law @ (self._estimates(self._weights(steady)) - steady.values) ** 2)

    @exact
    def mean_gradient(self, theta: PyTree, omega: Critic) -> PyTree:
        """Return h, the mean of H in the steady state of the policy."""
        return self._mean_gradient(theta, self._steady(theta), self._estimates(omega[1]))

    @exact
    def mean_residual(self, theta: PyTree, omega: Critic) -> Critic:
        """Return g, the mean of G in the steady state of the policy."""
        steady = self._steady(theta)
        estimates, pull_back = jax.vjp(self._estimates, jnp.asarray(omega[1], float))
        errors = jnp.sum(steady.policy * self._mean_errors(estimates), axis=1) - omega[0]
        return Critic(omega[0] - steady.gain, *pull_back(-steady.law * errors))

    @exact
    def metrics(self, theta: PyTree, omega: Critic) -> dict[str, Array]:
        steady = self._steady(theta)
        gradient = self._mean_gradient(theta, steady, steady.values)
        excess = jnp.asarray(omega[1]) - self._weights(steady)
        if self._span is None:
            excess = excess[self._states] - excess[self._states].mean()
        else:
            excess = excess @ self._span.basis
        return {
            "gap": self._gap(steady),
            "grad_norm_sq": squared_norm(gradient, gradient),
            "critic_error": (omega[0] - steady.gain) ** 2 + excess @ excess,
        }

    def _all_logits(self, theta: PyTree) -> Array:
        if self.policy is None:
            return super()._all_logits(theta)
        return jax.vmap(lambda state: self._logits(theta, state))(jnp.arange(self.mdp.num_states))

    def _steady(self, theta: PyTree) -> _Steady:
        policy = self.probabilities(theta)[self._states]
        reward = jnp.sum(policy * self._dynamics.reward, axis=1)
        values, law = self._dynamics.evaluate(policy, reward)
        return _Steady(policy, law, law @ reward, values - law @ values)

    def _gap(self, steady: _Steady) -> Array:
        return steady.law @ jnp.sum(steady.policy * self._regret, axis=1)

    def _ahead(self, values: Array) -> Array:
        dynamics = self._dynamics
        return dynamics.ahead(values) + dynamics.ending * (dynamics.initial @ values)

    def _mean_errors(self, values: Array) -> Array:
        """Return the mean of δ + Ĵ for each state and action."""
        return self._dynamics.reward + self._ahead(values) - values[:, None]

    def _mean_gradient(self, theta: PyTree, steady: _Steady, values: Array) -> PyTree:
        slopes = self._spread(mean_score(steady.law, steady.policy, self._mean_errors(values)))
        if self.policy is None:
            return slopes
        return jax.vjp(self._all_logits, self.policy.parameters(theta))[1](slopes)[0]

    def _estimates(self, weights: Array) -> Array:
        return (self.features @ jnp.asarray(weights))[self._states]

    def _weights(self, steady: _Steady) -> Array:
        """Solve ΦᵀD(I − P)Φψ = ΦᵀD(r − J). Adding a constant to a column of Φ changes neither."""
        if self._span is None:
            return self._spread(steady.values)
        basis, values, constant = self._span
        columns = values - steady.law @ values
        moved = jax.vmap(lambda v: jnp.sum(steady.policy * self._ahead(v), axis=1), 1, 1)(columns)
        reward = jnp.sum(steady.policy * self._dynamics.reward, axis=1) - steady.gain
        tested = columns.T * steady.law
        y = jnp.linalg.solve(tested @ (columns - moved), tested @ reward)
        return basis @ y - (steady.law @ values @ y) * constant

    def _spread(self, on_class: Array) -> Array:
        """Put zeros at the states outside the closed class."""
        return jnp.zeros((self.mdp.num_states, *on_class.shape[1:])).at[self._states].set(on_class)
