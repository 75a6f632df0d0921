"""The long run at a constant step size: bias, and the covariances of the iterate and the average.

The stationary moments are those that gain nothing in a step. With μ = E[e] and f_t = e_t − μ,

    t Cov(θ̂_t) → Λ = Y + Yᵀ − Cov(e),        Y = Σ_{k≥0} E[f_{t+k} f_tᵀ]

and Y is a sum of powers of the mean's recursion. As α → 0, μ → αB₁ and Λ → A⁻¹ΓA⁻ᵀ, where Γ is
the long-run covariance of ζ_t.
"""

from typing import Any

import numpy as np

from tts_jax.theory.arguments import Setting, setting_of
from tts_jax.theory.laws import Law
from tts_jax.theory.limits import MAX_SECONDS
from tts_jax.theory.moments import Triangles, by_state, mean_cost, mean_gain, square_gain, to_rows
from tts_jax.theory.small_steps import SmallSteps, preconditioned_cost
from tts_jax.theory.solvers import Operator
from tts_jax.theory.stability import require_stable


def bias(problem: Any, step_size: Any = None, *, max_seconds: float = MAX_SECONDS) -> np.ndarray:
    """Return the limit of E[θ̂_t] − θ*, a vector. It is zero for i.i.d. data.

    Pass a problem and a step size, or an algorithm.

    >>> import tts_jax as tts
    >>> sticky = tts.FiniteLinear([0.2, 1.8], [1, 1], transitions=[[0.9, 0.1], [0.1, 0.9]])
    >>> bias(sticky, 0.1).round(4)
    array([0.2238])
    """
    return _Stationary(setting_of(problem, step_size, max_seconds)).bias()


def bias_if_stable(algorithm: Any, max_seconds: float) -> np.ndarray:
    """Return `bias` without the check of stability, which is most of its cost."""
    return _Stationary(setting_of(algorithm, None, max_seconds), known_stable=True).bias()


def first_order_bias(problem: Any, *, max_seconds: float = MAX_SECONDS) -> np.ndarray:
    """Return B₁, where the bias at step size α is αB₁ + O(α²).

    >>> import tts_jax as tts
    >>> sticky = tts.FiniteLinear([0.2, 1.8], [1, 1], transitions=[[0.9, 0.1], [0.1, 0.9]])
    >>> first_order_bias(sticky).round(10)
    array([2.56])
    """
    state = _Stationary(setting_of(problem, 0, max_seconds))
    return state.readout @ state.small.vectors(state.law.drift(_constant(state.law)))[0, 0, 1:]


def stationary_covariance(
    problem: Any, step_size: Any = None, *, max_seconds: float = MAX_SECONDS
) -> np.ndarray:
    """Return the limit of Cov(θ_t), for the last iterate.

    >>> import tts_jax as tts
    >>> stationary_covariance(tts.GaussianLinear(A=1, b=0, vector_noise=3), 0.5).round(12)
    array([[3.]])
    """
    state = _Stationary(setting_of(problem, step_size, max_seconds))
    X = state.squares()[0]
    return state.visible(X[1:, 1:] - np.outer(X[0, 1:], X[0, 1:]))


def asymptotic_covariance(
    problem: Any, step_size: Any = None, *, max_seconds: float = MAX_SECONDS
) -> np.ndarray:
    """Return the limit of t · Cov(θ̂_t), for the average.

    A problem without a step size gives the classical limit as α → 0. If A_t is random, the
    covariance at a real step size differs from that.

    >>> import tts_jax as tts
    >>> problem = tts.GaussianLinear(A=1, b=1, matrix_noise=1)
    >>> asymptotic_covariance(problem).round(12), asymptotic_covariance(problem, 0.5).round(12)
    (array([[1.]]), array([[1.5]]))
    """
    state = _Stationary(setting_of(problem, step_size, max_seconds, default=0))
    if state.step_size == 0:
        inverse = np.linalg.inv(state.law.A)
        return state.visible(inverse @ noise_covariance(state.law) @ inverse.T)
    X = state.squares()
    centred = X[:, 1:] - X[0, 0, 1:, None] * X[:, :1]  # E[f xᵀ] in each state
    Y = state.accumulate(centred)[0, :, 1:]
    return state.visible(Y + Y.T - centred[0, :, 1:])


