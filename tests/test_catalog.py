import numpy as np
import pytest

import tts_jax as tts
from tests.mdp.models import mean_fields, z_scores

STRONG = tts.PowerLaw(4, 1, 23), tts.PowerLaw(8, 2 / 3, 23)
WEAK = tts.PowerLaw(0.25, 3 / 5), tts.PowerLaw(1, 2 / 5)


@pytest.mark.parametrize(
    ("build", "steps", "metric", "slope"),
    [
        (tts.catalog.strongly_convex, STRONG, "error", -2 / 3),
        (tts.catalog.polyak_lojasiewicz, (tts.PowerLaw(1, 1, 23), STRONG[1]), "gap", -2 / 3),
        (tts.catalog.non_convex, WEAK, "grad_norm_sq", -2 / 5),
    ],
)
def test_each_row_of_the_table_of_rates_is_attained(build, steps, metric, slope, x64):
    problem = build()
    assert z_scores(problem, 0.7, 0.2, mean_fields(problem, 0.7, 0.2)).max() < 4
    rise = (problem.objective(0.7001) - problem.objective(0.6999)) / 0.0002
    assert mean_fields(problem, 0.7, problem.exact_critic(0.7)) == pytest.approx((rise, 0))
    result = tts.run(tts.TwoTimeScaleSGD(problem, *steps), steps=300_000, seeds=256)
    assert result.rate(metric, window=(3e3, 3e5)).slope == pytest.approx(slope, abs=0.04)


def test_the_pl_problem_is_pl_and_not_convex(x64):
    problem, grid = tts.catalog.polyak_lojasiewicz(), np.linspace(0.01, 20, 2000)
    values = problem.objective(grid)
    slopes = np.gradient(values, grid)
    assert np.min(slopes**2 / values) > 0.1
    assert np.diff(slopes).min() < 0


@pytest.mark.parametrize("radius", [0.5, 1.3])
def test_a_random_lqr_has_its_radius_and_starts_stable(radius):
    lqr = tts.catalog.random_lqr(8, 4, radius=radius, seed=3)
    assert np.abs(np.linalg.eigvals(lqr.A)).max() == pytest.approx(radius)
    assert 0 < lqr.gap(lqr.initial_gain) < np.inf
    assert not np.array_equal(lqr.A, tts.catalog.random_lqr(8, 4, radius=radius).A)
