import hashlib
import itertools

import jax
import numpy as np
import pytest
import xarray as xr

import tts_jax as tts
from tests.problems import BACKENDS, CRITICS, Clock, paper_sgd, rotation_lsa
from tts_jax.engine import blocks, groups, workers


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("sizes", "seeds"), [(3, 67), (35, 2), (4, 1)])
def test_each_setting_equals_its_own_run(backend, sizes, seeds):
    axes = {"step_size": np.geomspace(1e-4, 1e-2, sizes), "noise": [0, 2, 5]}
    grid = tts.sweep(rotation_lsa, axes, steps=200, seeds=seeds, backend=backend)
    assert grid.data["error"].dims == ("step_size", "noise", "seed", "step")
    assert grid.final["average"].shape == (sizes, 3, seeds, 2)
    for step_size, noise in itertools.product(axes["step_size"][[0, 1, -1]], axes["noise"]):
        alone = tts.run(rotation_lsa(step_size, noise), steps=200, seeds=seeds, backend=backend)
        part = grid.sel(step_size=step_size, noise=noise)
        xr.testing.assert_allclose(
            part.data.reset_coords(drop=True), alone.data, rtol=1e-10, atol=0
        )
        np.testing.assert_allclose(part.final["theta"], alone.final["theta"], rtol=1e-10)


@pytest.mark.parametrize(("cores", "budget"), [(1, 2**22), (3, 2**22), (7, 1), (64, 30_000)])
@pytest.mark.parametrize(("sizes", "seeds"), [(5, 150), (131, 3)])
def test_blocks_cover_every_run_once(monkeypatch, cores, budget, sizes, seeds):
    def grid():
        axes = {"step_size": np.linspace(1e-3, 1e-2, sizes)}
        return tts.sweep(rotation_lsa, axes, steps=20, seeds=seeds)

    expected = grid()
    monkeypatch.setattr(workers.joblib, "cpu_count", lambda: cores)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", budget)
    actual = grid()
    xr.testing.assert_identical(actual.data, expected.data)
    np.testing.assert_array_equal(actual.final["theta"], expected.final["theta"])


def test_settings_of_different_structure():
    axes = {"scale": [1, 2], "critic": CRITICS}
    grid = tts.sweep(paper_sgd, axes, steps=100, seeds=3)
    for critic in CRITICS:
        alone = tts.run(paper_sgd(critic, 2), steps=100, seeds=3)
        np.testing.assert_allclose(grid.data["gap"].sel(critic=critic, scale=2), alone.data["gap"])
    missing = np.isnan(grid.final["omega"].whitener).any((0, 2, 3, 4))
    assert missing.tolist() == [True, True, False]


def test_different_algorithms_leave_nan_where_one_lacks_something():
    methods = {"method": {"linear": rotation_lsa(), "control": paper_sgd()}}
    grid = tts.sweep(lambda method: method, methods, steps=100, seeds=3)
    assert grid.data["gap"].sel({"method": "linear"}).isnull().all()
    assert grid.data["error"].notnull().all()
    assert grid.best("gap") == {"method": "control"}
    linear = tts.run(rotation_lsa(), steps=100, seeds=3).final["theta"]
    np.testing.assert_array_equal(grid.final["theta"][0, :, :, 0], linear)
    assert np.isnan(grid.final["theta"][0, :, :, 1:]).all()


def test_axes_of_any_values():
    def build(A, initial, step_size):
        return tts.LSA(tts.GaussianLinear(A, [1, 1]), step_size, initial=initial)

    axes = {
        "A": [np.eye(2), 2 * np.eye(2)],
        "initial": [None, (3, 3)],
        "step_size": [0.5, tts.PowerLaw(1, 1)],
    }
    grid = tts.sweep(build, axes, steps=60, seeds=1)
    labels = [grid.data[name].values.tolist() for name in axes]
    assert labels == [[0, 1], ["None", "(3, 3)"], ["0.5", "PowerLaw(1.0, 1.0, offset=1.0)"]]
    np.testing.assert_allclose(grid.final["theta"][1], 0.5)


