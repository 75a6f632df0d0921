"""Arrays behind a pointer: arguments, loop variables, and arrays read at a computed index."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tts_jax.fusion.emitter import BOOL, INDEX, WIDTH, Emitter, Value, Values, constant, llvm_type
from tts_jax.fusion.lanes import load_rows, store_rows

# An array of up to this many elements stays in registers, even if it is read at a computed index.
SMALL = 16
LONGEST_ROW = 8
_ZERO = constant(0, INDEX)


@dataclass(frozen=True)
class Memory:
    """An array in one of three layouts. With i counted from `first`, element i of lane j is at

    pointer[i * lanes + j]    if `lanes` is set, which suits work on the whole array;
    pointer[starts[j] + i]    if `starts` is set, which suits work on one row at a time;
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

    @classmethod
    def allocate(
        cls, emit: Emitter, shape: tuple[int, ...], dtype: np.dtype, varying: bool
    ) -> Self:
        """Reserve room on the stack. LLVM moves it to registers if every offset is constant."""
        emit.check_size(math.prod(shape))
        varying = varying and not emit.gpu
        pointer = emit.reserve(f"[{math.prod(shape)} x {llvm_type(_stored(dtype), varying)}]")
        lanes = Value(WIDTH, INDEX) if varying else None
        return cls(emit, pointer, shape, dtype, lanes, writable=varying or emit.gpu)

    @classmethod
    def holding(cls, emit: Emitter, array: Values, varying: bool = False) -> Self:
        """Copy an array to the stack."""
        dtype = array.flat[0].dtype if array.size else INDEX
        memory = cls.allocate(emit, array.shape, dtype, varying or is_varying(array))
        memory.store(array)
        return memory

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def varying(self) -> bool:
        return not self.emit.gpu and (self.lanes is not None or self.starts is not None)

    def view(self, shape: tuple[int, ...], offset: int = 0) -> Self:
        return replace(self, shape=tuple(shape), first=self.first + offset)

    def holds(self, other: "Operand") -> bool:
        """Tell whether an operand is this very array."""
        place = self.pointer, self.first, self.shape
        return isinstance(other, Memory) and (other.pointer, other.first, other.shape) == place

    def load(self) -> Values:
        self.emit.check_size(self.size)
        return self.read(_ZERO, np.arange(self.size).reshape(self.shape))

    def store(self, array: Values) -> None:
        self.write(_ZERO, np.arange(self.size), array)

    def read(self, corner: Value, steps: np.ndarray) -> Values:
        """Return the elements at `corner + steps`, where `steps` is an array of integers."""
        known, places = self.emit.contents[self.pointer], (self.first + steps).ravel().tolist()
        for row in self._rows(corner, [i for i in places if (corner, i) not in known]):
            for i, value in zip(row, self._read_row(corner, row), strict=True):
                known[corner, i] = self.emit.convert(value, self.dtype)
        return np.array([known[corner, i] for i in places], object).reshape(np.shape(steps))

    def write(self, corner: Value, steps: np.ndarray, values: Values) -> None:
        assert not self.invariant
        assert self.varying or not (is_varying(values) or corner.varying)
        assert all(value.dtype == self.dtype for value in values.flat)
        new = dict(zip((self.first + steps).ravel().tolist(), values.flat, strict=True))
        if self.varying:
            new = {i: self.emit.spread(value) for i, value in new.items()}
        for row in self._rows(corner, list(new)):
            self._write_row(corner, row, [self.emit.convert(new[i], self._stored) for i in row])
        self.emit.contents[self.pointer] = {(corner, i): value for i, value in new.items()}

    @property
    def _stored(self) -> np.dtype:
        return _stored(self.dtype)

    def _apart(self, corner: Value) -> bool:
        """Tell whether each lane needs an address of its own."""
        return corner.varying or self.starts is not None

    def _rows(self, corner: Value, places: list[int]) -> Iterator[range]:
        """Cut distinct places into the runs that one access can reach."""
        length, i = LONGEST_ROW if self._apart(corner) and self.lanes is None else 1, 0
        while i < len(places):
            n = length
            while places[i : i + n] != list(row := range(places[i], places[i] + n)):
                n //= 2
            yield row
            i += n

    def _read_row(self, corner: Value, row: range) -> list[Value]:
        emit, address = self.emit, self._address(corner, row.start)
        if not self._apart(corner):
            kind, note = llvm_type(self._stored, self.varying), ", !invariant.load !{}"
            text = f"load {kind}, {address}, align {self.dtype.itemsize}{note * self.invariant}"
            return [Value(emit.assign(text), self._stored, self.varying)]
        kind = f"[{len(row)} x {llvm_type(self._stored, True)}]"
        columns = emit.assign(self._call(load_rows, kind, len(row), address))
        names = [emit.assign(f"extractvalue {kind} {columns}, {i}") for i in range(len(row))]
        return [Value(name, self._stored, True) for name in names]

    def _write_row(self, corner: Value, row: range, values: list[Value]) -> None:
        address = self._address(corner, row.start)
        if self._apart(corner):
            self.emit.write(self._call(store_rows, "void", len(row), address, *values))
        else:
            self.emit.write(f"store {values[0]}, {address}, align {self.dtype.itemsize}")

    def _call(self, define: Any, kind: str, length: int, *arguments: object) -> str:
        element = llvm_type(self._stored, False)
        name = f"@{define.__name__}.{element}.{length}"
        text = functools.partial(define, name, element, length)
        return self.emit.lane_by_lane(kind, name, text, arguments)

    def _address(self, corner: Value, place: int) -> str:
        """Return a pointer and, if the lanes are apart, a pointer to the offset of each."""
        emit, op, apart = self.emit, self.emit.op, self._apart(corner)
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
        elif self.starts is not None:
            corner = op("add", corner, self.starts)
        return f"{address}, ptr {emit.spill(corner)}"


def _stored(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype == BOOL else dtype


Operand = Values | Memory


def is_varying(operand: Operand) -> bool:
    if isinstance(operand, Memory):
        return operand.varying
    return any(value.varying for value in operand.flat)


def is_writable(operand: Operand) -> bool:
    return isinstance(operand, Memory) and operand.writable


def read_only(operand: Operand) -> Operand:
    return replace(operand, writable=False) if isinstance(operand, Memory) else operand


def loaded(operand: Operand) -> Values:
    return operand.load() if isinstance(operand, Memory) else operand


def in_memory(emit: Emitter, operand: Operand) -> Memory:
    return operand if isinstance(operand, Memory) else Memory.holding(emit, operand)


def assign(variables: list[Memory], results: list[Operand], where: Value | None = None) -> None:
    """Put each result in its variable, unless it is there already, in the lanes that `where` says.

    All are read before any is written, since a result may lie in another's variable.
    """
    moves = [(x, loaded(y)) for x, y in zip(variables, results, strict=True) if not x.holds(y)]
    for variable, values in moves:
        if where is not None and variable.varying:
            values = variable.emit.select(where, values, variable.load())
        variable.store(values)
