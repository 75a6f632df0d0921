"""A jaxpr compiled for the CPU: the loop over tiles of lanes, and the call from NumPy."""

import ctypes
import math
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr

from tts_jax._aligned import aligned_copy, whole_lines
from tts_jax.fusion import native
from tts_jax.fusion.emitter import INDEX, WIDTH, Emitter, TooLargeError, Value, constant
from tts_jax.fusion.interpreter import element_type
from tts_jax.fusion.looping import LoopingEmitter
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.operands import Operand
from tts_jax.fusion.rules.control import repeat
from tts_jax.fusion.signature import Signature, lanes_last, lanes_second
from tts_jax.fusion.sinking import sunk
from tts_jax.fusion.width import choose_width, tile_cost

# A kernel that loops over long arrays still unrolls those of so many entries.
LONGEST_UNROLLED = 8
# With fewer instructions when unrolled, a function has nothing to gain from loops.
SHORT_FUNCTION = 2400
# With more, it takes three seconds to compile and outgrows the first cache, so loops lose little.
LONG_FUNCTION = 36_000
# Compile time grows faster than the function does: at this size it is over half a minute.
MAX_INSTRUCTIONS = 200_000
# The largest table that is copied to align its rows. A larger one waits on memory anyway.
ALIGNED_BYTES = 2**23
# What the calling thread must have. An instruction adds two slots at most, of up to 16 doubles.
STACK_BYTES = 64 * 2**20

# Entries 2i and 2i + 1 of %table are the address of array i and the bytes between its rows. The
# arrays are the inputs, the outputs, and a place for the aligned copy of some inputs.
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

    `Signature` describes its arrays. Construction writes the LLVM text or raises
    `UnsupportedError`; the first `bind` compiles it.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        varying: Sequence[bool],
        limit: int = MAX_INSTRUCTIONS,
        width: int | None = None,
        donated: Collection[int] = (),
        alike: Collection[int] = (),
        longest_unrolled: int | None = None,
        seldom: bool = False,
    ):
        emit = (
            Emitter(limit) if longest_unrolled is None else LoopingEmitter(limit, longest_unrolled)
        )
        self._signature = signature = Signature(jaxpr, varying, donated, alike)
        outputs = range(len(varying), len(varying) + len(signature.outputs))
        avals = signature.inputs + signature.outputs
        self._by_run = set(signature.in_place.values())  # each run's part of these is contiguous
        self._by_run |= {
            i
            for i, aval in enumerate(avals)
            if emit.is_long(aval.shape) and (i in outputs or varying[i])
        }
        self._aligned = _emit_tiles(emit, signature, self._by_run)
        # Idle lanes repeat the last, and share what it updates in place, but for a nest: that
        # takes the lanes in turn, and would update it twice.
        self._pads = isinstance(emit, LoopingEmitter) and emit.reworks_arguments()
        own = self._by_run.difference(outputs, () if self._pads else signature.in_place.values())
        padded = sum(avals[i].size * avals[i].dtype.itemsize for i in own)
        self.width = width or choose_width(emit, padded, seldom)
        if emit.long_bytes @ (1, self.width) > STACK_BYTES // 2:
            raise TooLargeError(f"arrays of over {STACK_BYTES // 2**21} MB in all")
        self.size = len(emit.lines)
        self.matrix_bytes = emit.matrix_bytes if isinstance(emit, LoopingEmitter) else 0
        self.cost = tile_cost(emit, self.width)
        self._text = emit.text(_MODULE, self.width)
        self._function: Any = None
        self._compiling = threading.Lock()

    def bind(self, grid: tuple[int, int], *fixed: Any) -> Callable[..., list[np.ndarray]]:
        """Lay out the leading inputs once, and return a function of the others."""
        with self._compiling:
            if self._function is None:
                types = ctypes.c_void_p, *[ctypes.c_int64] * 3
                self._function = native.compile_function(sunk(self._text), "kernel", *types)
        signature, (rows, lanes) = self._signature, grid
        padded = math.ceil(lanes / self.width) * self.width

        def lay_out(i: int, x: Any) -> np.ndarray:
            signature.check(i, x := np.asarray(x), grid)
            updated = i in signature.in_place.values()
            if signature.varying[i] and padded > lanes and (self._pads or not updated):
                x = x.take(range(padded), axis=1, mode="clip")
            if updated:
                return np.require(x if len(x) == rows else x.repeat(rows, 0), None, ["C", "A", "W"])
            # Lanes go last. An output of a kernel has them there already, and is not copied.
            return np.ascontiguousarray(x if i in self._by_run else lanes_last(x))

        def align(i: int, x: Any) -> np.ndarray:
            length = self._aligned[i]
            return aligned_copy(np.asarray(x), x.dtype, length) if length else np.empty(0)

        assert all(i >= len(fixed) for i in signature.in_place.values())
        bound = [lay_out(i, x) for i, x in enumerate(fixed)]
        tables = {i: align(i, fixed[i]) for i in self._aligned if i < len(fixed)}
        bound_entries, free = _entries(bound), range(len(fixed), len(signature.inputs))

        def call(*others: Any, keep_alive: object = bound) -> list[np.ndarray]:
            inputs = [lay_out(i, x) for i, x in zip(free, others, strict=True)]
            outputs, results = [], []
            for i, aval in enumerate(signature.outputs):
                if i in signature.in_place:
                    outputs.append(result := inputs[signature.in_place[i] - len(fixed)])
                elif len(signature.inputs) + i in self._by_run:
                    outputs.append(result := np.empty((rows, padded, *aval.shape), aval.dtype))
                else:
                    outputs.append(np.empty((rows, *aval.shape, padded), aval.dtype))
                    result = lanes_second(outputs[-1])
                results.append(result[:, :lanes])
            copies = [
                tables[i] if i in tables else align(i, others[i - len(fixed)])
                for i in self._aligned
            ]
            table = np.array(bound_entries + _entries(inputs + outputs + copies), np.int64)
            self._function(table.ctypes.data, rows, padded, (padded if self._pads else lanes) - 1)
            return results

        return call