@pytest.mark.parametrize("size", [1, 300])
def test_build_may_reuse_its_array(size):
    class Target(tts.LinearProblem):
        optimum: np.ndarray

        def init_sample(self, key):
            return None

        def next_sample(self, key, x):
            return None

        def direction(self, theta, x):
            return self.optimum - theta

    buffer = np.zeros(size)
    for array in (buffer, np.broadcast_to(buffer, size)):  # the view is read-only, yet changes

        def build(value, array=array):
            buffer[-1] = value
            return tts.LSA(Target(array), 1)

        grid = tts.sweep(build, {"value": [1, 2, 2.5]}, steps=1, seeds=1)
        assert grid.final["theta"][:, 0, -1].tolist() == [1, 2, 2.5]


def test_settings_read_and_store_a_large_problem_once(monkeypatch):
    rng = np.random.default_rng(0)
    problem, start = tts.LeastSquares(rng.random((4, 100)), np.ones(4)), rng.random(100)
    settings = [groups.flatten(tts.LSA(problem, 0.0, initial=start), None)]
    settings.append(groups.flatten(tts.LSA(problem, 0.1, initial=start), settings[-1]))
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "sha256")
        patch.delattr(np.linalg, "lstsq")
        settings.append(groups.flatten(tts.LSA(problem, 0.2, initial=start), settings[-1]))
        jax.tree.unflatten(*settings[-1]).check(np.arange(2))
    (group,) = groups.group_settings(settings, range(3), floats=True)
    assert [x.tolist() for x in group.arrays if len(x) > 1] == [[0, 0.1, 0.2]]

    problem.X.values.base.setflags(write=True)
    problem.X.values.base[-1, -1] = 2
    with pytest.raises(ValueError, match="changed after it was built"):
        problem.check()


def test_a_bad_setting_is_named():
    with pytest.raises(ValueError, match="matrix_noise is -1") as caught:
        tts.sweep(rotation_lsa, {"noise": [1, -1]}, steps=10, seeds=1)
    assert caught.value.__notes__ == ["at the setting {'noise': -1}"]


def test_selecting_settings():
    axes = {"step_size": np.float32([0.01, 0.001])}
    grid = tts.sweep(rotation_lsa, axes, steps=10, seeds=1)
    np.testing.assert_array_equal(
        grid.sel({"step_size": 0.001}).final["theta"], grid.final["theta"][1]
    )
    for missing in (0.5, slice(3, 2)):
        with pytest.raises(KeyError, match=r"choose from \[0.01, 0.001\]"):
            grid.sel(step_size=missing)


class Steered(Clock):
    """θ reaches the sample only after a delay, and decides how long an inner loop runs."""

    def init(self, key):
        return 0.0, 0.0, (0.0, 0.0, 0, jax.random.uniform(key))

    def sample(self, key, x, theta):
        count = jax.lax.while_loop(lambda n: n < x[1], lambda n: n + 1, 0)
        return theta, x[0], count, x[3] + jax.random.uniform(key)

    def residual(self, theta, omega, x):
        return omega - x[2] - x[3]


@pytest.mark.parametrize(
    ("build", "along_settings", "shared_parts"),
    [
        (lambda x: rotation_lsa(x / 100), True, 3),
        (lambda x: rotation_lsa(noise=x), True, 2),
        (lambda x: tts.LSA(tts.catalog.random_walk("dependent", 0.6), x / 10), True, 5),
        (lambda x: tts.TwoTimeScaleSGD(Steered(), x, 1), True, 1),
        (lambda x: tts.LSA(rotation_lsa().problem, tts.PowerLaw(0.01, x)), False, 1),
    ],
    ids=["step size", "noise", "TD", "steered", "exponent"],
)
def test_settings_share_what_does_not_depend_on_them(
    build, along_settings, shared_parts, monkeypatch
):
    jobs, prepare = [], blocks.prepare
    monkeypatch.setattr(blocks, "prepare", lambda *x: jobs.append(prepare(*x)) or jobs[-1])
    axes, options = {"x": np.linspace(0.1, 1, 64)}, {"steps": 150, "seeds": 64}
    fused, scan = (tts.sweep(build, axes, **options, backend=backend) for backend in BACKENDS)
    xr.testing.assert_allclose(fused.data, scan.data, rtol=1e-9)
    assert jobs[0].along_settings == along_settings
    # Those of the sample, and the count of an average.
    assert len(jobs[0].compiled.advance._signature._alike) == shared_parts
