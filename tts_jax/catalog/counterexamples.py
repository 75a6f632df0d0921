"""The linear problems with which Lakshminarayanan and Szepesvári mark the limits of averaging.

All but `noisy_rotation` have θ* = 0, so give `LSA` an `initial`. `tts.theory.admissibility` judges
families of them.
"""

import numpy as np

from tts_jax._arguments import magnitude, shaped
from tts_jax.problems.finite_linear import FiniteLinear
from tts_jax.problems.gaussian_linear import GaussianLinear


def sign_flip(margin: float = 0.1) -> FiniteLinear:
    """Return A_t = 1 with probability ½ + `margin`, and otherwise −1.

    The data are bounded and their mean is positive, but ρ_s = 4 · margin − α: no step size serves
    every margin.

    >>> sign_flip(0.25).probabilities
    array([0.75, 0.25])
    """
    margin = _positive("margin", margin)
    if margin > 0.5:
        raise ValueError(f"margin is {margin:g}; it must be at most 0.5, as ½ + margin is a chance")
    return FiniteLinear([1, -1], [0, 0], [0.5 + margin, 0.5 - margin])


def flat_curvature(curvature: float = 0.01) -> GaussianLinear:
    """Return the constant A_t = `curvature`.

    Every α < 2 serves all curvatures up to 1, but ρ_s tends to 0 with the curvature.
    """
    return GaussianLinear(_positive("curvature", curvature), 0)


def slow_rotation(damping: float = 0.01) -> GaussianLinear:
    """Return the constant A_t = [[damping, −1], [1, damping]].

    It is positive definite but not symmetric, and stable only for α < 2 damping / (1 + damping²).
    """
    damping = _positive("damping", damping)
    return GaussianLinear(np.array([[damping, -1], [1, damping]]), np.zeros(2))


def slow_axis(slow: float = 1, fast: float = 2, noise: float = 1) -> FiniteLinear:
    """Return the instance of Theorem 2: A_t = diag(slow, fast) and b_t = (±noise, 0)."""
    slow, fast = _positive("slow", slow), _positive("fast", fast)
    if slow > fast:
        raise ValueError(f"slow is {slow:g}; it must be at most fast, which is {fast:g}")
    kick = float(magnitude("noise", noise))
    return FiniteLinear(2 * [np.diag([slow, fast])], [[kick, 0], [-kick, 0]])


def noisy_rotation(noise: float = 0, shift: float = 0) -> GaussianLinear:
    """Return the problem of their tuner's experiment: A = [[1, −10], [10, 1]], θ* = (1, 1) + shift.

    The paper names no law for the noise M_t = A_t − A. Here it is normal, with E MᵀM = noise² I, so
    the step sizes that are stable in mean square are those below 2 / (101 + noise²).

    >>> noisy_rotation(5).optimum.round(12)
    array([1., 1.])
    """
    A, optimum = np.array([[1.0, -10], [10, 1]]), 1 + shaped("shift", shift, (), "one number")
    return GaussianLinear(A, A @ np.full(2, optimum), magnitude("noise", noise) / np.sqrt(2))


def _positive(name: str, value: float) -> float:
    return float(magnitude(name, value, allow_zero=False))
