"""`jax.random`'s primitives, for threefry2x32 keys in JAX's partitionable mode.

A key is one uint64 element, first word high, so the rules for arrays need not know about keys.
"""

import functools
import math
from typing import Any

import numpy as np

from tts_jax.fusion import cipher
from tts_jax.fusion.emitter import Emitter, UnsupportedError, Value, Values, constant, each
from tts_jax.fusion.formulas import Formula, combine
from tts_jax.fusion.interpreter import loop_rule, rule
from tts_jax.fusion.operands import Operand, as_formula, assign, copied, is_varying, reusable
from tts_jax.fusion.rules.arithmetic import elementwise, mapped

# Each round waits for the last, so blocks are encrypted this many at a time.
SIDE_BY_SIDE = 4


def threefry(emit: Emitter, key: Value, counter: Value) -> Value:
    return _encrypt(emit, np.array([key]), np.array([counter]))[0]


def _encrypt(emit: Emitter, keys: Values, counters: Values) -> Values:
    def op(name: str, *operands: Any) -> Values:
        return each(functools.partial(emit.op, name), *operands)

    words = np.frompyfunc(functools.partial(_words, emit), 1, 2)
    state = cipher.start(op, words(keys), words(counters))
    # LLVM's loop optimiser takes seconds over rounds on a loop counter, if it can follow them.
    state[:2] = (each(emit.opaque, x) for x in state[:2])
    state = cipher.rounds(op, state, 1, odd=True)
    if len(keys) == 1 or not is_varying(state[0]):
        for n in range(2, 6):
            state = cipher.rounds(op, state, n, odd=n % 2 == 1)
    else:  # a loop, or LLVM would put the blocks one after another, to spare registers
        slots = [copied(emit, x, varying=True) for x in state]
        with emit.counting(2) as i:
            number = emit.op("mul", emit.op("add", emit.convert(i, np.uint32), 1), 2)
            state = cipher.rounds(op, [x.load() for x in slots], number, odd=False)
            state = cipher.rounds(op, state, emit.op("add", number, 1), odd=True)
            assign(slots, state)
    return each(functools.partial(_join, emit), *state[:2])


def _words(emit: Emitter, block: Value) -> tuple[Value, Value]:
    return emit.convert(emit.op("lshr", block, 32), np.uint32), emit.convert(block, np.uint32)


def _join(emit: Emitter, high: Value, low: Value) -> Value:
    high, low = emit.convert(high, np.uint64), emit.convert(low, np.uint64)
    return emit.op("or", emit.op("shl", high, 32), low)


# The interpreter refuses a result that is any other kind of key, so `impl` needs no check.
@rule("random_wrap")
def _wrap(emit: Emitter, words: Values, *, impl: Any) -> Values:
    return each(functools.partial(_join, emit), words[..., 0], words[..., 1])


@rule("random_unwrap")
def _unwrap(emit: Emitter, keys: Values) -> Values:
    return np.array([_words(emit, key) for key in keys.flat], object).reshape(*keys.shape, 2)


@elementwise("random_seed")
def _seed(emit: Emitter, seed: Value, *, impl: Any) -> Value:
    return emit.convert(seed if seed.dtype.itemsize == 8 else emit.convert(seed, np.uint32), "u8")


@elementwise("random_fold_in")
def _fold_in(emit: Emitter, key: Value, data: Value) -> Value:
    return threefry(emit, key, emit.convert(emit.convert(data, np.uint32), np.uint64))


@rule("random_split")
def _split(emit: Emitter, keys: Values, *, shape: tuple[int, ...]) -> Values:
    counters = each(lambda i: constant(i, np.uint64), np.arange(math.prod(shape)))
    pairs = np.reshape(np.broadcast_arrays(keys[..., None], counters), (2, -1))
    groups = np.array_split(pairs, math.ceil(pairs.shape[1] / SIDE_BY_SIDE), axis=1)
    return np.concatenate([_encrypt(emit, *group) for group in groups]).reshape(keys.shape + shape)


@rule("random_bits")
def _bits(
    emit: Emitter, keys: Values, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1
) -> Values:
    if num_streams != 1:
        raise UnsupportedError(f"num_streams={num_streams}")

    return each(functools.partial(_narrow, emit, bits=bit_width), _split(emit, keys, shape=shape))


def _narrow(emit: Emitter, block: Value, bits: int) -> Value:
    return (
        block if bits == 64 else emit.convert(emit.op("xor", *_words(emit, block)), f"uint{bits}")
    )


@loop_rule("random_wrap")
def _wrap_long(emit: Emitter, words: Operand | Formula, *, impl: Any) -> Formula:
    pairs = as_formula(emit, words)
    *axes, last = range(len(pairs.shape))
    return mapped(
        emit, _join, *(pairs.sliced({last: range(i, i + 1)}).transposed(axes) for i in (0, 1))
    )


@loop_rule("random_unwrap")
def _unwrap_long(emit: Emitter, keys: Operand | Formula) -> Formula:
    def word(emit: Emitter, key: Value, which: Value) -> Value:
        return emit.op("select", emit.op("eq", which, 0), *_words(emit, key))

    return combine(word, np.uint32, *_with_counts(as_formula(emit, keys), (2,)))


@loop_rule("random_split")
def _split_long(emit: Emitter, keys: Operand | Formula, *, shape: tuple[int, ...]) -> Formula:
    def block(emit: Emitter, key: Value, count: Value) -> Value:
        return threefry(emit, key, emit.convert(count, np.uint64))

    return mapped(emit, block, *_with_counts(reusable(emit, keys), shape))


@loop_rule("random_bits")
def _bits_long(
    emit: Emitter, keys: Operand | Formula, *, bit_width: int, shape: Any, num_streams: int = 1
) -> Formula:
    if num_streams != 1:
        return NotImplemented
    blocks = _split_long(emit, keys, shape=shape)
    return mapped(emit, functools.partial(_narrow, bits=bit_width), blocks)


def _with_counts(keys: Formula, shape: tuple[int, ...]) -> tuple[Formula, Formula]:
    """Pair each key with each of 0, 1, 2, … in a shape."""
    whole, rank = keys.shape + shape, len(keys.shape)
    counts = Formula.counting(shape).broadcast(whole, range(rank, len(whole)))
    return keys.broadcast(whole, range(rank)), counts
