"""How much one step contracts the error, in the coordinates z = U⁻¹e.

With B_t = U⁻¹A_tU and B = E[B_t], Lakshminarayanan and Szepesvári define

    ρ_d = λ_min(B + Bᵀ − α BᵀB)        ρ_s = λ_min(B + Bᵀ − α E[B_tᵀB_t])

so that ‖I − αB‖² = 1 − αρ_d, and a step shrinks E‖z‖² by at least the factor 1 − αρ_s. Markov data
enter through their stationary law, and for them a positive ρ_s does not imply stability.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from tts_jax._arguments import is_definite, magnitude, one_of, shaped
from tts_jax.theory.arguments import read_model, setting_of
from tts_jax.theory.limits import MAX_SECONDS, TheoryError, seconds
from tts_jax.theory.models import Model
from tts_jax.theory.small_steps import preconditioned_cost
from tts_jax.theory.solvers import Lyapunov, Operator
from tts_jax.theory.stability import hurwitz_spectrum


class Coordinates:
    """The moments of the samples after a change of coordinates, as `transform` names it."""

    def __init__(self, model: Model, transform: Any):
        law, size = model.marginal, len(model.law.A)
        model.budget.require("ρ_d and ρ_s", law.cost(1) + seconds(30 * size**3))
        self.matrix = _transform(model, transform)
        self.inverse = np.linalg.inv(self.matrix)
        self.mean = self.inverse @ law.A @ self.matrix
        moments = law.adjoint(np.pad(self.inverse.T @ self.inverse, (1, 0)))
        self.squares = self.matrix.T @ moments[1:, 1:] @ self.matrix
        self.noise = float(moments[0, 0])  # E‖U⁻¹ζ‖²
        self.correlation = float(np.linalg.norm(moments[0, 1:] @ self.matrix))  # ‖E B_tᵀU⁻¹ζ‖

    def rho_d(self, step_size: float) -> float:
        return self._least(step_size * self.mean.T @ self.mean)

    def rho_s(self, step_size: float) -> float:
        return self._least(step_size * self.squares)

    def step_limit(self) -> float:
        symmetric = self.mean + self.mean.T
        if not is_definite(symmetric):
            return 0.0
        return float(1 / scipy.linalg.eigh(self.squares, symmetric, eigvals_only=True)[-1])

    def _least(self, loss: np.ndarray) -> float:
        return float(np.linalg.eigvalsh(self.mean + self.mean.T - loss)[0])


def rho_d(problem: Any, step_size: Any = None, transform: Any = None) -> float:
    """Return ρ_d = λ_min(B + Bᵀ − α BᵀB), where B is the mean of B_t = U⁻¹A_tU.

    `transform` is U: the identity by default, a matrix, or `"lyapunov"`.

    >>> import tts_jax as tts
    >>> rho_d(tts.GaussianLinear(A=1, b=0, matrix_noise=2), 0.25)
    1.75
    """
    setting = setting_of(problem, step_size, MAX_SECONDS)
    return Coordinates(setting.model, transform).rho_d(setting.step_size)


def rho_s(problem: Any, step_size: Any = None, transform: Any = None) -> float:
    """Return ρ_s = λ_min(B + Bᵀ − α E[B_tᵀB_t]), in the terms of `rho_d`. It is at most ρ_d.

    >>> import tts_jax as tts
    >>> rho_s(tts.GaussianLinear(A=1, b=0, matrix_noise=2), 0.25)
    0.75
    """
    setting = setting_of(problem, step_size, MAX_SECONDS)
    return Coordinates(setting.model, transform).rho_s(setting.step_size)


def contraction_limit(problem: Any, transform: Any = None) -> float:
    """Return α_U, the step size below which ρ_s is positive, or 0 if it never is.

    >>> import tts_jax as tts
    >>> contraction_limit(tts.GaussianLinear([[1, 10], [0, 1]], [0, 0]))
    0.0
    """
    return Coordinates(read_model(problem, MAX_SECONDS), transform).step_limit()


class Transform(NamedTuple):
    """Lemma 1's U, and α_U."""

    matrix: np.ndarray
    step_size: float


