"""A finite MDP, kept as the list of what can follow each state and action."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from tts_jax._arguments import fraction, real_array, shaped, whole_number
from tts_jax.problems import markov
from tts_jax.problems.mdp import planning
from tts_jax.problems.mdp.arrays import read_arrays
from tts_jax.problems.mdp.draws import Beginnings, Moves
from tts_jax.problems.mdp.outcomes import Outcomes
from tts_jax.problems.mdp.tables import gymnasium_model, read_table


class FiniteMDP(eqx.Module):
    """A Markov decision process with finitely many states and actions.

    Args:
        transitions: probabilities, dense or SciPy sparse, with the next state on the last axis:
            (states, actions, states), (actions, states, states), a list of the matrices along the
            first axis, or one matrix with a row for each state and action.
        rewards: for each state, for each (state, action) in that order whatever the layout, or
            shaped like `transitions`. A reward of -inf marks an action as unavailable.
        layout: "state-action" or "action-state". It is needed only if the shape fits both.
        initial: the distribution of the first state, or that state. It is uniform by default.
        terminal: states whose entry ends the episode. Their own rows are ignored.

    The end of an episode absorbs, with value 0, where rewards are discounted. Elsewhere the next
    state is drawn from `initial`.

    >>> stay_or_go = FiniteMDP([np.eye(2), [[0, 1], [1, 0]]], [0, 1], layout="action-state")
    >>> stay_or_go.optimal_values(0.9).round(9)
    array([ 9., 10.])
    """

    outcomes: np.ndarray  # rows of (probability, next state, reward, terminated)
    starts: np.ndarray  # the first outcome of each state and action, at state × actions + action
    initial: np.ndarray
    num_states: int = eqx.field(static=True)
    num_actions: int = eqx.field(static=True)
    episodic: bool = eqx.field(static=True)
    _moves: Moves = eqx.field(repr=False)
    _beginnings: Beginnings = eqx.field(repr=False)

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        layout: str | None = None,
        initial: Any = None,
        *,
        terminal: Any = (),
    ):
        listed = transitions
        if not isinstance(listed, Outcomes):
            listed = read_arrays(transitions, rewards, layout)
        self.num_states, self.num_actions = listed.available.shape
        ends = _terminal_states(terminal, self.num_states)
        self.outcomes, self.starts = _checked(_ending_at(ends, listed))
        self.initial = _initial(initial, ends)
        self.episodic = bool(self.outcomes[:, 3].any())
        self._moves = Moves(self.outcomes, self.starts)
        self._beginnings = Beginnings(self.initial)
        for array in (self.outcomes, self.starts, self.initial):
            array.setflags(write=False)

    @classmethod
    def from_outcomes(cls, outcomes: Any, initial: Any = None) -> Self:
        """Read `outcomes[state][action]`, a list of (probability, next state, reward, terminated).

        Either level may be a list or a dict. An action with no outcomes is unavailable.
        """
        return cls(read_table(outcomes), None, initial=initial)

    @classmethod
    def from_gymnasium(cls, env: Any) -> Self:
        """Read a tabular environment of Gymnasium, or its id. A time limit is not part of it.

        >>> round(FiniteMDP.from_gymnasium("FrozenLake-v1").optimal_value(0.99), 6)
        0.542026
        """
        return cls.from_outcomes(*gymnasium_model(env))

    def __repr__(self) -> str:
        sizes = f"{self.num_states:,} states, {self.num_actions:,} actions"
        return f"FiniteMDP({sizes}, {len(self.outcomes):,} outcomes{', episodic' * self.episodic})"

    # Draws, in JAX. Each takes two uniforms.

    def draw_initial(self, uniforms: Array) -> Array:
        return self._beginnings.draw(uniforms)

    def draw(self, uniforms: Array, state: ArrayLike, action: ArrayLike) -> tuple[Array, ...]:
        """Return the next state, the reward, and whether the episode has ended."""
        following, reward = self._moves.draw(uniforms, state * self.num_actions + action)
        if not self.episodic:
            return following, reward, jnp.array(False)
        return jnp.maximum(following, -1 - following), reward, following < 0

    # The model, on the host.

    @property
    def available(self) -> np.ndarray:
        """Which actions each state has, over (state, action)."""
        return np.diff(self.starts).reshape(self.num_states, -1) > 0

    @property
    def pairs(self) -> np.ndarray:
        """The state × actions + action that each outcome belongs to."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def means(self) -> planning.Means:
        """Return the transition probabilities, the mean rewards and the chances of ending."""
        probability, next_state, reward, ended = self.outcomes.T
        shape = len(self.starts) - 1, self.num_states
        parts = probability * (1 - ended), next_state.astype(int), self.starts
        moves = scipy.sparse.csr_array(parts, shape=shape, copy=True)
        moves.sum_duplicates()
        moves.eliminate_zeros()
        reward, ending = (
            np.bincount(self.pairs, probability * x, shape[0]).reshape(self.num_states, -1)
            for x in (reward, ended)
        )
        return planning.Means(moves, reward, ending, self.available, self.initial)

    def optimal_values(self, discount: float) -> np.ndarray:
        """Return the optimal discounted value of each state."""
        return planning.discounted(self.means(), float(fraction("discount", discount)))[0]

    def optimal_value(self, discount: float) -> float:
        """Return the optimal discounted value from the initial distribution."""
        return float(self.initial @ self.optimal_values(discount))


