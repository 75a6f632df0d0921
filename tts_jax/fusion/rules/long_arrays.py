"""Arranging, indexing and reducing long arrays, as formulas and nests of loops.

Elementwise rules serve long arrays as they are. A primitive with no rule here is unrolled.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from tts_jax.fusion.emitter import Emitter, Value, constant
from tts_jax.fusion.formulas import Formula, combine
from tts_jax.fusion.interpreter import loop_rule
from tts_jax.fusion.looping import submit
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.nests import Output
from tts_jax.fusion.operands import (
    Operand,
    as_formula,
    in_memory,
    is_varying,
    loaded,
    reusable,
    snapshot,
    stored,
    type_of,
)
from tts_jax.fusion.rules.arithmetic import mapped
from tts_jax.fusion.rules.indexing import (
    SCATTERS,
    Mode,
    Window,
    check_mode,
    corner_at,
    corners_of,
    filler,
)
from tts_jax.fusion.rules.reductions import OPERATIONS, widened

Array = Operand | Formula

# A product of a shared matrix and a run's short vector, of up to this many terms, is unrolled.
UNROLLED_TERMS = 512

loop_rule("transpose")(lambda emit, x, *, permutation: as_formula(emit, x).transposed(permutation))
loop_rule("empty")(lambda _, *, shape, dtype: Formula.of_scalar(constant(0, dtype), shape))


@loop_rule("squeeze")
def _squeeze(emit: Emitter, x: Array, *, dimensions: Sequence[int]) -> Formula:
    return as_formula(emit, x).transposed([i for i in range(len(x.shape)) if i not in dimensions])


@loop_rule("reshape")
def _reshape(emit: Emitter, x: Array, *, new_sizes: Any, dimensions: Any) -> Array:
    formula = as_formula(emit, x).transposed(dimensions or range(len(x.shape)))
    return formula.reshaped(new_sizes) or stored(emit, [formula])[0].view(new_sizes)


@loop_rule("broadcast_in_dim")
def _broadcast(emit: Emitter, x: Array, *, shape: Any, broadcast_dimensions: Any) -> Formula:
    formula = (as_formula if x.size == math.prod(shape) else reusable)(emit, x)
    return formula.broadcast(shape, broadcast_dimensions)


@loop_rule("iota")
def _iota(emit: Emitter, *, dtype: np.dtype, shape: Any, dimension: int) -> Formula:
    counts = Formula.counting((shape[dimension],)).broadcast(shape, [dimension])
    return mapped(emit, functools.partial(Emitter.convert, dtype=dtype), counts)


@loop_rule("rev")
def _reverse(emit: Emitter, x: Array, *, dimensions: Sequence[int]) -> Formula:
    return as_formula(emit, x).sliced({axis: range(x.shape[axis])[::-1] for axis in dimensions})


@loop_rule("slice")
def _slice(emit: Emitter, x: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    ranges = list(map(range, start_indices, limit_indices, strides or [1] * len(x.shape)))
    if not (isinstance(x, Formula) or emit.is_long(list(map(len, ranges)))):
        return NotImplemented
    return as_formula(emit, x).sliced(dict(enumerate(ranges)))


@loop_rule("split")
def _split(emit: Emitter, x: Array, *, sizes: Sequence[int], axis: int) -> Any:
    if 0 in sizes:
        return NotImplemented
    return [as_formula(emit, x).sliced({axis: part}) for part in _ranges(sizes)]


@loop_rule("unstack")
def _unstack(emit: Emitter, x: Array, *, axis: int) -> list[Formula]:
    parts = _split(emit, x, sizes=[1] * x.shape[axis], axis=axis)
    return [_squeeze(emit, part, dimensions=[axis]) for part in parts]


@loop_rule("concatenate")
def _concatenate(emit: Emitter, *xs: Array, dimension: int) -> Any:
    parts = [as_formula(emit, x) for x in xs if x.size]
    ranges, shape = _ranges([x.shape[dimension] for x in parts]), list(parts[0].shape)
    shape[dimension] = ranges[-1].stop
    return _assembled(
        emit, shape, [({dimension: r}, x) for r, x in zip(ranges, parts, strict=True)]
    )


@loop_rule("stack")
def _stack(emit: Emitter, *xs: Array, axis: int) -> Any:
    shape = (*xs[0].shape[:axis], 1, *xs[0].shape[axis:])
    parts = [_reshape(emit, x, new_sizes=shape, dimensions=None) for x in xs]
    return _concatenate(emit, *parts, dimension=axis)


@loop_rule("tile")
def _tile(emit: Emitter, x: Array, *, reps: Sequence[int]) -> Array:
    shape = list(itertools.chain(*zip(reps, x.shape, strict=True)))
    copies = reusable(emit, x).broadcast(shape, range(1, len(shape), 2))
    return stored(emit, [copies])[0].view(tuple(map(int.__mul__, reps, x.shape)))


@loop_rule("pad")
def _pad(emit: Emitter, x: Array, fill: Array, *, padding_config: Any) -> Any:
    if not x.size or min(min(sides) for sides in padding_config) < 0:
        return NotImplemented
    shape, ranges = [], {}
    for axis, (before, after, between) in enumerate(padding_config):
        ranges[axis] = range(before, before + x.shape[axis] * (between + 1), between + 1)
        shape.append(ranges[axis][-1] + 1 + after)
    padding = as_formula(emit, fill).broadcast(shape, [])
    return _assembled(emit, shape, [({}, padding), (ranges, as_formula(emit, x))])


def _ranges(sizes: Sequence[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(np.cumsum([0, *sizes]).tolist())))


def _assembled(
    emit: Emitter, shape: Sequence[int], parts: list[tuple[dict[int, range], Formula]]
) -> Memory:
    """Return an array with each formula at its ranges. Those of one shape must not overlap."""
    varying = any(x.varying for _, x in parts)
    result = Memory.for_loops(emit, tuple(shape), parts[0][1].dtype, varying)
    parts = [(ranges, x if x.varying == varying else reusable(emit, x)) for ranges, x in parts]
    whole = as_formula(emit, result)
    outputs = [Output(whole.sliced(ranges).inputs[0], x) for ranges, x in parts]
    for _, alike in itertools.groupby(outputs, lambda out: out.formula.shape):
        submit(emit, list(alike))
    return result


def _reduce(emit: Emitter, x: Array, *, axes: Sequence[int], operation: str) -> Any:
    if not x.size:
        return NotImplemented
    formula = as_formula(emit, x)
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    result = Memory.for_loops(emit, shape, formula.dtype, formula.varying)
    (place,) = Formula(shape, result.dtype, (result.access,)).broadcast(x.shape, kept).inputs
    submit(emit, [Output(place, formula, operation if result.size < x.size else None)], axes)
    return result


for _name, _operation in OPERATIONS.items():
    loop_rule("reduce_" + _name)(functools.partial(_reduce, operation=_operation))


@loop_rule("dot_general")
def _dot(emit: Emitter, x: Array, y: Array, *, dimension_numbers: Any, **types: Any) -> Any:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_free = [i for i in range(len(x.shape)) if i not in (*x_batch, *x_summed)]
    y_free = [i for i in range(len(y.shape)) if i not in (*y_batch, *y_summed)]
    kept = [x.shape[i] for i in (*x_batch, *x_free)] + [y.shape[i] for i in y_free]
    shape = kept + [x.shape[i] for i in x_summed]
    own = [kept] + [z.shape for z in (x, y) if isinstance(z, Formula) or is_varying(z)]
    if 0 in shape or (math.prod(shape) <= UNROLLED_TERMS and not any(map(emit.is_long, own))):
        return NotImplemented

    varying = is_varying(x) or is_varying(y)

    def spread(z: Array, sources: list[int | None]) -> Formula:
        once = z.size == math.prod(shape) and is_varying(z) == varying
        return (as_formula if once else reusable)(emit, z).arranged(shape, sources)

    def product(emit: Emitter, *pair: Value) -> Value:
        return emit.op("mul", *(widened(emit, z, **types) for z in pair))

    left = spread(x, [*x_batch, *x_free, *[None] * len(y_free), *x_summed])
    right = spread(y, [*y_batch, *[None] * len(x_free), *y_free, *y_summed])
    terms = mapped(emit, product, left, right)
    return _reduce(emit, terms, axes=range(len(kept), len(shape)), operation="add")


# Long windows, each at one computed position.


def _read(emit: Emitter, window: Window) -> Formula:
    """View a window of what never changes. A view of anything else could hold up its update."""
    view = window.view()
    return view if view.inputs[0].invariant else snapshot(emit, view)


@loop_rule("dynamic_slice")
def _dynamic_slice(emit: Emitter, x: Array, *starts: Operand, slice_sizes: Sequence[int]) -> Any:
    if not emit.is_long(slice_sizes):
        return NotImplemented
    corner = corner_at(starts)
    return _read(emit, Window(emit, in_memory(emit, x), corner, slice_sizes))


@loop_rule("gather")
def _gather(
    emit: Emitter,
    x: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: Any,
    fill_value: Any,
) -> Any:
    if not emit.is_long(slice_sizes) or isinstance(indices, Formula):
        return NotImplemented
    check_mode(mode)
    offset_axes, collapsed, axes, batch_axes, batch_sources = dimension_numbers
    table, slices = in_memory(emit, x), []
    for corner in corners_of(loaded(indices), axes, batch_axes, batch_sources):
        window = Window(emit, table, corner, slice_sizes)
        values = _read(emit, window)
        if mode == Mode.FILL_OR_DROP:
            values = _where(emit, window.inside, values, np.array(filler(fill_value, table.dtype)))
        slices.append(_squeeze(emit, values, dimensions=(*collapsed, *batch_axes)))
    shape = indices.shape[:-1] + slices[0].shape
    stacked = _stack(emit, *slices, axis=0) if slices[1:] else slices[0]
    stacked = _reshape(emit, stacked, new_sizes=shape, dimensions=None)
    places = [axis for axis in range(len(shape)) if axis not in offset_axes] + list(offset_axes)
    return as_formula(emit, stacked).transposed(np.argsort(places).tolist())


def _where(emit: Emitter, condition: Value, new: Array, old: Array) -> Formula:
    return mapped(emit, lambda emit, *x: emit.op("select", *x), np.array(condition), new, old)


def _updatable(emit: Emitter, x: Array, update: Array, indices: Any) -> tuple[Memory, Formula]:
    """Return an array that may be overwritten, and an update that does not read it."""
    formula = as_formula(emit, update)
    if not (isinstance(x, Memory) and x.writable):
        varying = is_varying(x) or formula.varying or is_varying(indices)
        home = Memory.for_loops(emit, x.shape, type_of(x), varying)
        return stored(emit, [as_formula(emit, x)], [home])[0], formula
    if any(part.pointer == x.pointer for part in formula.inputs):
        formula = snapshot(emit, formula)
    return x, formula


@loop_rule("dynamic_update_slice")
def _dynamic_update_slice(emit: Emitter, x: Array, update: Array, *starts: Operand) -> Any:
    if not emit.is_long(update.shape):
        return NotImplemented
    corner = np.array([loaded(start).item() for start in starts], object)
    result, new = _updatable(emit, x, update, corner)
    window = Window(emit, result, dict(enumerate(corner)), update.shape)
    submit(emit, [Output(window.view().inputs[0], new)])
    return result


def _scatter(
    emit: Emitter,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    operation: str | None,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: Any,
    update_jaxpr: Any,
    update_consts: Any,
) -> Any:
    window_axes, inserted, axes, batch_axes, batch_sources = dimension_numbers
    long = emit.is_long([updates.shape[axis] for axis in window_axes]) and updates.size
    if not long or isinstance(indices, Formula) or (operation is None and update_jaxpr is not None):
        return NotImplemented
    check_mode(mode)
    result, formula = _updatable(emit, x, updates, indices := loaded(indices))
    listing = [axis for axis in range(len(updates.shape)) if axis not in window_axes]
    along = iter(window_axes)
    sources = [None if i in (*inserted, *batch_axes) else next(along) for i in range(len(x.shape))]
    sizes = [1 if axis is None else updates.shape[axis] for axis in sources]
    corners = corners_of(indices, axes, batch_axes, batch_sources)
    for position, corner in zip(np.ndindex(indices.shape[:-1]), corners, strict=True):
        picks = {axis: range(i, i + 1) for axis, i in zip(listing, position, strict=True)}
        window, new = (
            Window(emit, result, corner, sizes),
            formula.sliced(picks).arranged(sizes, sources),
        )
        old = window.view()
        if operation:
            new = combine(lambda emit, *pair: emit.op(operation, *pair), old.dtype, old, new)
        new = new if mode == Mode.CLIP else _where(emit, window.inside, new, old)
        submit(emit, [Output(old.inputs[0], new)])
    return result


for _name, _combine in SCATTERS.items():
    loop_rule(_name)(functools.partial(_scatter, operation=_combine))
