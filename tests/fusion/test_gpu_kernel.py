"""The code for one GPU thread, its PTX, and its call from JAX arrays."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.fusion.cases import CASES
from tests.fusion.compare import assert_same, reference, trace
from tests.fusion.test_in_place import COPIES, UPDATES, operands
from tests.fusion.test_kernel import affine
from tests.gpu import ARCHITECTURES, any_gpu, assemble, needs_ptxas, threads
from tts_jax.fusion import GpuKernel, default_device, launcher
from tts_jax.fusion.instructions import LIBDEVICE
from tts_jax.fusion.ptx import compile_ptx

pytestmark = pytest.mark.usefixtures("x64")


def kernel_of(function, *arrays, **options):
    return GpuKernel(trace(function, *arrays), [True] * len(arrays), **options)


# The rules whose code for a thread is not just their code for a lane.
OWN_CODE = ["switch", "while", "nested-loops", "scan", "continuous_draws"]
OWN_CODE += ["reads-bool-i1", "pow-float32", "arithmetic-float64"]


@pytest.mark.parametrize("name", CASES if launcher.is_nvidia(default_device()) else OWN_CODE)
def test_a_thread_agrees_with_jax(name):
    function, arrays, ulps = CASES[name]()
    with any_gpu([]):
        actual = threads(kernel_of(function, *arrays), *arrays)
    assert_same(actual, reference(function, *arrays), ulps)


@pytest.mark.parametrize("name", UPDATES | COPIES)
def test_updates_in_a_thread_agree_with_jax(name):
    function, arrays = (UPDATES | COPIES)[name], operands(name)
    expected = reference(function, *arrays)
    with any_gpu([]):
        assert_same(threads(kernel_of(function, *arrays, donated=[0]), *arrays), expected)


def test_a_thread_takes_the_branch_for_cuda():
    def function(x):
        return lax.platform_dependent(x, cpu=jnp.sort, cuda=jnp.flip)

    x = np.arange(6.0).reshape(2, 3)
    with any_gpu([]):
        assert_same(threads(kernel_of(function, x), x), [x[:, ::-1]])


def test_any_number_of_rows_and_lanes_from_any_kind_of_array():
    rng = np.random.default_rng(0)
    kernel = GpuKernel(trace(affine, np.ones((1, 3, 3)), np.ones((1, 3))), [False, True])
    for rows, lanes, shared, kind in [(1, 1, 0, np), (3, 43, 0, jnp), (2, 64, 1, np)]:
        matrices = rng.normal(size=(rows, 1, 3, 3))
        x = rng.normal(size=(1 if shared else rows, 2 * lanes, 3))[:, ::-2]
        with any_gpu([]):
            call = kernel.bind((rows, lanes), matrices)
            y, positive = call(call(kind.asarray(x))[0])
            with pytest.raises(ValueError, match="the kernel takes float64"):
                call(x[..., :2])
        x = (matrices @ x[..., None])[..., 0] + 1
        np.testing.assert_allclose(y, (matrices @ x[..., None])[..., 0] + 1, atol=1e-13)
        np.testing.assert_array_equal(positive, x[..., 0] > 0)
        assert (y.shape, y.stored.shape) == ((rows, lanes, 3), (rows, 3, lanes))


def test_outputs_that_are_alike_get_memory_of_their_own():
    x = np.arange(5.0)
    with any_gpu([]):
        assert_same(threads(kernel_of(lambda x: (x, -x, x), x), x), [x, -x, x])


def test_a_table_stays_where_it_is_and_what_was_read_of_it_does_not_change():
    x, i, n = operands("table", shape=(20_000, 5), lanes=3)
    once = reference(UPDATES["rows"], x, i, n)[0]
    twice = reference(UPDATES["rows"], once, i, n)[0]
    with any_gpu([]):
        call = kernel_of(UPDATES["rows"], x, i, n, limit=5000, donated=[0]).bind((2, 3))
        (table,) = call(x[None], i[None], n[None])
        saved = np.asarray(table)  # as for a checkpoint
        (table,) = call(table, i[None], n[None])
        np.testing.assert_array_equal(saved, [once, once])
        np.testing.assert_array_equal(table, [twice, twice])
        (table,) = call(table, i[None], n[None])
        address = table.stored.unsafe_buffer_pointer()
        (following,) = call(table, i[None], n[None])
    assert following.stored.unsafe_buffer_pointer() == address
    assert table.stored.is_deleted()


def every_instruction(x, y, i, j, p):
    results = [z.astype(t) for z in (x, i, p) for t in ("f4", "f8", "i1", "u8", bool)]
    for dtype in ("f4", "f8"):
        a, b = x.astype(dtype), y.astype(dtype)
        names = "sin cos tan asin acos atan sinh cosh exp2 sqrt floor ceil abs neg exp log"
        results += [getattr(lax, name)(a) for name in names.split()]
        results += [f(a, b) for f in (lax.pow, lax.atan2, lax.rem, lax.div, lax.max, lax.min)]
        results += [jnp.log2(a), jnp.rint(a), lax.round(a)]
    for dtype in ("i1", "u2", "i4", "i8", "u8"):
        a, b = i.astype(dtype), j.astype(dtype)
        results += [f(a, b) for f in (lax.div, lax.rem, lax.max, lax.mul, lax.shift_left)]
        results += [lax.population_count(a), lax.clz(a), jnp.abs(a)]
    return *results, lax.max(p, x > y), lax.lt(p, x > y)


@needs_ptxas
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_function_assembles_with_nothing_left_to_link(architecture):
    one = np.ones(1)
    text = kernel_of(every_instruction, one, one, *np.ones((2, 1), int), one > 0).text
    # Only the newer JAX has a primitive for log2.
    for name in set(LIBDEVICE.values()) - {"log2"}:
        assert f"double @__nv_{name}(" in text
        assert f"float @__nv_{name}f(" in text
    assert ".extern" not in assemble(text, architecture)[0]


@needs_ptxas
def test_a_thread_rounds_as_ieee_754_says_and_keeps_a_small_state_in_registers():
    def walk(x, table, n):
        def step(k, x):
            return jnp.sqrt(x) / table[k] + jax.random.uniform(jax.random.key(k), (3,), "f4")

        return lax.fori_loop(0, n, step, x)

    text = kernel_of(walk, np.ones((1, 3), "f4"), np.ones((1, 99), "f4"), np.ones(1, int)).text
    ptx, report = assemble(text, 80)
    assert {*re.findall(r"(?:div|sqrt)\S*f32", ptx)} == {"div.rn.f32", "sqrt.rn.f32"}
    assert {*re.findall(r"\s(?:ld|st)\.(\w+)", ptx)} == {"param", "global"}
    assert " 0 bytes stack frame" in report
    assert ".target sm_90" in compile_ptx(text, 120)