def noise_covariance(law: Law) -> np.ndarray:
    """Return Γ = Σ_k E[ζ_k ζ_0ᵀ], over all integers k."""
    constant = _constant(law)
    same_step = law.sandwich(constant[..., None] * constant[..., None, :])[0, 0]
    earlier = -SmallSteps(law).deviations(law.drift(constant))
    lagged = law.drift(earlier[:, 0, :, None] * constant[0])[0]
    return (same_step + lagged + lagged.T)[1:, 1:]


def _constant(law: Law) -> np.ndarray:
    """Return the mean of x when the chain is stationary and e = 0."""
    return by_state(np.eye(1, law.states * law.size), law.size)


class _Stationary:
    def __init__(self, setting: Setting, known_stable: bool = False):
        if not known_stable:
            require_stable(setting)
        self.law, self.readout, self.step_size = setting.law, setting.readout, setting.step_size
        self.small, self.budget = SmallSteps(self.law), setting.model.budget

    def visible(self, covariance: np.ndarray) -> np.ndarray:
        seen = self.readout @ covariance @ self.readout.T
        return (seen + seen.T) / 2

    def bias(self) -> np.ndarray:
        return self.readout @ self.mean()[0, 0, 1:]

    def mean(self) -> np.ndarray:
        constant = _constant(self.law)
        if self.law.states == 1 or self.step_size == 0:
            return constant
        drift = self.law.drift(constant)
        drift[0] = 0  # E ζ, whose rounding error would swamp the bias of a small step
        return constant + self.accumulate(-self.step_size * drift)

    def accumulate(self, source: np.ndarray) -> np.ndarray:
        """Sum the mean's recursion over all steps, from vectors whose constant totals zero."""
        law, step_size = self.law, self.step_size

        def apply(rows: np.ndarray) -> np.ndarray:
            gain = by_state(mean_gain(law, step_size, rows), law.size)
            # The constant never changes, which leaves it free. This pins it to zero.
            gain[0, :, 0] = -step_size * rows[:, 0]
            return to_rows(self.small.vectors(self._per_step(gain)))

        size, footprint = law.states * law.size, law.footprint // law.size
        operator = Operator(apply, size, lambda count: 2 * mean_cost(law, count), footprint)
        right = to_rows(self.small.vectors(self._per_step(-source)))
        return by_state(operator.solve(right, "its stationary mean", self.budget), law.size)

    def squares(self) -> np.ndarray:
        """Return X in each state. Its first row and column are the mean, and drive the rest."""
        law, triangles = self.law, Triangles(self.law, bordered=False)
        border = np.zeros((law.states, 1, law.size, law.size))
        border[..., 0] = border[..., 0, :] = self.mean()
        if self.step_size == 0:
            return border[:, 0]

        def apply(X: np.ndarray) -> np.ndarray:
            gain = square_gain(law, self.step_size, X)
            gain[..., 0] = gain[..., 0, :] = 0
            return triangles.pack(self.small.matrices(self._per_step(gain)))

        cost, task = preconditioned_cost(law), "its stationary covariance"
        operator = Operator(
            lambda rows: apply(triangles.unpack(rows)), triangles.size, cost, law.footprint
        )
        return (border + triangles.unpack(operator.solve(-apply(border), task, self.budget)))[:, 0]

    def _per_step(self, gain: np.ndarray) -> np.ndarray:
        """Turn the total of a gain, which is −α times a drift, into that drift."""
        return np.concatenate([gain[:1] / -self.step_size, gain[1:]])
