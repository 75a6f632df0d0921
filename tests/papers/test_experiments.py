"""The cheap experiments, and the parts of the others, against values from elsewhere."""

import jax
import numpy as np
import pytest
import xarray as xr

import tts_jax as tts
from tts_jax.studies.papers import applications, bounds, rates, reproduce
from tts_jax.studies.papers.claims import FAILS, HOLDS, UNDECIDED


def agrees(row, value):
    return abs(row.value - value) < row.high - row.low


def test_the_bounds_against_closed_forms(tmp_path):
    rows = reproduce(["bounds"], tmp_path, True, print)
    bias, rate, *_, upper, lower, draft_upper, draft_lower = rows
    assert [row.verdict for row in rows[-4:]] == [HOLDS, HOLDS, FAILS, FAILS]
    assert {row.verdict for row in rows[:4]} <= {HOLDS, UNDECIDED}

    # On Theorem 2's instance, with p = 1 − α, everything is a geometric sum.
    t, alpha, noise = np.arange(1, 10**5 + 1), bounds.STEP_SIZE, bounds.NOISE
    p, scale = 1 - alpha, alpha**2 * (2 - alpha) ** 2
    kicks = (alpha * noise) ** 2
    error = ((1 - p ** (t + 1)) ** 2 + kicks * np.cumsum((1 - p**t) ** 2)) / (alpha * (t + 1)) ** 2
    recorded = np.geomspace(10**4, 10**5, 11).round().astype(int)
    assert agrees(rate, np.polyfit(np.log(recorded), np.log(error[recorded - 1]), 1)[0])
    assert bias.value == pytest.approx(-2, abs=1e-3)

    terms, rho = 1 / (t + 1) ** 2 + kicks / (t + 1), alpha * (2 - alpha)
    first = (1 + 2 / rho) / rho * terms
    assert draft_upper.value == pytest.approx(np.max(error / first), rel=1e-3)
    beta = 1 - (1 - rho) ** t
    first = (beta + kicks * (np.cumsum(beta) - beta)) / (scale * (t + 1) ** 2)
    assert draft_lower.value == pytest.approx(np.max(first / error), rel=1e-3)
    assert max(upper.value, lower.value) < 0.5


@pytest.mark.parametrize(
    ("step_size", "t", "side", "value"), [(0.1, 100, 0, 0.0059469483), (0.01, 1, 1, 12.56)]
)
def test_the_first_drafts_bounds_at_their_counter_examples(step_size, t, side, value):
    lsa = tts.LSA(tts.catalog.slow_axis(noise=0), step_size, initial=[1, 0])
    assert bounds.first_draft(lsa, 0, xr.DataArray(t))[side] == pytest.approx(value, rel=1e-3)


def test_the_sharp_problem_has_the_slopes_of_its_schedules(tmp_path):
    attained, optimal = reproduce(["sharp"], tmp_path, True, print)
    assert attained.value == pytest.approx(-2 / 3, abs=0.05)
    assert optimal.value == pytest.approx(-5 / 6, abs=0.08)
    assert attained.verdict != FAILS
    assert optimal.verdict != HOLDS


def test_the_nested_loop_loses_only_until_it_is_tuned(tmp_path):
    rows = reproduce(["nested-loop"], tmp_path, True, print)
    assert [row.verdict for row in rows] == [HOLDS, FAILS, HOLDS, FAILS]
    assert rows[1].value == pytest.approx(1, abs=0.1)


def test_the_tuner_needs_its_restarts(tmp_path):
    rows = reproduce(["tuner"], tmp_path, True, print)
    assert [row.verdict for row in rows] == [FAILS, FAILS, HOLDS, HOLDS, HOLDS]


def test_the_step_sizes_of_table_1_meet_the_theorems_conditions():
    theta = np.linspace(0.01, 20, 10**4)
    pl = np.min((theta + 1.5 * np.sin(2 * theta)) ** 2 / (theta**2 + 3 * np.sin(theta) ** 2))
    convex, lojasiewicz, general = rates.ROWS.values()
    assert 4 <= convex.alpha <= convex.beta / 2
    assert 2 / pl <= lojasiewicz.alpha <= lojasiewicz.beta / 4
    assert general.alpha <= general.beta


@pytest.mark.usefixtures("x64")
def test_the_printed_critic_is_equation_76():
    sgd = tts.TwoTimeScaleSGD(tts.catalog.paper_lqr(critic="plain"), 0.1, 0.1)
    problem = applications.printed(sgd).problem
    gain, omega, x = problem.init(jax.random.key(0))
    omega = omega._replace(average_cost=1.5, q_matrix=np.eye(5) + 0.25)
    z = np.asarray(x[0])
    expected = omega.q_matrix - 0.1 * np.outer(z, z) * (z @ omega.q_matrix @ z + 1.5 - z @ z)
    np.testing.assert_allclose(problem.update_omega(gain, omega, x, 0.1).q_matrix, expected)
