"""A nest of loops that stores or reduces some formulas, for one run.

Here the lanes of a vector are neighbouring elements of an array, not runs. The rules for scalars
need not know: an element varies, and a scalar of the run is shared.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tts_jax.fusion import native
from tts_jax.fusion.emitter import INDEX, Emitter, Value, constant, llvm_type, stored_type
from tts_jax.fusion.formulas import Access, Formula

# The registers that one value takes. Several are needed to hide the latency of a sum.
REGISTERS = 4
# What it takes to combine the lanes of a register, in instructions.
FOLD_COST = 8


class Output(NamedTuple):
    place: Access  # its stride is 0 on the axes that are reduced
    formula: Formula
    operation: str | None = None  # what reduces it


class Axis(NamedTuple):
    length: int
    reduced: bool
    strides: tuple[int, ...]  # of each access


@dataclass
class Nest:
    """Loops over a shape, of which the last is vectorised.

    At each index everything is read before anything is written.
    """

    shape: tuple[int, ...]
    reduced: tuple[bool, ...]
    outputs: list[Output]

    @classmethod
    def planned(cls, outputs: Sequence[Output], reduced: Sequence[int] = ()) -> "Nest":
        """Join the axes that can be joined, and order the others."""
        accesses = [x for out in outputs for x in (out.place, *out.formula.inputs)]
        axes = [
            Axis(n, i in reduced, tuple(x.strides[i] for x in accesses))
            for i, n in enumerate(outputs[0].formula.shape)
            if n > 1
        ]
        axes = _joined(axes) or [Axis(1, False, (0,) * len(accesses))]
        best = min(reversed(range(len(axes))), key=lambda i: _cost(axes[i], axes))
        vectorised = axes.pop(best)
        axes = [*sorted(axes, key=lambda axis: axis.reduced), vectorised]
        shape = tuple(axis.length for axis in axes)
        moved = (
            x._replace(strides=tuple(axis.strides[i] for axis in axes))
            for i, x in enumerate(accesses)
        )

        def arranged(out: Output) -> Output:
            place, *inputs = itertools.islice(moved, 1 + len(out.formula.inputs))
            formula = replace(out.formula, shape=shape, inputs=tuple(inputs))
            return Output(place, formula, out.operation)

        return cls(shape, tuple(axis.reduced for axis in axes), list(map(arranged, outputs)))

    @property
    def reads(self) -> list[Access]:
        return [x for out in self.outputs for x in out.formula.inputs]

    @property
    def writes(self) -> list[Access]:
        return [out.place for out in self.outputs]

    @property
    def varying(self) -> bool:
        return self.outputs[0].place.start.varying


def _joined(axes: list[Axis]) -> list[Axis]:
    for (i, outer), (j, inner) in itertools.permutations(enumerate(axes), 2):
        follows = outer.strides == tuple(inner.length * stride for stride in inner.strides)
        if follows and outer.reduced == inner.reduced:
            axes[j] = inner._replace(length=outer.length * inner.length)
            return _joined(axes[:i] + axes[i + 1 :])
    return axes


def _cost(axis: Axis, axes: list[Axis]) -> float:
    """Estimate the instructions for each element, if this axis is the vectorised one."""
    registers = math.ceil(axis.length / native.doubles_per_register()) / axis.length
    scattered = sum(stride not in (0, 1) for stride in axis.strides)
    terms = math.prod(x.length for x in axes if x.reduced)
    return registers * len(axis.strides) + 2 * scattered + axis.reduced * FOLD_COST / terms


class NestWriter:
    """Emits a nest, given this run's part of each value that varies between runs."""

    def __init__(self, emit: Emitter, nest: Nest, own: Mapping[Value, Value]):
        self._emit, self._nest, self._own = emit, nest, own
        self._index: dict[int, Value] = {}
        self._sums = [out for out in nest.outputs if out.operation]
        registers = max(REGISTERS // max(len(self._sums), 1), 2)
        per_register, length = native.doubles_per_register(), nest.shape[-1]
        self._block = length if length <= REGISTERS * per_register else registers * per_register

    def write(self) -> None:
        nest = self._nest
        *others, last = range(len(nest.shape))
        inner = [axis for axis in others if nest.reduced[axis]]
        with self._over([axis for axis in others if not nest.reduced[axis]]):
            if nest.reduced[last]:
                totals = self._start(self._block)
                with self._over(inner):
                    for width in self._blocks():
                        self._body(width, totals, self._block)
                self._finish(totals, self._block, fold=True)
                return
            for width in self._blocks():
                totals = self._start(width)
                with self._over(inner):
                    self._body(width, totals, width)
                self._finish(totals, width, fold=False)

    @contextlib.contextmanager
    def _over(self, axes: list[int]) -> Iterator[None]:
        with contextlib.ExitStack() as loops:
            for axis in axes:
                self._index[axis] = loops.enter_context(self._emit.counting(self._nest.shape[axis]))
            yield
        for axis in axes:
            del self._index[axis]

    def _blocks(self) -> Iterator[int]:
        """Go along the last axis, and yield the width of each piece: whole blocks, then the rest."""
        last = len(self._nest.shape) - 1
        count, rest = divmod(self._nest.shape[last], self._block)
        with self._emit.counting(count) as i:
            self._index[last] = self._emit.op("mul", i, self._block)
            yield self._block
        if rest:
            self._index[last] = constant(count * self._block, INDEX)
            yield rest
        del self._index[last]

    def _start(self, width: int) -> list[str]:
        """Return room for a vector of each running total."""
        emit, totals = self._emit, []
        with emit.with_lanes(width):
            for out in self._sums:
                totals.append(emit.reserve(llvm_type(out.place.dtype, True)))
                emit.write(f"store {emit.spread(_neutral(out))}, ptr {totals[-1]}")
        return totals

    def _body(self, width: int, totals: list[str], total_width: int) -> None:
        emit, known = self._emit, {}  # type: tuple[Emitter, dict[Any, Value]]
        with emit.with_lanes(width):
            loaded = {x: self._load(x, width) for x in dict.fromkeys(self._nest.reads)}
            values = [
                emit.spread(
                    out.formula.element(emit, [loaded[x] for x in out.formula.inputs], known)
                )
                for out in self._nest.outputs
            ]
            for out, value in zip(self._nest.outputs, values, strict=True):
                if not out.operation:
                    self._store(out.place, value, width)
        terms = [x for out, x in zip(self._nest.outputs, values, strict=True) if out.operation]
        with emit.with_lanes(total_width):
            for out, total, term in zip(self._sums, totals, terms, strict=True):
                term = self._part(out, term, width, range(total_width))
                emit.write(
                    f"store {self._combine(out, self._total(out, total), term)}, ptr {total}"
                )

    def _finish(self, totals: list[str], width: int, fold: bool) -> None:
        emit = self._emit
        for out, total in zip(self._sums, totals, strict=True):
            with emit.with_lanes(lanes := width):
                value = self._total(out, total)
            while fold and lanes > 1:
                with emit.with_lanes(half := 1 << (lanes - 1).bit_length() - 1):
                    parts = [self._part(out, value, lanes, range(i, i + half)) for i in (0, half)]
                    value, lanes = self._combine(out, *parts), half
            with emit.with_lanes(lanes):
                self._store(out.place, value, lanes)

    def _total(self, out: Output, total: str) -> Value:
        dtype = out.place.dtype
        return Value(self._emit.assign(f"load {llvm_type(dtype, True)}, ptr {total}"), dtype, True)

    def _combine(self, out: Output, x: Value, y: Value) -> Value:
        return self._emit.op(str(out.operation), x, y)

    def _part(self, out: Output, x: Value, width: int, lanes: range) -> Value:
        """Take some lanes of a vector of another width. Those past its end are neutral."""
        if lanes == range(width):
            return x
        kind = f"<{width} x {llvm_type(x.dtype, False)}>"
        picks = ", ".join(f"i32 {min(lane, width)}" for lane in lanes)
        operands = (
            f"{kind} {x.name}, {kind} splat ({_neutral(out)}), <{len(lanes)} x i32> <{picks}>"
        )
        return replace(x, name=self._emit.assign(f"shufflevector {operands}"))

    def _position(self, x: Access) -> Value:
        position = self._own.get(x.start, x.start)
        for axis, i in self._index.items():
            if x.strides[axis]:
                position = self._emit.op("add", position, self._emit.op("mul", i, x.strides[axis]))
        return self._emit.op("add", position, x.first) if x.first else position

    def _address(self, x: Access, lane: int = 0) -> str:
        position = self._position(x._replace(first=x.first + lane * x.strides[-1]))
        element = llvm_type(stored_type(x.dtype), False)
        address = self._emit.compute(f"getelementptr {element}, ptr {x.pointer}, {position}")
        return f"ptr {address}, align {x.dtype.itemsize}"

    def _load(self, x: Access, width: int) -> Value:
        emit, stride, dtype = self._emit, x.strides[-1], stored_type(x.dtype)
        if x.pointer is None:
            if not stride:
                return self._position(x)
            return emit.op("add", self._position(x), emit.op("mul", emit.lane_numbers(), stride))
        if stride in (0, 1):
            name = emit.assign(f"load {llvm_type(dtype, stride == 1)}, {self._address(x)}")
        else:
            name, element = "poison", llvm_type(dtype, False)
            for lane in range(width):
                one = Value(emit.assign(f"load {element}, {self._address(x, lane)}"), dtype)
                name = emit.assign(f"insertelement {Value(name, dtype, True)}, {one}, i32 {lane}")
        return emit.convert(Value(name, dtype, stride != 0), x.dtype)

    def _store(self, place: Access, value: Value, width: int) -> None:
        emit = self._emit
        value = emit.convert(value, stored_type(value.dtype))
        if place.strides[-1] == 1:
            emit.write(f"store {value}, {self._address(place)}")
            return
        for lane in range(width):
            one = Value(emit.assign(f"extractelement {value}, i32 {lane}"), value.dtype)
            emit.write(f"store {one}, {self._address(place, lane)}")


def _neutral(out: Output) -> Value:
    """Return the number that leaves a reduction as it is."""
    dtype = out.place.dtype
    low, high = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(dtype.kind) or (
        np.iinfo(dtype).min,
        np.iinfo(dtype).max,
    )
    numbers = {"max": low, "min": high, "mul": 1, "and": -1}
    return constant(numbers.get(str(out.operation), -0.0), dtype)
