"""`exact_mse` against a brute-force recursion, and where float64 makes it hard."""

import decimal
import math

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import tts_jax as tts
from tests.theory.cases import (
    IID,
    MARKOV,
    assert_curves,
    brute_force,
    chain_of,
    random_finite,
    squared_norms,
)
from tts_jax import theory
from tts_jax.theory import cascade, normal_modes, projection

STEPS = [0, 1, 2, 3, 7, 8, 9, 33, 100]


@pytest.fixture(params=["squaring", "stepping"])
def _either_way(request, monkeypatch):
    """Small problems are always squared, unless squaring is made to look slow."""
    if request.param == "stepping":
        monkeypatch.setattr(cascade.Cascade, "plan", lambda _, counts, __: int(counts.max()))


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("markov", [False, True])
@pytest.mark.parametrize(("size", "burn_in", "share"), [(1, 0, 0.5), (3, 8, 0.3), (4, 1, 1.05)])
def test_finite_problems_agree_with_brute_force(size, burn_in, share, markov):
    problem = random_finite(size, size, markov=markov)
    step, initial = share * theory.max_step_size(problem), np.arange(size) - 1.0
    exact = theory.exact_mse(tts.LSA(problem, step, initial=initial, burn_in=burn_in), STEPS)
    moments = brute_force(*chain_of(problem), step, initial, 100, burn_in)
    assert_curves(exact, "error", squared_norms(moments, np.eye(size), problem.optimum))


def test_gaussian_noise_acts_as_any_noise_with_its_moments():
    A, b, initial = np.array([[1, -2], [0.5, 2]]), np.array([1, -3]), [2, 1]
    kicks = np.sqrt(6) * np.vstack([np.eye(6), -np.eye(6)])
    twin = tts.FiniteLinear(A + 0.7 * kicks[:, :4].reshape(-1, 2, 2), b + 1.5 * kicks[:, 4:])
    problem = tts.GaussianLinear(A, b, 0.7, 1.5)
    exact = theory.exact_mse(tts.LSA(problem, 0.2, initial=initial), STEPS)
    moments = brute_force(*chain_of(twin), 0.2, initial, 100)
    assert_curves(exact, "error", squared_norms(moments, np.eye(2), problem.optimum))
    assert theory.max_step_size(problem) == pytest.approx(theory.max_step_size(twin), 1e-12)
    np.testing.assert_allclose(*(theory.mse_bound(tts.LSA(p, 0.1), STEPS) for p in (problem, twin)))


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("shape", ["tall", "dependent", "wide", "sparse"])
def test_least_squares_agrees_with_brute_force(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3, 5) if shape == "wide" else (9, 4))
    X = X @ np.triu(np.ones((4, 6))) / 2 if shape == "dependent" else X
    X = X * (X > 0) if shape == "sparse" else X
    y, initial, count = rng.normal(size=len(X)), rng.normal(size=X.shape[1]), len(X)
    problem = tts.LeastSquares(scipy.sparse.csr_array(X) if shape == "sparse" else X, y)
    lsa = tts.LSA(problem, 0.05, initial=initial)
    uniform = np.full((count, count), 1 / count)
    samples = X[:, :, None] * X[:, None], y[:, None] * X, uniform, uniform[0]
    moments = brute_force(*samples, 0.05, initial, 100)
    nearest, scaled = (
        initial + np.linalg.pinv(X, rtol=1e-10) @ (y - X @ initial),
        X / np.sqrt(2 * count),
    )
    exact = theory.exact_mse(lsa, STEPS)
    assert_curves(exact, "error", squared_norms(moments, np.eye(len(initial)), nearest))
    assert_curves(exact, "gap", squared_norms(moments, scaled, scaled @ nearest))


