"""The paper's objects: ρ_d, ρ_s, Lemma 1, and bounds that never cross the exact curve."""

import numpy as np
import pytest

import tts_jax as tts
from tests.theory.cases import assert_digits, random_finite
from tts_jax import theory

STEPS = [0, 1, 2, 5, 10, 30, 100, 1000, 10**4, 10**6, 10**12]
# The tight bound can be attained.
MARGIN = 1 + 1e-7


@pytest.mark.parametrize("kind", ["symmetric", "definite", "hurwitz"])
def test_upper_bounds_stay_above_the_exact_curve_at_every_stable_step(kind):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        problem = random_finite(seed, size=1 + seed % 4, kind=kind)
        step = theory.max_step_size(problem) * rng.choice([0.01, 0.3, 0.7, 0.99])
        initial = rng.normal(size=problem.optimum.shape) * 10 ** rng.uniform(-1, 2)
        lsa = tts.LSA(problem, step, initial=initial)
        exact, tight = theory.exact_mse(lsa, STEPS)["error"], theory.mse_bound(lsa, STEPS)
        assert (exact <= MARGIN * tight).all()
        assert (exact <= theory.mse_bound(lsa, STEPS, kind="paper")).all()
        assert tight[-1] < 1e-3 * tight[-3]
        tail = tts.LSA(problem, step, initial=initial, burn_in=rng.choice([1, 20, 5000]))
        assert (
            theory.exact_mse(tail, STEPS)["error"] <= MARGIN * theory.mse_bound(tail, STEPS)
        ).all()


def test_the_simplest_case_in_which_the_draft_source_fails():
    lsa = tts.LSA(tts.GaussianLinear(A=1, b=0), 0.1, initial=1)
    exact = theory.exact_mse(lsa, 100)["error"].item()
    bounds = [theory.mse_bound(lsa, 100, kind=kind).item() for kind in ("tight", "paper")]
    assert_digits([exact, *bounds], "0.0098024918 0.0098029605 0.0227559028")
    draft = (1 + 2 / (0.1 * theory.rho_d(lsa))) / (0.1 * theory.rho_s(lsa)) / 101**2
    assert draft < exact


def test_theorem_1_has_its_stated_constants():
    problem = random_finite(0, kind="definite")
    law, step, optimum = problem.probabilities, 0.02, problem.optimum
    A, b = np.tensordot(law, problem.As, 1), law @ problem.bs
    variance = law @ np.linalg.norm(problem.As - A, 2, axis=(1, 2)) ** 2 * optimum @ optimum
    variance += law @ np.sum((problem.bs - b) ** 2, axis=1)
    U = theory.hurwitz_transform(problem).matrix
    rho_d, rho_s = theory.rho_d(problem, step, U), theory.rho_s(problem, step, U)
    factor = (1 + 4 / (step * rho_d)) * 2 * np.linalg.cond(U) ** 2 / (step * rho_s)
    bound = theory.mse_bound(tts.LSA(problem, step), 99, kind="paper", transform="lyapunov")
    assert bound == pytest.approx(factor * (optimum @ optimum / 1e4 + 2 * step**2 * variance / 100))


@pytest.mark.parametrize("size", [1, 2, 30])
def test_theorem_1_holds_under_gaussian_noise(size):
    problem = tts.GaussianLinear(np.eye(size), np.ones(size), 1, 1)
    lsa = tts.LSA(problem, theory.max_step_size(problem) / 2)
    assert (
        theory.exact_mse(lsa, STEPS)["error"] <= theory.mse_bound(lsa, STEPS, kind="paper")
    ).all()


def test_the_lower_bound_has_its_stated_form_and_stays_below():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        rates, noise, start = np.sort(10 ** rng.uniform(-2, 1, 2)), rng.uniform(0, 3), rng.normal()
        step = 2 / rates.sum() * rng.choice([0.001, 0.5, 1])
        lsa = tts.LSA(tts.catalog.slow_axis(*rates, noise), step, initial=[start, 0])
        lower = theory.mse_lower_bound(lsa, STEPS)
        assert (lower <= theory.exact_mse(lsa, STEPS)["error"]).all()
        rho = theory.rho_s(lsa)
        beta = 1 - (1 - step * rho / 2) ** np.arange(102)
        stated = (beta[-1] * start) ** 2 + (step * noise) ** 2 * np.sum(beta[:-1] ** 2)
        assert lower.sel(step=100) == pytest.approx(stated / (step * rho * 101) ** 2, 1e-8)


