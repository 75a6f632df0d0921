"""What the theory will not answer, and what it says instead."""

import equinox as eqx
import numpy as np
import pytest
import scipy.sparse

import tts_jax as tts
from tests.theory.cases import IID, MARKOV, random_finite
from tts_jax import theory
from tts_jax.theory import TheoryError, UnstableError

LSA = tts.LSA(IID, 0.1)
logged = tts.PolicyEvaluation.from_transitions
NEED_STABILITY = [
    lambda lsa: theory.bias(lsa),
    lambda lsa: theory.stationary_covariance(lsa),
    lambda lsa: theory.asymptotic_covariance(lsa),
    lambda lsa: theory.mse_bound(lsa, 10),
]
NEED_HURWITZ = [
    *NEED_STABILITY,
    lambda lsa: theory.max_step_size(lsa),
    lambda lsa: theory.first_order_bias(lsa),
    lambda lsa: theory.asymptotic_covariance(lsa.problem),
    lambda lsa: theory.hurwitz_transform(lsa),
]


class Custom(tts.GaussianLinear):
    def direction(self, theta, x):
        return 2 * super().direction(theta, x)


@pytest.mark.parametrize("ask", NEED_HURWITZ)
@pytest.mark.parametrize(
    ("problem", "eigenvalue"),
    [
        (tts.FiniteLinear([1, -2], [1, 1]), "-0.5"),
        (tts.GaussianLinear([[0, -1], [1, 0]], [1, 1], 1), r"-?0\+1j"),
    ],
)
def test_a_mean_matrix_that_is_not_hurwitz_is_named(problem, eigenvalue, ask):
    with pytest.raises(UnstableError, match=f"not Hurwitz: it has the eigenvalue {eigenvalue}"):
        ask(tts.LSA(problem, 0.1))


def test_a_singular_mean_matrix_is_named():
    with pytest.raises(UnstableError, match="singular"):
        theory.max_step_size([[[1, 1], [1, 1]], [[2, 2], [2, 2]]])
    with pytest.raises(TheoryError, match="every feature is zero"):
        theory.max_step_size(tts.LeastSquares(np.zeros((3, 2)), np.ones(3)))


