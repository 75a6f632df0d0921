"""Shrink the second moments of a large problem to a Krylov space, where squaring is cheap.

If a step adds G X to X, then X_t − X_0 is a polynomial in G applied to G X_0. A few hundred Arnoldi
vectors hold it at every t, where stepping would take some thirty times the condition number of A.
The space grows until two sizes agree at all the steps, and is not used unless they do.
"""

import math

import numpy as np

from tts_jax.theory.arguments import Recursion
from tts_jax.theory.cascade import QUICK_SECONDS, Cascade, Part, squaring_cost, task_of
from tts_jax.theory.limits import MAX_ENTRIES, seconds

# The share of each metric by which two sizes may differ.
TOLERANCE = 1e-8
# The rounding error of X_t − X_0, as a share of it. It matters where the error decays to nothing.
ROUNDING = 1e-14


def projected(
    cascade: Cascade, first: np.ndarray, run: Recursion, steps: np.ndarray
) -> tuple[Cascade, np.ndarray]:
    """Return the cascade and its first X on a Krylov space or, if that is no gain, as they are."""
    direct, part = min(cascade.costs(steps, run.budget)), cascade.parts[0]
    # Under Markov data the variance is split from a far larger bias, and needs every digit.
    if run.law.states > 1 or direct < min(QUICK_SECONDS, run.budget.max_seconds):
        return cascade, first

    def cost(size: int) -> float:
        if size * cascade.parts[1].length > MAX_ENTRIES / 4:
            return math.inf
        arnoldi = size * (part.cost(1) + seconds(entries=size * part.size / 4))
        small = Part(size, 1, part.gain, lambda _: 0)
        checks = 2 * squaring_cost([small], steps)
        return arnoldi + checks + squaring_cost([small, *cascade.parts[1:]], steps)

    size = _expected_size(run, int(steps.max()))
    if cost(size) > direct / 2:
        return cascade, first
    run.budget.require(task_of(steps), cost(size))
    norms = [np.linalg.norm(F[:, 1:].T @ F[:, 1:]) for F in run.metrics.values()]
    # The steps between those asked for show a mode that grows in one space but not the next.
    grid = np.union1d(steps, np.geomspace(1, steps.max() / 2 + 1, 40).astype(np.int64))
    space, earlier, size = _Arnoldi(part, first), np.zeros((len(grid), 0)), size // 2
    while cost(size) < min(direct, run.budget.max_seconds):
        rows, gain = space.grow(size)
        small, start = Part.dense(gain), np.eye(1, len(gain))
        (y,) = Cascade([small], {}, len(gain)).advance([start], grid, run.budget)
        earlier = y if space.complete else np.pad(earlier, [(0, 0), (0, size - earlier.shape[1])])
        finite = np.isfinite(np.linalg.norm(y, axis=1))
        change = np.linalg.norm((y - earlier)[finite], axis=1)
        rounding = ROUNDING * np.linalg.norm(y[finite, 1:], axis=1)
        metrics = cascade.feed(0, 2, rows)
        allowed = TOLERANCE * np.min(y[finite] @ metrics / norms, axis=1)
        if (change + rounding <= allowed).all():
            feeds = cascade.feeds | {(0, 1): cascade.feed(0, 1, rows), (0, 2): metrics}
            return Cascade([small, *cascade.parts[1:]], feeds, cascade.footprint), start
        if (change <= 100 * rounding).all():
            break
        earlier, size = y, size + size // 3
    return cascade, first


def _expected_size(run: Recursion, most: int) -> int:
    """As for conjugate gradients, it grows as the root of the spread of the rates that matter."""
    spectrum = run.step_size * np.linalg.eigvals(run.law.A)
    return 60 + int(20 * np.sqrt(np.abs(spectrum).max() / max(spectrum.real.min(), 1 / most)))


class _Arnoldi:
    """X = y @ rows, where the first row is X_0, y[0] stays 1, and the others are orthonormal."""

    def __init__(self, part: Part, first: np.ndarray):
        self.part, self.rows, self.gain, self.complete = part, first, np.zeros((0, 1)), False

    def grow(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return up to `size` rows, and the matrix by which y gains."""
        known = len(self.gain)
        self.rows = np.pad(self.rows, [(0, size - known), (0, 0)])
        self.gain = np.pad(self.gain, (0, size - known))
        for i in range(known, size):
            (new,), basis = self.part.gain(self.rows[[i]]), self.rows[1 : i + 1]
            before = np.linalg.norm(new)
            for _ in range(2):  # the second pass removes what rounding left
                overlap = basis @ new
                self.gain[i, 1 : i + 1] += overlap
                new = new - overlap @ basis
            length = np.linalg.norm(new)
            if length <= ROUNDING * before:
                self.complete, size = True, i + 1
                break
            self.gain[i, i + 1], self.rows[i + 1] = length, new / length
        return self.rows[:size], self.gain[:size, :size]