@pytest.mark.parametrize("twist", [0, 1])
def test_the_modes_of_a_normal_matrix_give_the_general_answer(twist, monkeypatch):
    rng = np.random.default_rng(1)
    rotation = np.linalg.qr(rng.normal(size=(19, 19)))[0]
    blocks = [[[k / 4, twist], [-twist, k / 4]] for k in range(1, 9)]
    A = rotation @ scipy.linalg.block_diag(*blocks, 0.01, 1, 1) @ rotation.T
    problem = tts.GaussianLinear(A, rng.normal(size=19), 0.1, 1)
    lsa = tts.LSA(problem, 0.1, initial=rng.normal(size=19), burn_in=5)
    steps = [*STEPS, 10**4, 10**9]
    with monkeypatch.context() as patch:
        patch.setattr(theory.curves, "square_cascade", None)
        by_modes = theory.exact_mse(lsa, steps)
    monkeypatch.setattr(normal_modes, "SMALL", 19)
    general = theory.exact_mse(lsa, steps)
    np.testing.assert_allclose(by_modes.to_dataarray(), general.to_dataarray(), rtol=1e-8)


@pytest.mark.parametrize("burn_in", [0, 20, 10**5])
@pytest.mark.parametrize(
    "problem",
    [IID, MARKOV, tts.GaussianLinear(np.eye(2), [0, 0], 1)],
    ids=["independent", "markov", "no noise at the optimum"],
)
def test_holding_settled_moments_gives_the_same_curves(problem, burn_in, monkeypatch):
    lsa = tts.LSA(problem, 0.3, initial=[3, -1], burn_in=burn_in)
    steps = [10, 100, 1000, 10**6, 10**9]
    squared = theory.exact_mse(lsa, steps)
    # Only the second moments are stepped, and never as far as the steps that are asked for.
    monkeypatch.setattr(cascade.Cascade, "plan", lambda c, *_: 3000 * (c.parts[0].size % 6 == 0))
    monkeypatch.setattr(
        cascade, "_squaring_entries", lambda parts: 2**40 * (parts[0].size % 6 == 0)
    )
    held = theory.exact_mse(lsa, steps)
    for name in held:
        # Under Markov data the variance at 10⁹ is 10⁻⁷ of the bias, from which it is split.
        tolerance = 1e-6 if name == "error_variance" else 1e-9
        np.testing.assert_allclose(held[name], squared[name], rtol=tolerance, atol=1e-90)


def test_a_large_problem_reaches_its_limit():
    rng = np.random.default_rng(2)
    problem = tts.GaussianLinear(np.eye(90) + rng.normal(size=(90, 90)) / 20, np.ones(90), 0.1, 1)
    lsa = tts.LSA(problem, theory.max_step_size(problem) / 2)
    curve = theory.exact_mse(lsa, 10**12)
    assert curve["last_error"] == pytest.approx(np.trace(theory.stationary_covariance(lsa)), 1e-9)
    assert 1e12 * curve["error"] == pytest.approx(np.trace(theory.asymptotic_covariance(lsa)), 1e-9)