def hurwitz_transform(problem: Any) -> Transform:
    """Return a U that makes the Hurwitz mean matrix positive definite, with its α_U.

    It is U = X^(−1/2), where AᵀX + XA = I.

    >>> import tts_jax as tts
    >>> round(hurwitz_transform(tts.GaussianLinear([[1, 10], [0, 1]], [0, 0])).step_size, 4)
    0.0388
    """
    coordinates = Coordinates(read_model(problem, MAX_SECONDS), "lyapunov")
    return Transform(coordinates.matrix, coordinates.step_limit())


class Admissibility(NamedTuple):
    """The verdict on a family of problems, for the step sizes below `step_size`."""

    weakly_admissible: bool  # every member has ρ_s > 0 below `step_size`
    admissible: bool  # and its ρ_s at `step_size` is above the margin that was asked for
    step_size: float
    rho_s: np.ndarray  # of each member, at `step_size`
    limits: np.ndarray  # the α_U of each member


def admissibility(
    problems: Iterable[Any], step_size: Any = None, margin: float = 0, transform: Any = None
) -> Admissibility:
    """Check whether one step size serves a whole family of problems.

    `step_size` is by default half of the largest that does. A finite family of positive definite
    problems always has one, so judge an infinite class by the trend along a sequence of members:
    if `limits` tends to 0 it is not weakly admissible, and if `rho_s` does it is not admissible.

    >>> import tts_jax as tts
    >>> family = [tts.GaussianLinear(A, 0) for A in (1, 0.1, 0.001)]
    >>> verdict = admissibility(family, step_size=1, margin=0.01)
    >>> verdict.weakly_admissible, verdict.admissible, verdict.rho_s.round(4)
    (True, False, array([1.   , 0.19 , 0.002]))
    """
    if not isinstance(problems, Iterable) or not (problems := list(problems)):
        raise TypeError("problems must be a list of one or more linear problems")
    margin = float(magnitude("margin", margin))
    if step_size is not None:
        step_size = float(magnitude("step_size", step_size, allow_zero=False))
    members = [Coordinates(read_model(p, MAX_SECONDS), transform) for p in problems]
    limits = np.array([member.step_limit() for member in members])
    step_size = step_size or float(limits.min() / 2)
    rhos = np.array([member.rho_s(step_size) for member in members])
    weak = bool(0 < step_size <= limits.min() * (1 + 1e-12))
    return Admissibility(weak, weak and bool(rhos.min() > margin), step_size, rhos, limits)


def mean_square_transform(model: Model, step_size: float) -> np.ndarray:
    """Return X^(−1/2), where AᵀX + XA − α E[A_tᵀXA_t] = I.

    Its ρ_s at this step size is positive whenever the step is stable. α = 0 gives Lemma 1's U.
    """
    law, size = model.marginal, len(model.law.A)
    hurwitz_spectrum(law.A, model.budget)
    lyapunov = Lyapunov(law.A.T)
    X = lyapunov(np.eye(size))

    def apply(rows: np.ndarray) -> np.ndarray:
        squares = [law.adjoint(np.pad(Y, (1, 0)))[1:, 1:] for Y in rows.reshape(-1, size, size)]
        return rows - step_size * lyapunov(np.array(squares)).reshape(rows.shape)

    if step_size:
        each = preconditioned_cost(law)(1)
        operator = Operator(apply, size**2, lambda count: count * each, size**2)
        X = operator.solve(X.reshape(1, -1), "its bound", model.budget).reshape(X.shape)
    values, vectors = np.linalg.eigh((X + X.T) / 2)
    if values[0] <= 0:
        raise TheoryError(
            "the mean matrix A is too ill-conditioned to find U; rescale the coordinates"
        )
    return vectors / np.sqrt(values) @ vectors.T


def _transform(model: Model, transform: Any) -> np.ndarray:
    size = len(model.law.A)
    if transform is None or isinstance(transform, str):
        name = "identity" if transform is None else transform
        one_of("transform", name, ["identity", "lyapunov"])
        return np.eye(size) if name == "identity" else mean_square_transform(model, 0)
    given = transform.matrix if isinstance(transform, Transform) else transform
    matrix = shaped("transform", given, (size, size), "like the mean matrix A")
    if np.linalg.matrix_rank(matrix) < size:
        raise ValueError("transform is singular; it must be an invertible matrix")
    return matrix
