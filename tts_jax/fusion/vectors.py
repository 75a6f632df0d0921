"""The instructions of a nest of loops, for one run.

Here the lanes of a vector are neighbouring elements of an array, not runs. The rules for scalars
need not know: an element varies, and a scalar of the run is shared.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tts_jax._aligned import CACHE_LINE
from tts_jax.fusion import native
from tts_jax.fusion.emitter import (
    BOOL,
    INDEX,
    WIDTH,
    Emitter,
    Value,
    constant,
    llvm_type,
    stored_type,
)
from tts_jax.fusion.formulas import Access
from tts_jax.fusion.instructions import PREFETCH
from tts_jax.fusion.nests import Nest, Output

# The registers that one pass of a loop works on. It takes several to hide latency.
REGISTERS = 4


class Piece(NamedTuple):
    """The part of a pass that one vector covers."""

    offset: int
    length: int

    @property
    def width(self) -> int:
        """A power of two, as LLVM carries any other vector round a loop in scalars."""
        return 1 << (self.length - 1).bit_length()


class NestWriter:
    """Emits a nest, given this run's part of each value that varies between runs."""

    def __init__(self, emit: Emitter, nest: Nest, own: Mapping[Value, Value]):
        self._emit, self._nest, self._own = emit, nest, own
        self._index: dict[int, Value] = {}
        self._sums = [out for out in nest.outputs if out.operation]
        register = native.doubles_per_register()
        self._block = min(nest.shape[-1], register * REGISTERS // min(len(self._sums) or 1, 2))
        # Each running total has registers of its own. Other work is one long vector.
        self._piece = register if self._sums else self._block

    def write(self) -> None:
        *others, last = range(len(self._nest.shape))
        inner = [axis for axis in others if self._nest.reduced[axis]]
        with self._over([axis for axis in others if axis not in inner]):
            if self._nest.reduced[last]:
                totals = self._start(self._pieces(self._block))
                with self._over(inner):
                    for pieces in self._blocks():
                        self._body(pieces, totals)
                self._fold(totals)
                return
            for pieces in self._blocks():
                totals = self._start(pieces)
                with self._over(inner):
                    self._body(pieces, totals)
                for piece, pointers in totals.items():
                    with self._emit.with_lanes(piece.width):
                        for out, pointer in zip(self._sums, pointers, strict=True):
                            self._store(out.place, self._total(out, pointer), piece)

    @contextlib.contextmanager
    def _over(self, axes: list[int]) -> Iterator[None]:
        with contextlib.ExitStack() as loops:
            for axis in axes:
                self._index[axis] = loops.enter_context(self._emit.counting(self._nest.shape[axis]))
            yield
        for axis in axes:
            del self._index[axis]

    def _blocks(self) -> Iterator[list[Piece]]:
        """Go along the last axis: a loop over whole blocks, and then the rest."""
        last = len(self._nest.shape) - 1
        count, rest = divmod(self._nest.shape[last], self._block)
        with self._emit.counting(count) as i:
            self._index[last] = self._emit.op("mul", i, self._block)
            yield self._pieces(self._block)
        if rest:
            self._index[last] = constant(count * self._block, INDEX)
            yield self._pieces(rest)
        del self._index[last]

    def _pieces(self, length: int) -> list[Piece]:
        return [Piece(i, min(self._piece, length - i)) for i in range(0, length, self._piece)]

    def _start(self, pieces: list[Piece]) -> dict[Piece, list[str]]:
        """Return room for each piece's running totals."""
        emit, totals = self._emit, dict[Piece, list[str]]()
        for piece in pieces:
            with emit.with_lanes(piece.width):
                starts = [emit.spread(_neutral(out)) for out in self._sums]
                totals[piece] = [emit.reserve(llvm_type(x.dtype, True)) for x in starts]
                for start, pointer in zip(starts, totals[piece], strict=True):
                    emit.write(f"store {start}, ptr {pointer}")
        return totals

    def _body(self, pieces: list[Piece], totals: dict[Piece, list[str]]) -> None:
        emit = self._emit
        for x in self._nest.prefetched:
            for offset in range(0, sum(p.length for p in pieces), CACHE_LINE // x.dtype.itemsize):
                emit.write(PREFETCH.format(self._address(x, offset)))
        for piece, (whole, pointers) in zip(pieces, totals.items(), strict=False):
            known: dict[Any, Value] = {}
            width = whole.width if self._sums else piece.width
            with emit.with_lanes(width):
                read = {x: self._load(x, piece, width) for x in dict.fromkeys(self._nest.reads)}
                sums = iter(pointers)
                for out in self._nest.outputs:
                    inputs = [read[x] for x in out.formula.inputs]
                    value = emit.spread(out.formula.element(emit, inputs, known))
                    if not out.operation:
                        self._store(out.place, value, piece, width)
                        continue
                    total = self._total(out, pointer := next(sums))
                    value = emit.op(out.operation, total, value)
                    if piece.length < width and self._nest.reduced[-1]:
                        value = emit.op("select", _mask(piece.length, width), value, total)
                    emit.write(f"store {value}, ptr {pointer}")

    def _fold(self, totals: dict[Piece, list[str]]) -> None:
        """Combine the lanes of each total, by halves, and store the result."""
        emit, widest = self._emit, next(iter(totals)).width
        for i, out in enumerate(self._sums):
            parts, operation = [], str(out.operation)
            for piece, pointers in totals.items():
                with emit.with_lanes(piece.width):
                    total = self._total(out, pointers[i])
                parts.append(self._lanes(total, piece.width, range(widest), _neutral(out)))
            with emit.with_lanes(width := widest):
                while len(parts) > 1:
                    parts = [*parts[2:], emit.op(operation, *parts[:2])]
            (value,) = parts
            while width := width // 2:
                halves = range(width), range(width, 2 * width)
                parts = [self._lanes(value, 2 * width, half, _neutral(out)) for half in halves]
                with emit.with_lanes(width):
                    value = emit.op(operation, *parts)
            with emit.with_lanes(1):
                self._store(out.place, value, Piece(0, 1))

    def _total(self, out: Output, pointer: str) -> Value:
        kind = llvm_type(out.place.dtype, True)
        return Value(self._emit.assign(f"load {kind}, ptr {pointer}"), out.place.dtype, True)

    def _lanes(self, x: Value, width: int, lanes: range, fill: Value) -> Value:
        """Pick some lanes of a vector of any width, with `fill` in those past its end."""
        if lanes == range(width):
            return x
        picks = ", ".join(f"i32 {min(lane, width)}" for lane in lanes)
        both = f"{x}, {self._emit.spread(fill)}".replace(WIDTH, str(width))
        return replace(
            x, name=self._emit.assign(f"shufflevector {both}, <{len(lanes)} x i32> <{picks}>")
        )

    def _position(self, x: Access, offset: int) -> Value:
        position = self._own.get(x.start, x.start)
        for axis, i in self._index.items():
            if x.strides[axis]:
                position = self._emit.op("add", position, self._emit.op("mul", i, x.strides[axis]))
        first = x.first + offset * x.strides[-1]
        return self._emit.op("add", position, first) if first else position

    def _address(self, x: Access, offset: int) -> str:
        element, position = llvm_type(stored_type(x.dtype), False), self._position(x, offset)
        return "ptr " + self._emit.compute(f"getelementptr {element}, ptr {x.pointer}, {position}")

    def _load(self, x: Access, piece: Piece, width: int) -> Value:
        emit, stride, dtype = self._emit, x.strides[-1], stored_type(x.dtype)
        if x.pointer is None:
            first = self._position(x, piece.offset)
            return (
                emit.op("add", first, emit.op("mul", emit.lane_numbers(), stride))
                if stride
                else first
            )

        def load(offset: int, vector: bool) -> Value:
            text = f"load {llvm_type(dtype, vector)}, {self._address(x, offset)}, align 1"
            return Value(emit.assign(text), dtype, vector)

        value = Value("zeroinitializer", dtype, True)
        if stride == 0 or (stride == 1 and piece.length == width):
            value = load(piece.offset, stride == 1)
        elif stride == 1:
            operands = f"{self._address(x, piece.offset)}, {_mask(piece.length, width)}, {value}"
            call = f"call {llvm_type(dtype, True)} @llvm.masked.load({operands})"
            value = replace(value, name=emit.assign(call))
        else:
            for lane in range(piece.length):
                one = load(piece.offset + lane, False)
                value = replace(
                    value, name=emit.assign(f"insertelement {value}, {one}, i32 {lane}")
                )
        return emit.convert(value, x.dtype)

    def _store(self, place: Access, value: Value, piece: Piece, width: int = 0) -> None:
        emit, width = self._emit, width or piece.width
        value = emit.convert(value, stored_type(value.dtype))
        # A masked store would hold up the loads of whatever follows it in memory.
        done = 0
        while rest := piece.length - done:
            count = 1 << rest.bit_length() - 1 if place.strides[-1] == 1 else 1
            part = self._lanes(value, width, range(done, done + count), constant(0, value.dtype))
            address = self._address(place, piece.offset + done)
            emit.write(f"store {str(part).replace(WIDTH, str(count))}, {address}, align 1")
            done += count


def _mask(length: int, width: int) -> Value:
    return Value(f"<{', '.join(f'i1 {int(lane < length)}' for lane in range(width))}>", BOOL, True)


def _neutral(out: Output) -> Value:
    """Return the number that leaves a reduction as it is."""
    dtype = out.place.dtype
    low, high = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(dtype.kind) or (
        np.iinfo(dtype).min,
        np.iinfo(dtype).max,
    )
    numbers = {"max": low, "min": high, "mul": 1, "and": -1}
    return constant(numbers.get(str(out.operation), -0.0), dtype)
