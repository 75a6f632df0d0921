import numpy as np
import pytest

import tts_jax as tts
from tests.problems import Clock, clock, rotation_lsa

pytestmark = pytest.mark.filterwarnings("ignore::tts_jax.ResultWarning")


@pytest.fixture(scope="module")
def grid():
    axes = {"step_size": np.geomspace(1e-4, 0.3, 8), "noise": np.arange(7.0)}
    return tts.sweep(rotation_lsa, axes, steps=1000, seeds=32)


def drawn(ax):
    ax.figure.canvas.draw()
    return ax


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_curves_with_slopes_and_references(grid):
    result = grid.sel(**grid.best())
    ax = drawn(
        result.plot(slopes=[-1, -2 / 3], reference={"theory": lambda k: 3 / k}, theory=False)
    )
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert legend(ax) == ["mean error", "slope -1", "slope -2/3", "theory"]
    curve, _, guide, theory = ax.lines
    np.testing.assert_array_equal(curve.get_ydata(), result.mean()[1:])
    assert np.polyfit(*np.log(guide.get_data()), 1)[0] == pytest.approx(-2 / 3)
    np.testing.assert_allclose(np.prod(theory.get_data(), 0), 3)
    result.plot("last_error", slopes=[], ax=ax)
    assert legend(ax)[0] == "mean error"
    assert legend(ax)[-2:] == ["mean last_error", "exact mean"]
    assert ax.get_ylim()[0] < result.mean().min()


def test_a_sweep_of_one_axis_gives_a_sensitivity_curve(grid):
    part = grid.sel(noise=2)
    ax = drawn(part.plot())
    means = part.mean()[:, -1]
    np.testing.assert_array_equal(ax.lines[0].get_ydata()[:4], means[:4])
    np.testing.assert_array_equal(ax.lines[1].get_xdata(), means.step_size[means.lost > 0])
    assert "lost" in ax.get_title(loc="right")
    assert ax.get_ylim()[1] < 1e6  # a setting that is blowing up does not set the scale


def test_a_sweep_of_two_long_axes_gives_a_heat_map(grid):
    ax = drawn(grid.plot())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("step_size", "noise")
    np.testing.assert_array_equal(ax.collections[0].get_array()[:, 2], grid.mean()[2, :, -1])
    assert len(ax.lines[0].get_xdata()) == grid.data["diverged"].any("seed").sum()


@pytest.mark.parametrize("kind", ["curves", "sensitivity", "heatmap"])
def test_a_study_that_lost_every_run_still_draws(grid, kind):
    lost = grid.sel(step_size=grid.data["step_size"].values[-1:])
    assert drawn(lost.plot(kind=kind)).get_title(loc="right").startswith("100% of runs lost")


def test_a_kind_that_does_not_fit_is_refused(grid):
    with pytest.raises(ValueError, match=r"kind.*'heatmap'.*choose from"):
        grid.sel(noise=2).plot(kind="heatmap")
    with pytest.raises(ValueError, match="metric: 'gap' is unknown"):
        grid.plot("gap")


def test_users_text_stays_text():
    text = r"_$\bad{$ <script>"

    class Named(Clock):
        def metrics(self, theta, omega):
            return {text: omega - 0.5}

    axes = {text + "x": [text, "plain"], "_y": [text, "z"]}
    grid = tts.sweep(lambda **_: clock(Named()), axes, steps=10, seeds=2)
    for kind in ("sensitivity", "heatmap"):
        assert drawn(grid.plot(kind=kind)).get_xlabel() == text + "x"
    assert legend(drawn(grid.plot(kind="curves")))[0] == f"{text}x = {text}, _y = {text}"
    assert "<script>" not in grid._repr_html_()
    assert "&lt;script&gt;" in grid._repr_html_()


def test_the_repr_shows_what_was_lost(grid):
    lost = int(grid.data["diverged"].sum())
    assert f"{lost} of 1,792" in repr(grid)
    assert "LSA on GaussianLinear" in grid._repr_html_()


def test_a_curve_that_is_lost_early_keeps_the_whole_range():
    ax = drawn(tts.run(rotation_lsa(1.0), steps=10**5, seeds=2).plot(label="large step"))
    assert ax.get_xlim()[1] > 10**5
    assert legend(ax) == ["large step (100% lost)", "exact mean"]


def test_the_repr_of_an_algorithm_shows_its_numbers():
    assert "0.005" in repr(rotation_lsa())
