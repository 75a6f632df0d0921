"""Actor-critic for an entropy-regularised MDP (Zeng, Doan and Romberg, section 3.3).

J(θ) is the discounted sum of r − τ log π from the initial distribution ρ. θ holds tabular logits,
and ω estimates the value V of each state.

    δ = r − τ log π(a | s) + γ V(s') − V(s)        G = −δ e_s        H = −δ ∇ log π(a | s) / (1 − γ)

The next sample starts from s' with probability γ, and otherwise from ρ, so that states follow the
discounted occupancy d = (1 − γ)(I − γPᵀ)⁻¹ρ. The s' in δ is never the restarted one. After an
episode ends the chain idles, with δ = 0, until it restarts; restarting at once would rescale
the mean of H by a factor that depends on θ.

The paper prints H with the opposite sign, and G without e_s.
"""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.special import log_softmax

from tts_jax._arguments import fraction, magnitude
from tts_jax._precision import exact
from tts_jax._series import polynomial
from tts_jax.problems import markov
from tts_jax.problems.mdp import planning
from tts_jax.problems.mdp.actor_critic import NEVER, ActorCritic, Step, mean_score
from tts_jax.problems.mdp.dynamics import Discounted
from tts_jax.problems.mdp.model import FiniteMDP
from tts_jax.problems.sparse import Sparse