def fastest_kernel(
    jaxpr: ClosedJaxpr, varying: Sequence[bool], limit: int, **options: Any
) -> Kernel:
    """Unroll every array or loop over the long ones, whichever a count of instructions favours."""
    kernels: list[Kernel] = []
    for longest in (None, LONGEST_UNROLLED):
        try:
            # With one register for each value, twice the instructions compile in the same time.
            room = max(limit, min(2 * limit, LONG_FUNCTION))
            kernel = Kernel(jaxpr, varying, room, longest_unrolled=longest, **options)
            if kernel.size > limit and kernel.width > native.doubles_per_register():
                raise TooLargeError(f"arrays too large to unroll in {limit:,} instructions")
        except TooLargeError:
            if longest and not kernels:
                raise
            continue
        if kernel.size < SHORT_FUNCTION and not kernels:
            return kernel
        kernels.append(kernel)
    return min(kernels, key=lambda kernel: kernel.cost / kernel.width)


def _emit_tiles(emit: Emitter, signature: Signature, by_run: Collection[int]) -> dict[int, int]:
    """Return the inputs that have an aligned copy, with the length of its rows, or 0 if unread."""
    op, width = emit.op, Value(WIDTH, INDEX)
    copies: dict[int, Memory] = {}
    tiles_per_row = op("quotient", _LANES, width)

    def tile(number: Value, _: list[Operand]) -> list[Operand]:
        copies.clear()  # a body may be emitted again
        row = op("quotient", number, tiles_per_row)
        lane = op("mul", op("remainder", number, tiles_per_row), width)

        def locate(i: int, aval: Any, varying: bool) -> Memory:
            if i in by_run:
                return _locate_rows(emit, i, aval, row, lane)
            memory = _locate(emit, i, aval, varying, row, lane)
            if not varying and (longer := _with_whole_lines(emit, aval)):
                place = len(signature.inputs) + len(signature.outputs) + len(copies)
                copies[i] = replace(_locate(emit, place, longer, False, row, lane), invariant=True)
            return replace(memory, aligned=copies.get(i))

        signature.emit_call(emit, locate)
        return []

    repeat(emit, op("mul", _ROWS, tiles_per_row), tile, [])
    return {i: x.shape[-1] * emit.is_used(x.pointer) for i, x in copies.items()}


def _with_whole_lines(emit: Emitter, aval: Any) -> Any:
    """Return the shape of a table with its long rows aligned, if they are not and that pays."""
    if aval.ndim < 2 or not emit.is_long(aval.shape[-1:]):
        return None
    shape = (*aval.shape[:-1], whole_lines(aval.shape[-1], aval.dtype))
    pays = shape != aval.shape and math.prod(shape) * aval.dtype.itemsize <= ALIGNED_BYTES
    return aval.update(shape=shape) if pays else None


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
    """Find an array in which each lane's part is contiguous.

    Lanes past the last one repeat that one, and share its memory.
    """
    lanes = emit.op("min", emit.op("add", emit.lane_numbers(), lane), _LAST_LANE)
    starts = emit.op("mul", lanes, math.prod(aval.shape))
    return replace(_locate(emit, i, aval, False, row, lane), starts=starts)


def _entries(arrays: list[np.ndarray]) -> list[int]:
    return [n for x in arrays for n in (x.ctypes.data, x.strides[0] if len(x) > 1 else 0)]
