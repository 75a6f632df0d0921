import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import optax
import pytest
from distributed import Client

import tts_jax as tts
from tests.problems import Clock, assert_same, clock, rotation_lsa
from tts_jax.engine import blocks, identity, ledger, parcels, remote


def sweep(**options):
    axes = {"step_size": [0.002, 0.005, 0.01]}
    return tts.sweep(rotation_lsa, axes, **{"steps": 20, "seeds": 150} | options)


def as_in_a_notebook():
    """Return a function whose classes and lambdas no other process can import."""
    with jax.enable_x64(True):
        table = jax.numpy.arange(100.0) / 7

    class Pair(NamedTuple):
        slow: float
        fast: float

    class Base(tts.TwoTimeScaleProblem):
        noise: float
        label: str = eqx.field(static=True)

        def sample(self, key, x, theta):
            return self.noise * jax.random.choice(key, table)

        def metrics(self, theta, omega):
            return {self.label: theta.slow + theta.fast}

    class Mine(Base, Generic[TypeVar("T")]):
        shape: object

        def __init__(self, noise):
            self.noise, self.label, self.shape = noise, "sum", lambda x: x / (1 + x * x)

        def init(self, key):
            return Pair(1.0, 2.0), 0.0, 0.0

        def gradient(self, theta, omega, x):
            return Pair(self.shape(theta.slow) - omega, theta.fast)

        def residual(self, theta, omega, x):
            return omega - x

    return lambda noise: tts.TwoTimeScaleSGD(
        Mine(noise),
        optax.linear_schedule(0.1, 0.01, 50),
        lambda k: 1 / (1 + k),
        optimizer=optax.adam(1.0),
    )


@pytest.fixture
def _short_legs(monkeypatch):
    monkeypatch.setattr(remote, "LEG_SECONDS", 0)


@pytest.mark.usefixtures("_short_legs")
def test_a_dask_cluster_gives_the_same_numbers_and_survives_a_kill(monkeypatch):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=1, **local) as client:
        options = {"axes": {"noise": [0.01, 0.02, 0.03]}, "steps": 3, "seeds": 5}
        ours, theirs = (
            tts.sweep(as_in_a_notebook(), **options, executor=executor)
            for executor in (None, client.get_executor())
        )
        assert_same(theirs, ours)

        victims, hand_in = list(client.run(os.getpid).values())[:1], ledger.Ledger.hand_in

        def with_a_kill(self, block, leg):
            if victims and leg.position.step > 10:
                os.kill(victims.pop(), signal.SIGKILL)
            hand_in(self, block, leg)

        expected = sweep()
        monkeypatch.setattr(ledger.Ledger, "hand_in", with_a_kill)
        assert_same(sweep(executor=client), expected)
        assert not victims


@pytest.mark.usefixtures("_short_legs")
@pytest.mark.parametrize(
    "options", [{"backend": "scan"}, {"keep": "summary"}, {"seeds": 1}], ids=str
)
def test_an_executor_and_a_checkpoint_together(tmp_path, options):
    with ThreadPoolExecutor(2) as executor:
        sweep(steps=15, checkpoint=tmp_path / "study", **options)
        extended = sweep(executor=executor, checkpoint=tmp_path / "study", **options)
    assert_same(extended, sweep(**options))
    assert_same(sweep(checkpoint=tmp_path / "study", **options), extended)


def test_only_so_many_blocks_are_under_way(monkeypatch):
    monkeypatch.setattr(blocks, "RECORD_BYTES", (1, 1))
    monkeypatch.setattr(remote, "HELD_BYTES", 1)
    futures, counts = [], []

    class Watched(ThreadPoolExecutor):
        def submit(self, *arguments):
            futures.append(super().submit(*arguments))
            counts.append(sum(not future.done() for future in futures))
            return futures[-1]

    with Watched(1) as executor:
        assert_same(sweep(executor=executor), sweep())
    assert max(counts) <= 2 < len(counts) - 6


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_refused():
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor,
        pytest.raises(ValueError, match="spawn"),
    ):
        sweep(executor=executor)


def test_what_cannot_work_is_named(monkeypatch):
    with pytest.raises(TypeError, match="executor is 4; it must be a concurrent"):
        sweep(executor=4)
    lock = threading.Lock()

    class Locked(Clock):
        def in_domain(self, theta):
            return not lock.locked()

    def place():
        return threading.current_thread().name.startswith("worker")

    class Stale(Clock):
        def gradient(self, theta, omega, x):
            return 1.0 + place()

    with ThreadPoolExecutor(1, "worker") as executor:
        with pytest.raises(TypeError, match=r"cannot be sent.*lock"):
            tts.run(clock(Locked()), steps=1, seeds=1, executor=executor)
        with pytest.raises(ValueError, match="computes something else on a worker"):
            tts.run(clock(Stale()), steps=1, seeds=1, executor=executor)
        monkeypatch.setattr(identity, "installation", place)
        with pytest.raises(ValueError, match="a worker of executor has another version"):
            sweep(executor=executor)


def test_threads_use_the_callers_own_classes(monkeypatch):
    monkeypatch.setattr(parcels, "unpack", None)
    with ThreadPoolExecutor(1) as executor:
        assert tts.run(clock(), steps=3, seeds=1, executor=executor).mean("time")[-1] == 3


DEVICES = """
import jax, numpy as np, tts_jax as tts
from tts_jax.engine import legs
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 3)
used, advance = set(), legs.Runs.advance
def watched(*arguments):
    carry = advance(*arguments)
    used.update(getattr(carry[0], "devices", set)())
    return carry
legs.Runs.advance = watched
lsa = tts.LSA(tts.GaussianLinear(1, 1, 1, 1), 0.1)
spread, fused = (tts.run(lsa, steps=50, seeds=960, backend=b) for b in ("scan", "fused"))
np.testing.assert_allclose(spread.data["error"], fused.data["error"], rtol=1e-6)
assert used == set(jax.devices()) and len(used) == 3, used
used.clear()
with jax.default_device(jax.devices()[1]):
    tts.run(lsa, steps=50, seeds=960, backend="scan")
assert used == {jax.devices()[1]}, used
"""


def test_blocks_are_spread_over_the_local_devices():
    subprocess.run([sys.executable, "-c", DEVICES], check=True)
