"""An MDP's draws: those of `AliasTable`, with fewer reads of memory, which are most of a step."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tts_jax.problems.alias import AliasTable


class Moves(eqx.Module):
    """Each column of the alias table holds both of its outcomes, so a draw reads one row.

    A row is the threshold, the two next states, and the two rewards, or one if they never differ.
    The state s of a move that ends an episode is written −1 − s.
    """

    columns: np.ndarray
    extents: np.ndarray | None  # as in `AliasTable`, unless all pairs have as many outcomes
    count: int | None = eqx.field(static=True)

    def __init__(self, outcomes: np.ndarray, starts: np.ndarray):
        chance, following, reward, ended = outcomes.T
        table, counts = AliasTable(chance, starts), np.diff(starts)
        threshold, alias = table.columns.T
        other = np.repeat(starts[:-1], counts) + alias.astype(int)
        following = np.where(ended > 0, -1 - following, following)
        rewards = [reward] if np.array_equal(reward, reward[other]) else [reward, reward[other]]
        self.columns = np.stack([threshold, following, following[other], *rewards], axis=1)
        self.count = int(counts[0]) if np.ptp(counts) == 0 else None
        self.extents = None if self.count else table.extents

    def draw(self, uniforms: Array, pair: ArrayLike) -> tuple[Array, Array]:
        """Return the next state, as it is written, and the reward."""
        count: ArrayLike
        if self.count:
            start, count = pair * self.count, self.count
        else:
            start, count = jnp.asarray(self.extents)[pair]
        row = jnp.asarray(self.columns)[start + _among(uniforms[0], count)]
        own = self.count == 1 or uniforms[1] < row[0]
        return jnp.where(own, row[1], row[2]).astype(jnp.int32), jnp.where(own, row[3], row[-1])


class Beginnings(eqx.Module):
    """The first state. It needs no table if it is certain, or uniform over all states."""

    table: AliasTable | None
    first: np.ndarray
    count: int = eqx.field(static=True)

    def __init__(self, initial: np.ndarray):
        certain = np.count_nonzero(initial) == 1
        self.table = None if certain or np.ptp(initial) == 0 else AliasTable(initial)
        self.first, self.count = (
            np.array(initial.argmax(), np.int32),
            1 if certain else len(initial),
        )

    def draw(self, uniforms: Array) -> Array:
        if self.table is None:
            return jnp.add(self.first, _among(uniforms[0], self.count))
        return self.table.draw(uniforms)


def _among(uniform: Array, count: ArrayLike) -> ArrayLike:
    if isinstance(count, int) and count == 1:  # so that nothing is drawn
        return 0
    return jnp.minimum((uniform * count).astype(jnp.int32), count - 1)