def test_the_simplest_case_in_which_the_draft_lower_bound_fails():
    lsa = tts.LSA(tts.catalog.slow_axis(noise=0), 0.01, initial=[1, 0])
    exact, rho = theory.exact_mse(lsa, 1)["error"].item(), theory.rho_s(lsa)
    draft = (1 - (1 - 0.01 * rho)) / (0.01 * rho * 2) ** 2
    assert_digits([exact, draft], "0.990025 12.56")
    assert theory.mse_lower_bound(lsa, 1) < exact


def test_the_lower_bound_holds_for_any_constant_symmetric_matrix():
    problem = tts.GaussianLinear([[2, 1], [1, 1]], [1, -1], vector_noise=1)
    lsa = tts.LSA(problem, 0.5)
    ratio = theory.mse_lower_bound(lsa, STEPS) / theory.exact_mse(lsa, STEPS)["error"]
    assert 0.1 < ratio.min() <= ratio.max() < 1


@pytest.mark.parametrize("seed", range(10))
def test_lemma_1(seed):
    problem = random_finite(seed, size=4)
    (U, limit), law = theory.hurwitz_transform(problem), problem.probabilities
    Bs = np.linalg.inv(U) @ problem.As @ U
    B, step = np.tensordot(law, Bs, 1), limit / 2
    rho_d, rho_s = theory.rho_d(problem, step, U), theory.rho_s(problem, step, "lyapunov")
    assert 0 < rho_s <= rho_d
    assert np.linalg.norm(np.eye(4) - step * B, 2) ** 2 == pytest.approx(1 - step * rho_d)
    squares = np.tensordot(law, Bs.mT @ Bs, 1)
    assert rho_s == pytest.approx(np.linalg.eigvalsh(B + B.T - step * squares)[0])
    assert theory.rho_s(problem, limit, U) == pytest.approx(0, abs=1e-10)
    assert limit <= theory.max_step_size(problem)


def test_least_squares_has_the_moments_of_its_rank_one_samples():
    X, y = np.split(np.random.default_rng(0).normal(size=(12, 4)), [3], axis=1)
    problems = tts.LeastSquares(X, y), tts.FiniteLinear(X[:, :, None] * X[:, None], y * X)
    for kind in "tight", "paper":
        bounds = [theory.mse_bound(tts.LSA(p, 0.1), STEPS, kind=kind) for p in problems]
        np.testing.assert_allclose(*bounds)


def test_bounded_data_are_not_weakly_admissible():
    margins = np.array([0.1, 1e-2, 1e-4])
    family = [tts.catalog.sign_flip(margin) for margin in margins]
    verdict = theory.admissibility(family, step_size=0.01)
    assert not verdict.weakly_admissible
    np.testing.assert_allclose(verdict.rho_s, 4 * margins - 0.01)
    np.testing.assert_allclose(verdict.limits, 4 * margins)
    assert theory.admissibility(family).step_size == pytest.approx(2e-4)


def test_bounded_symmetric_semidefinite_data_are_weakly_admissible():
    roots = np.random.default_rng(0).normal(size=(20, 6, 3))
    roots /= np.linalg.norm(roots, axis=2, keepdims=True)
    family = [tts.LeastSquares(X, np.zeros(6)) for X in roots]
    assert theory.admissibility(family, step_size=2).weakly_admissible
    assert not theory.admissibility(family, step_size=2.001).weakly_admissible


def test_but_they_are_not_admissible():
    family = [tts.catalog.flat_curvature(curvature) for curvature in (1, 1e-3, 1e-9)]
    verdict = theory.admissibility(family, step_size=1, margin=1e-6)
    assert verdict.weakly_admissible
    assert not verdict.admissible
    assert theory.admissibility(family[:2], step_size=1, margin=1e-6).admissible


def test_and_symmetry_is_needed():
    dampings = np.array([0.5, 1e-3])
    family = [tts.catalog.slow_rotation(damping) for damping in dampings]
    verdict = theory.admissibility(family, step_size=0.1)
    assert not verdict.weakly_admissible
    np.testing.assert_allclose(verdict.limits, 2 * dampings / (1 + dampings**2))
    np.testing.assert_allclose([theory.max_step_size(p) for p in family], verdict.limits)


def test_a_member_that_is_not_definite_needs_a_transform():
    family = [tts.GaussianLinear([[1, 10], [0, 1]], [0, 0])]
    assert not theory.admissibility(family).weakly_admissible
    assert theory.admissibility(family, transform="lyapunov").admissible
