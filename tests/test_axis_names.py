"""Axes named like xarray's options, or like a result's statistics."""

import pickle

import numpy as np
import pytest
import xarray as xr

import tts_jax as tts
from tests.problems import rotation_lsa
from tests.test_display import legend
from tts_jax.studies import tables

pytestmark = pytest.mark.filterwarnings("ignore::tts_jax.RateWarning")


def study(name, values=(0.001, 0.005)):
    axes = {name: values, "noise": [0.0, 1.0]}
    return tts.sweep(lambda noise, **x: rotation_lsa(x[name], noise), axes, steps=100, seeds=4)


def test_an_axis_named_method_is_selected_by_keyword(tmp_path):
    grid = study("method", {"td": 0.001, "tdc": 0.005})
    grid.save(tmp_path / "grid.nc")
    mean, loaded = grid.mean("error"), tts.load(tmp_path / "grid.nc")
    given = [mean, grid.band(), grid.rate(), grid.theory(), grid.notes, grid.data, loaded.mean()]
    derived = [
        np.log(mean),
        1 / mean,
        mean.where(mean > 0),
        mean.idxmin("noise"),
        mean.to_dataset(),
    ]
    parts = [grid.rate().slope, grid.band()["low"], pickle.loads(pickle.dumps(grid)).data["error"]]
    for data in (*given, *derived, *parts, grid.sel(noise=1).mean()):
        xr.testing.assert_identical(data.sel(method="tdc"), data.isel(method=1))
    alone = tts.run(rotation_lsa(0.005, 1.0), steps=100, seeds=4).mean("error")
    np.testing.assert_allclose(mean.sel(method="tdc", noise=1), alone)
    assert type(mean.sel(method="td")) is xr.DataArray
    assert mean.sel(method=["tdc"]).shape == (1, *mean.shape[1:])
    assert mean.sel(noise=0.9, method="nearest")["noise"] == 1
    with pytest.raises(KeyError):
        mean.sel(method="gtd")


def test_an_axis_named_tolerance_is_selected_by_keyword():
    mean = study("tolerance").mean()
    xr.testing.assert_identical(mean.sel(tolerance=0.005), mean[1])
    xr.testing.assert_identical(mean.sel(noise=0.9, method="nearest", tolerance=0.2), mean[:, 1])


@pytest.mark.parametrize("name", ["mean", "low", "slope", "notes", "predicted", "squared_bias"])
def test_an_axis_may_be_named_like_a_statistic(name):
    grid, usual = study(name), study("size")
    xr.testing.assert_identical(
        grid.mean().sel({name: 0.005}, drop=True), usual.mean()[1].drop_vars("size")
    )
    assert list(grid.best().items()) == [(name, usual.best()["size"]), ("noise", 0)]
    for read in (tts.Result.band, tts.Result.rate, tts.Result.theory):
        ours, theirs = read(grid), read(usual)
        axis = f"axes.{name}" if name in theirs else name
        xr.testing.assert_identical(ours, theirs.rename(size=axis))
    assert repr(grid).count("\n") == repr(usual).count("\n")
    assert tables.summary(grid, ["error"]).rows == tables.summary(usual, ["error"]).rows
    if name in ("mean", "predicted"):
        assert grid.plot().get_xlabel() == name
        assert f"{name} = 0.001, noise = 0" in legend(grid.plot(kind="curves"))


@pytest.mark.parametrize("name", ["drop", "indexers", "missing_dims", "axes.mean", "lost"])
def test_other_special_names_are_refused_before_any_work(name):
    with pytest.raises(ValueError, match=f"axes has the key '{name}'"):
        tts.sweep(pytest.fail, {name: [1]}, steps=1, seeds=1)