def _terminal_states(terminal: Any, states: int) -> np.ndarray:
    listed = np.atleast_1d(sorted(terminal) if isinstance(terminal, set) else terminal)
    if listed.dtype == bool:
        return shaped("terminal", listed, (states,), "one flag for each state") > 0
    return np.isin(range(states), [whole_number("terminal", s, 0, states - 1) for s in listed])


def _ending_at(ends: np.ndarray, listed: Outcomes) -> Outcomes:
    """Flag each arrival at a terminal state. In one, every action ends again and earns nothing."""
    if not ends.any():
        return listed
    available = listed.available | ends[:, None]
    state, action = np.nonzero(available & ends[:, None])
    ones, kept = np.ones(len(state)), ~ends[listed.state]
    own = state, action, ones, state, 0 * ones, ones > 0
    flagged = listed._replace(terminated=listed.terminated | ends[listed.next_state])
    columns = [np.concatenate([x[kept], y]) for x, y in zip(flagged[:6], own, strict=True)]
    return Outcomes._make([*columns, available, listed.row_name])


def _checked(listed: Outcomes) -> tuple[np.ndarray, np.ndarray]:
    """Return the possible outcomes in order, and where each state and action's begin."""
    available, actions = listed.available.ravel(), listed.available.shape[1]

    def name(pair: Any) -> str:
        return listed.row_name.format(state=pair // actions, action=pair % actions, pair=pair)

    pairs = listed.state.astype(int) * actions + listed.action
    kept = np.flatnonzero(available[pairs] & (listed.probability != 0))
    kept = kept[np.argsort(pairs[kept], kind="stable")]
    pairs, outcomes = pairs[kept], np.stack(listed[2:6], axis=1, dtype=float)[kept]
    for i in np.flatnonzero(outcomes[:, 0] < 0)[:1]:
        raise ValueError(f"{name(pairs[i])} holds {outcomes[i, 0]:g}; no probability is negative")
    sums = np.bincount(pairs, outcomes[:, 0], len(available))
    for pair in np.flatnonzero(available & (np.abs(sums - 1) > markov.SUM_TOLERANCE))[:1]:
        hint = ". Give an unavailable action the reward -inf, and list end states in `terminal`"
        raise ValueError(
            f"{name(pair)} sums to {sums[pair]:.7g}, not 1; each (state, action) row must be a "
            f"distribution{'' if sums[pair] else hint}"
        )
    for i in np.flatnonzero(outcomes[:, 2] == -np.inf)[:1]:
        raise ValueError(
            f"rewards is -inf for only some outcomes of {name(pairs[i])}; "
            "to make the action unavailable, make it -inf for all"
        )
    for state in np.flatnonzero(~listed.available.any(axis=1))[:1]:
        raise ValueError(f"state {state} has no available action; give it one, or make it terminal")
    outcomes[:, 0] /= sums[pairs]
    return outcomes, np.searchsorted(pairs, np.arange(len(available) + 1))


def _initial(initial: Any, ends: np.ndarray) -> np.ndarray:
    states = len(ends)
    if initial is None:
        if ends.all():
            raise ValueError("terminal lists every state; leave one to start from")
        return ~ends / np.sum(~ends)
    if real_array("initial", initial).ndim == 0:
        return 1.0 * (np.arange(states) == whole_number("initial", initial, 0, states - 1))
    reason = "one probability for each state"
    return markov.distributions("initial", shaped("initial", initial, (states,), reason))
