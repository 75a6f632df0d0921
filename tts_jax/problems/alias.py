"""Draws in constant time from many discrete distributions, by Walker's alias method.

A distribution of n outcomes becomes n columns of equal weight. Column i gives outcome i with
probability `threshold`, and otherwise its `alias`. One uniform picks the column and a second
decides within it: reusing the first one's fraction would distort rare outcomes.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


class AliasTable(eqx.Module):
    """Distributions laid end to end: row i has the outcomes `starts[i]` to `starts[i + 1]`.

    There is one row by default. Weights need not sum to 1. A weight of zero is never drawn.

    >>> table = AliasTable(np.array([1.0, 0.0, 0.25, 0.75]), starts=np.array([0, 2, 4]))
    >>> [int(table.draw(jnp.array([0.6, 0.5]), row)) for row in range(2)]
    [0, 3]
    """

    extents: np.ndarray  # each row's first outcome, and its number of outcomes
    columns: np.ndarray  # each column's threshold, and its alias counted from the row's start
    # The length of every row, if they are alike, which spares a look-up.
    _length: np.ndarray | None = eqx.field(repr=False)

    def __init__(self, weights: np.ndarray, starts: np.ndarray | None = None):
        starts = np.array([0, len(weights)]) if starts is None else starts
        self.extents = np.stack([starts[:-1], np.diff(starts)], axis=1).astype(np.int32)
        self.columns = _columns(weights, *self.extents[self.extents[:, 1] > 0].T)
        counts = self.extents[:, 1]
        self._length = np.array(counts[0]) if (counts == counts[0]).all() else None

    def draw(self, uniforms: Array, row: ArrayLike = 0) -> Array:
        """Return the position of an outcome among all the weights, from two uniforms in [0, 1)."""
        if self._length is None:
            start, count = jnp.asarray(self.extents)[row]
        else:
            start, count = jnp.asarray(row, jnp.int32) * self._length, self._length
        column = jnp.minimum((uniforms[0] * count).astype(jnp.int32), count - 1)
        threshold, alias = jnp.asarray(self.columns)[start + column]
        return start + jnp.where(uniforms[1] < threshold, column, alias.astype(jnp.int32))


def _columns(weights: np.ndarray, first: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Fill the columns of all rows at once.

    Lay a row's deficits (of outcomes under 1/n) along a line, and its surpluses along the same
    line. Each deficit is met by the surplus in which it begins. A surplus that is overdrawn so
    leaves a deficit in its own column, which the next surplus meets.
    """
    row, last = np.repeat(np.arange(len(first)), count), first + count - 1

    def running_total(x: np.ndarray) -> np.ndarray:
        # Emptied at each row, so that earlier rows cost no precision.
        restarted = x.copy()
        restarted[first[1:]] -= np.add.reduceat(x, first)[:-1]
        total = np.cumsum(restarted)
        return total - total[first][row] + x[first][row]

    height = weights * (count / np.add.reduceat(weights, first))[row]
    heavy = np.flatnonzero(height >= np.minimum(1, np.maximum.reduceat(height, first))[row])
    deficit_end = running_total(np.maximum(1 - height, 0))
    deficit_start = np.roll(deficit_end, 1)
    deficit_start[first] = 0
    # Complex numbers sort by their real part first, so one search serves every row.
    deficits = row + 1j * deficit_start
    surpluses = (row + 1j * running_total(np.maximum(height - 1, 0)))[heavy]
    last_heavy = np.searchsorted(heavy, last, side="right")[row] - 1

    donor = np.searchsorted(surpluses, deficits, side="right")
    donor[heavy] = np.arange(len(heavy)) + 1
    unmet, end = np.searchsorted(deficits, surpluses), last[row[heavy]]
    drawn = np.where(unmet > end, deficit_end[end], deficit_start[np.minimum(unmet, end)])
    height[heavy] = 1 - (drawn - surpluses.imag)
    return np.stack([height, heavy[np.minimum(donor, last_heavy)] - first[row]], axis=1)
