"""The threshold and the stationary state, against their definitions."""

import numpy as np
import pytest

import tts_jax as tts
from tests.theory.cases import MARKOV, chain_of, radius, random_finite
from tts_jax import theory
from tts_jax.theory import solvers


@pytest.mark.parametrize("markov", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_the_threshold_is_the_first_unstable_step(seed, markov):
    problem = random_finite(seed, size=1 + seed % 4, markov=markov)
    (As, _, moves, _), limit = chain_of(problem), theory.max_step_size(problem)
    assert radius(As, moves, limit) == pytest.approx(1, 1e-11)
    assert max(radius(As, moves, step) for step in limit * np.geomspace(1e-3, 0.999, 25)) < 1


def test_a_stable_island_does_not_hide_the_first_crossing():
    problem = tts.FiniteLinear([10, 1], [0, 0], transitions=[[0.01, 0.99], [0.99, 0.01]])
    As, _, moves, _ = chain_of(problem)
    limit = theory.max_step_size(problem)
    assert radius(As, moves, 1) < 1
    assert 0.1 < limit < 0.5
    assert radius(As, moves, limit) == pytest.approx(1, 1e-12)


@pytest.mark.parametrize("rate", [1e-3, 1e-14])
def test_a_slow_chain_with_an_unstable_state_needs_a_step_as_small_as_its_rate(rate):
    moves = [[1 - rate, rate], [rate, 1 - rate]]
    # In continuous time the determinant (6α + rate)(rate − 2α) − rate² vanishes at α = rate/3.
    limit = theory.max_step_size(tts.FiniteLinear([3, -1], [0, 0], transitions=moves))
    assert limit / rate == pytest.approx(1 / 3, 5 * rate + 1e-12)


def test_a_chain_that_forgets_at_once_is_independent():
    independent = random_finite(0)
    As, bs, moves, _ = chain_of(independent)
    chain = tts.FiniteLinear(As, bs, transitions=moves)
    assert theory.max_step_size(chain) == pytest.approx(theory.max_step_size(independent), 1e-12)
    np.testing.assert_allclose(theory.bias(chain, 0.05), 0, atol=1e-14)


def test_states_that_the_chain_never_visits_do_not_count():
    moves = [[0.5, 0.5, 0], [0.5, 0.5, 0], [0.01, 0, 0.99]]
    problem = tts.FiniteLinear([1, 3, -100], [0, 0, 0], transitions=moves)
    assert theory.max_step_size(problem) == pytest.approx(0.8)


def test_a_defective_matrix_keeps_its_threshold():
    A = [[1, 10], [0, 1]]
    assert theory.max_step_size(tts.GaussianLinear(A, [0, 0])) == 2
    assert theory.max_step_size([A, A]) == pytest.approx(2, 1e-4)
    chain = tts.FiniteLinear([A, A], np.eye(2), transitions=[[0.9, 0.1], [0.3, 0.7]])
    assert theory.max_step_size(chain) == pytest.approx(2, 1e-4)


@pytest.mark.parametrize("noise", [1e-9, 0.01, 1e6])
def test_the_gaussian_threshold_of_a_large_matrix(noise):
    size = 101
    root = np.random.default_rng(0).normal(size=(size, size))
    rotation = np.linalg.qr(root - root.T + 30 * np.eye(size))[0]
    rotation *= np.sign(rotation.diagonal())
    # For an orthogonal A each mode's variance is 1 / (2 Re λ − α).
    cosines = np.linalg.eigvals(rotation).real
    limit = theory.max_step_size(tts.GaussianLinear(rotation, np.ones(size), noise))
    below, above = (2 * cosines - limit * share for share in (1 - 1e-9, 1 + 1e-9))
    assert below.min() > 0
    assert limit * noise**2 * np.sum(1 / below) < 1 + 1e-10
    assert above.min() < 0 or limit * noise**2 * np.sum(1 / above) > 1 - 1e-10


@pytest.mark.parametrize("markov", [False, True])
def test_krylov_methods_agree_with_dense_ones(markov, monkeypatch):
    problem = random_finite(3, size=9, count=5, markov=markov)

    def answers():
        limit = theory.max_step_size(problem)
        functions = theory.bias, theory.stationary_covariance, theory.asymptotic_covariance
        return np.hstack([limit, *(f(problem, 0.9 * limit).ravel() for f in functions)])

    results = []
    for dense in True, False:
        monkeypatch.setattr(solvers.Operator, "_tabulates", lambda *_, dense=dense: dense)
        results.append(answers())
    np.testing.assert_allclose(*results, rtol=1e-9)


def test_the_lyapunov_solver_halves_without_splitting_a_complex_pair():
    A, R = np.random.default_rng(0).normal(size=(2, 131, 131))
    A += 15 * np.eye(131)
    X = solvers.Lyapunov(A)(R)
    np.testing.assert_allclose(A @ X + X @ A.T, R, atol=1e-12)


@pytest.mark.parametrize("markov", [False, True])
def test_the_curves_tend_to_the_stationary_answers(markov):
    problem = random_finite(5, markov=markov)
    lsa = tts.LSA(problem, theory.max_step_size(problem) / 2)
    curve = theory.exact_mse(lsa, 10**8).squeeze()
    assert curve["last_error_bias"] == pytest.approx(np.sum(theory.bias(lsa) ** 2), 1e-11)
    spread, growth = theory.stationary_covariance(lsa), theory.asymptotic_covariance(lsa)
    assert curve["last_error_variance"] == pytest.approx(np.trace(spread), 1e-11)
    assert 1e8 * curve["error_variance"] == pytest.approx(np.trace(growth), 1e-5)


def test_small_steps_give_the_classical_limits():
    np.testing.assert_allclose(theory.bias(MARKOV, 1e-12) / 1e-12, theory.first_order_bias(MARKOV))
    np.testing.assert_allclose(
        theory.asymptotic_covariance(MARKOV, 1e-12), theory.asymptotic_covariance(MARKOV)
    )
    assert not theory.stationary_covariance(MARKOV, 0).any()


def test_two_time_scale_limits_are_those_of_the_exact_recursion():
    A, noise = np.array([[2.0, 1], [-1, 3]]), np.array([[1, 0.5], [0.5, 2]])
    limits = theory.two_time_scale_covariance(A, noise, slow=1, beta_bar=1)
    k = np.arange(2**20)[:, None] + 10.0
    steps = np.hstack([1 / k, k**-0.5])[:, :, None]
    maps, sources = np.eye(2) - steps * A, steps * noise * steps.mT
    while len(maps) > 1:  # compose neighbouring steps
        sources = maps[1::2] @ sources[::2] @ maps[1::2].mT + sources[1::2]
        maps = maps[1::2] @ maps[::2]
    tracking = np.array([[1, 0], [A[1, 0] / A[1, 1], 1]])
    C, (slow, fast) = tracking @ sources[0] @ tracking.T, steps[-1, :, 0]
    scaled = [C[0, 0] / slow, C[0, 1] / slow, C[1, 1] / fast]
    np.testing.assert_allclose(scaled, np.ravel(limits), atol=2e-3)


def test_two_time_scale_limits_take_the_noise_from_a_problem():
    A = [[2, 1], [-1, 3]]
    problem = tts.GaussianLinear(A, [3, 2], matrix_noise=1, vector_noise=2)
    np.testing.assert_allclose(
        theory.two_time_scale_covariance(problem, slow=1), theory.two_time_scale_covariance(A, 6, 1)
    )
