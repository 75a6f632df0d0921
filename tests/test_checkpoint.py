import contextlib
import multiprocessing
import shutil
import sqlite3
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import tts_jax as tts
from tests.problems import BACKENDS, Clock, assert_same, clock, paper_sgd, rotation_lsa
from tts_jax.engine import checkpoint, identity, ledger, legs, workers

SIZES = {"step_size": [0.002, 0.005, 0.01]}


def sweep(path=None, axes=SIZES, build=rotation_lsa, **options):
    return tts.sweep(build, axes, checkpoint=path, **{"steps": 1500, "seeds": 150} | options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "study.ckpt"


@pytest.fixture
def samples(monkeypatch):
    """The samples that studies take, their probes apart."""
    taken, advance = [], legs.Runs.advance

    def counted(runs, carry, begin, end, check):
        taken.append((end - begin) * np.prod(runs._own) * (type(runs) is legs.Runs))
        return advance(runs, carry, begin, end, check)

    monkeypatch.setattr(identity, "Runs", type("Probe", (legs.Runs,), {}))
    monkeypatch.setattr(legs.Runs, "advance", counted)
    return taken


@contextlib.contextmanager
def stopped_after(writes):
    """Save after every chunk, and stop the study at one of the saves."""
    write, count = checkpoint.Checkpoint.write, iter(range(writes))

    def failing(*arguments):
        if next(count, None) is None:
            raise KeyboardInterrupt
        write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger.Ledger, "leg_seconds", lambda _: 0)
        patch.setattr(checkpoint.Checkpoint, "write", failing)
        with pytest.raises(KeyboardInterrupt):
            yield


@contextlib.contextmanager
def refused(path, message):
    before = path.read_bytes()
    with pytest.raises(tts.CheckpointError, match=message):
        yield
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("options", [{}, {"backend": "scan"}, {"keep": "summary"}], ids=str)
def test_an_interrupted_study_ends_as_an_unbroken_one(path, options, samples):
    for writes in (0, 1, 7, 30):
        with stopped_after(writes):
            sweep(path, **options)
    samples.clear()
    resumed, taken = sweep(path, **options), sum(samples)
    assert 0 < taken < 1500 * 450
    assert_same(resumed, sweep(**options))


def test_the_same_study_is_probed_only_once(path, monkeypatch):
    first = sweep(path)
    monkeypatch.delattr(identity, "_probe")
    assert_same(sweep(path), first)


def test_a_finished_study_is_read_and_extended_without_being_redone(path, samples):
    def taken(**options):
        samples.clear()
        result, count = sweep(path, **options), sum(samples)
        assert_same(result, sweep(**options))
        return count

    assert taken() == 1500 * 450
    before = path.read_bytes()
    assert taken() == taken(keep="summary") == taken(record=[10, 1500]) == 0
    assert path.read_bytes() == before
    assert taken(seeds=70) == 0
    assert taken(steps=2100, record=[10, 2100]) == 600 * 450
    assert taken(steps=2100, seeds=160, record=[10, 2100]) == 2100 * 30
    assert taken(steps=4000, seeds=[*range(160), 999], record=[10, 3000]) == 1900 * 480 + 4000 * 3


def test_another_machine_cuts_the_study_its_own_way(path, monkeypatch):
    for cores, writes in [(1, 9), (7, 20), (3, 11)]:
        monkeypatch.setattr(workers.joblib, "cpu_count", lambda n=cores: n)
        with stopped_after(writes):
            sweep(path)
    assert_same(sweep(path), sweep())
    later, expected = sweep(path, steps=2000, backend="scan"), sweep(steps=2000)
    xr.testing.assert_allclose(later.data, expected.data, rtol=1e-9)


