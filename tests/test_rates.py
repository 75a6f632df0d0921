"""Rates of e ← (1 − α_k) e + α_k ξ, whose mean square is known exactly."""

import functools
import warnings

import numpy as np
import pytest
from scipy import stats

import tts_jax as tts
from tests.problems import result_from, rotation_lsa

STEPS = np.unique(np.geomspace(1, 10**6, 61).round().astype(int))


@functools.cache
def transitions(scale, exponent):
    """Return the decay and the added variance from each recorded step to the next."""
    alpha = scale / (np.arange(STEPS[-1]) + 2.0) ** exponent
    moves = []
    for stretch in np.split(alpha, STEPS[:-1]):
        decay = np.cumprod(1 - stretch[::-1])
        moves.append((decay[-1], np.sum((stretch[::-1] * np.append(1, decay[:-1])) ** 2)))
    return moves


def simulate(rng, seeds, scale=1.0, exponent=1.0, start=1.0):
    error, square, curves, exact = np.full(seeds, start), start**2, [], []
    for decay, variance in transitions(scale, exponent):
        error = decay * error + np.sqrt(variance) * rng.normal(size=seeds)
        square = decay**2 * square + variance
        curves.append(error**2)
        exact.append(square)
    slope = np.polyfit(np.log(STEPS[-11:]), np.log(exact[-11:]), 1)[0]
    return result_from(np.transpose(curves), STEPS), slope


@pytest.mark.filterwarnings("ignore::tts_jax.RateWarning")
@pytest.mark.parametrize("seeds", [16, 200, 3000])
def test_the_interval_covers_the_true_slope_under_one_over_k_steps(seeds):
    rng, covered, doubted, repeats = np.random.default_rng(seeds), 0, 0, 400
    for _ in range(repeats):
        result, slope = simulate(rng, seeds)
        rate = result.rate()
        covered += rate.low <= slope <= rate.high
        doubted += not rate.reliable
    assert 0.92 <= covered / repeats <= 0.98
    assert doubted / repeats < 0.05


def test_a_clean_curve_gets_the_last_decade_and_no_warning():
    result, _ = simulate(np.random.default_rng(0), 500, exponent=2 / 3)
    with warnings.catch_warnings(action="error"):
        rate = result.rate("error")
    assert rate.window == (10**5, 10**6)
    assert rate.low < -2 / 3 < rate.high
    assert rate == result.rate("error")
    assert result.rate(window=(900, 2e5)).window == (1000, 199526)


@pytest.mark.parametrize(
    ("scale", "note"), [(0.03, "transient"), (0.01, "transient"), (1e-4, "barely moved")]
)
def test_slow_steps_are_doubted(scale, note):
    result, _ = simulate(np.random.default_rng(0), 500, scale, 2 / 3, start=10.0)
    with pytest.warns(tts.RateWarning, match=note) as caught:
        rate = result.rate()
    assert note in repr(rate)
    assert not rate.reliable
    with pytest.warns(tts.RateWarning):
        assert result.rate(window=(rate.window[0], None)) == rate
    assert "doubtful" in result.plot().lines[1].get_label()
    assert caught[0].filename == __file__


@pytest.mark.parametrize("step_size", [0.0089, 0.0098])
def test_a_curve_that_is_steepest_between_the_decades_is_doubted(step_size):
    """Both of the last decades have a slope near −1.6, on the way to −1."""
    lsa = tts.LSA(tts.GaussianLinear([[1, -0.5], [0.5, 1]], [1, 0], vector_noise=1), step_size)
    result = tts.run(lsa, steps=10**4, seeds=64, metrics="error")
    exact = result.theory()["error"]
    for curves in (result, result_from(np.tile(exact, (2, 1)), exact["step"].values)):
        with pytest.warns(tts.RateWarning, match="transient"):
            assert curves.rate().slope < -1.3


def test_a_bend_within_the_window_is_doubted():
    bent = STEPS**-1.0 * np.exp(-0.2 * np.maximum(0.5 - np.abs(np.log10(STEPS) - 5.5), 0))
    with pytest.warns(tts.RateWarning, match="from step 100,000 to 316,228 and -0.91"):
        assert result_from(np.tile(bent, (2, 1)), STEPS).rate().slope == pytest.approx(-1)


@pytest.mark.parametrize("seeds", [16, 64, 256])
def test_a_plateau_is_doubted(seeds):
    rng, doubted = np.random.default_rng(seeds), 0
    for _ in range(50):
        curves = rng.normal(size=(seeds, len(STEPS))) ** 2 + 1000.0 / STEPS**2
        with warnings.catch_warnings(action="ignore"):
            doubted += "plateau" in repr(result_from(curves, STEPS).rate())
    assert doubted >= 47


