"""Advance a linear recursion whose parts feed only later parts, to many steps at once.

    y_j ← y_j + gain_j(y_j) + Σ_{i<j} feed_ij(y_i)

Either take the steps one by one, which forms no matrix, or square the recursion's block triangular
matrix, which reaches step t in log₂ t products. NaN stands for a number that has overflowed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tts_jax.theory.limits import MAX_ENTRIES, Budget, seconds
from tts_jax.theory.solvers import LinearMap, matrix_of

# Smaller entries of a power are dropped: their products would be denormal, and very slow.
NEGLIGIBLE = 1e-150


class Part(NamedTuple):
    """`copies` vectors of `size` entries, which share one `gain` and its `cost` for a batch."""

    size: int
    copies: int
    gain: LinearMap
    cost: Callable[[int], float]


class Cascade(NamedTuple):
    """`footprint` is the number of entries that a gain or a feed holds for each row."""

    parts: list[Part]
    feeds: dict[tuple[int, int], LinearMap]
    footprint: int

    def leading(self) -> "Cascade":
        """Return the first part, which needs no other."""
        return Cascade(self.parts[:1], {}, self.footprint)

    def plan(self, counts: np.ndarray, budget: Budget) -> bool:
        """Tell whether squaring is the cheaper way to these counts of steps, or refuse both."""
        most, lengths = int(counts.max()), [part.size * part.copies for part in self.parts]
        # A feed costs about as much as the gain of the part that it feeds.
        stepping = most * sum((1 + j) * part.cost(part.copies) for j, part in enumerate(self.parts))
        flops, entries = 0.0, 0
        for j, part in enumerate(self.parts):
            flops += 2 * part.size**2 * (part.size + len(counts) * part.copies)
            entries = max(entries, part.size**2)
            for i, source in enumerate(self.parts[:j]):
                flops += 2 * lengths[i] * lengths[j] * (source.size + part.size + len(counts))
                entries = max(entries, lengths[i] * lengths[j])
        squaring = most.bit_length() * seconds(flops, 8 * entries, calls=30 * len(self.parts))
        squaring += sum(part.cost(part.size) for part in self.parts)
        squares = squaring < stepping and entries <= MAX_ENTRIES
        cost = squaring if squares else stepping
        held = max(len(counts) * max(lengths), self.footprint)
        budget.require(f"exact moments at step {most}", cost, held, "ask for fewer steps, ")
        return squares

    def advance(
        self, start: list[np.ndarray], counts: np.ndarray, squares: bool
    ) -> list[np.ndarray]:
        """Return each part with a row for each count. Each part of `start` is a single row."""
        if not squares:
            return self._step_to(start, counts)
        ends, power = [np.repeat(y, len(counts), axis=0) for y in start], self._power()
        for bit in range(int(counts.max()).bit_length()):
            power = power.squared() if bit else power
            chosen = np.flatnonzero(counts >> bit & 1)
            if len(chosen):
                for end, y in zip(ends, power.apply([end[chosen] for end in ends]), strict=True):
                    end[chosen] = y
        return ends

    def _step_to(self, state: list[np.ndarray], counts: np.ndarray) -> list[np.ndarray]:
        ends, taken = [np.empty((len(counts), y.size)) for y in state], 0
        for row in np.argsort(counts):
            for _ in range(counts[row] - taken):
                before, state = state, []
                for part, y in zip(self.parts, before, strict=True):
                    state.append(y + part.gain(y.reshape(-1, part.size)).reshape(y.shape))
                for (i, j), feed in self.feeds.items():
                    state[j] += feed(before[i])
            taken = counts[row]
            for end, y in zip(ends, state, strict=True):
                end[row] = y[0]
        return ends

    def _power(self) -> "_Power":
        blocks = [
            _Block.of(np.ones(part.size), matrix_of(part.gain, part.size, self.footprint))
            for part in self.parts
        ]
        feeds = {
            (i, j): matrix_of(feed, self.parts[i].size * self.parts[i].copies, self.footprint)
            for (i, j), feed in self.feeds.items()
        }
        return _Power(blocks, feeds)


class _Block(NamedTuple):
    """The matrix diag(whole) + rest, where `whole` rounds each diagonal entry to 0 or 1.

    A slow mode is then known by its distance from 1, and a fast one by its distance from 0.
    """

    whole: np.ndarray
    rest: np.ndarray

    @classmethod
    def of(cls, whole: np.ndarray, rest: np.ndarray) -> "_Block":
        rounded = (whole + rest.diagonal() > 0.5).astype(float)
        np.fill_diagonal(rest, rest.diagonal() + (whole - rounded))
        rest[(rounded == 0) & (np.abs(rest).max(axis=1) < NEGLIGIBLE)] = 0
        return cls(rounded, rest)

    def after(self, rows: np.ndarray) -> np.ndarray:
        """Return rows @ (I ⊗ self)."""
        copies = rows.reshape(-1, len(self.whole))
        total = product(copies, self.rest)
        np.add(total, copies, out=total, where=self.whole > 0)
        return total.reshape(rows.shape)

    def before(self, columns: np.ndarray) -> np.ndarray:
        """Return (I ⊗ self) @ columns."""
        return _Block(self.whole, self.rest.T).after(columns.T).T

    def squared(self) -> "_Block":
        rest = self.after(self.rest)
        np.add(rest, self.rest, out=rest, where=self.whole[:, None] > 0)
        return _Block.of(self.whole, rest)


class _Power(NamedTuple):
    """Several steps of a cascade. It has a feed for every i < j."""

    blocks: list[_Block]
    feeds: dict[tuple[int, int], np.ndarray]

    def apply(self, state: list[np.ndarray]) -> list[np.ndarray]:
        moved = [block.after(y) for block, y in zip(self.blocks, state, strict=True)]
        for (i, j), feed in self.feeds.items():
            moved[j] += product(state[i], feed)
        return moved

    def squared(self) -> "_Power":
        feeds = {}
        for (i, j), feed in self.feeds.items():
            feeds[i, j] = self.blocks[j].after(feed) + self.blocks[i].before(feed)
            for k in range(i + 1, j):
                feeds[i, j] += product(self.feeds[i, k], self.feeds[k, j])
        return _Power([block.squared() for block in self.blocks], feeds)


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply, skipping modes that have died out. Zero times an overflow is zero."""
    live = left.any(axis=0) & right.any(axis=1)
    if 2 * live.sum() < len(right):
        left, right = left[:, live], right[live]
    lost_left, lost_right = ~np.isfinite(left), ~np.isfinite(right)
    if not (lost_left.any() or lost_right.any()):
        return left @ right
    total = np.where(lost_left, 0, left) @ np.where(lost_right, 0, right)
    for a, b in (lost_left, right != 0), (left != 0, lost_right):
        total[a.astype(np.float32) @ b.astype(np.float32) > 0] = np.nan
    return total
