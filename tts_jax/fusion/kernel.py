"""A compiled jaxpr: the loop over tiles of lanes, and the call from NumPy."""

import ctypes
import math
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr

from tts_jax.fusion import native
from tts_jax.fusion.emitter import INDEX, WIDTH, Emitter, Value, constant
from tts_jax.fusion.in_place import origin
from tts_jax.fusion.interpreter import element_type, evaluate
from tts_jax.fusion.memory import Memory, Operand, assign
from tts_jax.fusion.rules.control import repeat

MAX_WIDTH = 64
LANE_COST = 80  # what a lane-by-lane call weighs, in instructions
# Compile time grows faster than the function does: at this size it is over half a minute.
MAX_INSTRUCTIONS = 200_000
# What the calling thread must have. An instruction adds two slots at most, of up to 16 doubles.
STACK_BYTES = 64 * 2**20

# Entries 2i and 2i + 1 of %table are the address of array i and the bytes between its rows.
# The attributes keep spills within cache lines, make a stack overflow hit the guard page, and
# permit AVX-512.
_MODULE = """
define void @kernel(ptr %table, i64 %rows, i64 %lanes, i64 %last) #0 {{
{body}
ret void
}}
{helpers}
attributes #0 = {{
    nounwind alignstack=64 "probe-stack"="inline-asm" "min-legal-vector-width"="512"
}}
"""
_ROWS, _LANES, _LAST_LANE = (Value(name, INDEX) for name in ("%rows", "%lanes", "%last"))


