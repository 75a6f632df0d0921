import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import tts_jax as tts
from tests.problems import assert_same, paper_sgd, rotation_lsa
from tts_jax.engine import blocks, workers

pytestmark = pytest.mark.filterwarnings("ignore::tts_jax.RateWarning")


def study(keep, seeds=333):
    """Its settings lose no runs, some and all."""
    return tts.sweep(
        lambda scale: paper_sgd("implicit", scale),
        {"scale": [3.0, 750.0, 1e5]},
        steps=3000,
        seeds=seeds,
        keep=keep,
    )


@pytest.fixture(scope="module")
def runs():
    return study("runs")


@pytest.fixture
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "RECORD_BYTES", (1, 1))
    monkeypatch.setattr(workers.joblib, "cpu_count", lambda: 5)


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize("survivors", [False, True])
def test_means_and_bands_are_those_of_the_runs(runs, survivors, small, request):
    if small:
        request.getfixturevalue("_small_blocks")
    summary, lost = study("summary"), runs.mean("gap")["lost"].values
    assert lost[0] == 0 < lost[1] < lost[2] == 1
    for metric in runs.metrics:
        bands = (result.band(metric, survivors=survivors) for result in (summary, runs))
        xr.testing.assert_allclose(*bands, rtol=1e-8, atol=0)
    by_group = runs.data["gap"].groupby(runs.data["seed"] % 64).sum(skipna=False)
    np.testing.assert_allclose(summary.data["gap"], by_group, rtol=1e-9)
    ours, theirs = (result.rate("gap", survivors=survivors) for result in (summary, runs))
    np.testing.assert_allclose(ours["slope"], theirs["slope"], rtol=1e-9)
    np.testing.assert_allclose(*(r["high"] - r["low"] for r in (ours, theirs)), rtol=0.3)
    assert summary.best("gap") == runs.best("gap")


@pytest.mark.usefixtures("_small_blocks")
def test_the_order_in_which_blocks_end_changes_no_bit(monkeypatch):
    forwards, cut = study("summary"), blocks.cut
    monkeypatch.setattr(blocks, "cut", lambda *arguments: cut(*arguments)[::-1])
    assert_same(study("summary"), forwards)


@pytest.mark.filterwarnings("ignore::tts_jax.ResultWarning")
@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize("seeds", [1, 5, 600])
def test_the_notes_are_those_of_the_runs(seeds):
    heavy = tts.LSA(tts.GaussianLinear(1, 1, matrix_noise=1, vector_noise=1), step_size=1.05)
    ours, theirs = (
        tts.run(heavy, steps=200, seeds=seeds, keep=keep).rate("last_error")
        for keep in ("summary", "runs")
    )
    assert ours.notes == theirs.notes
    assert any("heavy-tailed" in note for note in ours.notes) == (seeds == 600)


def test_a_collapse_is_still_reported():
    halving = tts.HalvingLSA(rotation_lsa().problem, 1, test="norm")
    with pytest.warns(tts.ResultWarning, match="collapsed"):
        tts.run(halving, steps=2000, seeds=100, keep="summary")


def test_a_summary_is_shown_drawn_and_saved(tmp_path):
    summary = study("summary")
    assert "333 seeds × 3,000 steps, fused back end, summary only" in repr(summary)
    assert len(summary.sel(scale=3).plot("gap").lines) > 0
    with pytest.raises(ValueError, match='keep="runs"'):
        _ = summary.final
    summary.save(tmp_path / "summary.nc")
    assert_same(tts.load(tmp_path / "summary.nc"), summary)


def test_a_file_of_format_2_opens_whole():
    """The file is never to be written again: it stands for those that users have saved."""
    old, new = tts.load(Path(__file__).parent / "data" / "format-2.nc"), study("runs", seeds=5)
    bands = (result.band("gap", survivors=True) for result in (old, new))
    xr.testing.assert_allclose(*bands, rtol=1e-5)


def test_memory_does_not_grow_with_the_seeds(monkeypatch):
    monkeypatch.setattr(blocks, "RECORD_BYTES", (2**19, 2**19))
    monkeypatch.setattr(workers.joblib, "cpu_count", lambda: 1)

    def peak(seeds):
        tracemalloc.start()
        tts.run(rotation_lsa(), steps=100, seeds=seeds, keep="summary")
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(10)
    # The runs themselves would take 300 bytes each.
    assert peak(40_000) - peak(4000) < 30 * 36_000


def test_the_names_that_a_summary_needs_are_refused():
    with pytest.raises(ValueError, match="needs the name 'group'"):
        tts.sweep(lambda group: rotation_lsa(), {"group": [1]}, steps=1, seeds=1, keep="summary")
