import json

import numpy as np
import optax
import pytest

import tts_jax as tts
from tests.tuning.own import AverageReward, Coupled, Logistic, Mean, Regularized, ScalarLQR
from tts_jax.theory.linearisation import is_nonzero


def diagnosed(problem, steps=100, alpha=1):
    laws = tts.PowerLaw(alpha, 1, 3000), tts.PowerLaw(0.2, 2 / 3, 3000)
    return tts.diagnose(tts.TwoTimeScaleSGD(problem, *laws), steps)


@pytest.mark.parametrize(
    ("problem", "check", "status", "words"),
    [
        (ScalarLQR(sign=-1), "critic stability", "alarm", "sign of G is flipped"),
        (AverageReward(sign=-1), "critic stability", "alarm", "sign of G['values'] is flipped"),
        (Regularized(sign=-1), "gradient", "alarm", "its sign is flipped"),
        (Regularized(spread=1), "stationarity", "alarm", "settles elsewhere"),
        (Regularized(restarted_target=1), "stationarity", "alarm", "settles elsewhere"),
        (Regularized(goes_on=1), "gradient", "warning", "not the gradient"),
        (ScalarLQR(ahead=0), "stationarity", "alarm", "settles elsewhere"),
    ],
    ids=["E1", "E2", "E3 sign", "E3 scalar", "E4 restarted", "E4 never restarts", "E5"],
)
def test_each_misprint_is_caught(problem, check, status, words):
    found = diagnosed(problem).checks[check]
    assert (found.status, found.exact) == (status, False)
    assert words in found.text


@pytest.mark.parametrize("problem", [ScalarLQR(), Regularized(), AverageReward()])
def test_the_corrected_forms_pass(problem):
    report = diagnosed(problem)
    assert report.ok
    assert set(report.warnings) <= {"rate", "trial runs"}
    # LQR's H is ∇J/2Σ, and at K = 0 the state's variance is 2/(1 − 1/4).
    scale = 3 / 16 if isinstance(problem, ScalarLQR) else 1
    assert report.checks["gradient"].values["scale"] == pytest.approx(scale, rel=0.02)


def test_a_problem_without_an_objective_or_an_optimum():
    """The noise of H − h_ω g_ω⁻¹ G has the long-run variance c²((1 + ρ)/(1 − ρ) + 1)."""
    report = diagnosed(Coupled(curvature=2, unit=50, memory=0.5), 10**4, alpha=1.5)
    values = {name: check.values for name, check in report.checks.items()}
    assert report.checks["gradient"].status == "skipped"
    assert values["critic stability"]["slowest"] == pytest.approx(50)
    assert values["actor stability"]["slowest"] == pytest.approx(2)
    assert values["Lipschitz"] == pytest.approx({"H": 2, "G": 50 * 2**0.5, "critic": 1})
    assert values["mixing"]["steps"] == pytest.approx(3, rel=0.25)
    assert (report.metric, report.slope) == ("error", -1)
    assert report.constant == pytest.approx(1.5**2 * 16 / (2 * 1.5 * 2 - 1), rel=0.06)
    assert not report.long_enough
    assert "10,000 are too few" in report.checks["rate"].text


def test_a_nonlinear_critic_is_judged_at_the_root_that_it_goes_to():
    """There g_ω is θ, which is 2 at the start."""
    check = diagnosed(Logistic()).checks["critic stability"]
    assert check.status == "ok"
    assert check.values["slowest"] == pytest.approx(2, rel=0.02)


def test_too_small_a_scale_lowers_the_slope():
    report = diagnosed(Coupled(curvature=2), alpha=0.1)
    assert report.slope == pytest.approx(-0.4)
    assert report.constant is None
    assert "must grow 2.5-fold" in report.checks["rate"].text


def test_steps_that_are_unstable_together():
    """The joint matrix [[0, α], [−β, β]] of this problem is unstable once β > 2."""
    report = tts.diagnose(tts.TwoTimeScaleSGD(Coupled(), alpha=0.01, beta=2.1), 10**4)
    assert report.alarms == ["separation", "trial runs"]


def test_the_report_is_plain_data_and_its_text_stays_text():
    check = tts.tuning.report.Check("alarm", "<b>$x$</b>", True, {"size": np.float64(1)})
    report = tts.Diagnosis({"odd": check}, "<i>", 10)
    assert json.loads(json.dumps(report.to_dict()))["checks"]["odd"]["values"] == {"size": 1}
    assert repr(report).splitlines()[1].split() == ["ALARM", "odd", "<b>$x$</b>", "[exact]"]
    assert "<b>" not in report._repr_html_()


def test_linear_problems():
    """`sign_flip` has ρ_s = 4 · margin − α, and so the threshold 0.4."""
    past, within = (
        tts.diagnose(tts.LSA(tts.catalog.sign_flip(0.1), step, initial=1), 100)
        for step in (0.5, 0.1)
    )
    assert past.alarms == ["step size"]
    assert past.checks["step size"].values["threshold"] == pytest.approx(0.4)
    assert within.ok
    # Without additive noise, the sum of all iterates has the mean square (1 + m)/((1 − m)(1 − s)).
    mean, square = 1 - 0.1 * 0.2, 1 - 0.1 * 0.3
    assert within.slope == -2
    assert within.constant == pytest.approx((1 + mean) / (1 - mean) / (1 - square), rel=1e-6)


def test_a_linear_problem_of_ones_own():
    sound, flipped = (tts.diagnose(tts.LSA(Mean(gain), 0.01), 100) for gain in (4, -4))
    assert sound.ok
    assert sound.checks["step size"].values["threshold"] == pytest.approx(0.25, rel=0.1)
    assert "sign is flipped" in flipped.checks["stability"].text


def test_the_test_of_a_mean_has_power_and_few_false_alarms():
    rng, spreads = np.random.default_rng(0), [1, *[0.1] * 9]
    assert not any(is_nonzero(rng.normal(size=(256, 10)) * spreads) for _ in range(300))
    assert is_nonzero(rng.normal(size=(256, 10)) * spreads + 0.2)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((Coupled(),), {}, TypeError, "algorithm is Coupled"),
        ((tts.LSA(Mean(), 0.1), 0), {}, ValueError, "steps is 0"),
        ((tts.LSA(Mean(), 0.1),), {"metric": "eror"}, ValueError, "did you mean 'error'"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        tts.diagnose(*arguments, **options)


def test_a_schedule_is_read_between_its_ends():
    def hill(peak):
        return optax.warmup_cosine_decay_schedule(0, peak, 10, 100)

    check = tts.diagnose(tts.LSA(tts.GaussianLinear(1, 1), hill(2.2)), 100).checks["step size"]
    assert (check.status, check.text[:15]) == ("warning", "it rises to 2.2")
    sgd = tts.TwoTimeScaleSGD(tts.catalog.strongly_convex(), hill(0.05), 0.2)
    assert tts.diagnose(sgd, 100).checks["separation"].status == "ok"


def test_trial_runs_that_end_within_the_warm_up_raise_no_warning():
    sgd = tts.TwoTimeScaleSGD(tts.catalog.strongly_convex(), 0.01, 0.2, warmup=10**5)
    assert tts.diagnose(sgd, 10**7).checks["trial runs"].status == "note"
