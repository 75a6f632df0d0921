import signal
import subprocess
import sys
import threading
import tracemalloc
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import tts_jax as tts
from tests.gpu import run_on_gpu
from tests.problems import BACKENDS, CRITICS, Clock, clock, paper_sgd, rotation_lsa
from tts_jax.engine import legs, workers
from tts_jax.fusion import native

both_backends = pytest.mark.parametrize("backend", BACKENDS)


def assert_close(first, second, rtol):
    xr.testing.assert_allclose(first.data, second.data, rtol=rtol, atol=0)
    for x, y in zip(*(jax.tree.leaves(r.final) for r in (first, second)), strict=True):
        np.testing.assert_allclose(x, y, rtol=rtol, atol=rtol * 1e-2)


def wide_lqr():
    rng = np.random.default_rng(0)
    lqr = tts.LQR(0.2 * rng.normal(size=(5, 5)), 0.5 * rng.normal(size=(5, 3)), 1, 1)
    return tts.TwoTimeScaleSGD(lqr, 1e-4, 1e-3)


@pytest.mark.parametrize(
    "algorithm",
    [*map(paper_sgd, CRITICS), wide_lqr(), rotation_lsa(), rotation_lsa(noise=0, vector_noise=1)],
)
def test_built_in_problems_run_fused_and_agree_with_scan(algorithm):
    auto, scan = (tts.run(algorithm, steps=3000, seeds=70, backend=b) for b in ("auto", "scan"))
    assert (auto.backend, scan.backend) == ("fused", "scan")
    assert_close(auto, scan, rtol=1e-5)
    assert_close(run_on_gpu(algorithm, steps=3000, seeds=70), scan, rtol=1e-5)


@both_backends
def test_a_run_depends_on_its_seed_alone(backend, monkeypatch):
    seeds = [2**63 - 1, 3, 2**32 + 3, *range(10, 207)]
    whole = tts.run(paper_sgd(), steps=300, seeds=seeds, backend=backend)
    assert len(np.unique(whole.final["theta"][:, 0, 0])) == len(seeds)

    monkeypatch.setattr(legs, "CHUNK_SECONDS", 1e-6)
    monkeypatch.setattr(workers.joblib, "cpu_count", lambda: 3)
    chosen = [206, 2**32 + 3]
    part = tts.run(paper_sgd(), steps=300, seeds=chosen, record=[300, 100, 77], backend=backend)
    at = {"seed": chosen, "step": [100, 300]}
    xr.testing.assert_allclose(part.data.sel(at), whole.data.sel(at), rtol=1e-10, atol=0)


def test_the_default_record():
    result = tts.run(clock(), steps=1500, seeds=1)
    steps = result.data["step"].values
    assert {0, 1, 10, 100, 1000, 1500} <= set(steps)
    assert np.sum((steps > 100) & (steps <= 1000)) == 10
    np.testing.assert_array_equal(result.data["time"][0], steps)


def test_the_run_goes_on_past_the_last_record():
    result = tts.run(clock(), steps=500, seeds=1, record=[7], metrics="time")
    assert list(result.data) == ["time", "diverged"]
    assert (result.data["time"].item(), result.final["theta"].item()) == (7, 500)


class Counter(tts.Algorithm):
    """Keeps the step number and its key, and costs almost nothing."""

    def init(self, key):
        return jnp.zeros((), int), key

    def step(self, state, k, key):
        return k + 1, key

    def measure(self, state):
        return {"count": state[0], "word": jax.random.key_data(state[1])[0]}

    def iterates(self, state):
        return {"last step": state[0] - 1, "key": state[1]}


@both_backends
def test_steps_past_two_to_the_32(backend, monkeypatch):
    """Every chunk takes only its last 100 steps; `make bench` takes them all."""
    spans, original = [], legs.Runs.advance

    def shortened(runs, carry, begin, end, check):
        spans.append((begin, end))
        return original(runs, carry, max(begin, end - 100), end, check)

    monkeypatch.setattr(legs.Runs, "advance", shortened)
    record = [6, 2**31 + 6, 2**32, 2**32 + 6, 2**33 + 6]
    result = tts.run(Counter(), steps=record[-1], seeds=[9], record=record, backend=backend)
    data = result.data
    assert result.final["last step"] == record[-1] - 1
    np.testing.assert_array_equal(data["count"][0], record)
    loop_key = jax.random.split(jax.random.key(9))[1]
    for step, word in zip(record, data["word"].values[0], strict=True):
        high, low = np.array(divmod(step - 1, 2**32), np.uint32)
        key = jax.random.fold_in(jax.random.fold_in(loop_key, high), low)
        assert word == jax.random.key_data(key)[0].item()
    begins, ends = np.transpose(spans)
    np.testing.assert_array_equal(begins[1:], ends[:-1])


# Lost runs.


class Fenced(Clock):
    """θ leaves the domain for a while, and comes back."""

    low: float
    high: float

    def in_domain(self, theta):
        return (theta < self.low) | (theta > self.high)


