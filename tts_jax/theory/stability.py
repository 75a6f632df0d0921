"""The largest step size up to which the error stays bounded in mean square.

One step takes V = E[eeᵀ] to V + (Γ − αL + α²K)V, where LV = E[AV + VAᵀ] and KV = E[AVAᵀ]. The map
keeps V positive, so it turns unstable by gaining the eigenvalue 1: at the least α > 0 for which
Γ − αL + α²K is singular. For i.i.d. data Γ = 0, and 1/α is the largest eigenvalue of L⁻¹K.

For Markov data the problem is quadratic in α, and turns linear with αKV as a second unknown. Every
root is an eigenvalue of that, so no window of instability is too narrow to be found.
"""

from typing import Any

import numpy as np
import scipy  # it imports `optimize` on first use
import scipy.linalg

from tts_jax.theory.arguments import Setting, copies_of, read_model
from tts_jax.theory.laws import Gaussian, Law
from tts_jax.theory.limits import MAX_SECONDS, Budget, UnstableError, seconds
from tts_jax.theory.models import Model, model_of_sample
from tts_jax.theory.moments import Triangles, two_sided
from tts_jax.theory.small_steps import SmallSteps, preconditioned_cost
from tts_jax.theory.solvers import BASIS, Lyapunov, Operator, triangular_sylvester

TASK = "its mean-square threshold"


def max_step_size(problem: Any, *, max_seconds: float = MAX_SECONDS) -> float:
    """Return the least step size at which `LSA` is unstable in mean square.

    `problem` may also be an algorithm, or an array of shape (n, d, d): a sample of matrices A_t,
    taken as i.i.d. and equally likely. If small steps are not stable, as for TD(0) on Baird's
    example, there is no such number and `UnstableError` is raised.

    >>> import tts_jax as tts
    >>> round(max_step_size(tts.GaussianLinear(A=1, b=0, matrix_noise=2)), 12)
    0.4
    >>> round(max_step_size([[[1.0]], [[3.0]]]), 12)
    0.8
    """
    if isinstance(problem, list | tuple) or hasattr(problem, "__array__"):
        return threshold(model_of_sample(problem, max_seconds))
    return threshold(read_model(problem, max_seconds)) / max(copies_of(problem))


def require_stable(setting: Setting) -> None:
    """Refuse a step size at which there is no stationary state. Zero stands for α → 0."""
    if setting.step_size == 0:
        hurwitz_spectrum(setting.model.law.A, setting.model.budget)
        return
    limit = threshold(setting.model) / max(setting.copies)
    if setting.step_size >= limit:
        raise UnstableError(
            f"step_size is {setting.step_size:g}, but the mean squared error grows without bound "
            f"at {limit:.6g}; use a smaller step, or see exact_mse for a finite number of steps"
        )


def hurwitz_spectrum(A: np.ndarray, budget: Budget, name: str = "the mean matrix A") -> np.ndarray:
    """Return the eigenvalues of A, if their real parts are all clearly positive."""
    budget.require("its eigenvalues", seconds(60 * len(A) ** 3))
    balanced = scipy.linalg.matrix_balance(A, permute=False)[0]
    spectrum = np.linalg.eigvals(balanced)
    rounding = 4 * np.finfo(float).eps * np.linalg.norm(balanced)
    worst = spectrum[spectrum.real.argmin()]
    if worst.real > rounding:
        return spectrum
    cause = f"is not Hurwitz: it has the eigenvalue {np.real_if_close(worst):.4g}"
    fix = "check the sign of A, or use a method that is stable on this problem"
    if abs(worst) <= rounding:
        cause = "is singular to within rounding, so not Hurwitz"
        fix = "rescale any features of very unequal size, and drop those that nearly repeat others"
    raise UnstableError(
        f"{name} {cause}. No small step size is stable unless every eigenvalue has a positive "
        f"real part; {fix}"
    )


def threshold(model: Model) -> float:
    return min(_threshold(model.law, model.budget), model.ceiling)


def _threshold(law: Law, budget: Budget) -> float:
    if isinstance(law, Gaussian):
        return _gaussian_threshold(law, budget)
    cost = preconditioned_cost(law)
    budget.require(TASK, min(BASIS, law.states * law.size**2) * cost(1), law.footprint)
    spectrum = hurwitz_spectrum(law.A, budget)
    if law.noiseless:
        return _mean_threshold(spectrum)
    operator = _inverse_steps(law)
    if law.states == 1:
        return float(1 / operator.rightmost(1, TASK, budget).real.max())
    count = 2
    while True:
        roots = operator.rightmost(count, TASK, budget)
        # Rounding splits a repeated root into complex ones, by about the cube root of itself.
        real = roots.real[np.abs(roots.imag) < 2e-5 * roots.real]
        if len(real) or len(roots) == operator.size:
            return float(1 / real.max()) if len(real) else np.inf
        count *= 4


def _inverse_steps(law: Law) -> Operator:
    """Return the map whose eigenvalues are the roots 1/α."""
    triangles, small = Triangles(law, bordered=False), SmallSteps(law)
    unit, size = np.abs(law.A).max(), triangles.size

    def apply(rows: np.ndarray) -> np.ndarray:
        V = triangles.unpack(rows[:, :size])
        squares = law.sandwich(V)
        if law.states == 1:
            return triangles.pack(small.matrices(squares))
        right = two_sided(law, V) - unit * triangles.unpack(rows[:, size:])
        right[0], squares[0] = squares[0], 0
        return np.hstack([triangles.pack(small.matrices(right)), triangles.pack(squares / unit)])

    return Operator(apply, size * min(law.states, 2), preconditioned_cost(law), law.footprint)


def _mean_threshold(spectrum: np.ndarray) -> float:
    return float(np.min(2 * (1 / spectrum).real))


def _gaussian_threshold(law: Gaussian, budget: Budget) -> float:
    """The noise adds σ² tr(V) I to KV, so the threshold solves one scalar equation.

    It is α σ² tr(V) = 1, where AV + VAᵀ − αAVAᵀ = I. The left side grows with α.
    """
    size, variance = len(law.A), law.matrix_noise**2
    budget.require(TASK, seconds(60 * size**3) + bool(variance) * Lyapunov.cost(size, BASIS))
    ceiling = _mean_threshold(hurwitz_spectrum(law.A, budget)) * (1 - 1e-13 * bool(variance))
    if not variance:
        return ceiling
    triangle = scipy.linalg.schur(law.A)[0]
    structure = (triangle != 0) | np.triu(np.ones_like(triangle, bool))

    @np.errstate(all="ignore")
    def slack(step_size: float) -> float:
        # With F = I − αA/2 the equation is AVFᵀ + FVAᵀ = I, a Lyapunov equation in F⁻¹A.
        inverse = np.linalg.inv(np.eye(size) - step_size / 2 * triangle)
        shifted = (inverse @ triangle) * structure
        trace = np.trace(triangular_sylvester(shifted, shifted, inverse @ inverse.T))
        # Near the ceiling, the trace of a matrix that is far from normal overflows.
        return float((1 / abs(trace) if np.isfinite(trace) else 0) - step_size * variance)

    if slack(ceiling) >= 0:
        return ceiling
    return scipy.optimize.brentq(slack, 0, ceiling, xtol=1e-300, rtol=1e-14)
