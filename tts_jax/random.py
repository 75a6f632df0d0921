"""The built-in problems' draws, with the signatures of `jax.random`.

Published seeds depend on these streams. Any change to them, or to how the engine derives
its keys, must raise `STREAM_VERSION`, which every saved result carries.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from tts_jax._series import log_parts, sin_cos

__all__ = ["STREAM_VERSION", "normal"]

STREAM_VERSION = 1


def normal(key: Array, shape: int | Sequence[int] = (), dtype: DTypeLike | None = None) -> Array:
    """Draw standard normals, several times more cheaply than `jax.random.normal`.

    One threefry block gives two draws, by Box-Muller in float32. They are then widened to
    `dtype`, so they are the same with and without `jax.enable_x64`. The tails end at 6.76σ;
    a true normal passes that once in 7e10 draws.

    >>> normal(jax.random.key(0), (2, 3)).shape
    (2, 3)
    """
    dtype = float if dtype is None else dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype is {dtype}; normal draws need a floating-point type")
    count = int(np.prod(shape))
    # The data of a split key is a whole threefry block; `jax.random.bits` would keep half.
    words = jax.random.key_data(jax.random.split(key, (count + 1) // 2))
    pairs = jnp.stack(_box_muller(words[:, 0], words[:, 1]), axis=1)
    return pairs.reshape(-1)[:count].reshape(shape).astype(dtype)


@jax.jit
def _box_muller(radius_bits: Array, angle_bits: Array) -> tuple[Array, Array]:
    # Each sum here holds one inexact product at most, so compilers agree on what to contract.
    n, log_m = log_parts(radius_bits.astype(jnp.float32) + 0.5)
    radius = jnp.sqrt((32 - n) * (2 * math.log(2)) - (log_m + log_m))
    # The angle spans half the circle; its lowest bit, as the radius's sign, picks the half.
    angle = lax.bitcast_convert_type(angle_bits, jnp.int32).astype(jnp.float32) * (math.pi / 2**32)
    signed = lax.bitcast_convert_type(radius, jnp.uint32) | (angle_bits << 31)
    radius = lax.bitcast_convert_type(signed, jnp.float32)
    sin, cos = sin_cos(angle)
    return radius * cos, radius * sin
