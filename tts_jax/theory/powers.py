"""Powers of a block triangular matrix, which acts on rows. NaN stands for an overflow."""

from typing import NamedTuple

import numpy as np

# Smaller entries of a power are dropped: their products would be denormal, and very slow.
NEGLIGIBLE = 1e-150


class Block(NamedTuple):
    """The matrix diag(whole) + rest, where `whole` rounds each diagonal entry to 0 or 1.

    A slow mode is then known by its distance from 1, and a fast one by its distance from 0.
    """

    whole: np.ndarray
    rest: np.ndarray

    @classmethod
    def of(cls, whole: np.ndarray, rest: np.ndarray) -> "Block":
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
        return Block(self.whole, self.rest.T).after(columns.T).T

    def squared(self) -> "Block":
        rest = self.after(self.rest)
        np.add(rest, self.rest, out=rest, where=self.whole[:, None] > 0)
        return Block.of(self.whole, rest)


class Power(NamedTuple):
    """Several steps of a cascade. It has a feed for every i < j."""

    blocks: list[Block]
    feeds: dict[tuple[int, int], np.ndarray]

    def apply(self, state: list[np.ndarray]) -> list[np.ndarray]:
        moved = [block.after(y) for block, y in zip(self.blocks, state, strict=True)]
        for (i, j), feed in self.feeds.items():
            moved[j] += product(state[i], feed)
        return moved

    def squared(self) -> "Power":
        feeds = {}
        for (i, j), feed in self.feeds.items():
            feeds[i, j] = self.blocks[j].after(feed) + self.blocks[i].before(feed)
            for k in range(i + 1, j):
                feeds[i, j] += product(self.feeds[i, k], self.feeds[k, j])
        return Power([block.squared() for block in self.blocks], feeds)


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