@pytest.mark.parametrize("ask", NEED_STABILITY)
def test_an_unstable_step_has_no_long_run(ask):
    with pytest.raises(UnstableError, match=r"step_size is 1, but .* at 0.987725"):
        ask(tts.LSA(IID, 1))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: theory.exact_mse(tts.LSA(IID, tts.PowerLaw(1, 1)), 1), "schedule PowerLaw"),
        (lambda: theory.max_step_size(tts.catalog.boyan(trace_decay=0.5)), "trace_decay is 0.5"),
        (lambda: theory.max_step_size(logged([1], [2], [1], discount=0.5)), "has no solution"),
        (lambda: theory.bias(logged([1], [0], [1], [0], discount=1, method="td"), 1), "is zero"),
        (lambda: theory.bias(IID, lambda k: 0.1), "schedule"),
        (lambda: theory.max_step_size(tts.catalog.paper_lqr()), "samples of a LQR"),
        (lambda: theory.max_step_size(Custom(1, 1)), "samples of a Custom"),
        (
            lambda: theory.exact_mse(tts.TwoTimeScaleSGD(tts.catalog.paper_lqr(), 0.1, 0.1), 1),
            "does not cover TwoTimeScaleSGD",
        ),
        (lambda: theory.mse_bound(tts.LSA(MARKOV, 0.1), 1), "these are Markov"),
        (lambda: theory.mse_bound(tts.LSA(IID, 0), 1), "step_size is 0"),
        (lambda: theory.mse_bound(tts.LSA(IID, 0.1, burn_in=1), 1, kind="paper"), "burn_in"),
        (lambda: theory.mse_bound(tts.LSA(IID, 0.7), 1, transform="identity"), "ρ_s is -"),
        (lambda: theory.mse_lower_bound(LSA, 1), "constant, symmetric"),
        (lambda: theory.mse_lower_bound(tts.LSA(tts.catalog.slow_axis(), 0.7), 1), "0.666667"),
        (lambda: theory.two_time_scale_covariance(MARKOV, slow=1), "these are Markov"),
        (lambda: theory.two_time_scale_covariance([[1, 0], [0, -1]], 1, 1), "fast block"),
        (lambda: theory.two_time_scale_covariance([[1, 2], [1, 1]], 1, 1), "slow drift"),
        (lambda: theory.two_time_scale_covariance(np.eye(2), 1, 1, beta_bar=3), "slow drift"),
    ],
)
def test_cases_outside_the_theory(ask, message):
    with pytest.raises(TheoryError, match=message):
        ask()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: theory.exact_mse(IID, 1), "algorithm is FiniteLinear"),
        (lambda: theory.exact_mse(LSA, -1), "steps is -1"),
        (lambda: theory.exact_mse(LSA, [1.5]), "steps is 1.5"),
        (lambda: theory.exact_mse(LSA, []), r"steps has shape \(0,\)"),
        (lambda: theory.exact_mse(LSA, "10"), "steps is"),
        (lambda: theory.exact_mse(LSA, 1, max_seconds=-1), "max_seconds is -1"),
        (lambda: theory.max_step_size(tts.GaussianLinear), "problem is the class GaussianLinear"),
        (lambda: theory.max_step_size(np.eye(2)), r"problem has shape \(2, 2\)"),
        (lambda: theory.max_step_size(eqx.tree_at(lambda p: p.As, IID, 2 * IID.As)), "stale"),
        (lambda: theory.bias(IID), "step_size is missing"),
        (lambda: theory.rho_s(IID, -1), "step_size is -1"),
        (lambda: theory.rho_s(LSA, transform=np.ones((2, 2))), "transform is singular"),
        (lambda: theory.rho_s(LSA, transform=np.eye(3)), "transform has shape"),
        (lambda: theory.rho_d(LSA, transform="lyapunow"), "did you mean 'lyapunov'"),
        (lambda: theory.mse_bound(LSA, 1, kind="loose"), "kind: 'loose' is unknown"),
        (lambda: theory.admissibility([]), "problems must be a list"),
        (lambda: theory.two_time_scale_covariance(np.eye(2), 1, 2), "slow is 2"),
        (lambda: theory.two_time_scale_covariance(IID, 1, 1), "noise_cov is given"),
        (lambda: tts.catalog.sign_flip(0.6), "margin is 0.6"),
        (lambda: tts.catalog.slow_axis(2, 1), "slow is 2"),
    ],
)
def test_bad_arguments_are_named(ask, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        ask()
    assert not isinstance(caught.value, TheoryError)


def test_problems_that_are_too_large_are_refused_with_their_size():
    wide = tts.LeastSquares(scipy.sparse.eye_array(1000, 100_000), np.ones(1000))
    for ask in NEED_HURWITZ:
        with pytest.raises(TheoryError, match="d = 100,000 and 1,000 samples is too large"):
            ask(tts.LSA(wide, 0.1))
    table = tts.PolicyEvaluation(tts.catalog.garnet(5000, 2), None, 0.9, sampling="iid")
    with pytest.raises(TheoryError, match=r"d = 5,000 and [\d,]+ samples is too large"):
        theory.max_step_size(table)
    chain = tts.LSA(random_finite(0, size=30, count=40, markov=True), 1e-6)
    with pytest.raises(TheoryError, match="d = 30 and 40 Markov states is too large"):
        theory.exact_mse(chain, 10**9)
    assert np.isfinite(theory.exact_mse(chain, 10)["error"])


def test_max_seconds_caps_the_cost():
    lsa = tts.LSA(random_finite(0, size=25), 1e-6)
    with pytest.raises(TheoryError, match=r"d = 25 .* within max_seconds=0.01"):
        theory.exact_mse(lsa, 10**9, max_seconds=0.01)
    with pytest.raises(TheoryError, match="mean-square threshold within max_seconds"):
        theory.max_step_size(lsa, max_seconds=0.001)


def test_moments_that_never_settle_are_not_held():
    problem = tts.GaussianLinear(np.eye(80) + np.eye(80, k=1) / 9, np.ones(80), 0.1, 1)
    lsa = tts.LSA(problem, 1.0001 * theory.max_step_size(problem))
    with pytest.raises(TheoryError, match="has not settled"):
        theory.exact_mse(lsa, 10**9, max_seconds=0.5)
