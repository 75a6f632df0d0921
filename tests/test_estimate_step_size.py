import numpy as np
import pytest
import scipy.sparse

import tts_jax as tts
from tests.linear_problems import AS, sticky, three_states
from tests.problems import paper_sgd, rotation_lsa

METHODS = ["plug-in", "matrix-free"]


@pytest.mark.parametrize("noise", [0, 2, 5, 10, 20])
@pytest.mark.parametrize(("method", "factor"), [("plug-in", 5), ("matrix-free", 16)])
def test_the_estimate_is_stable_and_near_the_threshold_of_the_papers_problem(method, factor, noise):
    problem = rotation_lsa(noise=noise / np.sqrt(2)).problem
    for seed in range(3):
        estimate = tts.estimate_step_size(problem, method=method, seed=seed)
        assert 1 / factor < estimate.step_size * (101 + noise**2) / 2 < 1


def test_recorded_matrices_give_the_threshold_of_their_own_moments():
    As = AS[np.random.default_rng(0).integers(3, size=4000)]
    mean, squares = As.mean(0), np.mean([np.kron(A, A) for A in As], 0)
    sums = np.kron(mean, np.eye(2)) + np.kron(np.eye(2), mean)
    estimate = tts.estimate_step_size(As, safety=0.25)
    exact = 1 / np.abs(np.linalg.eigvals(np.linalg.solve(sums, squares))).max()
    assert estimate.threshold == pytest.approx(exact)
    assert (float(estimate), estimate.samples) == (estimate.threshold / 4, 4000)
    assert tts.LSA(three_states(markov=False), estimate).step_size == estimate.step_size
    with pytest.warns(UserWarning, match="30 samples are too few"):
        assert tts.estimate_step_size(As[:30]).notes


@pytest.mark.parametrize("method", METHODS)
def test_dependent_samples_get_their_own_far_lower_threshold(method):
    values, moves = np.array([-0.5, 2.5]), np.array([[0.95, 0.05], [0.05, 0.95]])
    step_size = tts.estimate_step_size(sticky(*values, 0.95), method=method).step_size

    def radius(step_size):
        return np.abs(np.linalg.eigvals((1 - step_size * values) ** 2 * moves)).max()

    assert radius(step_size) < 1
    assert max(radius(factor * step_size) for factor in (2, 4, 8)) > 1
    assert radius(values.mean() / np.mean(values**2)) > 1  # half the i.i.d. threshold


@pytest.mark.parametrize(("method", "least"), [("plug-in", 0.4), ("matrix-free", 1 / 16)])
def test_a_gradient_td_method_is_tuned_as_the_stacked_system(method, least):
    problem = tts.catalog.random_walk("dependent", 0.6, method="gtd2", sampling="iid")
    assert least < tts.estimate_step_size(problem, method=method).step_size / 0.831006421 < 0.6


def test_wide_sparse_data_are_tuned_without_a_matrix():
    """Rows that share no column are stable below 2 / ‖x‖², each on its own."""
    lengths = np.linspace(1, 5, 50)
    X = scipy.sparse.csr_array((lengths, (np.arange(50), 40 * np.arange(50))), shape=(50, 2000))
    problem = tts.LeastSquares(X, np.ones(50))
    estimate = tts.estimate_step_size(problem)
    assert estimate.method == "matrix-free"
    assert 1 / 8 < estimate.step_size / (2 / 25) < 1
    with pytest.raises(ValueError, match=r"2000 × 2000 matrices; use 'matrix-free'"):
        tts.estimate_step_size(problem, method="plug-in")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_an_outlying_row_counts_even_if_it_is_not_drawn(form, method):
    X = np.random.default_rng(0).normal(size=(50_000, 4))
    X[0] *= 300
    problem = tts.LeastSquares(form(X), np.ones(len(X)))
    estimate = tts.estimate_step_size(problem, method=method)
    assert estimate.threshold == pytest.approx(tts.theory.max_step_size(problem), rel=0.01)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("A", [np.diag([1, -0.1]), [[0, 1], [-1, 0]]])
def test_a_mean_that_is_not_hurwitz_gets_no_step_size(A, method):
    with pytest.raises(ValueError, match=r"no stable step size.*not Hurwitz"):
        tts.estimate_step_size(tts.GaussianLinear(A, [1, 1]), method=method, max_samples=2**14)


def test_a_refusal_does_not_ask_for_more_samples_than_the_method_can_hold():
    with pytest.raises(ValueError, match="use method='matrix-free' and raise max_samples"):
        tts.estimate_step_size(tts.GaussianLinear(-np.eye(16), np.ones(16)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "plugin"}, ValueError, "method: 'plugin' is unknown"),
        ({"safety": 2}, ValueError, "safety is 2"),
        ({"max_samples": 10}, ValueError, "max_samples is 10"),
        ({"source": paper_sgd().problem}, TypeError, "source is LQR"),
        ({"source": AS[0]}, ValueError, r"source has shape \(2, 2\)"),
        ({"source": AS[:1]}, ValueError, "source holds one matrix"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tts.estimate_step_size(**{"source": sticky()} | options)
