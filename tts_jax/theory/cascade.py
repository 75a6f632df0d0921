"""Advance a linear recursion whose parts feed only later parts, to many steps at once.

    y_j ← y_j + gain_j(y_j) + Σ_{i<j} feed_ij(y_i)

Squaring the recursion's matrix reaches step t in log₂ t products. Where that matrix is too large,
the steps are taken one by one until the first part stops changing. From then on it is a constant,
and the matrix of the other parts is small enough to square.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tts_jax.theory.limits import MAX_ENTRIES, Budget, seconds
from tts_jax.theory.powers import Block, Power, product
from tts_jax.theory.solvers import LinearMap, matrix_of

# The number of relaxation times after which the first part is expected to have settled.
SETTLING = 30
# Squaring that takes less than this is always chosen, as its rounding errors are the smaller.
QUICK_SECONDS = 0.5

State = list[np.ndarray]
# Given the first part at two times, return its final value if it has settled.
Settled = Callable[[np.ndarray, np.ndarray], np.ndarray | None]


class Part(NamedTuple):
    """`copies` vectors of `size` entries, which share one `gain` and its `cost` for a batch."""

    size: int
    copies: int
    gain: LinearMap
    cost: Callable[[int], float]

    @classmethod
    def constant(cls, length: int) -> "Part":
        """Return a part that only its feeds change."""
        return cls(1, length, np.zeros_like, lambda _: seconds(calls=4))

    @classmethod
    def dense(cls, gain: np.ndarray) -> "Part":
        """Return a part whose gain is a matrix."""

        def cost(count: int) -> float:
            return seconds(2 * count * gain.size, gain.size / 2, calls=5)

        return cls(len(gain), 1, lambda rows: rows @ gain, cost)

    @property
    def length(self) -> int:
        return self.size * self.copies


class Cascade(NamedTuple):
    """A feed is a function or its matrix. `footprint` is the entries that one holds for a row.

    `relaxation` estimates the steps in which the first part's distance from its limit falls by e.
    """

    parts: list[Part]
    feeds: dict[tuple[int, int], LinearMap | np.ndarray]
    footprint: int
    relaxation: Callable[[], float] = lambda: math.inf

    def leading(self) -> "Cascade":
        """Return the first part, which needs no other."""
        return self._replace(parts=self.parts[:1], feeds={})

    def feed(self, i: int, j: int, rows: np.ndarray) -> np.ndarray:
        feed = self.feeds[i, j]
        return feed(rows) if callable(feed) else product(rows, feed)

    def costs(self, counts: np.ndarray, budget: Budget) -> tuple[float, float]:
        """Return the seconds for squaring, and for stepping, which is inf if squaring is quick."""
        most, squaring, each = int(counts.max()), squaring_cost(self.parts, counts), self._each()
        if most == 0 or squaring < min(QUICK_SECONDS, budget.max_seconds):
            return squaring if most else 0, math.inf
        if most > SETTLING and SETTLING * each < min(squaring, budget.max_seconds):
            rest = squaring_cost([Part.constant(1), *self.parts[1:]], counts)
            return squaring, min(most * each, SETTLING * self.relaxation() * each + rest)
        return squaring, most * each

    def plan(self, counts: np.ndarray, budget: Budget) -> int:
        """Return how many steps to take singly before resorting to squaring, or refuse."""
        squaring, stepping = self.costs(counts, budget)
        held = max(len(counts) * max(part.length for part in self.parts), self.footprint)
        budget.require(task_of(counts), min(squaring, stepping), held, "ask for fewer steps, ")
        if squaring < stepping:
            return 0
        return int(min(min(squaring, budget.max_seconds) / self._each(), counts.max()))

    def advance(
        self, start: State, counts: np.ndarray, budget: Budget, settled: Settled | None = None
    ) -> State:
        """Return each part with a row for each count. Each part of `start` is a single row."""
        patience = self.plan(counts, budget)
        ends = self._by_steps(start, counts, patience, settled) if patience else None
        if ends is None and counts.any():
            advice = "it has not settled, so ask for fewer steps, use a smaller step size, "
            cost = squaring_cost(self.parts, counts)
            budget.require(task_of(counts), cost, _squaring_entries(self.parts), advice)
        return ends or self._by_squaring(start, counts)

    def _each(self) -> float:
        # A feed costs about as much as the gain of the part that it feeds.
        return sum((1 + j) * part.cost(part.copies) for j, part in enumerate(self.parts))

    def _by_squaring(self, start: State, counts: np.ndarray) -> State:
        ends, power = [np.repeat(y, len(counts), axis=0) for y in start], None
        for bit in range(int(counts.max()).bit_length()):
            power = power.squared() if power else self._power()
            chosen = np.flatnonzero(counts >> bit & 1)
            if len(chosen):
                for end, y in zip(ends, power.apply([end[chosen] for end in ends]), strict=True):
                    end[chosen] = y
        return ends

    def _by_steps(
        self, state: State, counts: np.ndarray, patience: int, settled: Settled | None
    ) -> State | None:
        ends = [np.repeat(y, len(counts), axis=0) for y in state]
        interval = max(int(min(self.relaxation(), patience + 1)), 1)
        earlier = state[0]
        for taken in range(1, patience + 1):
            before, state = state, self._step(state)
            for end, y in zip(ends, state, strict=True):
                end[counts == taken] = y
            later = counts > taken
            if not later.any():
                return ends
            if settled and taken % interval == 0:
                # The last step alone is compared too, since a periodic chain returns unsettled.
                limit, earlier = settled(earlier, state[0]), state[0]
                if limit is not None and settled(before[0], state[0]) is not None:
                    start = [np.ones((1, 1)), *state[1:]]
                    rest = self._held_at(limit)._by_squaring(start, counts[later] - taken)
                    for end, y in zip(ends, [limit, *rest[1:]], strict=True):
                        end[later] = y
                    return ends
        return None

    def _step(self, before: State) -> State:
        state = [
            y + part.gain(y.reshape(-1, part.size)).reshape(y.shape)
            for part, y in zip(self.parts, before, strict=True)
        ]
        for i, j in self.feeds:
            state[j] += self.feed(i, j, before[i])
        return state

    def _held_at(self, limit: np.ndarray) -> "Cascade":
        """Replace the first part by the number 1, which feeds the others as `limit` would."""
        fixed = {(i, j): self.feed(i, j, limit) for i, j in self.feeds if i == 0}
        return Cascade([Part.constant(1), *self.parts[1:]], self.feeds | fixed, self.footprint)

    def _power(self) -> Power:
        blocks = [
            Block.of(np.ones(part.size), matrix_of(part.gain, part.size, self.footprint))
            for part in self.parts
        ]
        feeds = {
            (i, j): matrix_of(feed, self.parts[i].length, self.footprint)
            if callable(feed)
            else feed
            for (i, j), feed in self.feeds.items()
        }
        return Power(blocks, feeds)


def task_of(counts: np.ndarray) -> str:
    return f"exact moments after {counts.max():,} steps"


def _squaring_entries(parts: list[Part]) -> int:
    feeds = [source.length * part.length for j, part in enumerate(parts) for source in parts[:j]]
    return max([part.size**2 for part in parts] + feeds)


def squaring_cost(parts: list[Part], counts: np.ndarray) -> float:
    flops, entries = 0.0, _squaring_entries(parts)
    for j, part in enumerate(parts):
        flops += part.size**2 * (2 * part.size + len(counts) * part.copies)
        for source in parts[:j]:
            flops += source.length * part.length * (2 * source.size + 2 * part.size + len(counts))
    each = seconds(flops, 8 * entries, calls=30 * len(parts))
    total = int(counts.max()).bit_length() * each + sum(part.cost(part.size) for part in parts)
    return total if entries <= MAX_ENTRIES else math.inf