@both_backends
@pytest.mark.parametrize("record", [None, [0, 1000], range(1001)])
def test_a_lost_run_stays_lost_whatever_is_recorded(backend, record):
    # Checks fall on steps 3 and 704, and on none from 705 to 710.
    for low, high, caught in [(3.0, 3.0, 3), (700.0, 710.0, 704), (705.0, 710.0, np.inf)]:
        algorithm = clock(Fenced(low, high))
        result = tts.run(algorithm, steps=1000, seeds=2, record=record, backend=backend)
        time, step = result.data["time"][0], result.data["step"]
        assert result.data["diverged"].values.tolist() == [caught < np.inf] * 2
        np.testing.assert_array_equal(time, np.where(step >= caught, np.inf, step))


def test_a_run_that_ends_outside_its_domain_is_lost():
    assert tts.run(clock(Fenced(77.0, 77.0)), steps=77, seeds=1).data["diverged"].item()


@both_backends
def test_unstable_gains_are_flagged(backend):
    lqr = tts.catalog.paper_lqr(critic="plain")
    sgd = tts.TwoTimeScaleSGD(lqr, tts.PowerLaw(1, 1, 1000), tts.PowerLaw(0.8, 2 / 3, 1000))
    result = tts.run(sgd, steps=2000, seeds=256, backend=backend)
    lost, gap = result.data["diverged"].values, result.data["gap"].values
    assert 0.1 < lost.mean() < 0.9
    assert not np.isnan(gap).any()
    assert (np.diff(np.isinf(gap).astype(int)) >= 0).all()
    np.testing.assert_array_equal(np.isinf(gap[:, -1]), lost)
    assert all(lqr.in_domain(gain) for gain in result.final["theta"][~lost])


@both_backends
def test_overflow_is_flagged(backend):
    result = tts.run(rotation_lsa(step_size=1.0), steps=2000, seeds=3, backend=backend)
    assert result.data["diverged"].all()
    assert not result.data["error"].isnull().any()
    with pytest.warns(tts.ResultWarning, match="past the mean-square threshold"):
        assert result.mean("error")[-1] == np.inf


# Choosing the back end.


def test_auto_falls_back_and_says_once_why():
    class Sorting(Clock):
        scale: float

        def sample(self, key, x, theta):
            return self.scale * jnp.sort(jax.random.uniform(key, (3,)))[0]

    def study(backend):
        axes = {"scale": [1.0, 2.0]}
        return tts.sweep(
            lambda scale: clock(Sorting(scale)), axes, steps=9, seeds=2, backend=backend
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = study("auto"), study("auto")
    (warning,) = caught
    assert (warning.category, warning.filename) == (tts.FallbackWarning, __file__)
    assert "`sort`" in str(warning.message)
    assert results[0].backend == "scan"
    assert_close(results[1], study("scan"), rtol=0)
    with pytest.raises(tts.UnsupportedError, match="`sort`"):
        study("fused")


def test_a_metric_that_cannot_fuse_leaves_the_step_fused():
    class Spectral(Clock):
        def metrics(self, theta, omega):
            return {"top": jnp.linalg.eigvalsh(jnp.array([[0, theta], [theta, 0]]))[-1]}

    result = tts.run(clock(Spectral()), steps=50, seeds=3, backend="fused")
    np.testing.assert_allclose(result.data["top"][2], result.data["step"])


def test_a_wide_problem_runs_fused():
    lsa = tts.LSA(tts.GaussianLinear(np.eye(40), np.ones(40)), 0.5)
    result = tts.run(lsa, steps=10, seeds=2)
    assert result.backend == "fused"
    np.testing.assert_allclose(result.final["theta"], 1 - 0.5**10)


def test_a_short_study_does_not_wait_for_a_huge_kernel():
    class Running(tts.GaussianLinear):
        def direction(self, theta, x):
            return 1 - theta * jnp.cumsum(jnp.ones(30_000) + 0 * theta)[0]  # it has to be unrolled

    result = tts.run(tts.LSA(Running(1, 1), 0.5), steps=10, seeds=2)
    assert result.backend == "scan"
    np.testing.assert_allclose(result.final["theta"], 1 - 0.5**10)


# Compilation.


@pytest.fixture
def compilations(monkeypatch):
    seen, original = [], native.compile_function

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append("xla")

    monkeypatch.setattr(native, "compile_function", lambda *a: seen.append("llvm") or original(*a))
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@both_backends
def test_new_numbers_compile_nothing(backend, compilations):
    offsets = np.zeros(2)

    class Drift(Clock):
        speed: float

        def gradient(self, theta, omega, x):
            return -jax.nn.relu(self.speed + jnp.sum(offsets))

    def studies(x):
        algorithms = paper_sgd(scale=x, noise_cov=x), rotation_lsa(x / 500, x - 1), clock(Drift(x))
        return [tts.run(a, steps=100 * x, seeds=5, backend=backend) for a in algorithms]

    studies(1.0)
    assert compilations
    compilations.clear()
    offsets = np.ones(2)
    assert studies(2.0)[-1].final["theta"][0] == 200 * 4
    assert compilations == []


def test_a_sweep_shares_the_kernel_of_a_run(compilations):
    tts.run(rotation_lsa(), steps=10, seeds=3)
    compilations.clear()
    tts.sweep(rotation_lsa, {"step_size": [1e-3, 2e-3], "noise": [0, 1, 2]}, steps=10, seeds=64)
    assert compilations == []


@both_backends
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: lambda: jax.lax.cond(True, f, f)])
def test_a_changed_closure_is_never_stale(backend, wrap):
    read = wrap(lambda: speed)

    class Closing(Clock):
        def gradient(self, theta, omega, x):
            return -read()

    algorithm = clock(Closing())
    for speed in (1.0, 2.0):
        assert tts.run(algorithm, steps=10, seeds=1, backend=backend).final["theta"] == 10 * speed


