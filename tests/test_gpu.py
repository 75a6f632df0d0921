"""Studies on a stand-in GPU: the choice of back end, the trial run, and scan for accelerators."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import tts_jax as tts
from tests import gpu
from tests.problems import Clock, clock, rotation_lsa
from tests.test_engine import assert_close
from tts_jax._precision import float64_scope
from tts_jax.engine import backends, blocks, legs, trial, unrolling
from tts_jax.engine.groups import flatten, group_settings
from tts_jax.engine.jaxprs import equations
from tts_jax.engine.programs import programs_for
from tts_jax.fusion import launcher

ROOT = Path(__file__).parents[1]


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(backends, "_reported", set())
    with gpu.stand_in([]) as cuda:
        yield cuda


def plan(algorithm):
    with float64_scope():
        (group,) = group_settings([flatten(algorithm, None)], [0], floats=True)
        return group, programs_for(group, None)


def clocks(backend="auto", settings=2, seeds=70):
    def build(alpha):
        return tts.TwoTimeScaleSGD(Clock(), alpha, 0.5)

    axes = {"alpha": np.arange(1.0, settings + 1)}
    return tts.sweep(build, axes, steps=100, seeds=seeds, backend=backend)


@pytest.fixture(scope="module")
def on_cpu():
    return clocks()


def test_auto_trusts_a_kernel_that_agrees_with_scan(cuda, on_cpu):
    result = clocks()
    assert result.backend == "fused"
    assert (trial.ROWS, trial.LANES) in {tuple(arguments[:2]) for _, arguments in cuda.launches}
    assert_close(result, on_cpu, rtol=1e-14)


def test_lanes_may_hold_settings(cuda):
    result = clocks(settings=200, seeds=1)
    assert result.backend == "fused"
    np.testing.assert_array_equal(result.final["theta"][:, 0], 100 * np.arange(1, 201))


def forget_the_last_block(cuda, monkeypatch):
    launch = cuda.launch

    def short(stream, config, *arguments):
        config.grid -= 1
        launch(stream, config, *arguments)

    monkeypatch.setattr(cuda, "launch", short)


def refuse_to_launch(cuda, monkeypatch):
    def launch(*_):
        raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(cuda, "launch", launch)


def refuse_to_compile(cuda, monkeypatch):
    def compile_ptx(*_):
        raise RuntimeError("no libdevice")

    monkeypatch.setattr(launcher, "compile_ptx", compile_ptx)
    monkeypatch.setattr(backends, "_kernel", backends._kernel.__wrapped__)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (forget_the_last_block, "differs from scan on .* in "),
        (refuse_to_launch, r"failed on .* \(RuntimeError: CUDA_ERROR_OUT_OF_MEMORY\)"),
        (refuse_to_compile, "no libdevice"),
    ],
)
def test_auto_runs_scan_in_place_of_a_faulty_kernel_and_says_so_once(
    fault, said, cuda, on_cpu, monkeypatch
):
    fault(cuda, monkeypatch)
    with pytest.warns(tts.FallbackWarning, match=said) as caught:
        result, _ = clocks(), clocks()
    assert [warning.filename for warning in caught] == [__file__]
    assert result.backend == "scan"
    assert_close(result, on_cpu, rtol=1e-14)


def test_fused_raises_what_the_driver_raises(cuda, monkeypatch):
    refuse_to_launch(cuda, monkeypatch)
    with pytest.raises(RuntimeError, match="OUT_OF_MEMORY"):
        clocks("fused")


def test_without_the_extra_the_kernel_runs_on_the_cpu_and_says_what_to_install(
    cuda, on_cpu, monkeypatch
):
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    with pytest.warns(tts.FallbackWarning, match="runs on the CPU.*cuda12 or cuda13"):
        result = clocks()
    assert (result.backend, cuda.launches) == ("fused", [])
    assert_close(result, on_cpu, rtol=0)


def outcome(change=0.0, runs=slice(None), lost=()):
    first = np.random.default_rng(0).normal(size=(2, 100, 3))
    last = first + 1e-5
    last[:, runs, 1] += change
    flags = np.zeros((2, 100), bool)
    flags[:, list(lost)] = True
    return trial.Outcome({"theta": first}, {"theta": last}, flags)


@pytest.mark.parametrize(
    ("actual", "expected", "found"),
    [
        (outcome(1e-9), outcome(), None),
        (outcome(1e-7), outcome(), "theta"),  # a hundredth of the way that it has come
        (outcome(np.nan), outcome(), "theta"),
        (outcome(), outcome(np.inf), "theta"),
        (outcome(np.nan), outcome(np.nan), None),
        (outcome(1, [7]), outcome(), None),
        (outcome(1, [7, 8]), outcome(), "theta"),
        (outcome(1, [7, 8], lost=[7, 8]), outcome(lost=[7, 8]), None),
        (outcome(lost=[7, 8]), outcome(), "diverged"),
    ],
)
def test_a_trial_allows_for_rounding_and_no_more(actual, expected, found):
    with warnings.catch_warnings(action="error"):
        assert trial.difference(actual, expected) == found


def test_a_carry_may_come_from_numpy_or_from_either_back_end(cuda):
    group, programs = plan(clock())
    numbers, seed = [x[:, None] for x in group.arrays], np.arange(5)[None]

    def bind(backend, name, *extra):
        compiled = backends.choose(backend, group, programs, False, 1)
        assert not compiled.on_host
        return getattr(compiled, name).bind((1, 5), *numbers, *extra)

    with float64_scope():
        advance, carry = bind("fused", "advance", seed), bind("scan", "start", seed)()
        carry = advance(*carry, np.array([[[0, 3, 1]]]))
        carry = advance(*map(np.asarray, carry), np.array([[[3, 7, 1]]]))
        fused, scan = (bind(backend, "measure")(*carry) for backend in ("fused", "scan"))
    np.testing.assert_array_equal(fused, scan)
    np.testing.assert_array_equal(fused[programs.metrics.index("time")], [[7] * 5])


def test_each_device_is_tried_and_a_kernel_runs_where_it_was_bound():
    program = """
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
from tests.test_gpu import *
group, programs = plan(clock())
with gpu.stand_in([]) as cuda, float64_scope():
    compiled = backends.choose("auto", group, programs, False, 1)
    assert {device for device, _ in cuda.launches} == {0, 1}
    numbers = [x[:, None] for x in group.arrays]
    with jax.default_device(second := jax.devices()[1]):
        start = compiled.start.bind((1, 3), *numbers, np.ones((1, 3), int))
    assert {x.stored.device for x in start()} == {second} and cuda.launches[-1][0] == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


