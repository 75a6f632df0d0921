import numpy as np
import pytest
import scipy.stats

import tts_jax as tts
from tests.linear_problems import AS, BS, iterates, samples_of, sticky, three_states
from tests.problems import BACKENDS, paper_sgd


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("steps", "burn_in", "length"), [(160, 0, 16), (309, 50, 16), (19, 0, 1)])
@pytest.mark.filterwarnings("ignore::tts_jax.ResultWarning")
def test_the_extrapolation_and_its_interval_match_plain_loops(steps, burn_in, length, backend):
    problem = three_states(markov=True)
    method = tts.RichardsonRomberg(problem, 0.1, initial=[1, -1], burn_in=burn_in)
    result = tts.run(tts.BatchMeans(method, 0.9), steps=steps, seeds=[2], backend=backend)
    drawn = samples_of(problem, 2, steps)
    fine, coarse = (iterates(AS[drawn], BS[drawn], size, [1, -1]) for size in (0.1, 0.2))
    path = (2 * fine - coarse)[burn_in:]
    used = path[1 + length :]
    means = used[: len(used) // length * length].reshape(-1, length, 2).mean(1)
    error = means.std(0, ddof=1) * np.sqrt(length / len(used))
    low, high = scipy.stats.t.interval(0.9, len(means) - 1, used.mean(0), error)
    expected = {"theta": path[-1], "average": path.mean(0), "low": low, "high": high}
    for name, value in expected.items():
        np.testing.assert_allclose(result.final[name][0], value, rtol=1e-9)
    last = result.data.isel(seed=0, step=-1)
    assert last["error"] == pytest.approx(np.sum((path.mean(0) - problem.optimum) ** 2))
    assert last["width"] == pytest.approx(np.mean(high - low))
    assert last["coverage"] == np.mean((low < problem.optimum) & (problem.optimum < high))
    assert result.data["width"][0, 0] == np.inf


@pytest.mark.parametrize(
    ("method", "level", "steps"),
    [
        (tts.LSA(three_states(markov=False), 0.1, initial=[100, -100]), 0.95, 10_000),
        (tts.LSA(three_states(markov=False), 0.1), 0.8, 10_000),
        (tts.HalvingLSA(three_states(markov=False), 10), 0.95, 10_000),
        (tts.RichardsonRomberg(three_states(markov=True), 0.02), 0.95, 40_000),
    ],
)
def test_intervals_cover_at_their_level(method, level, steps):
    result = tts.run(tts.BatchMeans(method, level), steps=steps, seeds=3000)
    final, optimum = result.final, three_states(markov=False).optimum
    assert not result.notes
    covered = (final["low"] < optimum) & (optimum < final["high"])
    np.testing.assert_allclose(covered.mean(0), level, atol=0.02)
    assert np.abs(final["correlation"].mean(0)).max() < 0.05


def test_a_run_that_is_too_short_for_its_interval_says_so():
    method = tts.BatchMeans(tts.LSA(three_states(markov=False), 0.1))
    with pytest.warns(tts.ResultWarning, match="too narrow: neighbouring batches"):
        many = tts.run(method, steps=300, seeds=3000)
    assert many.data["coverage"][:, -1].mean() < 0.9
    (note,) = tts.run(method, steps=300, seeds=1).notes
    assert "too narrow: a batch is too short" in note


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"level": 95}, ValueError, "level is 95; it must lie between 0 and 1"),
        ({"batches": 2}, ValueError, "batches is 2"),
        ({"algorithm": paper_sgd()}, TypeError, "algorithm is TwoTimeScaleSGD"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tts.BatchMeans(**{"algorithm": tts.LSA(sticky(), 0.1)} | options)


def test_intervals_cover_the_fixed_point_that_the_start_leads_to():
    features = [[1, 0, 1], [0, 1, 1], [1, 1, 2], [2, 1, 3], [1, -1, 0]]
    options = {"method": "td", "sampling": "iid", "initial": 1}
    problem = tts.PolicyEvaluation(tts.catalog.garnet(5, 2), features, 0.5, **options)
    result = tts.run(tts.BatchMeans(tts.LSA(problem, 0.02)), steps=40_000, seeds=600)
    assert result.mean("coverage")[-1] == pytest.approx(0.95, abs=0.03)


def test_a_coordinate_without_noise_is_covered_and_raises_no_doubt():
    problem = tts.FiniteLinear([np.eye(2)] * 2, [[0.7, 0], [0.7, 2]])
    result = tts.run(tts.BatchMeans(tts.LSA(problem, 0.02)), steps=40_000, seeds=50)
    assert ((result.final["low"] <= 0.7) & (result.final["high"] >= 0.7))[:, 0].all()
    assert result.notes == ()
