"""Kernels for processors other than the one at hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.fusion import arm
from tests.fusion.compare import assert_same, fused, reference, trace
from tests.fusion.test_loops import algebra, whole
from tts_jax.fusion import Kernel, native

pytestmark = pytest.mark.usefixtures("x64")

ARM = "neoverse-n1", "+neon"
AVX2 = "haswell", "+avx2,+fma"
either_kind = pytest.mark.parametrize("longest", [None, 4])


def mixture(A, x):
    """Ragged sums, draws, functions, and rows updated in a loop of each lane's own length."""
    i = abs(x[0]).astype(int)
    rows = lax.fori_loop(0, i, lambda k, A: A.at[k].add(A[i - k]), A)
    draws = jax.random.uniform(jax.random.key(i), (5,), "float32")
    return algebra(A, x), rows, draws, jnp.exp(x[:5]), jnp.sin(x[1]), x > 0


def check(longest):
    arrays = whole("processors", (3, 7), (7,))
    expected = reference(mixture, *arrays)
    assert_same(fused(mixture, *arrays, donated=[0], longest_unrolled=longest), expected, 4)


@either_kind
def test_avx2(longest, monkeypatch):
    if not set(AVX2[1].split(",")) <= set(native.host()[1].split(",")):
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr(native, "host", lambda: AVX2)
    check(longest)


@either_kind
def test_kernels_compile_for_arm(longest, monkeypatch):
    monkeypatch.setattr(native, "host", lambda: ARM)
    jaxpr = trace(mixture, *whole("arm", (3, 7), (7,)))
    code = arm.object_code(Kernel(jaxpr, [True, True], longest_unrolled=longest)._text)
    assert code[18] == 183  # ELF's number for AArch64


@arm.needs_emulator
@either_kind
def test_kernels_run_on_arm(longest, monkeypatch, tmp_path):
    monkeypatch.setattr(native, "host", lambda: ARM)
    arm.emulate(monkeypatch, tmp_path)
    check(longest)