class RegularizedMDP(ActorCritic):
    """A discounted MDP whose policy earns `temperature` for each nat of entropy.

    It starts from the uniform policy and V = 0. The metrics are `gap`, J* − J(θ); `grad_norm_sq`,
    ‖∇J(θ)‖²; and `critic_error`, ‖V − V_θ‖² over the states that can be reached.

    >>> bandit = FiniteMDP(np.ones((1, 2, 1)), [[0, np.log(3)]])
    >>> RegularizedMDP(bandit, discount=0.5, temperature=1).optimal_policy.round(9)
    array([[0.25, 0.75]])
    """

    discount: np.ndarray
    temperature: np.ndarray
    _optimal_logits: np.ndarray = eqx.field(repr=False)
    _reachable: np.ndarray = eqx.field(repr=False)
    _inputs: ClassVar = ("mdp", "discount", "temperature")
    structure: ClassVar = "PL"

    def __init__(self, mdp: FiniteMDP, discount: ArrayLike, temperature: ArrayLike):
        self._read_mdp(mdp)
        self.discount = fraction("discount", discount)
        self.temperature = magnitude("temperature", temperature, allow_zero=False)
        means = mdp.means()
        values, Q = planning.discounted(means, float(self.discount), float(self.temperature))
        self._dynamics = Discounted(means)
        self._optimal_value = np.array(mdp.initial @ values)
        self._optimal_logits = np.maximum(log_softmax(Q / self.temperature, axis=1), NEVER)
        chain = self.discount * means.chain(means.uniform_policy())
        self._reachable = markov.reachable(chain, mdp.initial)
        self._seal()

    # The oracles.

    def init(self, key: Array) -> tuple[Array, Array, Step]:
        theta, uniforms = jnp.zeros(self._optimal_logits.shape), jax.random.uniform(key, (5,))
        x = self._act(uniforms[:3], self.mdp.draw_initial(uniforms[3:]), theta)
        absorbed = jnp.array(False) if self.mdp.episodic else None
        return theta, jnp.zeros(len(theta)), x._replace(absorbed=absorbed)

    def sample(self, key: Array, x: Step, theta: Array) -> Step:
        uniforms = jax.random.uniform(key, (5,))
        # Past the discount, where the chain restarts, the last number is a fresh uniform again.
        spare = (uniforms[4] - self.discount) * (1 / (1 - self.discount))
        goes_on, restart = spare < 0, jnp.stack([jnp.maximum(spare, 0), uniforms[3]])
        state = jnp.where(goes_on, x.next_state, self.mdp.draw_initial(restart))
        absorbed = goes_on & (x.absorbed | x.terminated) if self.mdp.episodic else None
        return self._act(uniforms[:3], state, theta)._replace(absorbed=absorbed)

    def gradient(self, theta: Array, omega: Array, x: Step) -> Sparse:
        delta = self._temporal_difference(theta, omega, x)
        return self._tabular_gradient(theta, delta * (1 / (1 - self.discount)), x)

    def residual(self, theta: Array, omega: Array, x: Step) -> Sparse:
        return Sparse(x.state, -self._temporal_difference(theta, omega, x))

    def _temporal_difference(self, theta: Array, omega: Array, x: Step) -> Array:
        values, (log_chance, _) = jnp.asarray(omega), self._choice(self._logits(theta, x.state), x)
        ahead = jnp.where(x.terminated, 0, self.discount * values[x.next_state])
        delta = x.reward - self.temperature * log_chance + ahead - values[x.state]
        return delta if x.absorbed is None else jnp.where(x.absorbed, 0, delta)

    # The exact answers.

    @property
    def optimal_policy(self) -> np.ndarray:
        """The soft optimum π*, over (state, action). Its logarithm is an optimal θ."""
        return np.exp(self._optimal_logits)

    @property
    def minimiser(self) -> np.ndarray:
        """One optimal θ: the logits of π*, with a mean of 0 over each state's available actions."""
        logits = np.ma.masked_array(self._optimal_logits, ~self.mdp.available)
        return (logits - logits.mean(axis=1, keepdims=True)).filled(0)

    @exact
    def value(self, theta: Array) -> Array:
        """Return J(θ)."""
        return self._dynamics.initial @ self._evaluate(theta)[0]

    @exact
    def gap(self, theta: Array) -> Array:
        """Return J* − J(θ) as a sum of terms that are none of them negative."""
        return self._gap(theta, self._evaluate(theta)[1])

    @exact
    def exact_critic(self, theta: Array) -> Array:
        """Return V_θ, at which the mean of G is zero."""
        return self._evaluate(theta)[0]

    @exact
    def exact_gradient(self, theta: Array) -> Array:
        """Return ∇f(θ), which is −∇J(θ)."""
        return self._mean_gradient(theta, *self._evaluate(theta))

    @exact
    def mean_gradient(self, theta: Array, omega: Array) -> Array:
        """Return h, the mean of H in the steady state of the policy."""
        return self._mean_gradient(theta, jnp.asarray(omega), self._evaluate(theta)[1])

    @exact
    def mean_residual(self, theta: Array, omega: Array) -> Array:
        """Return g, the mean of G in the steady state of the policy."""
        errors = self.probabilities(theta) * self._mean_errors(theta, jnp.asarray(omega))
        return -(1 - self.discount) * self._evaluate(theta)[1] * errors.sum(axis=1)

    @exact
    def metrics(self, theta: Array, omega: Array) -> dict[str, Array]:
        values, visits = self._evaluate(theta)
        return {
            "gap": self._gap(theta, visits),
            "grad_norm_sq": jnp.sum(self._mean_gradient(theta, values, visits) ** 2),
            "critic_error": jnp.sum(
                jnp.where(self._reachable, jnp.asarray(omega) - values, 0) ** 2
            ),
        }

    def _evaluate(self, theta: Array) -> tuple[Array, Array]:
        """Return V_θ, and the discounted number of visits to each state, d / (1 − γ)."""
        log_policy = self._log_policy(theta)
        policy = jnp.exp(log_policy)
        reward = jnp.sum(policy * (self._dynamics.reward - self.temperature * log_policy), axis=1)
        return self._dynamics.evaluate(policy, reward, self.discount)

    def _mean_errors(self, theta: Array, values: Array) -> Array:
        reward = self._dynamics.reward - self.temperature * self._log_policy(theta)
        return reward + self.discount * self._dynamics.ahead(values) - values[:, None]

    def _mean_gradient(self, theta: Array, values: Array, visits: Array) -> Array:
        return mean_score(visits, self.probabilities(theta), self._mean_errors(theta, values))

    def _gap(self, theta: Array, visits: Array) -> Array:
        """τ Σ visits(s) KL(π ‖ π*), with each term written as π*(x eˣ − eˣ + 1), x = log(π/π*)."""
        log_policy, best = self._log_policy(theta), jnp.exp(self._optimal_logits)
        x = log_policy - self._optimal_logits
        small = jnp.abs(x) < 0.01
        near = jnp.where(small, x, 0)
        series = best * near**2 * polynomial(near, [1 / 2, 1 / 3, 1 / 8, 1 / 30, 1 / 144, 1 / 840])
        terms = jnp.where(small, series, jnp.exp(log_policy) * (x - 1) + best)
        return self.temperature * jnp.maximum(visits, 0) @ terms.sum(axis=1)
