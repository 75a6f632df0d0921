"""The transitions that a TD method learns from: those of an MDP under a policy, or a log."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tts_jax._arguments import real_array
from tts_jax.problems import markov
from tts_jax.problems.alias import AliasTable
from tts_jax.problems.mdp.model import FiniteMDP

ENDED = -1  # the next state of a transition that ends its episode


class Transition(NamedTuple):
    """A sample x. `ratio` is ρ, the target's chance of the action over the behaviour's."""

    state: Array
    next_state: Array
    reward: Array
    ratio: Array
    trace: Array | None = None


class Experience(eqx.Module):
    """A table of transitions, drawn independently or along a trajectory.

    On a trajectory a transition starts where the last one led, or from the initial distribution
    if that one ended its episode. Its chance is then proportional to its `weights` entry among the
    transitions of that state. Independent draws follow `weights` over the whole table.
    """

    table: np.ndarray  # rows of (state, next state or ENDED, reward, ratio), in order of state
    weights: np.ndarray
    episodic: bool = eqx.field(static=True)
    _draws: AliasTable
    _beginnings: AliasTable | None  # None for independent draws

    def __init__(self, table: np.ndarray, weights: np.ndarray, initial: np.ndarray | None = None):
        self.table, self.weights = table[weights > 0], weights[weights > 0]
        self.episodic = bool((self.table[:, 1] == ENDED).any())
        if initial is None:
            self._draws, self._beginnings = AliasTable(self.weights), None
        else:
            starts = np.searchsorted(self.table[:, 0], np.arange(len(initial) + 1))
            self._draws, self._beginnings = AliasTable(self.weights, starts), AliasTable(initial)

    @classmethod
    def from_mdp(
        cls, mdp: FiniteMDP, target: np.ndarray, behavior: np.ndarray, law: np.ndarray | None
    ) -> Self:
        """Follow a trajectory, or else draw each state from `law`."""
        probability, next_state, reward, ended = mdp.outcomes.T
        pairs = mdp.pairs
        state, chance = pairs // mdp.num_actions, behavior.ravel()[pairs]
        ratio = target.ravel()[pairs] / np.where(chance > 0, chance, 1)
        table = np.stack([state, np.where(ended, ENDED, next_state), reward, ratio], axis=1)
        if law is None:
            return cls(table, chance * probability, mdp.initial)
        return cls(table, law[state] * chance * probability)

    def before_first(self, key: Array) -> Transition:
        """Return a transition that leads to an initial state."""
        state, zero = jnp.int32(0), jnp.zeros(())
        if self._beginnings is not None:
            state = self._beginnings.draw(jax.random.uniform(key, (2,)))
        return Transition(state, state, zero, zero)

    def after(self, key: Array, x: Transition) -> Transition:
        uniforms, row = jax.random.uniform(key, (4,)), x.next_state
        if self._beginnings is None:
            row = jnp.int32(0)
        elif self.episodic:
            row = jnp.where(row == ENDED, self._beginnings.draw(uniforms[2:]), row)
        state, next_state, reward, ratio = jnp.asarray(self.table)[self._draws.draw(uniforms, row)]
        return Transition(state.astype(jnp.int32), next_state.astype(jnp.int32), reward, ratio)


def read_policies(mdp: FiniteMDP, target: Any, behavior: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the two policies over (state, action). One that is missing is the other."""
    if target is None and behavior is None:
        target = behavior = mdp.available / mdp.available.sum(axis=1, keepdims=True)
    target = (
        _policy("behavior", behavior, mdp) if target is None else _policy("target", target, mdp)
    )
    return target, target if behavior is None else _policy("behavior", behavior, mdp)


def _policy(name: str, value: Any, mdp: FiniteMDP) -> np.ndarray:
    array, shape = real_array(name, value), (mdp.num_states, mdp.num_actions)
    if array.shape == shape[:1] and np.asarray(value).dtype.kind in "iu":
        if shape[0] == shape[1] > 1 and array.sum() == 1:
            raise ValueError(
                f"{name} may be an action for each state or a probability for each action; "
                f"pass a matrix of shape {shape}"
            )
        for state in np.flatnonzero((array < 0) | (array >= shape[1]))[:1]:
            raise ValueError(
                f"{name}[{state}] is {array[state]:g}; the actions are 0 to {shape[1] - 1}"
            )
        array = 1.0 * (array[:, None] == np.arange(shape[1]))
    if array.shape not in (shape, shape[1:]):
        raise ValueError(
            f"{name} has shape {array.shape}; it must be probabilities of shape {shape} or "
            f"{shape[1:]}, or {shape[0]} integer actions"
        )
    policy = np.array(np.broadcast_to(markov.distributions(name, array), shape))
    for state, action in np.argwhere((policy > 0) & ~mdp.available)[:1]:
        raise ValueError(f"{name} takes action {action} in state {state}, where it is unavailable")
    return policy
