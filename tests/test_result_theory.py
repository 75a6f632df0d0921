"""What a result knows of the linear theory, against published and closed-form values."""

import pickle

import numpy as np
import pytest
import xarray as xr

import tts_jax as tts
from tests.linear_problems import three_states
from tests.problems import clock, rotation_lsa
from tests.test_display import drawn, legend
from tests.test_finite_linear import EXACT
from tts_jax.results import predictions

pytestmark = pytest.mark.filterwarnings("error::tts_jax.ResultWarning")

STEPS = [1, 10, 100, 1000]


def lsa(step_size, markov=False):
    return tts.LSA(three_states(markov), step_size, initial=[1, -1])


def line(ax, label):
    (found,) = (line for line in ax.lines if line.get_label() == label)
    return found.get_ydata()


def headings(result):
    return [note.partition(":")[0] for note in result.notes]


@pytest.fixture
def no_theory(monkeypatch):
    def forbid():
        for name in ("exact_mse", "max_step_size", "mse_bound"):
            monkeypatch.setattr(tts.theory, name, None)
        monkeypatch.setattr(predictions, "bias_if_stable", None)

    return forbid


def test_a_run_does_not_touch_the_theory(no_theory):
    no_theory()
    result = tts.run(lsa(0.1), steps=1000, seeds=8)
    assert result.algorithms.item().step_size == 0.1


@pytest.mark.parametrize("markov", [False, True])
def test_a_plot_draws_the_exact_curve_and_the_bound_live_or_loaded(markov, tmp_path, no_theory):
    live = tts.run(lsa(0.1, markov), steps=1000, seeds=64, record=STEPS)
    live.save(tmp_path / "run.nc")
    no_theory()
    for result in (live, tts.load(tmp_path / "run.nc")):
        last, average = drawn(result.plot("last_error")), drawn(result.plot())
        np.testing.assert_allclose(line(last, "exact mean"), EXACT[markov][0], rtol=1e-9)
        np.testing.assert_allclose(line(average, "exact mean"), EXACT[markov][1], rtol=1e-9)
        assert "upper bound" not in legend(last)
        assert not result.notes
        if markov:
            assert "upper bound" not in legend(average)
            assert "i.i.d." in result.theory()["refusals"].item()
        else:
            assert line(average, "upper bound")[2] == pytest.approx(0.1882913922)


def test_a_step_just_past_the_threshold_is_reported_wherever_it_is_read():
    result = tts.run(lsa(1.02 * 0.9877254318), steps=1000, seeds=256)
    assert result.data["last_error"][:, -1].mean() < 1e-10 * result.theory()["last_error"][-1]
    message = "past the mean-square threshold"
    assert headings(result) == [message]
    for text in (repr(result), result._repr_html_(), drawn(result.plot()).get_title(loc="left")):
        assert message in text
    for read in (result.mean, result.band, result.best):
        with pytest.warns(tts.ResultWarning, match=f"{message}.*0.9877") as caught:
            read()
        assert caught[0].filename == __file__
    with pytest.warns(tts.RateWarning, match=message):
        assert not result.rate().reliable
    assert not tts.run(lsa(0.98 * 0.9877254318), steps=1000, seeds=256).notes


@pytest.mark.parametrize("metrics", [None, "last_error"])
def test_markov_bias_is_reported_once_it_dominates(metrics):
    """The squared bias is 0.0035, of an error of 0.015 at step 1,000 and 0.0045 at 10,000."""
    short, long = (
        tts.run(lsa(0.1, markov=True), steps=steps, seeds=256, metrics=metrics)
        for steps in (1000, 10_000)
    )
    assert (headings(short), headings(long)) == ([], ["Markov bias dominates"])
    assert long.theory()["squared_bias"] == pytest.approx(0.008433248839**2 + 0.05896815227**2)


@pytest.mark.parametrize(
    ("A", "step_size", "cause"),
    [
        (np.diag([1, -0.01]), 0.01, "not Hurwitz: it has the eigenvalue -0.01"),
        ([[0, 1], [-1, 0]], 0.001, "not Hurwitz"),
        (np.diag([1, -0.01]), tts.PowerLaw(1, 1), "not Hurwitz"),
    ],
)
def test_a_mean_that_is_not_hurwitz_is_named(A, step_size, cause):
    result = tts.run(tts.LSA(tts.GaussianLinear(A, [1, 0]), step_size), steps=1000, seeds=8)
    with pytest.warns(tts.ResultWarning, match=f"no stable step size.*{cause}"):
        result.mean()


