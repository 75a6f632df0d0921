"""Each built-in problem as the theory sees it: a law of samples, and quadratic metrics.

A run moves only within the span of its features. The theory works in an orthonormal basis of that
span, where the mean matrix is regular; the rest of the starting error stays as it is.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from tts_jax.problems.features import dense
from tts_jax.problems.finite_linear import FiniteLinear, matrices
from tts_jax.problems.gaussian_linear import GaussianLinear
from tts_jax.problems.least_squares import LeastSquares
from tts_jax.problems.policy_evaluation import PolicyEvaluation
from tts_jax.problems.td_solution import Quadratic
from tts_jax.theory.chain import Chain
from tts_jax.theory.laws import Dense, Gaussian, Independent, Law, LowRank, augmented
from tts_jax.theory.limits import Budget, TheoryError, seconds
from tts_jax.theory.td import Transitions


class Model(NamedTuple):
    """θ = optimum + basis @ e. Any further coordinates of e, such as GTD's w, start at zero.

    A metric is ‖F (1, θ − θ*)‖², and `factors` has the F of each. That of `error` is by default
    the one of ‖θ − θ*‖².
    """

    law: Law
    optimum: np.ndarray
    basis: np.ndarray
    factors: dict[str, np.ndarray]
    budget: Budget
    ceiling: float = np.inf  # past this step size, rounding grows outside the basis

    @property
    def marginal(self) -> Independent:
        """The law of one sample in the long run."""
        law = self.law.marginal if isinstance(self.law, Chain) else self.law
        assert isinstance(law, Independent)
        return law

    @property
    def readout(self) -> np.ndarray:
        """The matrix that takes e to θ − θ*."""
        return np.pad(self.basis, [(0, 0), (0, len(self.law.A) - self.basis.shape[1])])


class Request(NamedTuple):
    """The start of the run, if it is not the problem's own, and whether only its limit matters."""

    max_seconds: float
    initial: np.ndarray | None = None
    long_run: bool = True


def model_of(problem: Any, request: Request) -> Model:
    # A subclass may sample in its own way, so only the classes themselves are trusted.
    if type(problem) in _READERS:
        problem.check()
        return _READERS[type(problem)](problem, request)
    names = ", ".join(kind.__name__ for kind in _READERS)
    raise TheoryError(
        f"the theory does not know the samples of a {type(problem).__name__}; it covers {names}. "
        "Describe the problem as one of those"
    )


def model_of_sample(sample: Any, max_seconds: float) -> Model:
    """Return the model of matrices that are drawn uniformly, with b_t = 0."""
    As = matrices("problem", sample)
    count, size, _ = As.shape
    law = Dense(augmented(As, np.zeros((count, size))), np.full(count, 1 / count))
    return Model(law, np.zeros(size), np.eye(size), {}, _budget(max_seconds, size, count))


def _gaussian(problem: GaussianLinear, request: Request) -> Model:
    size, noise = len(problem.A), (float(problem.matrix_noise), float(problem.vector_noise))
    law = Gaussian(problem.A, problem.optimum, *noise)
    return Model(law, problem.optimum, np.eye(size), {}, _budget(request.max_seconds, size))


def _finite(problem: FiniteLinear, request: Request) -> Model:
    used, size = problem.probabilities > 0, len(problem.optimum)
    As, weights = problem.As[used], problem.probabilities[used]
    states = 1 if problem.transitions is None else len(As)
    budget = _budget(request.max_seconds, size, len(As), states)
    law: Law
    law = marginal = Dense(augmented(As, problem.bs[used] - As @ problem.optimum), weights)
    if problem.transitions is not None and states > 1:
        draws, lands = problem.transitions[np.ix_(used, used)].T, scipy.sparse.eye_array(states)
        law = Chain(marginal, scipy.sparse.csr_array(draws), lands.tocsr(), weights, weights)
    return Model(law, problem.optimum, np.eye(size), {}, budget)


