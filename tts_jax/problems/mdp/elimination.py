"""Sparse elimination of a chain's states, planned once for every policy.

Give each move i → j a weight w_ij, and each state a weight of leaving for good. With D holding each
state's total, and a move from a state to itself left out, the answers are

    values = (D − W)⁻¹ reward        visits = (D − W)⁻ᵀ source.

Removing state k adds w_ik w_kj / D_k to each move i → j around it, and D is summed afresh, as
Grassmann, Taksar and Heyman do. Nothing is subtracted, so the rarest visit keeps its digits however
slowly the chain mixes, and no pivots are needed. So the order depends on the graph alone, and
the host writes the whole solution as a list of operations m[d] += m[a] · m[b] / m[c].
"""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tts_jax.problems.lanes import on_lanes
from tts_jax.problems.layers import add, padded, take

# So many operations, of which none needs another's result, are carried out at once.
WIDTH = 16
LANES = 32
# Up to this many states every move is planned for, so that models of one size compile once.
FULL_STATES = 16


class Elimination(eqx.Module):
    """The plan. Its inputs are some shares, then the leaving, reward and source of each state."""

    loads: np.ndarray  # m[loads[0]] += inputs[loads[1]] · chances
    chances: np.ndarray
    operations: np.ndarray  # over (turn, d a b or c, WIDTH)
    turns: np.ndarray  # how many of them are not padding
    answers: np.ndarray  # the places of the values, and of the visits
    places: int = eqx.field(static=True)

    @classmethod
    def plan(cls, moves: Any, owners: np.ndarray, budget: float) -> Self | None:
        """Plan for a graph, unless that takes more operations than `budget`.

        Row i of the sparse `moves`, times share i, adds to the weights out of state `owners[i]`.
        """
        moves, cells = moves.tocoo(), _Cells(moves.shape[1])
        states, loaded = np.arange(cells.size), cells(owners[moves.row], moves.col)
        edges = cells(states[:, None], states).ravel() if cells.size <= FULL_STATES else loaded
        if (stages := _stages(cells, edges, budget - moves.nnz)) is None:
            return None
        loaded = np.where(owners[moves.row] == moves.col, cells.unused, loaded)
        given = cells(states, cells.exit), cells(states, cells.reward), cells(cells.source, states)
        loaded = np.concatenate([loaded, *given])
        idle = np.array([[cells.unused], [cells.one], [cells.one], [cells.one]])
        table = np.hstack([y for x in stages for y in (x, idle.repeat(-x.shape[1] % WIDTH, 1))])
        used = np.unique(np.concatenate([idle.ravel(), loaded, edges, table[0]]))

        def place(names: Any) -> np.ndarray:
            return np.searchsorted(used, names).astype(np.int32)

        inputs = np.append(moves.row, len(owners) + np.arange(3 * cells.size)).astype(np.int32)
        operations = place(table).reshape(4, -1, WIDTH).swapaxes(0, 1)
        return cls(
            np.stack([place(loaded), inputs]),
            np.append(moves.data, np.ones(3 * cells.size)),
            padded(operations),
            np.array(len(operations)),
            place([cells(states, cells.answer), cells(cells.answer, states)]),
            len(padded(used)),
        )

    @property
    def work(self) -> int:
        """The operations of one solution."""
        return int(self.turns) * WIDTH + len(self.chances)

    def solve(self, shares: Array, leaving: Array, reward: Array, source: Any) -> Array:
        """Return the values and the visits. It has no derivative."""
        inputs = jnp.concatenate([shares, leaving, reward, source])
        return on_lanes(_carry_out, LANES, self, inputs)


