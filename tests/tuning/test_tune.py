from unittest.mock import Mock

import jax.numpy as jnp
import numpy as np
import pytest

import tts_jax as tts
from tests.tuning.own import Coupled, Mean, PlainSGD
from tts_jax.tuning.pilots import search

pytestmark = pytest.mark.filterwarnings("error::tts_jax.HorizonWarning")


def final(algorithm, steps, metric="error", seeds=256):
    return float(tts.run(algorithm, steps=steps, seeds=seeds, record=[steps]).mean(metric)[0])


def test_the_papers_lqr_shows_the_rate_that_is_predicted():
    sgd = tts.tune(tts.catalog.paper_lqr(), steps=10**5)
    report = tts.diagnose(sgd, 10**5)
    assert (sgd.alpha.exponent, sgd.beta.exponent) == (1, 2 / 3)
    assert report.ok
    assert report.checks["actor stability"].values["slowest"] == pytest.approx(1.03, abs=0.01)
    assert report.min_steps <= 10**6
    result = tts.run(sgd, steps=report.min_steps, seeds=256)
    assert not result.data["diverged"].any()
    assert result.rate("gap").slope == pytest.approx(report.slope, abs=0.1)
    assert result.mean("gap")[-1] * report.min_steps == pytest.approx(report.constant, rel=0.15)


def test_an_lqr_in_other_units_gets_the_same_steps():
    """States a hundred times smaller, and costs a thousand times larger."""
    usual = tts.catalog.paper_lqr()
    other = tts.LQR(usual.A, usual.B, 1e7 * usual.Q, 1e7 * usual.R, 1e-4, 1e-2)
    first, second = (tts.tune(problem, steps=30_000) for problem in (usual, other))
    assert second.alpha(0) * 1e7 == pytest.approx(first.alpha(0), rel=0.02)
    assert second.beta(0) == pytest.approx(first.beta(0), rel=0.02)


@pytest.mark.parametrize("units", [(1, 1), (1e-6, 1e5)])
def test_a_problem_of_ones_own_nears_the_least_possible_error(units):
    """No estimate of θ* from k samples has a variance below 2/k."""
    sgd = tts.tune(Coupled(*units), steps=20_000)
    assert sgd.alpha.exponent == 1
    assert 0.8 < final(sgd, 20_000) * 20_000 / 2 < 2


def test_a_problem_without_a_critic():
    sgd = tts.tune(PlainSGD(), steps=10_000)
    report, scale = tts.diagnose(sgd, 10_000), float(sgd.alpha.scale)
    assert report.ok
    assert report.constant == pytest.approx(scale**2 / (2 * scale - 1), rel=0.05)
    assert 0.8 < final(sgd, 10_000) * 10_000 < 2


def test_the_exponents_follow_the_structure_or_the_user():
    def exponents(problem, **options):
        sgd = tts.tune(problem, steps=10_000, pilots=0, **options)
        return sgd.alpha.exponent, sgd.beta.exponent

    assert exponents(tts.catalog.non_convex()) == (3 / 5, 2 / 5)
    assert exponents(Coupled(), structure="non-convex") == (3 / 5, 2 / 5)
    assert exponents(Coupled(), exponents=(0.8, 0.5)) == (0.8, 0.5)


def test_a_short_horizon_is_flagged():
    with pytest.warns(tts.HorizonWarning, match="steps is 300,"):
        sgd = tts.tune(tts.catalog.paper_lqr(), steps=300)
    assert final(sgd, 300, "gap") < 0.4183  # the gap at the start


@pytest.mark.parametrize(
    ("problem", "message"),
    [(Coupled(unit=-1), "critic that is unstable"), (Coupled(-1), "keeps 'error' from falling")],
)
def test_a_flipped_sign_is_refused(problem, message):
    with pytest.raises(ValueError, match=f"{message}.*tts.diagnose"):
        tts.tune(problem, steps=1000)


def test_a_linear_problem_nears_the_best_of_a_fine_grid():
    """Markov samples bias the average, so the best step is far below the threshold."""
    problem = tts.FiniteLinear([0.2, 1.8], [1, 1], transitions=[[0.9, 0.1], [0.1, 0.9]])

    def error(lsa):
        return tts.theory.exact_mse(lsa, 10**6)["error"].item()

    grid = [
        tts.LSA(problem, x, burn_in=n) for x in np.geomspace(1e-5, 1, 16) for n in (0, 3e4, 1e5)
    ]
    assert error(tts.tune(problem, 10**6)) < 1.5 * min(map(error, grid))


def test_a_linear_problem_of_ones_own():
    """The average's error tends to 1/k for small steps."""
    lsa = tts.tune(Mean(1e4), steps=10_000, initial=100)
    assert lsa.step_size < 1e-4 / 2
    assert final(lsa, 10_000) < 1.5 / 10_000


def test_td_gets_lsa_and_bairds_example_is_refused():
    assert isinstance(tts.tune(tts.catalog.random_walk(method="td"), 1000), tts.LSA)
    with pytest.raises(tts.theory.UnstableError, match="not Hurwitz"):
        tts.tune(tts.catalog.baird(method="td"), 1000)


def test_the_search_finds_a_far_minimum_within_its_budget():
    tried = []

    def score(points):
        tried.extend(points)
        return [np.array([2.0 ** (abs(x - 5) + abs(y + 2))]) for x, y in points]

    assert search(lambda *point: point, [(1, 0), (0, 1)], score, 40)[0] == (5, -2)
    tried.clear()
    search(lambda *point: point, [(1, 0), (0, 1)], score, 8)
    assert len(tried) == len(set(tried)) == 8


class Wide(Coupled):
    def init(self, key):
        return jnp.zeros(10**5), jnp.zeros(10**5), jnp.zeros(2)

    def metrics(self, theta, omega):
        return {"error": theta @ theta}


@pytest.mark.parametrize(
    ("problem", "options", "error", "message"),
    [
        (Coupled, {}, TypeError, "problem is the class Coupled"),
        (Coupled(), {"steps": 0.5}, ValueError, "steps is 0.5"),
        (Coupled(), {"structure": "convex"}, ValueError, "structure: 'convex' is unknown"),
        (Coupled(), {"exponents": (0.5, 1)}, ValueError, "0 ≤ b ≤ a ≤ 1"),
        (Coupled(), {"exponents": 1}, ValueError, "exponents has shape"),
        (Coupled(), {"metric": "gap"}, ValueError, "metric: 'gap' is unknown"),
        (Coupled(), {"pilots": -1}, ValueError, "pilots is -1"),
        (Coupled(), {"initial": 1}, ValueError, "initial is for linear"),
        (Mean(), {"structure": "PL"}, ValueError, "leave them out"),
        (Wide(), {}, ValueError, "200,000 entries.*65,536"),
    ],
)
def test_bad_arguments(problem, options, error, message):
    with pytest.raises(error, match=message):
        tts.tune(problem, **{"steps": 1000} | options)


@pytest.mark.parametrize("progress", [False, True])
def test_the_pilots_show_bars_as_asked(progress, capsys, monkeypatch):
    monkeypatch.setattr(tts.theory, "exact_mse", Mock(side_effect=tts.theory.TheoryError))
    tts.tune(tts.GaussianLinear(1, 1, 1), steps=100, progress=progress)
    assert ("samples" in capsys.readouterr().err) == progress


def test_a_small_gradient_is_not_bought_by_throwing_theta_away():
    """The gradient of this objective vanishes at infinity too."""
    sgd = tts.tune(tts.catalog.non_convex(), steps=10**4, metric="grad_norm_sq")
    assert final(sgd, 10**4) < 0.05
