"""Invert the gain of the moments as it is for small steps.

To first order in α the deviations between the chain's states relax by the chain alone, and the
total by the mean matrix. That map is block triangular, so it is cheap to invert. It gives the
limits as α → 0, and it preconditions the equations at any other step size.
"""

import functools
from collections.abc import Callable

import numpy as np
import scipy.linalg

from tts_jax.theory.laws import Law
from tts_jax.theory.limits import seconds
from tts_jax.theory.moments import square_cost, two_sided
from tts_jax.theory.solvers import LinearMap, Lyapunov


class SmallSteps:
    """Each method finds z whose deviations have Γz = r, and whose drift has the total of r."""

    def __init__(self, law: Law):
        self.law = law
        self._unmix = np.linalg.inv(law.generator[1:, 1:])
        self._factors = scipy.linalg.lu_factor(scipy.linalg.block_diag(1, law.A))

    @functools.cached_property
    def _lyapunov(self) -> Lyapunov:
        return Lyapunov(self.law.A)

    def deviations(self, r: np.ndarray) -> np.ndarray:
        """Solve for the deviations alone, with a total of zero."""
        z = np.zeros_like(r)
        z[1:] = np.tensordot(self._unmix, r[1:], 1)
        return z

    def vectors(self, r: np.ndarray) -> np.ndarray:
        """The drift is E[Ãz]. It has no constant coordinate, so that one of r passes through."""
        return self._undo(r, self.law.drift, lambda u: scipy.linalg.lu_solve(self._factors, u.T).T)

    def matrices(self, r: np.ndarray) -> np.ndarray:
        """The drift is E[Ãz + zÃᵀ], for matrices whose first row and column are zero."""

        def invert(X: np.ndarray) -> np.ndarray:
            return np.pad(self._lyapunov(X[:, 1:, 1:]), [(0, 0), (1, 0), (1, 0)])

        return self._undo(r, functools.partial(two_sided, self.law), invert)

    def _undo(self, r: np.ndarray, drift: LinearMap, invert: LinearMap) -> np.ndarray:
        z = self.deviations(r)
        z[0] = invert(r[0] - drift(z)[0] if self.law.states > 1 else r[0])
        return z


def preconditioned_cost(law: Law) -> Callable[[int], float]:
    """Return the seconds for a batch of gains of second moments, each followed by `matrices`."""

    def cost(count: int) -> float:
        gains = square_cost(law, count) * (1 if law.states == 1 else 1.5)
        return gains + Lyapunov.cost(law.size, count) + seconds(calls=20)

    return cost
