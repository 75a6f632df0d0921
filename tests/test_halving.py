import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import tts_jax as tts
from tests.gpu import run_on_gpu
from tests.linear_problems import AS, BS, samples_of, sticky, three_states
from tests.problems import BACKENDS

rotation = tts.catalog.noisy_rotation  # stable below 2 / (101 + noise²)


def test_it_ends_stable_and_near_the_threshold_on_the_papers_problem():
    noises = np.array([0.0, 2, 5, 10, 20])
    axes = {"noise": noises}
    grid = tts.sweep(lambda noise: tts.HalvingLSA(rotation(noise), 1), axes, steps=5000, seeds=1000)
    ratios = grid.final["step_size"] * (101 + noises[:, None] ** 2) / 2
    assert grid.backend == "fused"
    assert (grid.notes == "").all()
    assert ratios.max() < 1
    assert ratios.min() > 1 / 32
    assert grid.mean("error").isel(step=-1).max() < 0.01
    np.testing.assert_array_equal(grid.data["step_size"][..., -1], grid.final["step_size"])


def test_the_step_sizes_do_not_depend_on_the_origin_or_the_start():
    def step_sizes(shift, initial):
        halving = tts.HalvingLSA(rotation(10, shift), 1, initial=initial)
        return tts.run(halving, steps=2000, seeds=64).data["step_size"]

    for shift, initial in [(1e9, 1e9), (1e3, 0), (-1, 0), (0, [5, -70])]:
        np.testing.assert_array_equal(step_sizes(shift, initial), step_sizes(0, 0))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.filterwarnings("ignore::tts_jax.ResultWarning")
def test_the_papers_test_matches_a_plain_loop(restart, backend):
    problem, start, steps = three_states(markov=True), np.array([1.0, -1]), 120
    halving = tts.HalvingLSA(problem, 2, test="norm", restart=restart, initial=start)
    result = tts.run(halving, steps=steps, seeds=[4], record=range(1, steps + 1), backend=backend)
    step_size, path, norms, step_sizes, wait = 2.0, [start], [np.sqrt(2)] * 11, [], 0
    for j in samples_of(problem, 4, steps):
        path.append(path[-1] + step_size * (BS[j] - AS[j] @ path[-1]))
        norms.append(np.linalg.norm(np.mean(path, 0)))
        wait -= 1
        if wait <= 0 and max(norms[-1] / norms[-6], norms[-6] / norms[-11]) > 1.025:
            step_size /= 2
            path, wait = ([start], 11) if restart else (path, 0)
        step_sizes.append(step_size)
    assert step_size < 1
    np.testing.assert_array_equal(result.data["step_size"][0], step_sizes)
    np.testing.assert_allclose(result.final["average"][0], np.mean(path, 0), rtol=1e-9)


def test_the_back_ends_agree_and_a_small_step_is_left_alone():
    problem, options = three_states(markov=True), {"steps": 500, "seeds": 8}
    fused, scan = (tts.run(tts.HalvingLSA(problem, 50), **options, backend=b) for b in BACKENDS)
    for result in (fused, run_on_gpu(tts.HalvingLSA(problem, 50), **options)):
        np.testing.assert_allclose(result.data.to_dataarray(), scan.data.to_dataarray(), rtol=1e-8)
    plain, halving = (
        tts.run(method(problem, 0.01, burn_in=20), **options)
        for method in (tts.LSA, tts.HalvingLSA)
    )
    np.testing.assert_allclose(halving.data["error"], plain.data["error"], rtol=1e-10)


def test_a_restart_forgets_a_blow_up_but_a_stable_run_is_spared():
    def run(first):
        return tts.run(
            tts.HalvingLSA(tts.GaussianLinear(A=1, b=1), first), steps=100, seeds=1
        ).final

    # The probe shrinks below 0.5, and θ below 2.
    wild, stable = run(3 * 2.0**20), run(1.5)
    assert wild["step_size"] == stable["step_size"] == 0.375
    assert (wild["restarted_at"], stable["restarted_at"]) == (21, 0)
    assert abs(wild["average"] - 1) < 0.02


@pytest.mark.filterwarnings("ignore:step size still falling")
def test_a_mode_that_one_step_wipes_out_is_still_watched():
    """A trial step of 1 annihilates the probe on the common sample; the rare one is unstable."""
    problem = tts.FiniteLinear([1, 100], [1, 1], [0.99, 0.01])
    final = tts.run(tts.HalvingLSA(problem, 0.25), steps=5000, seeds=64).final
    assert final["step_size"].max() < 2 * 1.99 / 100.99