def test_few_seeds_then_many_and_settings_of_two_structures(path):
    def build(step_size, method):
        return getattr(tts, method)(rotation_lsa().problem, step_size)

    axes = {"step_size": np.linspace(0.001, 0.005, 70), "method": ["LSA", "RichardsonRomberg"]}
    sweep(path, axes, build, steps=100, seeds=1)
    assert_same(*(sweep(where, axes, build, steps=130, seeds=64) for where in (path, None)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_check_at_the_end_of_a_short_study_does_not_carry_over(path, backend):
    class Excursion(Clock):
        def in_domain(self, theta):
            return theta != 111

    options = {"seeds": 2, "checkpoint": path, "backend": backend}
    assert tts.run(clock(Excursion()), steps=111, **options).data["diverged"].all()
    assert not tts.run(clock(Excursion()), steps=200, **options).data["diverged"].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"axes": {"step_size": [0.002, 0.005, 0.0100001]}}, r"differs in algorithm\.step_size"),
        ({"axes": {"step_size": [0.002, 0.005]}}, "differs in axes"),
        ({"build": lambda step_size: rotation_lsa(step_size, 2.1)}, r"problem\.matrix_noise"),
        ({"metrics": "error"}, "differs in metrics"),
        ({"dtype": "float32"}, "differs in dtype"),
        ({"seeds": [0, 2]}, "has other seeds"),
        ({"seeds": range(1, 300)}, "has other seeds"),
        ({"steps": 1499}, "has reached step 1,500"),
        ({"record": [7, 1500]}, "passed step 7 without recording"),
    ],
)
def test_a_different_study_is_refused(path, change, message):
    sweep(path)
    with refused(path, message):
        sweep(path, **change)


def test_a_different_log_of_transitions_is_refused(path):
    def run(last):
        rewards = np.append(np.ones(5000), last)
        log = tts.PolicyEvaluation.from_transitions(*np.ones((2, 5001)), rewards, discount=0.5)
        return tts.run(tts.LSA(log, 0.1), steps=5, seeds=1, checkpoint=path)

    run(1)
    with refused(path, "differs in algorithm.problem.experience"):
        run(2)


@pytest.mark.parametrize(
    ("change", "upgraded"),
    [
        ({"drift": 1.000001}, True),
        ({"late": 2.0}, True),
        ({"unit": 2.0}, True),
        ({"rare": 2.0}, False),
        ({"power": 4}, False),
    ],
)
def test_changed_code_is_refused(path, monkeypatch, change, upgraded):
    def run(drift=1.0, late=1.0, unit=1.0, rare=1.0, power=2):
        class Mine(Clock):
            def gradient(self, theta, omega, x):
                return -jnp.where(x < 1e-9, rare * x**power, drift)

            def metrics(self, theta, omega):
                return {"time": unit * theta}

        sgd = tts.TwoTimeScaleSGD(Mine(), lambda k: jnp.where(k < 500, 1, late), 1)
        return tts.run(sgd, steps=1000, seeds=3, checkpoint=path)

    first = run()
    if upgraded:  # so that only the probe can tell
        monkeypatch.setattr(identity, "installation", lambda: "another")
    assert_same(run(), first)
    with refused(path, "differs in its code"):
        run(**change)


def test_rounding_is_no_change_of_code_after_an_upgrade(path, monkeypatch):
    class Cancelling(Clock):
        names: np.ndarray

        def gradient(self, theta, omega, x):
            return theta - 1 / 3

        def metrics(self, theta, omega):
            return {"gap": theta * theta / 2 - theta / 3 + 1 / 18}

    def build(chaotic):
        if chaotic:
            return tts.TwoTimeScaleSGD(tts.catalog.polyak_lojasiewicz(), 0.9, 0.9)
        return tts.TwoTimeScaleSGD(Cancelling(np.array(["age"])), 0.3, 1)

    first = sweep(path, {"chaotic": [False, True]}, build, seeds=2)
    monkeypatch.setattr(identity, "installation", lambda: "another")
    again = sweep(path, {"chaotic": [False, True]}, build, seeds=2, backend="scan")
    np.testing.assert_array_equal(again.final["theta"], first.final["theta"])


def test_fewer_seeds_may_go_further_and_the_rest_catch_up(path):
    with stopped_after(25):
        sweep(path)
    assert_same(sweep(path, seeds=10, steps=2000), sweep(seeds=10, steps=2000))
    assert_same(sweep(path, steps=2000), sweep(steps=2000))


def test_a_study_that_never_began_does_not_claim_the_file(path):
    class Broken(Clock):
        def in_domain(self, theta):
            return False

    with pytest.raises(ValueError, match="lost before its first step"):
        tts.run(clock(Broken()), steps=10, seeds=2, checkpoint=path)
    assert tts.run(clock(), steps=10, seeds=2, checkpoint=path).mean("time")[-1] == 10


