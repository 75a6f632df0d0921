"""Linear algebra on maps that are given as functions, of a batch of vectors, one to a row.

A small map is tabulated and handed to LAPACK. A large one goes to a Krylov method.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.sparse import linalg

from tts_jax.theory.limits import BATCH_ENTRIES, Budget, TheoryError, seconds

LinearMap = Callable[[np.ndarray], np.ndarray]

# The size of a Krylov basis. A request is refused at once if it cannot afford to fill one.
BASIS = 40


def matrix_of(apply: LinearMap, size: int, footprint: int) -> np.ndarray:
    """Return M such that apply(rows) = rows @ M."""
    batches = np.array_split(np.arange(size), min(size, size * footprint // BATCH_ENTRIES + 1))
    return np.concatenate([apply(np.eye(len(batch), size, batch[0])) for batch in batches])


class Operator(NamedTuple):
    """A square map, with the seconds that it takes for a batch and the entries held for a row."""

    apply: LinearMap
    size: int
    cost: Callable[[int], float]
    footprint: int

    def solve(self, right: np.ndarray, task: str, budget: Budget) -> np.ndarray:
        """Solve apply(y) = right, for a map that has been preconditioned."""
        dense = self.cost(self.size) + seconds(self.size**3, 4 * self.size**2)
        if self._tabulates(dense, len(right), task, budget):
            return np.linalg.solve(matrix_of(self.apply, self.size, self.footprint).T, right.T).T
        operator, solutions = self._metered(task, budget), []
        for row in right:
            y = np.zeros(self.size)
            # Each round starts from the true residual, so the last ones refine the answer.
            residual, previous = row, np.inf
            while 1e-14 * np.linalg.norm(row) < np.linalg.norm(residual) < 0.9 * previous:
                previous = float(np.linalg.norm(residual))
                y += linalg.gmres(operator, residual, rtol=1e-8, restart=4 * BASIS, maxiter=1)[0]
                residual = row - operator @ y
            if not np.linalg.norm(residual) <= 1e-10 * np.linalg.norm(row):
                raise _stalled(task, budget)
            solutions.append(y)
        return np.array(solutions)

    def rightmost(self, count: int, task: str, budget: Budget) -> np.ndarray:
        """Return at least `count` eigenvalues, those with the largest real parts."""
        dense = self.cost(self.size) + seconds(40 * self.size**3)
        if count > self.size // 4 or self._tabulates(dense, count, task, budget):
            budget.require(task, dense, self.size**2)
            return np.linalg.eigvals(matrix_of(self.apply, self.size, self.footprint))
        start = np.random.default_rng(0).normal(size=self.size)
        options = {"ncv": min(BASIS + 2 * count, self.size), "tol": 1e-12, "which": "LR"}
        try:
            operator = self._metered(task, budget)
            return linalg.eigs(operator, count, v0=start, return_eigenvectors=False, **options)
        except linalg.ArpackError:
            raise _stalled(task, budget) from None

    def _iteration(self) -> float:
        return self.cost(1) + seconds(entries=BASIS * self.size / 2)

    def _tabulates(self, dense: float, count: int, task: str, budget: Budget) -> bool:
        # Tabulating cannot fail to converge, so it wins wherever it is quick.
        krylov = count * BASIS * self._iteration()
        tabulates = dense < min(max(0.2, 2 * krylov), budget.max_seconds) and self.size <= 4096
        if not tabulates:
            budget.require(task, min(dense, krylov), max(self.footprint, BASIS * self.size))
        return tabulates

    def _metered(self, task: str, budget: Budget) -> linalg.LinearOperator:
        calls = itertools.count(1)

        def apply(y: np.ndarray) -> np.ndarray:
            if next(calls) * self._iteration() > budget.max_seconds:
                raise TheoryError(
                    f"{budget.size} is too large for {task} within max_seconds="
                    f"{budget.max_seconds:g}: the iteration has not converged; raise max_seconds"
                )
            return self.apply(y.reshape(1, -1))[0]

        return linalg.LinearOperator((self.size, self.size), apply, dtype=float)


def _stalled(task: str, budget: Budget) -> TheoryError:
    return TheoryError(
        f"the iteration for {task} stalled on {budget.size}, which is too ill-conditioned; "
        "rescale the coordinates, or move the step size away from the threshold"
    )


class Lyapunov:
    """Solve AX + XAᵀ = R for many R, from one Schur form of a Hurwitz A."""

    def __init__(self, A: np.ndarray):
        balanced, (scale, _) = scipy.linalg.matrix_balance(A, permute=False, separate=True)
        self.triangle, rotation = scipy.linalg.schur(balanced)
        self._to, self._back = rotation.T / scale, scale[:, None] * rotation

    def __call__(self, right: np.ndarray) -> np.ndarray:
        rotated = (self._to @ right @ self._to.T).reshape(-1, *self.triangle.shape)
        solved = [triangular_sylvester(self.triangle, self.triangle, R) for R in rotated]
        return self._back @ np.reshape(solved, right.shape) @ self._back.T

    @staticmethod
    def cost(size: int, count: int) -> float:
        return count * seconds(10 * size**3, 40 * size**2, calls=1)


def triangular_sylvester(S: np.ndarray, T: np.ndarray, R: np.ndarray) -> np.ndarray:
    """Solve SX + XTᵀ = R for real Schur forms. Halving turns most of the work into products."""
    if max(R.shape) <= 48:
        X, scale, _ = scipy.linalg.lapack.dtrsyl(S, T, R, tranb="T")
        return X / scale
    if len(S) < len(T):
        return triangular_sylvester(T, S, R.T).T
    half = len(S) // 2
    half += S[half, half - 1] != 0  # the block of a complex pair stays whole
    lower = triangular_sylvester(S[half:, half:], T, R[half:])
    upper = triangular_sylvester(S[:half, :half], T, R[:half] - S[:half, half:] @ lower)
    return np.concatenate([upper, lower])
