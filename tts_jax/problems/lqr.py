"""The linear-quadratic regulator, learnt by an online actor-critic (Zeng et al., Algorithm 2).

The system is x' = Ax + Bu + w with w ~ N(0, Ψ), under the control u = −Kx + σε. With z = (x, u)
and C = blkdiag(Q, R) a step costs c = zᵀCz, and J(K) is the long-run mean cost.

θ is the gain K. ω = (Ĵ, Ω) estimates J(K) and the action-value matrix Ω_K. A sample is a pair
(z, z') of consecutive steps. With the blocks of Ω numbered 1 for x and 2 for u,

    δ = c − Ĵ + z'ᵀΩz' − zᵀΩz        G = (Ĵ − c, −δ zzᵀ)        H = Ω₂₂K − Ω₂₁.

The paper's equation (76) omits z'ᵀΩz' from δ, which sends K to 0 whatever A and B are.

The exact answers use L = A − BK, Ψ_σ = Ψ + σ²BBᵀ, the state covariance Σ = Ψ_σ + LΣLᵀ, the
cost matrix P = Q + KᵀRK + LᵀPL, and Z = Cov z.
"""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag
from jax.typing import ArrayLike

from tts_jax import random
from tts_jax._arguments import is_definite, magnitude, one_of, symmetric_matrix
from tts_jax._precision import exact
from tts_jax.problems import linear_system
from tts_jax.problems.base import Sealed, TwoTimeScaleProblem
from tts_jax.problems.lyapunov import is_stable, solve_lyapunov, solve_lyapunov_on_host

Transition = tuple[Array, Array]


class Critic(NamedTuple):
    """ω: the estimates Ĵ and Ω and, for the whitened critic alone, the estimate of Z⁻¹."""

    average_cost: Array
    q_matrix: Array
    whitener: Array | None = None


