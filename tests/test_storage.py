import pickle
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
import xarray as xr

import tts_jax as tts
from tests.problems import Clock, clock, paper_sgd, rotation_lsa


def mixed_sweep():
    axes = {"critic": ["plain", "whitened"], "scale": [1.0, 900.0]}
    return tts.sweep(paper_sgd, axes, steps=100, seeds=[0, 2**63 - 1], record=[0, 10, 100])


@pytest.fixture(scope="module")
def result():
    return tts.run(rotation_lsa(), steps=1000, seeds=200)


def assert_round_trip(result, path):
    result.save(path)
    loaded = tts.load(path)
    xr.testing.assert_identical(loaded.data, result.data)
    assert dict(loaded.data.dtypes) == dict(result.data.dtypes)
    assert (loaded.settings, loaded.versions) == (result.settings, result.versions)
    xr.testing.assert_identical(loaded.theory(), result.theory())
    assert (repr(loaded), loaded.metrics) == (repr(result), result.metrics)
    np.testing.assert_equal(*(jax.tree.leaves_with_path(r.final) for r in (loaded, result)))
    return loaded


def test_round_trips(result, tmp_path):
    loaded = assert_round_trip(result, tmp_path / "new folder" / "run.nc")
    assert_round_trip(loaded, str(tmp_path / "new folder" / "run.nc"))
    grid = assert_round_trip(mixed_sweep(), tmp_path / "grid.nc")
    assert_round_trip(grid.sel(critic="plain"), tmp_path / "part.nc")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["grid.nc", "new folder", "part.nc"]


def test_any_names_and_labels_survive(tmp_path):
    class Named(Clock):
        def metrics(self, theta, omega):
            return dict.fromkeys(["loss/train", "‖θ‖²", "50%2F", ".", "leaf 0"], theta)

    axes = {"a/b": ["", "é, <b>", "nan"], "is on": [True, False]}
    grid = tts.sweep(lambda **_: clock(Named()), axes, steps=3, seeds=1)
    assert_round_trip(grid, tmp_path / "names.nc")
    assert_round_trip(grid.sel({"is on": True}), tmp_path / "names.nc")


def test_the_file_says_how_it_was_made(result, tmp_path):
    result.save(tmp_path / "run.nc")
    plain = xr.load_dataset(tmp_path / "run.nc", engine="h5netcdf")
    assert plain.attrs["tts_jax_format"] == 2
    np.testing.assert_array_equal(plain["error"], result.data["error"])
    (group,) = result.settings["algorithms"]
    assert group["algorithm"]["problem"]["A"] == [[1, -10], [10, 1]]
    assert (group["algorithm"]["step_size"], group["backend"]) == (0.005, "fused")
    assert result.versions["jax"] == jax.__version__
    plain_critic = mixed_sweep().settings["algorithms"][0]
    assert plain_critic["algorithm"]["alpha"]["scale"] == {"by_setting": [1, 900]}


def test_a_file_of_format_1_opens_whole():
    """The file is never to be written again: it stands for those that users have saved."""
    old, new = tts.load(Path(__file__).parent / "data" / "format-1.nc"), mixed_sweep()
    xr.testing.assert_allclose(old.data, new.data, rtol=1e-5)
    for name in ("q_matrix", "whitener"):
        arrays = (getattr(r.final["omega"], name)[:, 0] for r in (old, new))
        np.testing.assert_allclose(*arrays, rtol=1e-5, atol=1e-7)
    assert (old.backend, old.settings["steps"], old.versions["tts_jax"]) == ("fused", 100, "0.1.0")
    assert "saved without theory" in old.theory()["refusals"].values[0, 0]


def test_a_file_of_format_1_with_theory_opens_whole():
    """Nor is this one. It holds LSA on three Markov states, at step sizes 0.1 and 0.8."""
    old = tts.load(Path(__file__).parent / "data" / "format-1-theory.nc")
    theory = old.theory().sel(step_size=0.1)
    np.testing.assert_allclose(theory["error"].sel(step=[10, 1000]), [2.180146504, 0.01499101906])
    assert theory["stability_threshold"] == pytest.approx(0.7938314454)
    headings = [note.partition(":")[0] for note in old.notes.values]
    assert headings == ["Markov bias dominates", "past the mean-square threshold"]
    assert old.final["average"].shape == (2, 4, 2)


def test_a_failed_save_leaves_the_earlier_file(result, tmp_path, monkeypatch):
    path = tmp_path / "run.nc"
    result.save(path)
    before = path.read_bytes()

    def fill_the_disk(self, target, **_):
        Path(target).write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(xr.Dataset, "to_netcdf", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        result.save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_bad_files_are_named(result, tmp_path):
    path = tmp_path / "run.nc"
    with pytest.raises(FileNotFoundError):
        tts.load(path)
    result.save(path)
    whole = path.read_bytes()
    with h5py.File(path, "r+") as file:
        file.attrs["tts_jax_format"] = 99
        inside = file["error"].id.get_chunk_info(0).byte_offset + 100
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        tts.load(path)
    flipped = whole[:inside] + bytes([whole[inside] ^ 1]) + whole[inside + 1 :]
    for content in (b"", b"step,error\n", whole[: len(whole) // 2], flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"run\.nc is truncated, damaged"):
            tts.load(path)
    result.data.to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"not one that Result\.save wrote"):
        tts.load(path)


def test_load_sees_a_new_file_while_the_old_one_is_open(result, tmp_path):
    path = tmp_path / "run.nc"
    tts.run(clock(), steps=1, seeds=1).save(path)
    with xr.open_dataset(path, engine="h5netcdf"):
        assert_round_trip(result, path)


def test_final_states_can_be_sent_to_other_processes():
    omega = mixed_sweep().final["omega"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(omega)).q_matrix, omega.q_matrix)
