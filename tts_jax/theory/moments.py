"""What one step adds to the moments of x = (1, e), and how those moments are stored.

With Γ the generator of the chain, which is 0 for i.i.d. data:

    u = E[x]       gains  Γu − α E[Ã u]
    X = E[xxᵀ]     gains  ΓX − α E[ÃX + XÃᵀ] + α² E[Ã X Ãᵀ]

The gains are kept apart from the moments themselves, as 1 − αλ would round away a small step.
Maps act on batches of flat vectors, one to a row. A symmetric matrix is stored as its triangle.
"""

import numpy as np

from tts_jax.theory.laws import Law
from tts_jax.theory.limits import seconds


class Triangles:
    """Store a symmetric matrix for each state: all of X or, if `bordered` is false, its E[eeᵀ]."""

    def __init__(self, law: Law, bordered: bool):
        self.law, first = law, int(not bordered)
        self.rows, self.columns = (first + index for index in np.triu_indices(law.size - first))
        self.width = len(self.rows)
        self.size = law.states * self.width
        # Entries that are not stored point at a zero, which `unpack` appends.
        self._places = np.full((law.size, law.size), self.width)
        self._places[self.rows, self.columns] = np.arange(self.width)
        self._places[self.columns, self.rows] = np.arange(self.width)

    def pack(self, X: np.ndarray) -> np.ndarray:
        flat = X.reshape(*X.shape[:2], -1)
        return to_rows(flat.take(self.rows * self.law.size + self.columns, axis=-1))

    def unpack(self, rows: np.ndarray) -> np.ndarray:
        stored = by_state(rows, self.width)
        padded = np.concatenate([stored, np.zeros_like(stored[..., :1])], axis=-1)
        return padded.take(self._places, axis=-1)


def by_state(rows: np.ndarray, width: int) -> np.ndarray:
    """Turn (batch, states · width) into (states, batch, width)."""
    return rows.reshape(len(rows), -1, width).swapaxes(0, 1)


def to_rows(moments: np.ndarray) -> np.ndarray:
    return moments.swapaxes(0, 1).reshape(moments.shape[1], -1)


def two_sided(law: Law, X: np.ndarray) -> np.ndarray:
    """Return E[ÃX + XÃᵀ] for symmetric X."""
    half = law.drift(X)
    return half + half.mT


def mean_gain(law: Law, step_size: float, rows: np.ndarray) -> np.ndarray:
    u = by_state(rows, law.size)
    return to_rows(_mixing(law, u) - step_size * law.drift(u))


def square_gain(law: Law, step_size: float, X: np.ndarray) -> np.ndarray:
    return _mixing(law, X) + step_size * (step_size * law.sandwich(X) - two_sided(law, X))


def mean_cost(law: Law, count: int) -> float:
    """Return the seconds that `mean_gain` takes for a batch of this many."""
    flops = 2 * law.footprint + 2 * law.states**2 * law.size
    return seconds(count * flops, law.footprint + 6 * count * law.footprint / law.size, calls=8)


def square_cost(law: Law, count: int) -> float:
    """The same for `square_gain`, with the packing around it."""
    copies = seconds(entries=6 * count * law.states * law.size**2, calls=10)
    return law.cost(count) + mean_cost(law, count * law.size) + copies


def _mixing(law: Law, y: np.ndarray) -> np.ndarray | float:
    return np.tensordot(law.generator, y, 1) if law.states > 1 else 0.0