def test_a_cached_program_does_not_see_later_changes_to_an_array():
    class Summing(Clock):
        def gradient(self, theta, omega, x):
            return -jax.jit(lambda: jnp.sum(weights))()

    weights = np.ones(3)
    tts.run(clock(Summing()), steps=1, seeds=1, backend="scan")
    weights *= 2
    weights = np.ones(3)
    assert tts.run(clock(Summing()), steps=1, seeds=9, backend="scan").final["theta"][0] == 3


# What users put in their problems.


def test_scan_takes_types_that_do_not_fuse():
    class Coarse(Clock):
        def gradient(self, theta, omega, x):
            return (jnp.ones((), jnp.bfloat16) * -0.5).astype(float)

    assert tts.run(clock(Coarse()), steps=4, seeds=1, backend="scan").final["theta"] == 2


@both_backends
def test_states_and_fields_may_be_any_pytree(backend):
    class Layered(tts.TwoTimeScaleProblem):
        start: eqx.nn.Linear
        key: jax.Array
        size: int = 2

        def init(self, key):
            return self.start, {"count": 0, "pair": (jnp.zeros(self.size, "f4"), None)}, self.key

        def gradient(self, theta, omega, x):
            return theta

        def residual(self, theta, omega, x):
            return jax.tree.map(lambda leaf: -jnp.ones_like(leaf), omega)

        def sample(self, key, x, theta):
            return jax.random.split(x)[0]

        def metrics(self, theta, omega):
            return {"output": theta(jnp.ones(2))}

    layer = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    sgd = tts.TwoTimeScaleSGD(Layered(layer, jax.random.key(1)), 0.5, 0.1)
    final = tts.run(sgd, steps=3, seeds=4, backend=backend).final
    np.testing.assert_array_equal(final["theta"].weight[3], layer.weight / 8)
    np.testing.assert_allclose(final["omega"]["pair"][0], np.full((4, 2), 0.3), rtol=1e-15)


def test_a_float_field_may_be_used_as_a_python_number():
    class Branching(Clock):
        speed: float

        def gradient(self, theta, omega, x):
            return -np.sqrt(self.speed) if self.speed > 0 else 0.0

    grid = tts.sweep(lambda v: clock(Branching(v)), {"v": [-1.0, 4.0]}, steps=5, seeds=1)
    assert grid.final["theta"].tolist() == [[0], [10]]


# The process.


def test_memory_does_not_grow_with_steps():
    def peak(steps):
        tracemalloc.start()
        tts.run(rotation_lsa(), steps=steps, seeds=1, record=[steps])
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    assert peak(10**7) < peak(10**3) + 50_000


@both_backends
def test_ctrl_c_ends_the_process(backend):
    """The run would take days. `make bench` measures how soon it stops."""
    program = f"""
import tts_jax as tts
lsa = tts.LSA(tts.GaussianLinear(1, 1, 1), 0.1)
tts.run(lsa, steps=10**12, seeds=256, backend="{backend}", progress=True)
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
        try:
            shown = b""
            while b"M/" not in shown:  # the bar has counted a million samples
                shown += process.stderr.read1()
                assert process.poll() is None, shown
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


def test_progress_reaches_the_total_and_is_quiet_without_a_terminal(capsys):
    tts.run(clock(), steps=100, seeds=70)
    assert capsys.readouterr().err == ""
    tts.run(clock(), steps=100, seeds=70, progress=True)
    assert "7.00k/7.00k" in capsys.readouterr().err
    assert threading.stack_size() == 0


def test_many_large_factorisations_do_not_hang():
    # jaxlib's own batching would have each of XLA's threads wait for the others.
    problem = tts.AverageRewardMDP(tts.catalog.garnet(300, 2, 9), np.tri(300, 299))
    sgd = tts.TwoTimeScaleSGD(problem, 0.1, 0.1)
    result = tts.run(sgd, steps=50, seeds=16, record=[50], backend="scan")
    gaps = [problem.gap(theta) for theta in result.final["theta"]]
    np.testing.assert_allclose(result.data["gap"][:, 0], gaps, rtol=1e-10)
