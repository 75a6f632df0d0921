"""Polynomial cores of log, sin and cos, in arithmetic that runs on SIMD lanes.

They handle no special values. `tts_jax.random` uses them as they are, and
`tts_jax.fusion` adds the special values.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def polynomial(x: Array, coefficients: Sequence[Any]) -> Array:
    """Evaluate c₀ + c₁x + c₂x² + … by Horner's rule."""
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def log_parts(x: Array) -> tuple[Array, Array]:
    """Write a positive normal float as 2ⁿ·m with m in [√½, √2), and return n and log m."""
    info = jnp.finfo(x.dtype)
    integer = np.dtype(f"int{info.bits}")
    bits = lax.bitcast_convert_type(x, integer)
    n = (bits - np.array(math.sqrt(0.5), x.dtype).view(integer)) >> info.nmant
    f = lax.bitcast_convert_type(bits - (n << info.nmant), x.dtype) - 1
    # log(1 + f) = 2 atanh(s) = 2s + s·rest. As 2s = f - s·f, the exact f can lead the sum.
    s = f / (f + 2)
    terms = 4 if info.bits == 32 else 10
    rest = polynomial(s * s, [2 / (2 * i + 3) for i in range(terms)]) * (s * s)
    return n.astype(jnp.int32).astype(x.dtype), f - s * (f - rest)


def sin_cos(x: Array) -> tuple[Array, Array]:
    """Return the sine and cosine of x in [-π/2, π/2], to float32 precision."""
    taylor = [(-1) ** (n // 2) / math.factorial(n) for n in range(13)]
    return x * polynomial(x * x, taylor[1::2]), polynomial(x * x, taylor[0::2])
