import math

import numpy as np
import pytest
import scipy.stats

from tests.problems import result_from
from tts_jax.studies.papers import claims
from tts_jax.studies.papers.claims import FAILS, HOLDS, UNDECIDED, Measurement

pytestmark = pytest.mark.filterwarnings("ignore::tts_jax.RateWarning")
STEPS = np.geomspace(100, 10**5, 31).round().astype(int)


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        (Measurement(2, 1.6, 2.4), HOLDS),
        (Measurement(2, 1.4, 2.4), UNDECIDED),  # the 95% interval is inside, but not twice it
        (Measurement(4, 3.6, 4.4), FAILS),
        (Measurement(4, 3.4, 4.4), UNDECIDED),
        (Measurement(0, -0.1, 0.1), FAILS),
        (Measurement(2, 1.9, 2.1, drift=0.5), HOLDS),
        (Measurement(2, 1.9, 2.1, drift=0.9), UNDECIDED),
        (Measurement(9, 8.9, 9.1, drift=0.1), UNDECIDED),
        (Measurement(2, 2, 2, trusted=False), UNDECIDED),
        (Measurement(9, 9, 9, trusted=False), UNDECIDED),
        (Measurement(math.nan, math.nan, math.nan), UNDECIDED),
        (claims.exact(3), HOLDS),
        (claims.exact(3.001), FAILS),
    ],
)
def test_the_verdict_on_a_range(found, verdict):
    assert claims.claim("here", "it is", "x", found, 1, 3).verdict == verdict


def verdicts(mean, runs, repeats=20):
    """Judge the claim of a slope of −1, on squared normals with this mean."""
    rng = np.random.default_rng(0)
    samples = (mean * rng.normal(size=(runs, len(STEPS))) ** 2 for _ in range(repeats))
    slopes = (claims.slope(result_from(values, STEPS), "error") for values in samples)
    return {claims.rate_is("here", "it is", slope, -1).verdict for slope in slopes}


def test_enough_runs_decide_a_slope():
    assert verdicts(1 / STEPS, 4096, repeats=5) == {HOLDS}
    assert verdicts(STEPS ** (-2 / 3), 4096, repeats=5) == {FAILS}


@pytest.mark.parametrize(
    ("mean", "runs"),
    [
        (1 / STEPS, 8),
        (STEPS**-0.85, 8),
        (1 / STEPS + 1e5 / STEPS**2, 512),  # tends to −1, and is far from it yet
        (1 / STEPS + 1e9 / (STEPS + 10**4.5) ** 2, 512),  # passes through −1 on its way down
        (1 / (STEPS + 1e7), 512),  # has not started to fall
    ],
)
def test_few_runs_or_a_transient_leave_a_slope_undecided(mean, runs):
    assert verdicts(mean, runs) == {UNDECIDED}


def test_an_upper_bound_allows_a_faster_rate_and_no_slower_one():
    found = [Measurement(slope, slope - 0.01, slope + 0.01) for slope in (-1, -0.66, -0.4)]
    judged = [claims.rate_is_at_most("here", "it is", one, -2 / 3).verdict for one in found]
    assert judged == [HOLDS, HOLDS, FAILS]


def test_the_interval_of_a_ratio_covers_and_uses_the_pairing():
    bottoms, noises = np.random.default_rng(0).exponential(size=(2, 1000, 400))
    found = [claims.ratio(2 * x + noise, x) for x, noise in zip(bottoms, noises, strict=True)]
    assert 0.92 < np.mean([one.low < 3 < one.high for one in found]) < 0.975
    assert claims.ratio(2 * bottoms[0], bottoms[0]).high == pytest.approx(2)


@pytest.mark.parametrize(("lost", "verdict"), [(2, HOLDS), (3, UNDECIDED), (200, UNDECIDED)])
def test_a_ratio_counts_the_runs_that_were_lost(lost, verdict):
    top = np.where(np.arange(200) < lost, np.inf, 2)
    row = claims.claim("here", "it is", "x", claims.ratio(top, np.ones(200)), least=1)
    assert row.verdict == verdict
    assert f"without {lost} of 200 seeds" in row.measured


def test_the_interval_of_a_share():
    found = claims.share(np.arange(50) < 45)
    assert found.value == 0.9
    assert scipy.stats.binom.sf(44, 50, found.low) == pytest.approx(0.025)
    assert scipy.stats.binom.cdf(45, 50, found.high) == pytest.approx(0.025)