def _carry_out(plan: Elimination, inputs: Array) -> Array:
    def turn(i: Array, memory: Array) -> Array:
        d, *operands = plan.operations[i]
        a, b, c = (take(memory, x) for x in operands)
        return add(memory, d, a * (b / c))

    memory = jnp.zeros((plan.places, inputs.shape[1]), inputs.dtype).at[0].set(1)
    memory = add(memory, plan.loads[0], take(inputs, plan.loads[1]) * plan.chances[:, None])
    return take(lax.fori_loop(0, plan.turns, turn, memory), plan.answers)


class _Cells:
    """Names for the entries of a matrix over the states and four more rows and columns.

    The diagonal holds D. The row and the column `answer` hold the visits and the values.
    """

    one, unused = -2, -1

    def __init__(self, size: int):
        self.size, self.span = size, size + 4
        self.exit, self.reward, self.source, self.answer = range(size, self.span)

    def __call__(self, row: Any, column: Any) -> np.ndarray:
        return np.asarray(row, np.int64) * self.span + column


def _stages(cells: _Cells, edges: np.ndarray, budget: float) -> list[np.ndarray] | None:
    """Remove states in rounds, and substitute back. A stage lists (d, a, b, c) in its columns."""
    size, left = cells.size, np.ones(cells.size, bool)
    ties = np.arange(size) * 2654435761 % 2**32 / 2**32  # scattered, so that a path halves
    forward: list[np.ndarray] = []
    backward: list[np.ndarray] = []
    while left.any():
        i, j = np.divmod(np.unique(edges), cells.span)
        i, j = i[i != j], j[i != j]
        costs = (np.bincount(j, minlength=size) + 2) * (np.bincount(i, minlength=size) + 3)
        typical = np.median(costs[left])
        if typical * left.sum() / 3 > budget:  # even a full matrix takes a third of that
            return None
        # The cheap states that are cheaper than their neighbours share no move.
        chosen, rank = left & (costs <= min(typical, 2 * costs[left].min())), costs + ties
        chosen[np.where(rank[i] < rank[j], j, i)] = False
        if (budget := budget - costs[chosen].sum()) < 0:
            return None
        totals, updates, answers = _removal(cells, chosen, i, j)
        forward, backward = [*forward, totals, updates], [answers, *backward]
        left &= ~chosen
        filled = updates[0][np.maximum(*np.divmod(updates[0], cells.span)) < size]
        edges = np.append(cells(i, j)[left[i] & left[j]], filled)
    return forward + backward


def _removal(
    cells: _Cells, chosen: np.ndarray, i: np.ndarray, j: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the operations for some states' totals, the moves around them, and their answers."""

    def listed(*parts: Any) -> np.ndarray:
        return np.stack(np.broadcast_arrays(*parts))

    states = np.flatnonzero(chosen)
    ends = listed(states, cells.exit), listed(states, cells.reward)
    outward = np.hstack([listed(i, j)[:, chosen[i]], *ends])
    k, to = outward[:, np.argsort(outward[0], kind="stable")]
    origin, m = np.hstack([listed(i, j)[:, chosen[j]], listed(cells.source, states)])

    totals = listed(cells(k, k), cells(k, to), cells.one, cells.one)[:, to != cells.reward]
    # Pair each move into a state with each move out of it.
    first, counts = np.searchsorted(k, m), np.bincount(k)[m]
    out = np.arange(counts.sum()) + np.repeat(first - np.cumsum(counts) + counts, counts)
    a, via, b = np.repeat(origin, counts), k[out], to[out]
    updates = listed(cells(a, b), cells(a, via), cells(via, b), cells(via, via))
    updates = updates[:, (a != b) & (np.minimum(a, b) < cells.size)]

    later = np.where(to == cells.reward, cells.one, cells(to, cells.answer))
    values = listed(cells(k, cells.answer), later, cells(k, to), cells(k, k))[:, to != cells.exit]
    earlier = np.where(origin == cells.source, cells.one, cells(cells.answer, origin))
    visits = listed(cells(cells.answer, m), earlier, cells(origin, m), cells(m, m))
    return totals, updates, np.hstack([values, visits])