def test_bad_files_are_named(path):
    result = sweep(path)
    whole = path.read_bytes()
    inside = whole.index(result.data["error"].values[0, 0, 20].tobytes())
    flipped = whole[:inside] + bytes([whole[inside] ^ 1]) + whole[inside + 1 :]
    for content in (
        whole[:1],
        whole[:50],
        whole[: len(whole) // 2],
        whole[:-1],
        flipped,
        b"text\n",
    ):
        path.write_bytes(content)
        with refused(path, r"study\.ckpt is (truncated|not a checkpoint)"):
            sweep(path)
    for statement, message in [
        ("PRAGMA user_version = 9", "version 9"),
        ("PRAGMA application_id = 0", "not a checkpoint"),
        ("UPDATE pieces SET step = 1400 WHERE id = 1", "is damaged"),
    ]:
        path.write_bytes(whole)
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as file:
            file.execute(statement)
        with refused(path, message):
            sweep(path)
    with pytest.raises(IsADirectoryError, match="checkpoint is the folder"):
        sweep(path.parent)
    with pytest.raises(TypeError, match="checkpoint is True; it must be a path"):
        sweep(True)


def test_two_studies_cannot_share_a_file(path, monkeypatch):
    run = workers.Threads.run

    def with_a_rival(*arguments):
        monkeypatch.undo()
        with pytest.raises(tts.CheckpointError, match="in use"):
            sweep(path)
        run(*arguments)

    monkeypatch.setattr(workers.Threads, "run", with_a_rival)
    assert_same(sweep(path), sweep())


def test_a_full_disk_loses_nothing(path, monkeypatch, samples):
    sweep(path, steps=100)
    connect, before = sqlite3.connect, path.read_bytes()

    def cramped(*arguments, **options):
        file = connect(*arguments, **options)
        file.execute("PRAGMA max_page_count = 1")  # it cannot go below the present size
        return file

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", cramped)
        with pytest.raises(OSError, match=r"disk is full.*call again"):
            sweep(path)
    assert path.read_bytes() == before
    samples.clear()
    resumed = sweep(path)
    assert sum(samples) == 1400 * 450
    assert_same(resumed, sweep())


def save_without_pause(path, started):
    ledger.LEAST_SECONDS = ledger.LEGS_PER_SAVE = 0
    legs.CHUNK_SECONDS, write = 1e-5, checkpoint.Checkpoint.write
    checkpoint.Checkpoint.write = lambda *arguments: (started.send(None), write(*arguments))
    sweep(path, steps=100_000)


def test_a_killed_process_loses_nothing(path):
    """`benchmarks/scale.py` does this twenty times."""
    context = multiprocessing.get_context("spawn")
    for delay in (0.1, 0.03):
        ours, theirs = context.Pipe()
        process = context.Process(target=save_without_pause, args=(path, theirs))
        process.start()
        for _ in range(4):
            assert ours.poll(300)
            ours.recv()
        time.sleep(delay)
        process.kill()
        process.join()
        assert process.exitcode == -9
    assert_same(sweep(path, steps=100_000), sweep(steps=100_000))


def released(name):
    mdp, rng = tts.catalog.garnet(3, 2, 2), np.random.default_rng(0)
    chain = tts.FiniteLinear([0.2, 1.8], [1, 1], transitions=[[0.9, 0.1], [0.1, 0.9]])
    return {
        "LQR": lambda: paper_sgd("whitened"),
        "regularised": lambda: tts.NestedLoop(tts.RegularizedMDP(mdp, 0.9, 1), 0.1, 0.1),
        "average": lambda: tts.TwoTimeScaleSGD(tts.AverageRewardMDP(mdp), 0.1, 0.1, average=True),
        "TD": lambda: tts.LSA(tts.catalog.random_walk(trace_decay=0.5), 0.1),
        "halving": lambda: tts.HalvingLSA(tts.LeastSquares(rng.random((5, 2)), rng.random(5)), 9),
        "intervals": lambda: tts.BatchMeans(tts.RichardsonRomberg(chain, 0.1)),
    }[name]()


RELEASED = {"name": ["LQR", "regularised", "average", "TD", "halving", "intervals"]}


@pytest.mark.filterwarnings("ignore::tts_jax.ResultWarning")
def test_a_file_of_format_1_carries_on(tmp_path, samples):
    """The file is never to be written again: it stands for those that users have saved.

    It holds 100 steps of 2 seeds. A change in the layout of a built-in state needs a migration.
    """
    path = shutil.copy(Path(__file__).parent / "data" / "checkpoint-1.sqlite", tmp_path)
    options = {"axes": RELEASED, "build": released, "steps": 150, "seeds": 2}
    resumed = sweep(path, **options)
    assert sum(samples) == 50 * 2 * 6
    xr.testing.assert_allclose(resumed.data, sweep(**options).data, rtol=1e-9)