class LQR(Sealed, TwoTimeScaleProblem):
    """Average-cost LQR, as `LQR(A, B, Q, R)` or `LQR(system, Q, R)`.

    `system` is a discrete state-space system of python-control or SciPy. `noise_cov` is Ψ and
    `exploration` is σ. For `Q`, `R` and `noise_cov` a number means that multiple of I.
    `initial_gain` must stabilise the system; it is zero by default.

    `critic` sets how Ω moves along δ zzᵀ:

    - "plain": by β, the paper's step. One large z can throw it far off.
    - "implicit": by β / (1 + β‖z‖⁴), which never overshoots.
    - "whitened": the implicit step in coordinates where z has unit covariance, so that the same
      β works in any units. α has units whatever the critic: it scales as 1/‖Ω₂₂‖.

    The metrics are `gap`, J(K) − J*; `error`, ‖K − K*‖²; and `critic_error`,
    (Ĵ − J(K))² + ‖Ω − Ω_K‖².

    >>> lqr = LQR(A=0.5, B=1, Q=1, R=1)
    >>> print(f"{lqr.optimum[0, 0]:.4f} {lqr.optimal_value:.4f} {lqr.value([[2.0]])}")
    0.2656 3.2656 inf
    """

    A: np.ndarray
    B: np.ndarray
    Q: np.ndarray
    R: np.ndarray
    noise_cov: np.ndarray
    exploration: np.ndarray
    initial_gain: np.ndarray
    critic: str = eqx.field(static=True)
    optimum: np.ndarray = eqx.field(repr=False)
    _optimal_cost_matrix: np.ndarray = eqx.field(repr=False)
    _drift: np.ndarray = eqx.field(repr=False)  # (A B)ᵀ, as a row times a matrix is the faster
    _costs: tuple[np.ndarray, np.ndarray] = eqx.field(repr=False)  # Q and R, `_compact`
    _noise_root: np.ndarray = eqx.field(repr=False)  # likewise
    _initial_root: np.ndarray = eqx.field(repr=False)
    _initial_whitener: np.ndarray = eqx.field(repr=False)
    _inputs: ClassVar = ("A", "B", "Q", "R", "noise_cov", "exploration", "initial_gain")
    structure: ClassVar = "PL"
    natural_gradient: ClassVar = True

    def __init__(
        self,
        A: Any,
        B: Any = None,
        Q: Any = None,
        R: Any = None,
        noise_cov: Any = 1.0,
        exploration: ArrayLike = 1.0,
        initial_gain: Any = None,
        critic: str = "whitened",
    ):
        if linear_system.is_system(A):
            costs = [cost for cost in (B, Q, R) if cost is not None]
            if len(costs) != 2:
                raise TypeError("a system needs just Q and R after it: LQR(system, Q, R)")
            (A, B), (Q, R) = linear_system.system_matrices(A), costs
        self.A, self.B = A, B = linear_system.dynamics(A, B)
        states, inputs = B.shape
        self.Q = symmetric_matrix("Q", Q, states, "like A", definite=False)
        self.R = symmetric_matrix("R", R, inputs, "one row for each column of B", definite=True)
        self.noise_cov = symmetric_matrix("noise_cov", noise_cov, states, "like A", definite=False)
        self.exploration = magnitude("exploration", exploration, allow_zero=False)
        self.critic = one_of("critic", critic, ["whitened", "implicit", "plain"])
        self.optimum, self._optimal_cost_matrix = linear_system.solve_riccati(A, B, self.Q, self.R)
        self.initial_gain = K = linear_system.stabilising_gain(initial_gain, A, B)

        covariance = solve_lyapunov_on_host(A - B @ K, self._total_noise())
        if not is_definite(covariance):
            raise ValueError(
                "noise_cov and the inputs leave a direction of the state unexcited, so its gain "
                "cannot be learnt; make noise_cov positive definite"
            )
        self._drift = np.hstack([A, B]).T
        self._costs = _compact(self.Q), _compact(self.R)
        self._noise_root, self._initial_root = _compact(_root(self.noise_cov)), _root(covariance)
        feedback = np.hstack([K, np.eye(inputs)]) / self.exploration
        self._initial_whitener = feedback.T @ feedback
        self._initial_whitener[:states, :states] += np.linalg.inv(covariance)
        self._seal()

    # The oracles.

    def init(self, key: Array) -> tuple[Array, Critic, Transition]:
        """Start from Ĵ = 0 and Ω = C, with the system in the steady state of the initial gain."""
        gain, states = jnp.asarray(self.initial_gain), len(self.A)
        first, second = random.normal(key, (2, sum(self.B.shape)))
        z = self._act(gain, self._initial_root @ first[:states], first[states:])
        whitener = jnp.asarray(self._initial_whitener) if self.critic == "whitened" else None
        omega = Critic(jnp.zeros(()), block_diag(self.Q, self.R), whitener)
        return gain, omega, (z, self._move(gain, z, second))

    def sample(self, key: Array, x: Transition, theta: Array) -> Transition:
        _, z = x
        return z, self._move(theta, z, random.normal(key, z.shape))

    def gradient(self, theta: Array, omega: Critic, x: Transition | None = None) -> Array:
        states = len(self.A)
        return omega.q_matrix[states:, states:] @ theta - omega.q_matrix[states:, :states]

    def residual(self, theta: Array, omega: Critic, x: Transition) -> Critic:
        """Return the paper's G, whatever the critic: the safeguards only rescale its step."""
        z, W = x[0], omega.whitener
        cost, delta = self._temporal_difference(omega, x)
        whitening = None if W is None else jnp.outer(W @ z, W @ z) - W
        return Critic(omega.average_cost - cost, -jnp.outer(delta * z, z), whitening)

    def update_omega(self, theta: Array, omega: Critic, x: Transition, beta: Any) -> Critic:
        z, W = x[0], omega.whitener
        cost, delta = self._temporal_difference(omega, x)
        v = z if W is None else W @ z
        length = z @ v

        def damped(curvature: Any) -> Any:
            return beta if self.critic == "plain" else beta / (1 + beta * curvature)

        if W is not None:
            # Sherman-Morrison for Ẑ ← (Ẑ + β zzᵀ)/(1 + β), which is definite for every β. With v
            # in place of zᵀW, the asymmetry that rounding leaves would grow by 1 + β at every step.
            W = (1 + beta) * (W - jnp.outer(damped(length) * v, z @ W))
        return Critic(
            omega.average_cost + damped(1) * (cost - omega.average_cost),
            omega.q_matrix + jnp.outer(damped(length**2) * delta * v, v),
            W,
        )

    def _temporal_difference(self, omega: Critic, x: Transition) -> tuple[Array, Array]:
        """Return the cost c and the error δ."""
        z, following = x
        state, control, (Q, R) = z[: len(self.A)], z[len(self.A) :], self._costs
        cost = _times(state, Q) @ state + _times(control, R) @ control
        change = (following - z) @ omega.q_matrix @ (following + z)  # Ω is symmetric
        return cost, cost - omega.average_cost + change

    def _move(self, gain: Array, z: Array, noise: Array) -> Array:
        states = len(self.A)
        state = z @ self._drift + _times(noise[:states], self._noise_root)
        return self._act(gain, state, noise[states:])

    def _act(self, gain: Array, state: Array, noise: Array) -> Array:
        return jnp.concatenate([state, self.exploration * noise - gain @ state])

    # The exact answers. For an unstable gain they are inf.

    @property
    def optimal_value(self) -> float:
        """J*."""
        return float(self._mean_cost(self._optimal_cost_matrix))

    @exact
    def in_domain(self, theta: Array) -> Array:
        """Tell whether the gain stabilises the system."""
        return is_stable(self._closed_loop(theta))

    @exact
    def value(self, theta: Array) -> Array:
        """Return J(K)."""
        return self._if_stable(theta, self._mean_cost(self._cost_matrix(theta)))

    def objective(self, theta: Array) -> Array:
        """Return f(θ), which is J(K)."""
        return self.value(theta)

    @exact
    def gap(self, theta: Array) -> Array:
        """Return J(K) − J* as tr(Dᵀ Ω*₂₂ D Σ) with D = K − K*, in which nothing cancels."""
        D = self._gain(theta) - self.optimum
        curvature = self.R + self.B.T @ self._optimal_cost_matrix @ self.B
        return self._if_stable(theta, jnp.sum((curvature @ D) * (D @ self._covariance(theta))))

    @exact
    def exact_gradient(self, theta: Array) -> Array:
        """Return ∇J(K) = 2HΣ, with H taken at the exact critic."""
        H = self.gradient(self._gain(theta), self._critic(theta))
        return self._if_stable(theta, 2 * H @ self._covariance(theta))

    @exact
    def exact_critic(self, theta: Array) -> Critic:
        """Return ω*(K), at which the mean of G is zero."""
        omega = self._critic(theta)
        if self.critic == "whitened":
            omega = omega._replace(whitener=jnp.linalg.inv(self._pair_covariance(theta)))
        return self._if_stable(theta, omega)

    @exact
    def mean_residual(self, theta: Array, omega: Critic) -> Critic:
        """Return g, the mean of G in the steady state of the gain."""
        Z, (_, Omega, W) = self._pair_covariance(theta), Critic(*omega)
        T = self._lift(theta) @ jnp.hstack([self.A, self.B])
        bellman = Omega - T.T @ Omega @ T - block_diag(self.Q, self.R)
        excess = omega.average_cost - self.value(theta)
        whitening = None if W is None else W @ Z @ W - W
        return self._if_stable(theta, Critic(excess, 2 * Z @ bellman @ Z + excess * Z, whitening))

    def mean_gradient(self, theta: Array, omega: Critic) -> Array:
        """Return h, which is H, as that reads no sample."""
        return self.gradient(theta, omega)

    @exact
    def mean_critic_step(self, theta: Array, omega: Critic) -> Critic:
        """Return g as the critic follows it for a small β: whitened, if the critic is."""
        (cost, matrix, whitening), W = self.mean_residual(theta, omega), Critic(*omega).whitener
        if W is None or whitening is None:
            return Critic(cost, _mirror(matrix))
        return Critic(cost, _mirror(W @ matrix @ W), _mirror(whitening))

    @exact
    def metrics(self, theta: Array, omega: Critic) -> dict[str, Array]:
        cost, q_matrix, _ = self._critic(theta)
        critic_error = (omega.average_cost - cost) ** 2 + jnp.sum((omega.q_matrix - q_matrix) ** 2)
        return {
            "gap": self.gap(theta),
            "error": jnp.sum((self._gain(theta) - self.optimum) ** 2),
            "critic_error": self._if_stable(theta, critic_error),
        }

    def _gain(self, theta: Any) -> Array:
        gain, shape = jnp.asarray(theta, float), self.optimum.shape
        if jnp.atleast_2d(gain).shape != shape:
            raise ValueError(f"theta has shape {gain.shape}; a gain is {shape}, inputs by states")
        return gain.reshape(shape)

    def _if_stable(self, theta: Array, answer: Any) -> Any:
        stable = self.in_domain(theta)
        return jax.tree.map(lambda x: jnp.where(stable, x, jnp.inf), answer)

    def _closed_loop(self, theta: Array) -> Array:
        return self.A - self.B @ self._gain(theta)

    def _lift(self, theta: Array) -> Array:
        """Return the map from x to the mean of z."""
        return jnp.vstack([jnp.eye(len(self.A)), -self._gain(theta)])

    def _total_noise(self) -> Any:
        return self.noise_cov + self.exploration**2 * self.B @ self.B.T

    def _mean_cost(self, P: Any) -> Any:
        return (P * self._total_noise()).sum() + self.exploration**2 * self.R.trace()

    def _covariance(self, theta: Array) -> Array:
        return solve_lyapunov(self._closed_loop(theta), self._total_noise())

    def _pair_covariance(self, theta: Array) -> Array:
        lift, inputs = self._lift(theta), len(self.R)
        exploring = block_diag(jnp.zeros_like(self.A), self.exploration**2 * jnp.eye(inputs))
        return lift @ self._covariance(theta) @ lift.T + exploring

    def _cost_matrix(self, theta: Array) -> Array:
        K = self._gain(theta)
        return solve_lyapunov(self._closed_loop(K).T, self.Q + K.T @ self.R @ K)

    def _critic(self, theta: Array) -> Critic:
        P, system = self._cost_matrix(theta), jnp.hstack([self.A, self.B])
        return Critic(self._mean_cost(P), block_diag(self.Q, self.R) + system.T @ P @ system)


def _mirror(matrix: Array) -> Array:
    """Copy the lower triangle onto the upper."""
    return jnp.where(jnp.tri(len(matrix), dtype=bool), matrix, matrix.T)


def _compact(matrix: np.ndarray) -> np.ndarray:
    """Return a diagonal matrix as a vector, and any other as it is."""
    diagonal = matrix.diagonal().copy()
    return diagonal if np.array_equal(matrix, np.diag(diagonal)) else matrix


def _times(row: Array, compact: np.ndarray) -> Array:
    return row * compact if compact.ndim == 1 else row @ compact


def _root(covariance: np.ndarray) -> np.ndarray:
    """Return the symmetric square root. It is unique, so a seed's draws mean the same anywhere."""
    values, vectors = np.linalg.eigh(covariance)
    return (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