def test_it_finds_the_far_lower_threshold_of_a_sticky_chain():
    final = tts.run(tts.HalvingLSA(sticky(-0.5, 2.5, 0.95), 1), steps=20_000, seeds=256).final
    moves = np.array([[0.95, 0.05], [0.05, 0.95]])
    for step_size in np.unique(final["step_size"]):
        gains = (1 - step_size * np.array([-0.5, 2.5])) ** 2
        assert np.abs(np.linalg.eigvals(gains * moves)).max() < 1
    assert final["step_size"].min() > 1e-3


def test_the_markov_bias_of_the_step_that_it_ends_at_is_reported():
    result = tts.run(tts.HalvingLSA(sticky(), 1), steps=20_000, seeds=65)
    bias = tts.theory.bias(sticky(), np.median(result.final["step_size"])).item()
    assert np.median(result.final["average"]) - 1 == pytest.approx(bias, rel=0.1)
    assert result.theory()["squared_bias"] == pytest.approx(bias**2)
    assert result.notes[-1].startswith("Markov bias dominates")


def test_wide_sparse_data_do_not_make_it_halve_for_ever():
    X = scipy.sparse.csr_array([[3.0, 0, 4, 0], [0, 5, 0, 0]])  # stable below 2 / 25
    result = tts.run(tts.HalvingLSA(tts.LeastSquares(X, [1, 2]), 1), steps=20_000, seeds=16)
    np.testing.assert_array_equal(result.final["step_size"], 2.0**-6)
    assert result.mean("last_error")[-1] < 1e-25


def test_it_tunes_a_gradient_td_method():
    problem = tts.catalog.random_walk("dependent", 0.6, method="gtd2", sampling="iid")
    result = tts.run(tts.BatchMeans(tts.HalvingLSA(problem, 10)), steps=100_000, seeds=256)
    ratios = result.final["step_size"] / 0.831006421
    assert 1 / 32 < ratios.min() <= ratios.max() < 1
    assert result.final["low"].shape == (256, 3)
    assert result.mean("coverage")[-1] == pytest.approx(0.95, abs=0.03)
    assert "BatchMeans of HalvingLSA on PolicyEvaluation" in repr(result)


@pytest.mark.parametrize(
    ("problem", "test", "message"),
    [
        (three_states(markov=True), "norm", "step size collapsed: 1 of 1 runs"),
        (tts.GaussianLinear(np.diag([1, -0.1]), [1, 1]), "probe", "still falling.*not Hurwitz"),
    ],
)
def test_it_never_collapses_silently(problem, test, message):
    with pytest.warns(tts.ResultWarning, match=message):
        result = tts.run(tts.HalvingLSA(problem, 2, test=test), steps=5000, seeds=1)
    assert re.search(message, repr(result))


def test_runs_that_end_past_the_threshold_are_counted():
    """A sample that comes once in 10,000 steps puts the threshold at 0.022. Few runs meet it."""
    problem = tts.FiniteLinear([1, 1000], [1, 1], [1 - 1e-4, 1e-4])
    result = tts.run(tts.HalvingLSA(problem, 0.25), steps=100, seeds=64)
    count = np.sum(result.final["step_size"] > 0.022)
    assert result.notes[0].startswith(f"past the mean-square threshold: {count} of 64 runs")


@pytest.mark.parametrize(
    "build",
    [
        lambda problem, size: tts.HalvingLSA(problem, 100 * size),
        lambda problem, size: tts.BatchMeans(tts.RichardsonRomberg(problem, size)),
    ],
)
def test_the_algorithms_work_in_a_users_own_loop(build):
    def error(size):
        algorithm, key = build(three_states(markov=False), size), jax.random.key(0)

        def step(state, k):
            return algorithm.step(state, k, jax.random.fold_in(key, k + 1)), None

        state, _ = jax.lax.scan(step, algorithm.init(key), jnp.arange(5000))
        return algorithm.measure(state)["error"]

    errors, slopes = jax.vmap(jax.value_and_grad(error))(jnp.array([0.05, 0.1]))
    assert errors.dtype == jnp.float32
    assert errors.max() < 0.005
    assert np.isfinite(slopes).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_step_size": 0}, ValueError, "max_step_size is 0"),
        ({"max_step_size": -1}, ValueError, "max_step_size is -1"),
        ({"max_step_size": tts.PowerLaw(1, 1)}, TypeError, "max_step_size is a schedule"),
        ({"test": "norms"}, ValueError, "test: 'norms' is unknown"),
        ({"restart": "no"}, TypeError, "restart is 'no'"),
        ({"problem": np.eye(2)}, TypeError, "problem is ndarray"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tts.HalvingLSA(**{"problem": rotation(0), "max_step_size": 1} | options)
