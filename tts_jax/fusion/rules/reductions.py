"""Sums, extremes, running totals and matrix products, all unrolled."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tts_jax.fusion.emitter import Emitter, UnsupportedError, Value, Values, constant, each
from tts_jax.fusion.interpreter import rule

_RUNNING = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
OPERATIONS = _RUNNING | {name: name for name in ("and", "or", "xor")}


def _rows(x: Values, axes: Sequence[int]) -> Values:
    """Merge some axes into one, which comes last."""
    if x.size == 0:
        raise UnsupportedError("an empty array")
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    return x.reshape(*x.shape[: x.ndim - len(axes)], -1)


def _fold(emit: Emitter, operation: str, rows: Values) -> Values:
    """Combine along the last axis. All rows advance together, so their latencies overlap."""
    combine = functools.partial(each, functools.partial(emit.op, operation))
    return functools.reduce(combine, np.moveaxis(rows, -1, 0))


def _reduction(operation: str) -> Any:
    return lambda emit, x, *, axes: _fold(emit, operation, _rows(x, axes))


def _running(operation: str) -> Any:
    def lower(emit: Emitter, x: Values, *, axis: int, reverse: bool) -> Values:
        order = slice(None, None, -1 if reverse else 1)
        combine = functools.partial(each, functools.partial(emit.op, operation))
        totals = itertools.accumulate(np.moveaxis(x, axis, 0)[order], combine)
        return np.stack([np.asarray(total, object) for total in totals][order], axis)

    return lower


def _position(beats: str) -> Any:
    """argmax or argmin: the first NaN wins, or else the first extreme."""

    def lower(emit: Emitter, x: Values, *, axes: Sequence[int], index_dtype: np.dtype) -> Values:
        def search(row: Values) -> Values:
            best: Value = row[0]
            position = constant(0, index_dtype)
            for i, value in enumerate(row[1:], start=1):
                first_nan = emit.op("and", emit.op("ne", value, value), emit.op("eq", best, best))
                wins = emit.op("or", emit.op(beats, value, best), first_nan)
                best = emit.op("select", wins, value, best)
                position = emit.op("select", wins, i, position)
            return np.array(position)

        return np.apply_along_axis(search, -1, _rows(x, axes))

    return lower


for _name, _operation in OPERATIONS.items():
    rule("reduce_" + _name)(_reduction(_operation))
for _name, _operation in _RUNNING.items():
    rule("cum" + _name)(_running(_operation))
rule("argmax")(_position("gt"))
rule("argmin")(_position("lt"))


def widened(emit: Emitter, x: Value, *, preferred_element_type: Any, precision: Any) -> Value:
    """Convert a factor of a matrix product to the type of the result."""
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        raise UnsupportedError(f"precision={precision}")
    dtype = preferred_element_type or x.dtype
    if dtype != x.dtype and jnp.promote_types(x.dtype, dtype) != dtype:
        raise UnsupportedError(f"a result narrower than {x.dtype}")
    return emit.convert(x, dtype)


@rule("dot_general")
def _dot(emit: Emitter, x: Values, y: Values, *, dimension_numbers: Any, **types: Any) -> Values:
    def arrange(array: Values, summed: Sequence[int], batch: Sequence[int]) -> Values:
        """Convert, and order the axes as (batch…, free…, summed)."""
        free = [axis for axis in range(array.ndim) if axis not in (*batch, *summed)]
        array = each(functools.partial(widened, emit, **types), array)
        return _rows(array.transpose(*batch, *free, *summed), range(-len(summed), 0))

    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x, y = arrange(x, x_summed, x_batch), arrange(y, y_summed, y_batch)
    batch, length = math.prod(x.shape[: len(x_batch)]), x.shape[-1]
    pairs = x.reshape(batch, -1, 1, length), y.reshape(batch, 1, -1, length)
    sums = _fold(emit, "add", each(functools.partial(emit.op, "mul"), *pairs))
    return sums.reshape(x.shape[:-1] + y.shape[len(y_batch) : -1])
