"""Reads and updates of a window of an array, at a computed position.

Every address comes from `Window`, which clamps the window into the array as XLA does, so no
index can reach memory outside it.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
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
from tts_jax.fusion.formulas import Formula
from tts_jax.fusion.interpreter import rule
from tts_jax.fusion.memory import SMALL, Memory
from tts_jax.fusion.operands import (
    Operand,
    as_formula,
    copied,
    in_memory,
    is_varying,
    is_writable,
    loaded,
)

Mode = lax.GatherScatterMode
SCATTERS = {"scatter": None} | {f"scatter-{x}": x for x in ("add", "sub", "mul", "min", "max")}


class Window:
    """A box of the given sizes in an array. Its corner is 0 on the axes that `starts` omits.

    In memory it is an address. In registers, a chain of selects tries every corner it might have.
    """

    def __init__(
        self, emit: Emitter, array: Operand, starts: Mapping[int, Value], sizes: Sequence[int]
    ):
        if array.size == 0:
            raise UnsupportedError("an empty array")
        self._emit, self._array, self._sizes = emit, array, sizes
        # Vectors of 32 bits take half the registers.
        short = array.size < 2**31 and all(x.dtype.itemsize <= 4 for x in starts.values())
        signed, unsigned = (np.int32, np.uint32) if short else (np.int64, np.uint64)
        self.inside, self._signed = constant(True, BOOL), signed
        self._room, self._starts = [1] * len(sizes), {}
        for axis, start in starts.items():
            start = emit.convert(start, unsigned if start.dtype.kind == "u" else signed)
            last = array.shape[axis] - sizes[axis]
            clamped = emit.op("min", emit.op("max", start, 0), last)
            self.inside = emit.op("and", self.inside, emit.op("eq", clamped, start))
            if last:
                self._starts[axis], self._room[axis] = emit.convert(clamped, signed), last + 1
        self._short_corner = self._corner_in(array.shape)
        self._corner = emit.convert(self._short_corner, INDEX)

    def _corner_in(self, shape: Sequence[int]) -> Value:
        op, corner = self._emit.op, constant(0, self._signed)
        for axis, start in self._starts.items():
            corner = op("add", corner, op("mul", start, math.prod(shape[axis + 1 :])))
        return corner

    @functools.cached_property
    def _steps(self) -> np.ndarray:
        self._emit.check_size(math.prod(self._sizes))
        return self._offsets(self._sizes)

    def view(self) -> Formula:
        """Return the window of an array in memory, unread."""
        emit, array = self._emit, getattr(self._array, "aligned", None) or self._array
        whole = as_formula(emit, array).sliced(dict(enumerate(map(range, self._sizes))))
        (x,), corner = whole.inputs, emit.convert(self._corner_in(array.shape), INDEX)
        start = emit.op("add", x.start, corner) if x.pointer else x.start
        return replace(whole, inputs=(x._replace(start=start),))

    def read(self) -> Values:
        if isinstance(self._array, Memory):
            return self._array.read(self._corner, self._steps)
        values = self._array.ravel()[self._steps]
        for here, places in self._choices()[1:]:
            values = self._emit.select(here, self._array.ravel()[places], values)
        return np.asarray(values, object)

    def prefetch(self) -> None:
        assert isinstance(self._array, Memory)
        self._array.prefetch(self._corner)

    def write(self, values: Values) -> None:
        emit, array = self._emit, self._array
        if isinstance(array, Memory):
            if emit.active is not None and array.varying:
                values = emit.select(emit.active, values, self.read())
            array.write(self._corner, self._steps, values)
            return
        for here, places in self._choices():
            array.flat[places.ravel()] = emit.select(
                here, values.ravel(), array.flat[places.ravel()]
            )

    def _offsets(self, box: Sequence[int]) -> np.ndarray:
        shape = self._array.shape
        return np.asarray(np.ravel_multi_index(tuple(np.indices(box)), shape) if shape else 0)

    def _choices(self) -> list[tuple[Value, np.ndarray]]:
        corners = self._offsets(self._room).ravel().tolist()
        return [(self._emit.op("eq", self._short_corner, i), i + self._steps) for i in corners]


def _in_registers(emit: Emitter, x: Operand, indices: Values) -> bool:
    """Tell whether to index by selects. With an index that lanes share, memory takes one access.

    Its selects would also hang on the processor's flags, which LLVM takes minutes to schedule.
    """
    computed = any(index.name.startswith("%") for index in indices.flat)
    return (
        x.size <= SMALL
        and not emit.is_long(x.shape)
        and (emit.gpu or is_varying(indices) or not computed)
    )


def _readable(emit: Emitter, x: Operand, indices: Values) -> Operand:
    return loaded(x) if _in_registers(emit, x, indices) else in_memory(emit, x)


def _writable(emit: Emitter, x: Operand, indices: Values, updates: Values) -> Operand:
    """Return the array itself if nothing else needs it, or else a copy."""
    if _in_registers(emit, x, indices):
        return loaded(x).copy()
    varying = is_varying(indices) or is_varying(updates)
    return x if is_writable(x) else copied(emit, x, varying)


def corner_at(starts: Sequence[Operand]) -> dict[int, Value]:
    """Return the corner of a dynamic slice, which has a start on every axis."""
    return {axis: loaded(start).item() for axis, start in enumerate(starts)}


def corners_of(
    indices: Values, axes: Sequence[int], batch_axes: Sequence[int], batch_sources: Sequence[int]
) -> Iterator[dict[int, Value]]:
    """Yield a corner for each index vector: the last axis of `indices` holds starts on `axes`."""
    for position in np.ndindex(indices.shape[:-1]):
        starts = dict(zip(axes, indices[position], strict=True))
        for axis, source in zip(batch_axes, batch_sources, strict=True):
            starts[axis] = constant(position[source], INDEX)
        yield starts


def check_mode(mode: Any) -> None:
    if mode not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise UnsupportedError(f"mode={mode}")


def filler(fill_value: Any, dtype: np.dtype) -> Value:
    # JAX fills each word of a key, which is one uint64 here.
    if not np.isscalar(fill_value) or (dtype == np.uint64 and fill_value == 2**32 - 1):
        raise UnsupportedError(f"fill_value={fill_value}")
    return constant(fill_value, dtype)


@rule("dynamic_slice", takes_memory=True)
def dynamic_slice(
    emit: Emitter, x: Operand, *starts: Operand, slice_sizes: Sequence[int]
) -> Values:
    corner = np.array([loaded(start).item() for start in starts], object)
    return Window(emit, _readable(emit, x, corner), dict(enumerate(corner)), slice_sizes).read()


@rule("dynamic_update_slice", takes_memory=True)
def _dynamic_update_slice(emit: Emitter, x: Operand, *others: Operand) -> Operand:
    update, *starts = map(loaded, others)
    corner = np.array([start.item() for start in starts], object)
    result = _writable(emit, x, corner, update)
    Window(emit, result, dict(enumerate(corner)), update.shape).write(update)
    return result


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
    check_mode(mode)
    offset_axes, collapsed, axes, batch_axes, batch_sources = dimension_numbers
    x = _readable(emit, x, indices := loaded(indices))
    emit.check_size(math.prod((*indices.shape[:-1], *slice_sizes)))
    slices = []
    for corner in corners_of(indices, axes, batch_axes, batch_sources):
        window = Window(emit, x, corner, slice_sizes)
        values = window.read()
        if mode == Mode.FILL_OR_DROP:
            values = emit.select(window.inside, values, filler(fill_value, values.flat[0].dtype))
        slices.append(values.squeeze((*collapsed, *batch_axes)))
    result = np.stack(slices).reshape(indices.shape[:-1] + slices[0].shape)
    return np.moveaxis(result, range(indices.ndim - 1, result.ndim), offset_axes)


def _scatter(combine: str | None) -> Any:
    def lower(
        emit: Emitter,
        x: Operand,
        indices: Operand,
        updates: Operand,
        *,
        dimension_numbers: lax.ScatterDimensionNumbers,
        mode: Any,
        update_jaxpr: Any,
        update_consts: Any,
    ) -> Operand:
        check_mode(mode)
        if combine is None and update_jaxpr is not None:
            raise UnsupportedError("a function to apply")
        window_axes, inserted, axes, batch_axes, batch_sources = dimension_numbers
        indices, updates = loaded(indices), loaded(updates)
        result = _writable(emit, x, indices, updates)
        updates = np.moveaxis(updates, window_axes, range(-len(window_axes), 0))
        corners = corners_of(indices, axes, batch_axes, batch_sources)
        for position, corner in zip(np.ndindex(indices.shape[:-1]), corners, strict=True):
            new = np.expand_dims(updates[(*position, ...)], (*inserted, *batch_axes))
            window = Window(emit, result, corner, new.shape)
            old = window.read()
            if combine:
                new = each(lambda a, b: emit.op(combine, a, b), old, new)
            window.write(new if mode == Mode.CLIP else emit.select(window.inside, new, old))
        return result

    return lower


for _name, _combine in SCATTERS.items():
    rule(_name, takes_memory=True)(_scatter(_combine))
