"""The limiting covariances of a linear recursion with two decaying step sizes.

    θ += β_k (b₁ − A₁₁θ − A₁₂r + V_k)        r += γ_k (b₂ − A₂₁θ − A₂₂r + W_k)

The noise (V, W) is i.i.d. with covariance Γ, and β_k/γ_k → 0. Let Δ = A₁₁ − A₁₂A₂₂⁻¹A₂₁ and
β̄ = lim (1/β_{k+1} − 1/β_k). If A₂₂ and Δ − β̄/2 are Hurwitz, then

    A₂₂Σ₂₂ + Σ₂₂A₂₂ᵀ = Γ₂₂
    A₁₂Σ₂₂ + Σ₁₂A₂₂ᵀ = Γ₁₂
    ΔΣ₁₁ + Σ₁₁Δᵀ − β̄Σ₁₁ + A₁₂Σ₁₂ᵀ + Σ₁₂A₁₂ᵀ = Γ₁₁
"""

from typing import Any, NamedTuple

import numpy as np

from tts_jax._arguments import magnitude, square_matrix, symmetric_matrix, whole_number
from tts_jax.problems.base import Problem
from tts_jax.theory.limits import MAX_SECONDS, Budget, TheoryError
from tts_jax.theory.models import Request, model_of
from tts_jax.theory.solvers import Lyapunov
from tts_jax.theory.stability import hurwitz_spectrum
from tts_jax.theory.stationary import noise_covariance


class TwoTimeScaleCovariance(NamedTuple):
    """Limits of the moments of θ̃ = θ − θ*, and of r̃, the distance of r from its target at θ."""

    slow: np.ndarray  # Σ₁₁ = lim E[θ̃θ̃ᵀ] / β_k
    cross: np.ndarray  # Σ₁₂ = lim E[θ̃r̃ᵀ] / β_k
    fast: np.ndarray  # Σ₂₂ = lim E[r̃r̃ᵀ] / γ_k


def two_time_scale_covariance(
    A: Any, noise_cov: Any = None, slow: int | None = None, *, beta_bar: float = 0
) -> TwoTimeScaleCovariance:
    """Return the limiting covariances `slow`, `cross` and `fast` under two decaying step sizes.

    The first `slow` coordinates are θ. `A` is the whole matrix and `noise_cov` is Γ. Or `A` is an
    i.i.d. linear problem, which gives both, and for a gradient TD method `slow` too. `beta_bar` is
    1/c for the slow step size c/k, and 0 for one that decays more slowly.

    >>> two_time_scale_covariance([[1, 1], [0, 2]], np.eye(2), slow=1).slow
    array([[0.625]])
    """
    beta_bar = float(magnitude("beta_bar", beta_bar))
    if isinstance(A, Problem):
        return _of_problem(A, noise_cov, slow, beta_bar)
    A = square_matrix("A", A)
    noise_cov = symmetric_matrix("noise_cov", noise_cov, len(A), "like A", definite=False)
    return _solve(A, noise_cov, slow, beta_bar, Budget(MAX_SECONDS, f"a system with d = {len(A)}"))


def _of_problem(problem: Any, noise_cov: Any, slow: Any, beta_bar: float) -> TwoTimeScaleCovariance:
    if noise_cov is not None:
        raise ValueError("noise_cov is given with a problem, which has its own; leave it out")
    model = model_of(problem, Request(MAX_SECONDS))
    law, (size, rank) = model.law, model.basis.shape
    if law.states > 1:
        raise TheoryError("the two-time-scale limits assume i.i.d. samples, and these are Markov")
    if slow is None and len(law.A) == 2 * rank:
        limits = _solve(law.A, noise_covariance(law), rank, beta_bar, model.budget)
        return TwoTimeScaleCovariance(*(model.basis @ X @ model.basis.T for X in limits))
    if rank < size:
        raise TheoryError(
            f"the features have rank {rank} of {size}, so the mean matrix is singular; remove the "
            "redundant ones"
        )
    return _solve(law.A, noise_covariance(law), slow, beta_bar, model.budget)


def _solve(
    A: np.ndarray, noise: np.ndarray, slow: Any, beta_bar: float, budget: Budget
) -> TwoTimeScaleCovariance:
    count = whole_number("slow", slow, 1, len(A) - 1)
    first, rest = slice(count), slice(count, None)
    fast_drift, coupling = A[rest, rest], A[first, rest]
    hurwitz_spectrum(fast_drift, budget, "the fast block A₂₂")
    reduced = A[first, first] - coupling @ np.linalg.solve(fast_drift, A[rest, first])
    reduced -= beta_bar / 2 * np.eye(count)
    hurwitz_spectrum(reduced, budget, "the slow drift A₁₁ − A₁₂A₂₂⁻¹A₂₁ − beta_bar/2")
    fast = Lyapunov(fast_drift)(noise[rest, rest])
    cross = np.linalg.solve(fast_drift, (noise[first, rest] - coupling @ fast).T).T
    feedback = coupling @ cross.T
    return TwoTimeScaleCovariance(
        Lyapunov(reduced)(noise[first, first] - feedback - feedback.T), cross, fast
    )
