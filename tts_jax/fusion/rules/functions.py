"""exp, log and their relatives, written in JAX from simpler primitives and inlined.

The C library would take one call per lane. These run on all lanes at once, in float64 whatever
the type of the argument, and are good to a few units in the last place.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr
from numpy.polynomial import Chebyshev, Polynomial

from tts_jax._series import log_parts, polynomial
from tts_jax.fusion.emitter import Emitter, Value
from tts_jax.fusion.interpreter import evaluate
from tts_jax.fusion.operands import loaded
from tts_jax.fusion.rules.arithmetic import elementwise

# ln 2 in two parts. The first is short enough that its product with any exponent is exact.
LN2_HIGH, LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10

Function = Callable[[Array], Array]


def defines(primitive: str) -> Callable[[Function], Function]:
    """Register a JAX function of one float64 as the rule for a primitive."""

    def register(function: Function) -> Function:
        @elementwise(primitive)
        def inline(emit: Emitter, x: Value) -> Value:
            (result,) = evaluate(emit, _trace(function), [np.array(emit.convert(x, np.float64))])
            return emit.convert(loaded(result).item(), x.dtype)

        return function

    return register


@functools.cache
def _trace(function: Function) -> ClosedJaxpr:
    with jax.enable_x64(True):
        return jax.jit(function).trace(np.float64(0)).lojax.jaxpr


def _exp_parts(x: Array) -> tuple[Array, Array, Array, Array]:
    """Return a small r, q = (eʳ − 1 − r)/r², and two powers of 2 whose product is eˣ/eʳ.

    With two, only the last multiplication can leave the range of a float.
    """
    # Adding 2⁵² rounds, and leaves the sum of the two biased exponents in the lowest bits.
    magic = 2.0**52 + 2 * 1023
    shifted = x * (1 / math.log(2)) + magic
    n, bits = shifted - magic, lax.bitcast_convert_type(shifted, jnp.uint64)
    r, half = x - n * LN2_HIGH - n * LN2_LOW, bits >> 1 << 52
    first, second = (lax.bitcast_convert_type(y, jnp.float64) for y in (half, (bits << 52) - half))
    # Cut as a Chebyshev series, Taylor's needs two terms fewer.
    taylor = Polynomial([1 / math.factorial(i) for i in range(2, 16)])
    short = taylor.convert([-0.347, 0.347], Chebyshev).truncate(10).convert(kind=Polynomial)
    even, odd = (polynomial(r * r, short.coef[i::2].tolist()) for i in (0, 1))  # side by side
    return r, odd * r + even, first, second


def _clip(x: Array, low: float, high: float) -> Array:
    """Clip and keep NaN, in fewer instructions than `jnp.clip` takes."""
    x = jnp.where(x < low, low, x)
    return jnp.where(x > high, high, x)


@defines("exp")
def _exp(x: Array) -> Array:
    r, q, first, second = _exp_parts(_clip(x, -750.0, 710.0))
    return (r * r * q + r + 1) * first * second


@defines("expm1")
def _expm1(x: Array) -> Array:
    r, q, first, second = _exp_parts(_clip(x, -50.0, 710.0))
    p, half = r + r * r * q, 0.5 * first * second  # the whole product overflows before eˣ does
    return jnp.where(half == 0.5, jnp.where(x == 0, x, p), 2 * (half * p + (half - 0.5)))


@defines("logistic")
def _logistic(x: Array) -> Array:
    return 1 / (1 + jnp.exp(-x))


@defines("tanh")
def _tanh(x: Array) -> Array:
    t = jnp.expm1(2 * _clip(x, -20.0, 20.0))
    return t / (t + 2)


@defines("log")
def _log(x: Array) -> Array:
    denormal = x < np.finfo(np.float64).tiny
    n, log_m = log_parts(jnp.where(denormal, x * 2.0**54, x))
    n = jnp.where(denormal, n - 54, n)
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x < 0, jnp.nan, x))
    return jnp.where((x > 0) & (x < jnp.inf), n * LN2_HIGH + (n * LN2_LOW + log_m), special)


@defines("log1p")
def _log1p(x: Array) -> Array:
    u = 1 + x
    rounding = jnp.where((u > 0) & (u < jnp.inf), ((u - 1) - x) / u, 0.0)
    return jnp.where(x == 0, x, jnp.log(u) - rounding)


@defines("erf_inv")
def _erf_inv(x: Array) -> Array:
    # erf⁻¹(x)/x is smooth in w = -log(1 - x²) near the centre, and in √w in the tails (Giles,
    # "Approximating the erfinv function"). One normal draw in a thousand needs the tails.
    w = -jnp.log((1 - x) * (1 + x))

    def tails() -> Array:
        ratio = _approximate(lambda root: _erf_inv_ratio(root**2), jnp.sqrt(w), 2.5, 6.01, 28)
        return jnp.where(w == jnp.inf, w, ratio)

    return x * lax.cond(w > 6.25, tails, lambda: _approximate(_erf_inv_ratio, w, 0.0, 6.25, 21))


def _erf_inv_ratio(w: np.ndarray) -> np.ndarray:
    from scipy import special  # slow to import, and most kernels never need it

    x = np.sqrt(-np.expm1(-w))
    return np.where(w < 1, special.erfinv(x), special.erfcinv(np.exp(-w) / (1 + x))) / x


def _approximate(
    exact: Callable[[np.ndarray], np.ndarray], x: Array, low: float, high: float, degree: int
) -> Array:
    """Evaluate at x a polynomial fitted to a NumPy function at Chebyshev nodes."""
    middle, radius = (high + low) / 2, (high - low) / 2
    nodes = np.cos(np.linspace(0, np.pi, 402)[1:-1])
    series = Chebyshev.fit(nodes, exact(middle + radius * nodes), degree, domain=[-1, 1])
    return polynomial((x - middle) * (1 / radius), series.convert(kind=Polynomial).coef.tolist())