def test_a_sweep_says_which_settings_are_in_doubt(tmp_path):
    axes = {"noise": [0.0, 5, 10], "step_size": np.array([0.001, 0.01, 0.015, 0.1])}
    grid = tts.sweep(rotation_lsa, axes, steps=1000, seeds=8)
    grid.save(tmp_path / "grid.nc")
    limits = 2 / (101 + 2 * np.array(axes["noise"]) ** 2)
    unstable = axes["step_size"] > limits[:, None]
    for result in (grid, tts.load(tmp_path / "grid.nc")):
        np.testing.assert_allclose(result.theory()["stability_threshold"][:, 0], limits)
        np.testing.assert_array_equal(result.notes != "", unstable)
        with pytest.warns(tts.ResultWarning, match="6 of 12 settings, first at noise = 0, step"):
            result.mean()
        assert result.best()["noise"] == 0
        part = result.sel(step_size=0.01, noise=[10, 0])
        np.testing.assert_array_equal(part.notes != "", [True, False])
        xr.testing.assert_equal(
            part.theory()["error"], grid.theory()["error"].sel(step_size=0.01, noise=[10, 0])
        )
        ax = drawn(result.sel(noise=5).plot())
        np.testing.assert_array_equal(line(ax, "exact mean")[:2], grid.theory()["error"][1, :2, -1])
        assert "2 of 4 settings" in ax.get_title(loc="left")


def test_a_setting_that_runs_off_the_scale_is_ringed_at_the_top():
    ax = drawn(tts.sweep(rotation_lsa, {"step_size": [0.005, 0.03]}, steps=1000, seeds=8).plot())
    (ring,) = (line for line in ax.lines if line.get_marker() == "o")
    assert ring.get_xdata() == [0.03]
    assert ax.bbox.contains(*ring.get_transform().transform(ring.get_xydata())[0])


def test_the_cap_is_owned_up_to_and_can_be_raised():
    axes = {"noise": np.linspace(0, 20, 800)}
    grid = tts.sweep(rotation_lsa, axes, steps=10, seeds=1, record=[10])
    assert "unchecked   stability at 800 of 800 settings" in repr(grid)
    assert "skipped stability at 800 of 800 settings" in grid.plot().get_title(loc="left")
    with pytest.warns(tts.ResultWarning, match="notes skip stability at 800 of 800"):
        assert (grid.notes == "").all()
    assert "too many for max_seconds=3" in grid.theory()["refusals"].values[0]
    assert headings(grid.sel(noise=20)) == ["past the mean-square threshold"]
    part = grid.sel(noise=slice(0, 0.1))
    assert part.theory(max_seconds=0)["stability_threshold"].isnull().all()
    assert part.theory(max_seconds=np.inf)["stability_threshold"].notnull().all()
    with pytest.raises(ValueError, match="max_seconds is -1"):
        part.theory(max_seconds=-1)


def test_the_default_cap_finds_the_bias_of_each_setting_of_a_td_sweep():
    features = np.random.default_rng(0).normal(size=(12, 4))
    problem = tts.PolicyEvaluation(tts.catalog.garnet(12, 3, 3), features, 0.9, method="tdc")
    axes = {"step_size": np.geomspace(1e-3, 0.02, 60)}
    options = {"steps": 1000, "seeds": 1, "metrics": "mspbe"}
    grid = tts.sweep(lambda step_size: tts.LSA(problem, step_size), axes, **options)
    with pytest.warns(tts.ResultWarning, match="skip Markov bias at 60 of 60"):
        assert (grid.notes == "").all()  # with no `error`, it needs the exact curves too
    biases = grid.theory()["squared_bias"]
    assert biases.notnull().all()
    assert biases[-1] == pytest.approx(np.sum(tts.theory.bias(problem, 0.02) ** 2))


def test_methods_of_different_kinds_share_a_sweep(tmp_path):
    problem = three_states(markov=True)
    methods = {"plain": lsa(0.5, True), "extrapolated": tts.RichardsonRomberg(problem, 0.5)}
    axes = {"method": methods | {"clock": clock()}}
    grid = tts.sweep(lambda method: method, axes, steps=10, seeds=8)
    grid.save(tmp_path / "grid.nc")
    for result in (grid, tts.load(tmp_path / "grid.nc")):
        thresholds = result.theory()["stability_threshold"]
        np.testing.assert_allclose(thresholds, np.array([1, 0.5, np.nan]) * 0.7938314454)
        assert ["threshold" in note for note in result.notes.values] == [False, True, False]
        assert "exact mean" in legend(drawn(result.plot()))


def test_td_on_bairds_example_is_called_unstable():
    result = tts.run(tts.LSA(tts.catalog.baird(method="td"), 1e-4), steps=10, seeds=1)
    assert "not Hurwitz: it has the eigenvalue -0.2393" in result.notes[0]


def test_a_users_own_problem_is_unchecked_and_its_result_can_be_pickled():
    class Mine(tts.GaussianLinear):
        pass

    mine = tts.run(tts.LSA(Mine([[1, -10], [10, 1]], [1, 1]), 0.01), steps=10, seeds=8)
    assert "unchecked" in repr(mine)
    assert "exact mean" not in legend(mine.plot())
    for result in (mine, tts.run(lsa(0.1), steps=10, seeds=8)):
        xr.testing.assert_identical(pickle.loads(pickle.dumps(result)).theory(), result.theory())