def test_a_mean_that_blows_up_is_called_so():
    result = tts.run(tts.LSA(tts.GaussianLinear(-1, 1), 0.1), steps=1000, seeds=2)
    with pytest.warns(tts.RateWarning, match="growing ever faster"):
        result.rate()


def test_heavy_tails_are_doubted():
    """Past the fourth-moment limit the squared error has no variance."""

    def notes(step_size):
        lsa = tts.LSA(tts.GaussianLinear(1, 1, matrix_noise=2), step_size)
        with pytest.warns(tts.RateWarning):
            return " ".join(tts.run(lsa, steps=1000, seeds=1000).rate("last_error").notes)

    assert "heavy-tailed" in notes(0.3)
    assert "heavy-tailed" not in notes(0.02)


def test_lost_runs_give_no_rate_unless_asked():
    curves = simulate(np.random.default_rng(0), 200)[0].data["error"].values
    lost = np.arange(200) < 3
    curves[lost, 20:] = np.inf
    result = result_from(curves, STEPS, lost)
    with pytest.warns(tts.RateWarning, match="3 of 200 runs were lost"):
        refused, granted = result.rate(), result.rate(survivors=True)
    assert np.isnan(refused.slope)
    assert refused.lost == granted.lost == 0.015
    assert granted.slope == result_from(curves[~lost], STEPS).rate().slope


def test_a_log_factor_can_be_taken_out():
    sizes = np.random.default_rng(0).uniform(1, 2, (8, 1))
    result = result_from(sizes * STEPS ** (-2 / 3) * np.log(STEPS) ** 2, STEPS)
    assert result.rate(log_power=2).slope == pytest.approx(-2 / 3, abs=1e-12)


@pytest.mark.parametrize(
    ("curves", "steps", "note"),
    [
        (1.0 / STEPS[None], STEPS, "too few runs"),
        (np.zeros((4, len(STEPS))), STEPS, "not positive"),
        (np.array([[1, 0.01], [2, 0.03]]), [10, 1000], "too few steps"),
    ],
)
def test_thin_data_is_doubted(curves, steps, note):
    with pytest.warns(tts.RateWarning, match=note):
        result_from(curves, steps).rate()


def test_a_window_without_data_is_refused():
    with pytest.raises(ValueError, match=r"window is \(2000000.0"):
        result_from(1.0 / STEPS[None], STEPS).rate(window=(2e6, 1e7))
    with pytest.raises(ValueError, match="lengthen record"):
        result_from(np.ones((2, 2)), [0, 10]).rate()


def test_a_sweep_gets_a_rate_for_each_setting():
    grid = tts.sweep(rotation_lsa, {"step_size": [0.005, 1.0]}, steps=10**5, seeds=128)
    with pytest.warns(tts.RateWarning):
        rates, alone = grid.rate("error"), grid.sel(step_size=0.005).rate("error")
    assert (rates.slope[0], rates.high[0], rates.window) == (alone.slope, alone.high, alone.window)
    assert rates.lost.values.tolist() == [0, 1]
    assert "lost" in rates.notes[1].item()


def test_bands_are_t_intervals():
    curves = np.random.default_rng(0).exponential(size=(12, 3)) * [1, 1e-200, 1e200]
    band = result_from(curves, [1, 2, 3]).band()
    low, high = stats.ttest_1samp(curves / [1, 1e-200, 1e200], 0).confidence_interval()
    np.testing.assert_allclose([band.low, band.high], np.array([low, high]) * [1, 1e-200, 1e200])


def test_means_show_what_was_lost():
    curves, lost = np.array([[1, 2.0], [3, 4], [8, np.inf]]), np.array([False, False, True])
    result = result_from(curves, [0, 1], lost)
    assert result.mean().values.tolist() == [4, np.inf]
    assert result.mean(survivors=True).values.tolist() == [2, 3]
    assert result.mean(survivors=True)["lost"] == 1 / 3


def test_best_never_picks_a_setting_that_lost_runs():
    axes = {"step_size": [1e-5, 0.01, 1.0], "noise": [5, 1]}
    grid = tts.sweep(rotation_lsa, axes, steps=1000, seeds=16)
    assert grid.best("error") == {"step_size": 0.01, "noise": 1}
    with pytest.raises(ValueError, match="no setting has a finite mean"):
        grid.sel(step_size=1.0).best()