class Kernel:
    """A jaxpr compiled to run on a grid of rows × lanes, with the lanes in SIMD registers.

    Every input and output has two leading axes, (rows, lanes). An input that is the same for
    all rows may have length 1 there. One that is not marked `varying` has a single lane.
    Construction writes the LLVM text or raises `UnsupportedError`; the first `bind` compiles it.

    A call may overwrite the `donated` inputs, which must not overlap any other. A large one that
    the function only updates is returned as the output, so its size costs nothing.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        varying: Sequence[bool],
        limit: int = MAX_INSTRUCTIONS,
        width: int | None = None,
        donated: Collection[int] = (),
    ):
        self._inputs = list(zip(jaxpr.in_avals, varying, strict=True))
        self._outputs: list[Any] = jaxpr.out_avals
        origins = {origin(jaxpr, output): output for output in range(len(self._outputs))}
        self._in_place = {  # the input that each such output takes the place of
            output: i
            for i, output in origins.items()
            if i is not None and i in donated and varying[i]
        }
        emit = Emitter(limit)
        self._emit_tiles(emit, jaxpr)
        self.width = width or _width_for(emit)
        body = "\n".join(emit.stack + emit.lines)
        text = _MODULE.format(
            body=body, helpers="\n".join(define(self.width) for define in emit.helpers.values())
        )
        self._text = text.replace(WIDTH, str(self.width))
        self._function: Any = None
        self._compiling = threading.Lock()

    def bind(self, grid: tuple[int, int], *fixed: Any) -> Callable[..., list[np.ndarray]]:
        """Lay out the leading inputs once, and return a function of the others."""
        with self._compiling:
            if self._function is None:
                types = ctypes.c_void_p, *[ctypes.c_int64] * 3
                self._function = native.compile_function(self._text, "kernel", *types)
        rows, lanes = grid
        padded = math.ceil(lanes / self.width) * self.width

        def lay_out(i: int, x: Any) -> np.ndarray:
            x = _checked(x, *self._inputs[i], grid)
            if i in self._in_place.values():
                return np.require(x if len(x) == rows else x.repeat(rows, 0), None, ["C", "A", "W"])
            if self._inputs[i][1] and padded > lanes:
                x = x.take(range(padded), axis=1, mode="clip")
            # Lanes go last. An output of a kernel has them there already, and is not copied.
            return np.ascontiguousarray(x.transpose(0, *range(2, x.ndim), 1))

        assert all(i >= len(fixed) for i in self._in_place.values())
        bound = [lay_out(i, x) for i, x in enumerate(fixed)]
        bound_entries, free = _entries(bound), range(len(fixed), len(self._inputs))

        def call(*others: Any, keep_alive: object = bound) -> list[np.ndarray]:
            inputs = [lay_out(i, x) for i, x in zip(free, others, strict=True)]
            outputs = [
                inputs[self._in_place[i] - len(fixed)]
                if i in self._in_place
                else np.empty((rows, *aval.shape, padded), aval.dtype)
                for i, aval in enumerate(self._outputs)
            ]
            table = np.array(bound_entries + _entries(inputs + outputs), np.int64)
            self._function(table.ctypes.data, rows, padded, lanes - 1)
            return [
                x if i in self._in_place else x[..., :lanes].transpose(0, -1, *range(1, x.ndim - 1))
                for i, x in enumerate(outputs)
            ]

        return call

    def _emit_tiles(self, emit: Emitter, jaxpr: ClosedJaxpr) -> None:
        op, width, count = emit.op, Value(WIDTH, INDEX), len(self._inputs)
        tiles_per_row = op("quotient", _LANES, width)

        def tile(number: Value, _: list[Operand]) -> list[Operand]:
            row = op("quotient", number, tiles_per_row)
            lane = op("mul", op("remainder", number, tiles_per_row), width)
            inputs = [
                _locate_rows(emit, i, aval, row, lane)
                if i in self._in_place.values()
                else replace(_locate(emit, i, aval, varying, row, lane), invariant=True)
                for i, (aval, varying) in enumerate(self._inputs)
            ]
            results = evaluate(emit, jaxpr, inputs)
            outputs = [
                inputs[self._in_place[i]].view(aval.shape)
                if i in self._in_place
                else _locate(emit, count + i, aval, True, row, lane)
                for i, aval in enumerate(self._outputs)
            ]
            assign(outputs, results)
            return []

        repeat(emit, op("mul", _ROWS, tiles_per_row), tile, [])


def _width_for(emit: Emitter) -> int:
    """Choose the lanes: a short function needs several registers per value to hide latency."""
    size = len(emit.lines) + LANE_COST * emit.lane_by_lane_count
    registers = 8 if size < 2_000 else 4 if size < 4_000 else 2
    return registers * native.doubles_per_register()


def _locate(emit: Emitter, i: int, aval: Any, varying: bool, row: Value, lane: Value) -> Memory:
    """Find the part of array i that belongs to one tile."""
    table, dtype = Memory(emit, "%table", (), INDEX, invariant=True), element_type(aval)
    address, row_bytes = table.read(constant(2 * i, INDEX), np.arange(2))
    address = emit.op("add", address, emit.op("mul", row, row_bytes))
    if varying:
        address = emit.op("add", address, emit.op("mul", lane, dtype.itemsize))
    pointer = emit.compute(f"inttoptr {address} to ptr")
    return Memory(emit, pointer, aval.shape, dtype, _LANES if varying else None)


def _locate_rows(emit: Emitter, i: int, aval: Any, row: Value, lane: Value) -> Memory:
    """Find an array that is updated in place, with each lane's part contiguous.

    It is not padded. Lanes past the last one repeat that one, so they can share its memory.
    """
    lanes = emit.op("min", emit.op("add", emit.lane_numbers(), lane), _LAST_LANE)
    starts = emit.op("mul", lanes, math.prod(aval.shape))
    return replace(_locate(emit, i, aval, False, row, lane), starts=starts, writable=True)


def _checked(x: Any, aval: Any, varying: bool, grid: tuple[int, int]) -> np.ndarray:
    x, rest = np.asarray(x), (grid[1] if varying else 1, *aval.shape)
    if x.dtype != aval.dtype or x.shape[1:] != rest or len(x) not in (1, grid[0]):
        raise ValueError(f"the kernel takes {aval.dtype}{(grid[0], *rest)}, not {x.dtype}{x.shape}")
    return x


def _entries(arrays: list[np.ndarray]) -> list[int]:
    return [n for x in arrays for n in (x.ctypes.data, x.strides[0] if len(x) > 1 else 0)]