def _least_squares(problem: LeastSquares, request: Request) -> Model:
    count, size = problem.X.shape
    budget = _budget(request.max_seconds, size, count)
    _require_rows(count, size, budget)
    X = dense(problem.X.matrix())
    basis, root = _span(X, budget)
    residuals = X @ problem.optimum - problem.y
    X = X if basis.shape[1] == size else X @ basis
    left, right = (np.column_stack([first, X])[:, None] for first in (0 * residuals, residuals))
    law = LowRank(left, right, np.zeros(2 * left.shape[2:]), np.full(count, 1 / count))
    gap = np.pad(root, [(0, 0), (1, 0)]) / np.sqrt(2 * count)
    return Model(law, problem.optimum, basis, {"gap": gap}, budget)


def _policy_evaluation(problem: PolicyEvaluation, request: Request) -> Model:
    if problem.trace_decay is not None:
        raise TheoryError(
            f"trace_decay is {problem.trace_decay:g}, and a trace depends on the whole past, which "
            "the theory does not cover; use trace_decay=0, or simulate it"
        )
    count, (states, size) = len(problem.experience.table), problem.features.shape
    states = states if problem.sampling == "markov" else 1
    budget = _budget(request.max_seconds, size, count, states)
    # A gradient method has twice the coordinates, and samples of twice the rank.
    _require_rows(count, size * (1 if problem.method == "td" else 4), budget)
    budget.require("the theory", seconds(30 * size**3), size**2)
    transitions = Transitions.of(problem)
    basis = transitions.basis(problem.method, request.long_run)
    if transitions.walk:
        width = basis.shape[1] * (1 if problem.method == "td" else 2) + 1
        budget.require("the theory", 0, len(transitions.rewards) * width**2)
    initial = problem.initial if request.initial is None else request.initial
    optimum = transitions.fixed_point(problem.optimum, initial, basis)
    law = transitions.law(problem.method, float(problem.ratio), optimum, basis)
    factors = {name: _factor(error, optimum) for name, error in problem.solution.errors.items()}
    # Where no feature reaches, GTD multiplies w by 1 − αη.
    capped = problem.method == "gtd" and basis.shape[1] < size
    return Model(
        law, optimum, basis, factors, budget, 2 / float(problem.ratio) if capped else np.inf
    )


def _factor(error: Quadratic, optimum: np.ndarray) -> np.ndarray:
    root = dense(error.root.matrix())
    varying = np.column_stack([root @ (optimum - error.centre), root])
    return np.vstack([varying, np.sqrt(error.floor) * np.eye(1, varying.shape[1])])


def _span(rows: np.ndarray, budget: Budget) -> tuple[np.ndarray, np.ndarray]:
    """Return an orthonormal basis of the rows' span, I if it is all, and R with ‖Re‖ = ‖rows e‖."""
    count, size = rows.shape
    if count >= size:
        gram = rows.T @ rows
        lengths = np.sqrt(gram.diagonal())
        # The Gram matrix is far cheaper than an SVD, and settles all but the close cases.
        if lengths.all() and np.linalg.eigvalsh(gram / np.outer(lengths, lengths))[0] > 1e-6:
            return np.eye(size), np.linalg.cholesky(gram).T
    budget.require("the span of its features", seconds(20 * rows.size * min(count, size)))
    _, values, vectors = np.linalg.svd(rows, full_matrices=False)
    kept = values > np.finfo(float).eps * max(count, size) * values[0]
    if not kept.any():
        raise TheoryError("every feature is zero, so the mean matrix is singular and θ never moves")
    basis = np.eye(size) if kept.sum() == size else vectors[kept].T
    return basis, values[kept, None] * vectors[kept]


def _require_rows(count: int, size: int, budget: Budget) -> None:
    cost = seconds(4 * count * size * min(count, size), 6 * count * size)
    budget.require("the theory", cost, count * size)


def _budget(max_seconds: float, size: int, samples: int = 0, states: int = 1) -> Budget:
    detail = f" and {states:,} Markov states" if states > 1 else f" and {samples:,} samples"
    budget = Budget.of(max_seconds, f"a problem with d = {size:,}{detail if samples else ''}")
    budget.require("the theory", seconds(6 * states**3), states**2)
    return budget


_READERS: dict[type, Callable[[Any, Request], Model]] = {
    GaussianLinear: _gaussian,
    FiniteLinear: _finite,
    LeastSquares: _least_squares,
    PolicyEvaluation: _policy_evaluation,
}
