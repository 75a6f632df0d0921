"""The loop over rows and lanes, and the call from NumPy."""

import gc
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.fusion.compare import fused, trace
from tts_jax.fusion import Kernel

pytestmark = pytest.mark.usefixtures("x64")


def affine(matrix, x):
    return matrix @ x + 1, x[0] > 0


@pytest.mark.parametrize("width", [1, 2, 8, 64])
def test_any_number_of_rows_and_lanes(width):
    rng = np.random.default_rng(0)
    kernel = Kernel(trace(affine, np.ones((1, 2, 3)), np.ones((1, 3))), [False, True], width=width)
    for rows, lanes in [(1, 1), (3, 7), (2, 64), (1, 65), (5, 200)]:
        for shared_rows in (False, True):
            matrices = rng.normal(size=(rows, 1, 2, 3))
            x = rng.normal(size=(1 if shared_rows else rows, 2 * lanes, 3))[:, ::-2]
            y, positive = kernel.bind((rows, lanes), matrices)(x)
            np.testing.assert_allclose(y, (matrices @ x[..., None])[..., 0] + 1, atol=1e-14)
            np.testing.assert_array_equal(positive, np.broadcast_to(x[..., 0] > 0, (rows, lanes)))


@pytest.mark.parametrize(
    "x", [np.ones((1, 4, 2)), np.ones((1, 3, 3)), np.ones((2, 4, 3)), np.ones((1, 4, 3), "f4")]
)
def test_an_array_of_the_wrong_size_never_reaches_native_code(x):
    kernel = Kernel(trace(lambda x: x + 1, np.ones((1, 3))), [True])
    with pytest.raises(ValueError, match="the kernel takes float64"):
        kernel.bind((3, 4))(x)


def test_a_bound_function_keeps_its_code_and_arrays_alive():
    call = Kernel(trace(lambda x: x + 1, np.ones((1, 3))), [True]).bind((1, 9), np.ones((1, 9, 3)))
    gc.collect()
    litter = [np.zeros(64 * 3) for _ in range(100)]
    np.testing.assert_array_equal(call()[0], np.full((1, 9, 3), 2 + litter[0][0]))


def test_a_large_table_is_read_in_place():
    table, rows = np.arange(2e6).reshape(1, -1, 2), np.array([0, 999_999, -1, 10**9, 5])
    (values,) = fused(lambda i, table: table[i], rows, table, varying=[True, False])
    np.testing.assert_array_equal(values[:, 0], [0, 1_999_998, 1_999_998, 1_999_998, 10])


def test_threefry_gives_random123s_vector():
    def block(words):
        return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(words), 0))

    (words,) = fused(block, np.zeros((1, 2), np.uint32))
    assert words.tolist() == [[0x6B200159, 0x99BA4EFE]]


@pytest.mark.skipif(sys.platform != "linux", reason="it shapes the address space as Linux does")
def test_code_links_in_a_scattered_address_space():
    """Free pages lie gigabytes apart, out of reach of 32-bit offsets from code to constants."""
    program = """
import mmap, jax.numpy as jnp, numpy as np
from tests.fusion.compare import fused
x = np.ones(9, "f4")
fused(jnp.sin, x)
def reserve(size): return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=0)
filler = [reserve(mmap.PAGESIZE) for _ in range(50_000)]
pairs = [(reserve(mmap.PAGESIZE), reserve(2**32 + mmap.PAGESIZE)) for _ in range(200)]
for page, _ in pairs: page.close()
for i in range(5): assert np.allclose(fused(lambda x: 1.7 * jnp.sin(x) + i, x), 1.7 * np.sin(1) + i)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
