"""A compiled jaxpr: the loop over tiles of lanes, and the call from NumPy."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr

from tts_jax.fusion import native
from tts_jax.fusion.emitter import INDEX, WIDTH, Emitter, Value, Values, constant
from tts_jax.fusion.interpreter import element_type, evaluate
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.rules.control import repeat

MAX_WIDTH = 64
# Compile time grows faster than the function does: at this size it is over half a minute.
MAX_INSTRUCTIONS = 200_000
# What the calling thread must have. An instruction adds two slots at most, of up to 16 doubles.
STACK_BYTES = 64 * 2**20

# Entries 2i and 2i + 1 of %table are the address of array i and the bytes between its rows.
# The attributes keep spills within cache lines, make a stack overflow hit the guard page, and
# permit AVX-512.
_MODULE = """
define void @kernel(ptr %table, i64 %rows, i64 %lanes) #0 {{
{body}
ret void
}}
{helpers}
attributes #0 = {{
    nounwind alignstack=64 "probe-stack"="inline-asm" "min-legal-vector-width"="512"
}}
"""
_ROWS, _LANES = Value("%rows", INDEX), Value("%lanes", INDEX)


class Kernel:
    """A jaxpr compiled to run on a grid of rows × lanes, with the lanes in SIMD registers.

    Every input and output has two leading axes, (rows, lanes). An input that is the same for
    all rows may have length 1 there. One that is not marked `varying` has a single lane.
    Construction writes the LLVM text or raises `UnsupportedError`; the first `bind` compiles it.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        varying: Sequence[bool],
        limit: int = MAX_INSTRUCTIONS,
        width: int | None = None,
    ):
        self._inputs = list(zip(jaxpr.in_avals, varying, strict=True))
        self._outputs: list[Any] = jaxpr.out_avals
        emit = Emitter(limit)
        self._emit_tiles(emit, jaxpr)
        self.width = width or _width_for(len(emit.lines))
        body = "\n".join(emit.stack + emit.lines)
        text = _MODULE.format(body=body, helpers="\n".join(emit.helpers.values()))
        self._text = text.replace(WIDTH, str(self.width))
        self._function: Any = None
        self._compiling = threading.Lock()

    def bind(self, grid: tuple[int, int], *fixed: Any) -> Callable[..., list[np.ndarray]]:
        """Lay out the leading inputs once, and return a function of the others."""
        with self._compiling:
            if self._function is None:
                types = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
                self._function = native.compile_function(self._text, "kernel", *types)
        rows, lanes = grid
        padded = max(lanes, self.width)
        bound = [
            _lay_out(x, *spec, grid, padded) for x, spec in zip(fixed, self._inputs, strict=False)
        ]
        bound_entries, free = _entries(bound), self._inputs[len(fixed) :]

        def call(*others: Any, keep_alive: object = bound) -> list[np.ndarray]:
            inputs = [
                _lay_out(x, *spec, grid, padded) for x, spec in zip(others, free, strict=True)
            ]
            outputs = [np.empty((rows, *aval.shape, padded), aval.dtype) for aval in self._outputs]
            table = np.array(bound_entries + _entries(inputs + outputs), np.int64)
            self._function(table.ctypes.data, rows, padded)
            return [x[..., :lanes].transpose(0, -1, *range(1, x.ndim - 1)) for x in outputs]

        return call

    def _emit_tiles(self, emit: Emitter, jaxpr: ClosedJaxpr) -> None:
        op, width = emit.op, Value(WIDTH, INDEX)
        tiles_per_row = op("quotient", op("add", _LANES, op("sub", width, 1)), width)

        def tile(number: Value, _: list[Values]) -> list[Values]:
            row = op("quotient", number, tiles_per_row)
            lane = op("mul", op("remainder", number, tiles_per_row), width)
            # The last tile of a row overlaps the one before, so that no lane is ever idle.
            lane = op("min", lane, op("sub", _LANES, width))
            specs = self._inputs + [(aval, True) for aval in self._outputs]
            arrays = [_locate(emit, i, *spec, row, lane) for i, spec in enumerate(specs)]
            results = evaluate(emit, jaxpr, arrays[: len(self._inputs)])
            for output, result in zip(arrays[len(self._inputs) :], results, strict=True):
                output.store(result)
            return []

        repeat(emit, op("mul", _ROWS, tiles_per_row), tile, [])


def _width_for(size: int) -> int:
    """Choose the lanes: a short function needs several registers per value to hide latency."""
    registers = 8 if size < 2_000 else 4 if size < 4_000 else 2
    return registers * native.doubles_per_register()


def _locate(emit: Emitter, i: int, aval: Any, varying: bool, row: Value, lane: Value) -> Memory:
    """Find the part of array i that belongs to one tile."""
    table, dtype = Memory(emit, "%table", (), INDEX, None), element_type(aval)
    address, row_bytes = (table.read(constant(2 * i + j, INDEX)) for j in range(2))
    address = emit.op("add", address, emit.op("mul", row, row_bytes))
    if varying:
        address = emit.op("add", address, emit.op("mul", lane, dtype.itemsize))
    pointer = emit.compute(f"inttoptr {address} to ptr")
    return Memory(emit, pointer, aval.shape, dtype, _LANES if varying else None)


def _lay_out(x: Any, aval: Any, varying: bool, grid: tuple[int, int], padded: int) -> np.ndarray:
    """Check an input and move its lanes last. An output of a kernel is not copied."""
    x, rest = np.asarray(x), (grid[1] if varying else 1, *aval.shape)
    if x.dtype != aval.dtype or x.shape[1:] != rest or len(x) not in (1, grid[0]):
        raise ValueError(f"the kernel takes {aval.dtype}{(grid[0], *rest)}, not {x.dtype}{x.shape}")
    if varying and padded > grid[1]:
        x = x.take(range(padded), axis=1, mode="clip")
    return np.ascontiguousarray(x.transpose(0, *range(2, x.ndim), 1))


def _entries(arrays: list[np.ndarray]) -> list[int]:
    return [n for x in arrays for n in (x.ctypes.data, x.strides[0] if len(x) > 1 else 0)]