@pytest.mark.parametrize(("rows", "count"), [(1, 4), (10**4, 64)])
def test_a_million_runs_take_few_blocks_that_fit_the_device(rows, count, cuda):
    class Wide(Clock):
        def init(self, key):
            return np.zeros(rows), 0, 0

        def gradient(self, theta, omega, x):
            return theta

        def metrics(self, theta, omega):
            return {"first": theta[0]}

    group, programs = plan(clock(Wide()))
    compiled = backends.choose("scan", group, programs, False, 1)
    job = type("Job", (), {"programs": programs, "compiled": compiled})
    runs = blocks._most_runs(job)
    assert 2**20 / count <= runs <= gpu.MEMORY / 8 / (2 * 8 * rows)


def test_unrolled_steps_are_those_of_scan_wherever_chunks_begin(cuda, monkeypatch):
    options = {"steps": 150, "seeds": 3, "record": [77, 150], "backend": "scan"}
    lsa = tts.LSA(tts.FiniteLinear([0.3, 1.7], [0.1, 1]), 0.1)
    whole = tts.run(lsa, **options)
    monkeypatch.setattr(legs, "CHUNK_SECONDS", 0)  # one step at a time
    assert_close(tts.run(lsa, **options), whole, rtol=0)


def test_scan_for_a_gpu_unrolls_donates_its_carry_and_never_rounds_to_tf32(cuda):
    group, programs = plan(rotation_lsa())
    advance = backends.choose("scan", group, programs, False, 1).advance
    avals = programs.advance.jaxpr.in_avals
    inputs = [jax.ShapeDtypeStruct((1, 1, *x.shape), x.dtype) for x in avals]
    with float64_scope():
        traced = advance._function.trace((1, 1), False, *inputs)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    loops = [e.params for e in equations(traced.jaxpr) if e.primitive.name == "scan"]
    assert [(x["length"], x["unroll"]) for x in loops] == [(unrolling.MOST_STEPS,) * 2]
    assert text.count("tf.aliasing_output") == len(programs.start.jaxpr.out_avals)
    products = re.findall("dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
