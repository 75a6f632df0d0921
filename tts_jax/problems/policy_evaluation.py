"""Linear TD methods (Zeng et al., section 3.4; Lakshminarayanan and Szepesvári, Table 1).

A value is estimated as φᵀθ. With δ = r + γφ'ᵀθ − φᵀθ, φ' = 0 at the end of an episode, and the
trace z = ρ(γλ z + φ), which is ρφ for λ = 0, a step moves θ and the auxiliary w along

    td      δz
    gtd     (φ − γφ') zᵀw              δz − w
    gtd2    (φ − γφ') zᵀw              δz − φ φᵀw
    tdc     δz − γ(1 − λ) φ' zᵀw       δz − φ φᵀw
    tdrc    as tdc                     δz − φ φᵀw − w

`TwoTimeScaleSGD` takes the negatives of the two as H and G. `LSA` moves the stacked (θ, w) along
both at once, the second times η. `td_solution` defines A, b, C and the MSPBE.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from tts_jax._arguments import check_instance, fraction, magnitude, one_of, real_array, shaped
from tts_jax._precision import exact
from tts_jax.problems import features as feature_tools
from tts_jax.problems import frames, markov
from tts_jax.problems.base import Cost, LinearProblem, Sealed, TwoTimeScaleProblem
from tts_jax.problems.experience import ENDED, Experience, Transition, read_policies
from tts_jax.problems.mdp.model import FiniteMDP
from tts_jax.problems.mdp.planning import Means
from tts_jax.problems.rows import Rows
from tts_jax.problems.sparse import Sparse, dense_like, is_sparse
from tts_jax.problems.td_solution import TDSolution

METHODS = ("td", "gtd", "gtd2", "tdc", "tdrc")


class _Log(NamedTuple):
    """What `from_transitions` passes in place of an MDP."""

    next_features: Any
    rewards: Any
    ratios: Any
    terminated: Any


class PolicyEvaluation(Sealed, TwoTimeScaleProblem, LinearProblem):
    """Estimate the value of the `target` policy from the transitions of the `behavior` policy.

    Args:
        features: a dense or SciPy sparse matrix with a row for each state, or None for tabular
            ones. Its columns need not be independent.
        discount: γ. It may be 1 if every episode ends.
        target, behavior: probabilities over (state, action) or over actions alone, or an integer
            action for each state. One that is missing is the other; if both are, they are uniform.
        method: "td", "gtd", "gtd2", "tdc" or "tdrc". Without a trace, "td" is TD(0).
        sampling: "markov" follows a trajectory from the MDP's initial distribution, episode after
            episode. "iid" draws each transition from that trajectory's steady state.
        trace_decay: λ.
        ratio: η, the step of w over that of θ, under `LSA`.
        initial: θ₀, which is zero by default. w starts at zero.

    The metrics are `error`, the squared distance to the nearest TD fixed point; `mspbe`; and
    `value_error`, the mean square of φᵀθ − v in the steady state.

    >>> chain = FiniteMDP([[0, 1], [0, 1]], rewards=[2, 0], initial=0, terminal=[1])
    >>> PolicyEvaluation(chain, features=[4, 0], discount=1).optimum
    array([0.5])
    """

    mdp: FiniteMDP | None
    features: Rows
    discount: np.ndarray
    target: np.ndarray | None
    behavior: np.ndarray | None
    method: str = eqx.field(static=True)
    sampling: str = eqx.field(static=True)
    trace_decay: np.ndarray | None  # None for 0, which keeps no trace
    ratio: np.ndarray
    initial: np.ndarray
    experience: Experience = eqx.field(repr=False)
    solution: TDSolution = eqx.field(repr=False)
    _inputs: ClassVar = ("mdp", "features", "discount", "target", "behavior", "trace_decay")
    structure: ClassVar = "strongly convex"

    def __init__(
        self,
        mdp: FiniteMDP,
        features: Any,
        discount: ArrayLike,
        target: Any = None,
        behavior: Any = None,
        method: str = "tdc",
        sampling: str = "markov",
        trace_decay: ArrayLike = 0,
        ratio: ArrayLike = 1,
        initial: Any = None,
    ):
        self.discount = fraction("discount", discount, allow_one=True)
        self.method = one_of("method", method, METHODS)
        self.sampling = one_of("sampling", sampling, ["markov", "iid"])
        self.ratio = magnitude("ratio", ratio, allow_zero=False)
        decay = fraction("trace_decay", trace_decay, allow_one=True)
        self.trace_decay = decay if decay else None
        if decay and sampling == "iid":
            raise ValueError(f"trace_decay is {decay:g}, and a trace needs sampling='markov'")
        if isinstance(mdp, _Log):
            self._read_log(mdp, features)
        else:
            self._read_model(mdp, features, target, behavior, float(decay))
        mspbe, rewards = self.solution.errors["mspbe"], self.experience.table[:, 2]
        if self.method == "td" and mspbe.floor > 1e-16 * np.max(rewards**2):
            raise ValueError(
                "the mean matrix A is singular and Aθ = b has no solution, so method 'td' has no "
                "fixed point; use a smaller discount, other features, or method='tdc'"
            )
        start, shape = real_array("initial", 0 if initial is None else initial), self.optimum.shape
        self.initial = (
            shaped("initial", start, shape, "like θ") if start.ndim else np.full(shape, start)
        )
        self._seal()

    @classmethod
    def from_transitions(
        cls,
        features: Any,
        next_features: Any,
        rewards: Any,
        ratios: Any = None,
        *,
        discount: ArrayLike,
        terminated: Any = None,
        method: str = "tdc",
        ratio: ArrayLike = 1,
        initial: Any = None,
    ) -> Self:
        """Learn from a log, with a row for each transition, drawn uniformly with replacement.

        `ratios` holds ρ, which is 1 by default. Flag the last transition of an episode in
        `terminated`, or zero its `next_features`. `optimum` is the LSTD solution, and there is no
        `value_error`.

        >>> PolicyEvaluation.from_transitions([1, 1], [1, 0], [1, 2], discount=1).optimum.round(9)
        array([3.])
        """
        log: Any = _Log(next_features, rewards, ratios, terminated)
        return cls(log, features, discount, None, None, method, "iid", 0, ratio, initial)

    def _read_model(
        self, mdp: Any, features: Any, target: Any, behavior: Any, decay: float
    ) -> None:
        check_instance("mdp", mdp, FiniteMDP, "tts.FiniteMDP(transitions, rewards)")
        self.mdp, self.features = mdp, feature_tools.read(features, mdp.num_states)
        self.target, self.behavior = policies = read_policies(mdp, target, behavior)
        means, discount = mdp.means(), float(self.discount)
        law = _steady_state(means, *policies, discount)
        self.experience = Experience.from_mdp(
            mdp, *policies, law if self.sampling == "iid" else None
        )
        self.solution = TDSolution.from_model(
            means, law, self.target, self.features, discount, decay
        )

    def _read_log(self, log: _Log, features: Any) -> None:
        now = Rows.read("features", frames.numbers("features", features)).matrix()
        then: Any = Rows.read("next_features", frames.numbers("next_features", log.next_features))
        then, count = then.matrix(), now.shape[0]
        if then.shape != now.shape:
            raise ValueError(f"next_features has shape {then.shape}; features has {now.shape}")

        def column(name: str, value: Any) -> np.ndarray:
            return shaped(
                name, frames.numbers(name, value), (count,), "one for each row of features"
            )

        rewards = column("rewards", log.rewards)
        ratios = np.ones(count) if log.ratios is None else column("ratios", log.ratios)
        ended = np.zeros(count) if log.terminated is None else column("terminated", log.terminated)
        # `next_features` is often the same frame a row later, with another index.
        frames.check_aligned(
            features=features, rewards=log.rewards, ratios=log.ratios, terminated=log.terminated
        )
        frames.check_same_order(features=features, next_features=log.next_features)
        for i in np.flatnonzero(ratios < 0)[:1]:
            raise ValueError(f"ratios[{i}] is {ratios[i]:g}; a ratio of chances is not negative")
        for i in np.flatnonzero((ended != 0) & (ended != 1))[:1]:
            raise ValueError(f"terminated[{i}] is {ended[i]:g}; it must be True or False")
        then = scipy.sparse.diags_array(1 - ended) @ then
        sparse = any(map(scipy.sparse.issparse, (now, then)))
        both = scipy.sparse.vstack([*map(scipy.sparse.csr_array, (now, then))]) if sparse else None
        self.features = Rows.read("features", both if sparse else np.vstack([now, then]))
        self.mdp = self.target = self.behavior = None
        table = np.stack([np.arange(count), count + np.arange(count), rewards, ratios], axis=1)
        self.experience = Experience(table, np.full(count, 1 / count))
        self.solution = TDSolution.from_log(now, float(self.discount) * then, rewards, ratios)

    # The samples and the updates, which serve both kinds of algorithm.

    def is_derived(self, field: dataclasses.Field[Any]) -> bool:
        logged = self.mdp is None and field.name == "experience"
        return super().is_derived(field) and not logged

    def cost(self) -> Cost:
        metrics = sum(error.nanoseconds() for error in self.solution.errors.values())
        row = self.features.longest if self.trace_decay is None else self.features.shape[1]
        return Cost(metrics, 8 + 0.3 * row)

    def init_sample(self, key: Array) -> Transition:
        trace = None if self.trace_decay is None else jnp.zeros(self.features.shape[1])
        return self.experience.before_first(key)._replace(trace=trace)

    def next_sample(self, key: Array, x: Transition) -> Transition:
        new = self.experience.after(key, x)
        if x.trace is None:
            return new
        kept = self._discount_after(x) * self.trace_decay * x.trace
        return new._replace(trace=new.ratio * (kept + self.features[new.state]))

    def _discount_after(self, x: Transition) -> Any:
        episodic = self.experience.episodic
        return jnp.where(x.next_state == ENDED, 0, self.discount) if episodic else self.discount

    def _directions(self, theta: Array, w: Any, x: Transition) -> tuple[Any, Any]:
        """Return the directions of θ and of w. For "td", w and its direction are None."""
        now, then = self.features[x.state], self.features[x.next_state]
        # The trace is weight · z. Numbers are multiplied before vectors are.
        weight, z = (x.ratio, now) if x.trace is None else (1, x.trace)
        discount = self._discount_after(x)
        fall = now - discount * then
        error = weight * (x.reward - fall @ theta)
        if self.method == "td":
            return error * z, None
        guess = weight * (z @ w)
        if self.method == "gtd":
            of_w = error * z - w
        else:
            of_w = (error - now @ w) * now if x.trace is None else error * z - (now @ w) * now
        if self.method in ("gtd", "gtd2"):
            return guess * fall, of_w
        correction = discount * guess * (1 if self.trace_decay is None else 1 - self.trace_decay)
        return error * z - correction * then, of_w - w if self.method == "tdrc" else of_w

    # As a linear problem.

    def default_start(self) -> np.ndarray:
        return self.initial

    def extend(self, theta: Array) -> Array:
        return theta if self.method == "td" else jnp.concatenate([theta, jnp.zeros_like(theta)])

    def restrict(self, extended: Array) -> Array:
        return extended[: self.features.shape[1]]

    def direction(self, theta: Array, x: Transition) -> Any:
        size = self.features.shape[1]
        of_theta, of_w = self._directions(theta[:size], theta[size:], x)
        if of_w is None:
            return of_theta
        if is_sparse(of_theta) and is_sparse(of_w):
            first = Sparse(of_theta.index % size, of_theta.values)  # as ENDED counts from the end
            return first + self.ratio * Sparse(of_w.index + size, of_w.values)
        return jnp.concatenate(dense_like([theta[:size]] * 2, [of_theta, self.ratio * of_w]))

    # As a two-time-scale problem.

    def check_two_time_scale(self) -> None:
        if self.method == "td":
            raise ValueError("method 'td' has one time scale; run it with tts.LSA, or use 'tdc'")
        if self.ratio != 1:
            raise ValueError(
                f"ratio is {self.ratio:g}, but is for tts.LSA; here scale beta instead"
            )

    def init(self, key: Array) -> tuple[Array, Array, Transition]:
        theta, (first, second) = jnp.asarray(self.initial), jax.random.split(key)
        return theta, jnp.zeros_like(theta), self.next_sample(second, self.init_sample(first))

    def sample(self, key: Array, x: Transition, theta: Array | None = None) -> Transition:
        return self.next_sample(key, x)

    def gradient(self, theta: Array, omega: Array, x: Transition) -> Any:
        return -self._directions(theta, omega, x)[0]

    def residual(self, theta: Array, omega: Array, x: Transition) -> Any:
        return -self._directions(theta, omega, x)[1]

    # The exact answers.

    @property
    def natural_gradient(self) -> bool:
        """Whether h has the root of ∇f but not its direction, which TDRC's ridge brings about."""
        return self.method == "tdrc"

    @property
    def optimum(self) -> np.ndarray:
        """θ*, the TD fixed point. Where there are many it is the shortest."""
        return self.solution.errors["error"].centre

    def nearest_optimum(self, theta: Array) -> Array:
        return theta - jax.grad(self.solution.errors["error"])(theta) / 2

    @exact
    def metrics(self, theta: Array, omega: Array | None = None) -> dict[str, Array]:
        return {name: error(self._weights(theta)) for name, error in self.solution.errors.items()}

    @exact
    def objective(self, theta: Array) -> Array:
        """Return f(θ): half the MSPBE or, for "gtd", half of ‖b − Aθ‖²."""
        if self.method == "gtd":
            return jnp.sum(self._mean_update(theta) ** 2) / 2
        return self.solution.errors["mspbe"](self._weights(theta)) / 2

    @exact
    def mean_gradient(self, theta: Array, omega: Array) -> Array:
        """Return h, the mean of H in the steady state."""
        w = self._weights(omega)
        (descent,) = jax.linear_transpose(lambda v: self.solution.A @ v, w)(w)
        if self.method in ("gtd", "gtd2"):
            return -descent
        return self.solution.C @ w - descent - self._mean_update(theta)

    @exact
    def mean_residual(self, theta: Array, omega: Array) -> Array:
        """Return g, the mean of G in the steady state."""
        w = self._weights(omega)
        fitted = w if self.method == "gtd" else self.solution.C @ w + (self.method == "tdrc") * w
        return fitted - self._mean_update(theta)

    @exact
    def exact_critic(self, theta: Array) -> Array:
        """Return ω*(θ), the shortest w at which the mean of G is zero."""
        update, ridge = self._mean_update(theta), self.method == "tdrc"
        if self.method == "gtd":
            return update
        if not self.solution.C.is_dense:  # it is diagonal
            diagonal = self.solution.C @ jnp.ones_like(update) + ridge
            return update / jnp.where(diagonal > 0, diagonal, 1)
        C = self.solution.C.values + ridge * jnp.eye(len(update))
        return jnp.linalg.pinv(C, hermitian=True) @ update

    def _mean_update(self, theta: Array) -> Array:
        return self.solution.b - self.solution.A @ self._weights(theta)

    def _weights(self, theta: Any) -> Array:
        weights = jnp.atleast_1d(jnp.asarray(theta, float))
        if weights.shape != self.features.shape[1:]:
            raise ValueError(
                f"theta has shape {weights.shape}; it must be {self.features.shape[1:]}"
            )
        return weights


def _steady_state(
    means: Means, target: np.ndarray, behavior: np.ndarray, discount: float
) -> np.ndarray:
    """Return the behaviour's law of states, if it can tell the target's values."""
    chain, start = means.resetting_chain(behavior)
    visited = markov.reachable(chain, start)[:-1, None]
    for state, action in np.argwhere(visited & (target > 0) & (behavior == 0))[:1]:
        raise ValueError(
            f"target takes action {action} in state {state}, which behavior never does, so no "
            "sample can tell its value; give that action a positive probability in behavior"
        )
    law = markov.stationary_law("mdp, under behavior,", chain, start)[:-1]
    if discount == 1:
        ending = (target * means.ending).sum(axis=1)
        for state in np.flatnonzero((law > 0) & ~markov.reachable(means.chain(target).T, ending))[
            :1
        ]:
            raise ValueError(
                f"discount is 1, but under target no episode ends from state {state}; use a "
                "discount below 1, or list the end states in FiniteMDP(..., terminal=...)"
            )
    markov.check_not_absorbed("mdp, under behavior,", np.flatnonzero(law), means.initial)
    return law / law.sum()
