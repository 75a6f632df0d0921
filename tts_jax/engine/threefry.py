"""`jax.random`'s primitives, in a form that XLA vectorises on a CPU. They give the same bits.

There JAX encrypts in a loop of five passes, each of which copies its arrays, and with the few
blocks of each key along the last axis. Here it takes one pass, with the keys along that axis.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from tts_jax.engine.jaxprs import with_equations
from tts_jax.engine.tracing import as_call
from tts_jax.fusion import cipher

IMPLEMENTATION = "threefry2x32"


def vectorised(batched: ClosedJaxpr) -> ClosedJaxpr:
    """Rewrite the draws of a jaxpr that `vmap` has made. Call it inside `float64_scope`."""
    return with_equations(batched, _rewritten)


def _rewritten(equation: Any) -> Any:
    rule, names = _RULES.get(equation.primitive.name, (None, set()))
    params = {name: x for name, x in equation.params.items() if x is not None}
    if rule is None or params.pop("num_streams", 1) != 1 or set(params) != names:
        return equation
    if equation.invars[0].aval.dtype != jax.random.key_dtype(IMPLEMENTATION):
        return equation
    return as_call(equation, functools.partial(rule, **params))


def _encrypted(keys: Array, counters: Array) -> Array:
    """Return the blocks of Threefry-2x32-20 as uint64, first word high."""
    k0, k1 = jnp.moveaxis(jax.random.key_data(keys), -1, 0)

    def encrypt(_: Any, block: Array) -> Array:
        state = cipher.start(_operate, (k0, k1), _words(block))
        for n in range(1, 6):
            state = cipher.rounds(_operate, state, n, odd=n % 2 == 1)
        x0, x1 = state[:2]
        return x0.astype(jnp.uint64) << 32 | x1.astype(jnp.uint64)

    blocks = jnp.broadcast_arrays(k0, counters.astype(jnp.uint64))[1]
    # XLA would encrypt anew in each operation that reads a block, but for a loop around it.
    return lax.fori_loop(0, lax.optimization_barrier(1), encrypt, blocks)


def _operate(name: str, x: Array, y: Any) -> Array:
    return x + y if name == "add" else x ^ y if name == "xor" else x << y | x >> (32 - y)


def _words(blocks: Array) -> tuple[Array, Array]:
    return (blocks >> 32).astype(jnp.uint32), blocks.astype(jnp.uint32)


def _as_keys(blocks: Array) -> Array:
    return jax.random.wrap_key_data(jnp.stack(_words(blocks), axis=-1), impl=IMPLEMENTATION)


def _stream(keys: Array, shape: tuple[int, ...]) -> Array:
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint64)
    return _encrypted(keys.reshape(1, keys.size), counters[:, None]).T.reshape(keys.shape + shape)


def _fold_in(keys: Array, data: Array) -> Array:
    return _as_keys(_encrypted(keys, data.astype(jnp.uint32)))


def _split(keys: Array, shape: tuple[int, ...]) -> Array:
    return _as_keys(_stream(keys, shape))


def _bits(keys: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    blocks = _stream(keys, shape)
    return (
        blocks if bit_width == 64 else jnp.bitwise_xor(*_words(blocks)).astype(f"uint{bit_width}")
    )


# Each with the parameters that it knows. JAX keeps an equation that has others.
_RULES: dict[str, tuple[Callable[..., Array], set[str]]] = {
    "random_fold_in": (_fold_in, set()),
    "random_split": (_split, {"shape"}),
    "random_bits": (_bits, {"bit_width", "shape"}),
}
