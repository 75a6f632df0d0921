"""Arrays behind a pointer: arguments, loop variables, and arrays read at a computed index."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tts_jax._aligned import CACHE_LINE, whole_lines
from tts_jax.fusion.emitter import (
    INDEX,
    WIDTH,
    Emitter,
    Value,
    Values,
    constant,
    llvm_type,
    stored_type,
)
from tts_jax.fusion.formulas import Access, Formula, strides_of
from tts_jax.fusion.instructions import PREFETCH
from tts_jax.fusion.lanes import load_rows, prefetch_rows, store_rows

# An array of up to this many elements stays in registers, even if it is read at a computed index.
SMALL = 16
LONGEST_ROW = 8
# What it takes to move an element of a row, in instructions. The address takes as much.
MOVE_COST = 3
_ZERO = constant(0, INDEX)


@dataclass(frozen=True)
class Memory:
    """An array in one of three layouts. With i counted from `first`, element i of lane j is at

    pointer[i * lanes + j]    if `lanes` is set, which suits work on the whole array;
    pointer[starts[j] + i]    if `starts` is set, which suits work on a row, or on a long array;
    pointer[i]                if all lanes share one copy.

    On a GPU `pointer` is the thread's own, so j is 0. Offsets are not checked: callers keep
    them inside the array.
    """

    emit: Emitter
    pointer: str
    shape: tuple[int, ...]
    dtype: np.dtype
    lanes: Value | None = None
    starts: Value | None = None
    first: int = 0
    invariant: bool = False  # nothing writes to it while the kernel runs
    writable: bool = False  # it is each lane's own, and whoever receives it has its last use
    corner: Value = _ZERO  # a computed addition to `first`, the same in all lanes
    aligned: "Memory | None" = None  # a copy of a shared table, with rows of whole cache lines

    @classmethod
    def allocate(
        cls, emit: Emitter, shape: tuple[int, ...], dtype: np.dtype, varying: bool
    ) -> Self:
        """Reserve room on the stack. LLVM moves it to registers if every offset is constant."""
        if emit.is_long(shape):
            return cls.for_loops(emit, shape, dtype, varying)
        emit.check_size(math.prod(shape))
        varying = varying and not emit.gpu
        pointer = emit.reserve(f"[{math.prod(shape)} x {llvm_type(stored_type(dtype), varying)}]")
        lanes = Value(WIDTH, INDEX) if varying else None
        return cls(emit, pointer, shape, dtype, lanes, writable=varying or emit.gpu)

    @classmethod
    def for_loops(
        cls, emit: Emitter, shape: tuple[int, ...], dtype: np.dtype, varying: bool
    ) -> Self:
        """Reserve room in which each lane's array is contiguous, and starts a cache line."""
        size = whole_lines(math.prod(shape), dtype) if math.prod(shape) > 1 else 1
        kind = f"[{WIDTH if varying else 1} x [{size} x {llvm_type(stored_type(dtype), False)}]]"
        pointer = emit.reserve(f"{kind}, align {CACHE_LINE}")
        emit.long_bytes[int(varying)] += size * dtype.itemsize
        starts = emit.op("mul", emit.lane_numbers(), size) if varying else None
        lanes = Value(WIDTH, INDEX) if varying and size == 1 else None  # both layouts at once
        return cls(emit, pointer, shape, dtype, lanes, starts, writable=varying)

    @classmethod
    def viewed_by(cls, emit: Emitter, formula: Formula) -> Self | None:
        """Return the array that a formula just reads in order, if it does."""
        x, shape = formula.inputs[0], formula.shape
        if formula.term or not x.pointer or x.strides != strides_of(shape):
            return None
        starts = None if x.start == _ZERO else x.start
        return cls(emit, x.pointer, shape, x.dtype, None, starts, x.first, x.invariant)

    @property
    def access(self) -> Access:
        assert self.lanes is None or self.starts is not None
        start, strides = self._from_pointer(self.starts or _ZERO), strides_of(self.shape)
        return Access(self.pointer, self.dtype, start, self.first, strides, self.invariant)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def varying(self) -> bool:
        return not self.emit.gpu and (self.lanes is not None or (self.starts or _ZERO).varying)

    def view(self, shape: tuple[int, ...], offset: int = 0) -> Self:
        return replace(self, shape=tuple(shape), first=self.first + offset, aligned=None)

    def holds(self, other: object) -> bool:
        """Tell whether an operand is this very array."""
        return isinstance(other, Memory) and replace(other, writable=self.writable) == self

    def load(self) -> Values:
        self.emit.check_size(self.size)
        return self.read(_ZERO, np.arange(self.size).reshape(self.shape))

    def store(self, array: Values) -> None:
        self.write(_ZERO, np.arange(self.size), array)

    def read(self, corner: Value, steps: np.ndarray) -> Values:
        """Return the elements at `corner + steps`, where `steps` is an array of integers."""
        corner = self._enter(corner, writing=False)
        known, places = self.emit.contents[self.pointer], (self.first + steps).ravel().tolist()
        for row in self._rows(corner, [i for i in places if (corner, i) not in known]):
            for i, value in zip(row, self._read_row(corner, row), strict=True):
                known[corner, i] = self.emit.convert(value, self.dtype)
        return np.array([known[corner, i] for i in places], object).reshape(np.shape(steps))

    def write(self, corner: Value, steps: np.ndarray, values: Values) -> None:
        assert not self.invariant
        assert self.varying or not any(x.varying for x in (corner, *values.flat))
        assert all(value.dtype == self.dtype for value in values.flat)
        corner = self._enter(corner, writing=True)
        new = dict(zip((self.first + steps).ravel().tolist(), values.flat, strict=True))
        if self.varying:
            new = {i: self.emit.spread(value) for i, value in new.items()}
        for row in self._rows(corner, list(new)):
            self._write_row(corner, row, [self.emit.convert(new[i], self._stored) for i in row])
        self.emit.contents[self.pointer] = {(corner, i): value for i, value in new.items()}

    def prefetch(self, corner: Value) -> None:
        address = self._address(corner := self._enter(corner, writing=False), self.first)
        apart = corner.varying
        self.emit.write(
            self._call(prefetch_rows, "void", 0, address) if apart else PREFETCH.format(address)
        )

    @property
    def _stored(self) -> np.dtype:
        return stored_type(self.dtype)

    def _enter(self, corner: Value, writing: bool) -> Value:
        """Wait for queued work on the array, and count a corner from the pointer."""
        self.emit.touch(self.pointer, writing)
        if self.starts is not None and self.lanes is None:
            corner = self.emit.op("add", corner, self.starts)
        return self._from_pointer(corner)

    def _from_pointer(self, place: Value) -> Value:
        return place if self.corner == _ZERO else self.emit.op("add", place, self.corner)

    def _rows(self, corner: Value, places: list[int]) -> Iterator[range]:
        """Cut distinct places into the runs that one access can reach."""
        length, i = LONGEST_ROW if corner.varying and self.lanes is None else 1, 0
        while i < len(places):
            n = length
            while places[i : i + n] != list(row := range(places[i], places[i] + n)):
                n //= 2
            yield row
            i += n

    def _read_row(self, corner: Value, row: range) -> list[Value]:
        emit, address = self.emit, self._address(corner, row.start)
        if not corner.varying:
            kind, note = llvm_type(self._stored, self.varying), ", !invariant.load !{}"
            text = f"load {kind}, {address}, align {self.dtype.itemsize}{note * self.invariant}"
            return [Value(emit.assign(text), self._stored, self.varying)]
        kind = f"[{len(row)} x {llvm_type(self._stored, True)}]"
        columns = emit.assign(self._call(load_rows, kind, len(row), address))
        names = [emit.assign(f"extractvalue {kind} {columns}, {i}") for i in range(len(row))]
        return [Value(name, self._stored, True) for name in names]

    def _write_row(self, corner: Value, row: range, values: list[Value]) -> None:
        address = self._address(corner, row.start)
        if corner.varying:
            self.emit.write(self._call(store_rows, "void", len(row), address, *values))
        else:
            self.emit.write(f"store {values[0]}, {address}, align {self.dtype.itemsize}")

    def _call(self, define: Any, kind: str, length: int, *arguments: object) -> str:
        element = llvm_type(self._stored, False)
        name = f"@{define.__name__}.{element}.{length}.{WIDTH}"
        text = functools.partial(define, name, element, length)
        return self.emit.lane_by_lane(kind, name, text, arguments, MOVE_COST * (1 + length))

    def _address(self, corner: Value, place: int) -> str:
        """Return a pointer and, if the lanes are apart, a pointer to the offset of each."""
        emit, op, apart = self.emit, self.emit.op, corner.varying
        offset = constant(place, INDEX)
        if not apart and corner != _ZERO:
            offset = op("add", corner, offset)
        if self.lanes is not None:
            offset = op("mul", offset, self.lanes)
        element = llvm_type(self._stored, False)
        address = "ptr " + emit.compute(f"getelementptr {element}, ptr {self.pointer}, {offset}")
        if not apart:
            return address
        if self.lanes is not None:
            corner = op("add", op("mul", corner, self.lanes), emit.lane_numbers())
        return f"{address}, ptr {emit.spill(corner)}"
