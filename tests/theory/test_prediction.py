"""The predicted curve, against closed forms, published constants and simulation."""

import numpy as np
import optax
import pytest

import tts_jax as tts
from tests.problems import Sharp
from tts_jax.theory import TheoryError, predicted_curve

SHARP_STEPS = tts.PowerLaw(4, 1, 23), tts.PowerLaw(8, 2 / 3, 23)


@pytest.mark.parametrize(("scale", "constant"), [(1, 51.8), (2, 79.9)])
def test_the_constant_of_the_papers_lqr(scale, constant):
    laws = tts.PowerLaw(scale, 1, 1000), tts.PowerLaw(0.1, 2 / 3, 1000)
    curve = predicted_curve(tts.TwoTimeScaleSGD(tts.catalog.paper_lqr(), *laws), 10**11)
    assert curve["gap"].item() * 10**11 == pytest.approx(constant, rel=0.04)


@pytest.mark.parametrize("problem", [tts.catalog.strongly_convex(), Sharp()])
def test_a_kink_in_h_gives_the_papers_rate(problem):
    steps = np.array([10**8, 10**10])
    curve = predicted_curve(tts.TwoTimeScaleSGD(problem, *SHARP_STEPS), steps)["error"]
    expected = (4 / (4 - 1 / 3)) ** 2 * 8 * steps ** (-2 / 3) / np.pi
    np.testing.assert_allclose(curve, expected, rtol=0.1)


def test_a_linear_problem_follows_its_curve_through_the_warm_up_and_the_transient():
    problem = tts.catalog.random_walk("dependent", right=0.6)
    alpha = optax.linear_schedule(0.02, 0.002, 10_000)
    sgd = tts.TwoTimeScaleSGD(problem, alpha, beta=0.01, warmup=100)
    steps = [0, 100, 300, 3000, 30_000]
    result = tts.run(sgd, steps=30_000, seeds=2048, record=steps)
    for name, curve in predicted_curve(sgd, steps).items():
        np.testing.assert_allclose(curve, result.mean(name), rtol=0.12)


def test_a_result_keeps_the_prediction_as_data_and_draws_it(tmp_path):
    sgd = tts.TwoTimeScaleSGD(tts.catalog.strongly_convex(), *SHARP_STEPS)
    result = tts.run(sgd, steps=10_000, seeds=256)
    assert "max_seconds=5" in result.theory()["refusals"].item()
    assert result.theory(max_seconds=5)["refusals"].item() == ""
    result.save(tmp_path / "result.nc")
    loaded = tts.load(tmp_path / "result.nc")
    ax = loaded.plot("error")
    (line,) = (line for line in ax.lines if line.get_label() == "predicted")
    np.testing.assert_allclose(line.get_ydata()[-10:], result.mean("error")[-10:], rtol=0.25)


def test_what_it_does_not_cover():
    sharp = tts.catalog.strongly_convex()
    with pytest.raises(TheoryError, match="without `average`"):
        predicted_curve(tts.TwoTimeScaleSGD(sharp, *SHARP_STEPS, average=True), 10)
    with pytest.raises(TheoryError, match="TwoTimeScaleSGD itself"):
        predicted_curve(tts.NestedLoop(sharp, *SHARP_STEPS), 10)
    with pytest.raises(TypeError, match="algorithm is Tracking"):
        predicted_curve(sharp, 10)