def unprojected(lsa, steps, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(theory.curves, "projected", lambda cascade, first, *_: (cascade, first))
        return theory.exact_mse(lsa, steps).to_dataarray()


@pytest.mark.parametrize(("method", "size", "share"), [("gtd2", 15, 0.5), ("td", 30, 1.01)])
def test_a_krylov_space_gives_the_same_curves(method, size, share, monkeypatch):
    features = np.random.default_rng(0).normal(size=(90, size))
    mdp = tts.catalog.garnet(90, 2)
    problem = tts.PolicyEvaluation(mdp, features, 0.9, method=method, sampling="iid")
    lsa = tts.LSA(problem, share * theory.max_step_size(problem), burn_in=7)
    steps = [*STEPS, 1000, 10**4, 10**9]
    whole = unprojected(lsa, steps, monkeypatch)
    assert np.isinf(whole).any() == (share > 1)

    def shrunk(*arguments):
        small, start = projection.projected(*arguments)
        assert start.size < arguments[1].size / 2
        return small, start

    monkeypatch.setattr(theory.curves, "projected", shrunk)
    small = theory.exact_mse(lsa, steps)
    np.testing.assert_allclose(small.to_dataarray(), whole, rtol=1e-9)


def test_a_krylov_space_is_not_used_where_its_rounding_would_show(monkeypatch):
    X = np.random.default_rng(0).normal(size=(200, 32))
    lsa = tts.LSA(tts.LeastSquares(X, np.zeros(200)), 0.003, initial=1)
    steps = [10**4, 3 * 10**4, 10**9]
    curve = theory.exact_mse(lsa, steps)
    assert 0 < curve["last_error"][1] < 1e-20
    np.testing.assert_array_equal(curve.to_dataarray(), unprojected(lsa, steps, monkeypatch))


def test_td_with_a_hundred_features_reaches_its_limit():
    features = np.random.default_rng(0).normal(size=(500, 100))
    mdp = tts.catalog.garnet(500, 1, branching=2)
    problem = tts.PolicyEvaluation(mdp, features, 0.5, method="td", sampling="iid")
    lsa = tts.LSA(problem, theory.max_step_size(problem) / 2)
    curve = theory.exact_mse(lsa, 10**15)
    assert curve["last_error"] == pytest.approx(np.trace(theory.stationary_covariance(lsa)), 1e-9)
    assert 1e15 * curve["error"] == pytest.approx(np.trace(theory.asymptotic_covariance(lsa)), 1e-8)


def scalar_curves(rate, noise, step_size, step):
    """Return both errors of e ← (1 − α·rate)e + α·noise·ξ from e = 1, to 80 digits."""
    with decimal.localcontext(prec=120):
        rate, noise, alpha = map(decimal.Decimal, (rate, noise, step_size))
        p = 1 - alpha * rate
        squares, plain = (1 - p ** (2 * step)) / (1 - p**2), (1 - p**step) / (1 - p)
        total = (1 - p ** (step + 1)) ** 2
        total += (alpha * noise) ** 2 * (step - 2 * p * plain + p**2 * squares)
        last = p ** (2 * step) + (alpha * noise) ** 2 * squares
        return float(last), float(total / (alpha * rate * (step + 1)) ** 2)


@pytest.mark.parametrize("step_size", [0.5, 1e-6, 1e-13, 1e-18])
@pytest.mark.parametrize("noise", [1e-20, 3])
def test_rounding_does_not_grow_with_the_step_or_its_smallness(step_size, noise):
    rates, steps = [1, 1e-9], [1, 50, 10**6, 10**9, 10**13 + 1, 10**18]
    lsa = tts.LSA(tts.GaussianLinear(np.diag(rates), [0, 0], 0, noise), step_size, initial=1)
    exact = theory.exact_mse(lsa, steps)
    wanted = [np.sum([scalar_curves(r, noise, step_size, t) for r in rates], 0) for t in steps]
    np.testing.assert_allclose(exact[["last_error", "error"]].to_dataarray().T, wanted, rtol=1e-12)


@pytest.mark.parametrize("step_size", [0.1, 1e-10])
def test_a_chain_does_not_drift(step_size):
    lsa = tts.LSA(MARKOV, step_size)
    curve, offset = theory.exact_mse(lsa, 9 * 10**18), np.sum(theory.bias(lsa) ** 2)
    spread = np.trace(theory.stationary_covariance(lsa))
    assert curve["last_error"] == pytest.approx(offset + spread, rel=1e-11, abs=0)
    if step_size == 0.1:
        assert curve["error"] == pytest.approx(offset, 1e-12)


def test_a_periodic_chain_does_not_drift():
    cycle = np.roll(np.eye(3), 1, axis=1)
    lsa = tts.LSA(tts.FiniteLinear(IID.As, IID.bs, transitions=cycle), 0.2)
    early, late = theory.exact_mse(lsa, [1000, 9 * 10**18])["last_error"].values
    assert late == pytest.approx(early, 1e-12)


def test_the_units_of_the_coordinates_do_not_matter():
    units = np.array([1e-3, 1e3])
    scaled = tts.FiniteLinear(
        units[:, None] * MARKOV.As / units, units * MARKOV.bs, transitions=MARKOV.transitions
    )
    assert theory.max_step_size(scaled) == pytest.approx(theory.max_step_size(MARKOV), 1e-11)
    for covariance in theory.stationary_covariance, theory.asymptotic_covariance:
        wanted = np.outer(units, units) * covariance(MARKOV, 0.1)
        np.testing.assert_allclose(covariance(scaled, 0.1), wanted, rtol=1e-10)
    exact = theory.exact_mse(tts.LSA(scaled, 0.1), STEPS)
    moments = brute_force(*chain_of(MARKOV), 0.1, [0, 0], 100)
    curves = squared_norms(moments, np.diag(units), scaled.optimum)
    np.testing.assert_allclose(exact["error"], curves["", ""][STEPS], rtol=1e-10)


@pytest.mark.parametrize("problem", [IID, MARKOV])
def test_past_the_threshold_the_error_is_huge_and_then_infinite(problem):
    lsa = tts.LSA(problem, 1.02 * theory.max_step_size(problem), initial=[1, -1])
    curve = theory.exact_mse(lsa, [1000, 10**6, 10**18])
    moments = brute_force(*chain_of(problem), float(lsa.step_size), [1, -1], 1000)
    wanted = squared_norms(moments, np.eye(2), problem.optimum)["last_", ""][-1]
    assert wanted > 1e10
    assert curve["last_error"][0] == pytest.approx(wanted, 1e-9)
    assert np.isposinf(curve[["error", "last_error", "error_variance"]].to_dataarray()[:, 1:]).all()
    assert np.isfinite(curve["error_bias"]).all()


def test_an_unstable_mode_counts_only_if_something_excites_it():
    problem = tts.FiniteLinear([np.diag([1, -1]), np.diag([2, -1])], [[1, 0], [0, 0]])
    stable = tts.FiniteLinear([1, 2], [1, 0])
    quiet, alone = (theory.exact_mse(tts.LSA(p, 0.5), [10, 10**9]) for p in (problem, stable))
    np.testing.assert_allclose(quiet.to_dataarray(), alone.to_dataarray(), rtol=1e-13)
    excited = theory.exact_mse(tts.LSA(problem, 0.5, initial=[0, 1e-9]), 10**9)
    assert np.isposinf(excited.to_dataarray()).all()


def test_a_problem_without_noise_has_no_variance():
    curve = theory.exact_mse(tts.LSA(tts.GaussianLinear(1, 0), 0.5, initial=1), [3, 400])
    assert not curve["error_variance"].any()
    assert curve["last_error"].values.tolist() == [0.5**6, 0.5**800]


def test_steps_come_in_any_order_and_as_whole_floats():
    lsa = tts.LSA(IID, tts.PowerLaw(0.1, 0), burn_in=2)
    curve = theory.exact_mse(lsa, [1e3, 0, 2**62 + 1, 1e3], max_seconds=math.inf)
    assert curve["step"].values.tolist() == [1000, 0, 2**62 + 1, 1000]
    assert curve["error"][0] == curve["error"][3] == theory.exact_mse(lsa, 1000)["error"][0]
    assert curve["error"][1] == pytest.approx(np.sum(IID.optimum**2))


@pytest.mark.parametrize("problem", [IID, MARKOV])
def test_richardson_romberg_is_two_runs_on_the_same_samples(problem):
    As, bs, moves, first = chain_of(problem)
    stacked = np.kron(np.diag([1, 2]), As), np.kron([1, 2], bs), moves, first
    moments = brute_force(*stacked, 0.1, [1, -1, 1, -1], 100, burn_in=3)
    method = tts.RichardsonRomberg(problem, 0.1, initial=[1, -1], burn_in=3)
    curves = squared_norms(moments, np.kron([2, -1], np.eye(2)), problem.optimum)
    assert_curves(theory.exact_mse(method, STEPS), "error", curves)
    assert theory.max_step_size(method) == theory.max_step_size(problem) / 2
    late = theory.exact_mse(method, 10**8).squeeze()
    spread, growth = theory.stationary_covariance(method), theory.asymptotic_covariance(method)
    assert late["last_error_variance"] == pytest.approx(np.trace(spread), 1e-11)
    assert 1e8 * late["error_variance"] == pytest.approx(np.trace(growth), 1e-5)
