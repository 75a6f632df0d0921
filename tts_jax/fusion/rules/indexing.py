"""Reads and updates of a window of an array, at a computed position.

Every address comes from `_Window`, which clamps the window into the array as XLA does, so no
index can reach memory outside it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from tts_jax.fusion.emitter import (
    BOOL,
    INDEX,
    Emitter,
    UnsupportedError,
    Value,
    Values,
    constant,
    each,
)
from tts_jax.fusion.interpreter import rule
from tts_jax.fusion.memory import Memory, Operand, in_memory, is_varying, loaded

Mode = lax.GatherScatterMode


class _Window:
    """A box of the given sizes in an array. Its corner is 0 on the axes that `starts` omits."""

    def __init__(self, array: Memory, starts: Mapping[int, Value], sizes: Sequence[int]):
        if array.size == 0:
            raise UnsupportedError("an empty array")
        self._array, emit = array, array.emit
        corner, self.inside = constant(0, INDEX), constant(True, BOOL)
        for axis, start in starts.items():
            start = emit.convert(start, np.uint64 if start.dtype.kind == "u" else INDEX)
            clamped = emit.op("min", emit.op("max", start, 0), array.shape[axis] - sizes[axis])
            self.inside = emit.op("and", self.inside, emit.op("eq", clamped, start))
            stride = math.prod(array.shape[axis + 1 :])
            corner = emit.op("add", corner, emit.op("mul", emit.convert(clamped, INDEX), stride))
        steps = np.ravel_multi_index(tuple(np.indices(sizes)), array.shape) if sizes else 0
        self._offsets = each(lambda step: emit.op("add", corner, step), steps)

    def read(self) -> Values:
        return each(self._array.read, self._offsets)

    def write(self, values: Values) -> None:
        for offset, value in zip(self._offsets.flat, values.flat, strict=True):
            self._array.write(offset, value)

    def where_inside(self, values: Any, otherwise: Any) -> Values:
        return each(
            lambda x, y: self._array.emit.op("select", self.inside, x, y), values, otherwise
        )


def _corners(
    indices: Values, axes: Sequence[int], batch_axes: Sequence[int], batch_sources: Sequence[int]
) -> Iterator[dict[int, Value]]:
    """Yield a corner for each index vector: the last axis of `indices` holds starts on `axes`."""
    for position in np.ndindex(indices.shape[:-1]):
        starts = dict(zip(axes, indices[position], strict=True))
        for axis, source in zip(batch_axes, batch_sources, strict=True):
            starts[axis] = constant(position[source], INDEX)
        yield starts


def _writable_copy(emit: Emitter, array: Values, *inputs: Values) -> Memory:
    return Memory.holding(emit, array, varying=any(map(is_varying, inputs)))


def _check_mode(mode: Any) -> None:
    if mode not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise UnsupportedError(f"mode={mode}")


@rule("dynamic_slice", takes_memory=True)
def dynamic_slice(
    emit: Emitter, x: Operand, *starts: Operand, slice_sizes: Sequence[int]
) -> Values:
    corner = {axis: loaded(start).item() for axis, start in enumerate(starts)}
    return _Window(in_memory(emit, x), corner, slice_sizes).read()


@rule("dynamic_update_slice")
def _dynamic_update_slice(emit: Emitter, x: Values, update: Values, *starts: Values) -> Values:
    result = _writable_copy(emit, x, update, *starts)
    _Window(result, dict(enumerate(start.item() for start in starts)), update.shape).write(update)
    return result.load()


@rule("gather", takes_memory=True)
def _gather(
    emit: Emitter,
    x: Operand,
    indices: Operand,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: Any,
    fill_value: Any,
) -> Values:
    _check_mode(mode)
    offset_axes, collapsed, axes, batch_axes, batch_sources = dimension_numbers
    x, indices = in_memory(emit, x), loaded(indices)
    slices = []
    for corner in _corners(indices, axes, batch_axes, batch_sources):
        window = _Window(x, corner, slice_sizes)
        values = window.read()
        if mode == Mode.FILL_OR_DROP:
            # JAX fills each word of a key, which is one uint64 here.
            if not np.isscalar(fill_value) or (x.dtype == np.uint64 and fill_value == 2**32 - 1):
                raise UnsupportedError(f"fill_value={fill_value}")
            values = window.where_inside(values, constant(fill_value, x.dtype))
        slices.append(values.squeeze((*collapsed, *batch_axes)))
    result = np.stack(slices).reshape(indices.shape[:-1] + slices[0].shape)
    return np.moveaxis(result, range(indices.ndim - 1, result.ndim), offset_axes)


def _scatter(combine: str | None) -> Any:
    def lower(
        emit: Emitter,
        x: Values,
        indices: Values,
        updates: Values,
        *,
        dimension_numbers: lax.ScatterDimensionNumbers,
        mode: Any,
        update_jaxpr: Any,
        update_consts: Any,
    ) -> Values:
        _check_mode(mode)
        if combine is None and update_jaxpr is not None:
            raise UnsupportedError("a function to apply")
        window_axes, inserted, axes, batch_axes, batch_sources = dimension_numbers
        result = _writable_copy(emit, x, indices, updates)
        updates = np.moveaxis(updates, window_axes, range(-len(window_axes), 0))
        corners = _corners(indices, axes, batch_axes, batch_sources)
        for position, corner in zip(np.ndindex(indices.shape[:-1]), corners, strict=True):
            new = np.expand_dims(updates[(*position, ...)], (*inserted, *batch_axes))
            window = _Window(result, corner, new.shape)
            old = window.read()
            if combine:
                new = each(lambda a, b: emit.op(combine, a, b), old, new)
            window.write(new if mode == Mode.CLIP else window.where_inside(new, old))
        return result.load()

    return lower


rule("scatter")(_scatter(None))
for _name in ("add", "sub", "mul", "min", "max"):
    rule("scatter-" + _name)(_scatter(_name))
