"""Samples that a finite Markov chain drives.

From state s the chain draws sample j with probability draws[j, s], and then lands in state s′
with probability lands[s′, j]. A moment is kept for each state, as y_s = E[y 1{state = s}].

It is stored as the total Σ_s y_s, followed by the deviations y_s − π_s Σy of all states but one.
The chain leaves the total exactly as it is, so no rounding error compounds in its eigenvalue 1,
however many steps are taken and however small they are.
"""

from typing import Any

import numpy as np

from tts_jax.theory.laws import Finite, Law
from tts_jax.theory.limits import seconds


class Chain(Law):
    """`marginal` lists the samples, with their stationary law. `draws` and `lands` are sparse."""

    def __init__(
        self, marginal: Finite, draws: Any, lands: Any, stationary: np.ndarray, start: np.ndarray
    ):
        super().__init__(marginal.A)
        self.marginal, self.draws, self.lands = marginal, draws, lands
        self.stack = marginal.matrices(slice(None))
        # The likeliest state is the one left out, since its share comes from a subtraction.
        self._order = np.argsort(-stationary, kind="stable")
        self._stationary = stationary[self._order, None]
        self.start = self._split(start[:, None])[:, 0]
        self.start[0] = 1

        moves = (lands @ draws).toarray()
        # From the moves alone, as 1 − P[s, s] would round away a rare one.
        np.fill_diagonal(moves, 0)
        np.fill_diagonal(moves, -moves.sum(axis=0))
        self.generator = self._split(moves @ self._merge(np.eye(len(moves))))
        self.generator[0] = self.generator[:, 0] = 0

    @property
    def footprint(self) -> int:
        return self.stack.size

    def drift(self, u: np.ndarray) -> np.ndarray:
        drawn = self._draw(u).reshape(len(self.stack), -1, self.size)
        return self._land(drawn @ self.stack.mT).reshape(u.shape)

    def sandwich(self, X: np.ndarray) -> np.ndarray:
        rows = (len(self.stack), -1, self.size)
        half = (self._draw(X).reshape(rows) @ self.stack.mT).reshape(-1, self.size, self.size)
        whole = (half.mT.reshape(rows) @ self.stack.mT).reshape(half.shape)
        return self._land(whole.reshape(len(self.stack), -1)).reshape(X.shape).mT

    def cost(self, count: int) -> float:
        routes = (self.draws.nnz + self.lands.nnz) * self.size**2
        return count * seconds(8 * self.stack.size * self.size, 4 * self.stack.size + routes / 2)

    def _draw(self, y: np.ndarray) -> np.ndarray:
        return self.draws @ self._merge(y.reshape(self.states, -1))

    def _land(self, y: np.ndarray) -> np.ndarray:
        return self._split(self.lands @ y.reshape(len(y), -1))

    def _split(self, y: np.ndarray) -> np.ndarray:
        total = y.sum(axis=0)
        stored = y[self._order] - self._stationary * total
        stored[0] = total
        return stored

    def _merge(self, stored: np.ndarray) -> np.ndarray:
        deviations = stored.copy()
        deviations[0] = -stored[1:].sum(axis=0)
        y = np.empty_like(stored)
        y[self._order] = deviations + self._stationary * stored[0]
        return y
