"""A jaxpr compiled for an NVIDIA GPU: one thread for each call, on arrays that JAX holds.

JAX reserves most of a GPU's memory, so it allocates the outputs too. The kernel fills them
before anything else has seen them, and the two never work on an array at the same time.
"""

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from tts_jax.fusion.emitter import INDEX, Emitter, Value
from tts_jax.fusion.interpreter import element_type
from tts_jax.fusion.kernel import MAX_INSTRUCTIONS
from tts_jax.fusion.launcher import BLOCK_THREADS, Queue
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.signature import Signature, lanes_last, lanes_second

# The parameters are the address of each array, the bytes between its rows, and its lanes. With one
# number of lanes for all, LLVM would keep the inputs' offsets in registers for the outputs' sake.
_MODULE = """
define ptx_kernel void @kernel(i64 %rows, i64 %lanes{parameters}) nounwind {{
%block32 = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
%thread32 = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
%block = zext i32 %block32 to i64
%thread = zext i32 %thread32 to i64
{body}
ret void
}}
{helpers}
"""
_ROWS, _LANES, _BLOCK, _THREAD = (Value(x, INDEX) for x in ("%rows", "%lanes", "%block", "%thread"))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LanesLast:
    """An array over (rows, lanes, …) on a device, stored as (rows, …, lanes).

    The threads of a warp then find an entry of theirs side by side, and fetch it together.
    """

    stored: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        rows, *rest, lanes = self.stored.shape
        return rows, lanes, *rest

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def as_jax(self) -> jax.Array:
        return lanes_second(self.stored)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(lanes_second(np.asarray(self.stored)), dtype, copy=copy)


def default_device() -> Any:
    """Return the device on which JAX puts this thread's arrays."""
    chosen = jax.config.values["jax_default_device"]  # a device, a platform's name, or None
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


class GpuKernel:
    """`Kernel` for JAX's default device. It returns `LanesLast` arrays, and takes any kind."""

    width = 1

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        varying: Sequence[bool],
        limit: int = MAX_INSTRUCTIONS,
        donated: Collection[int] = (),
        alike: Collection[int] = (),
    ):
        self._signature, emit = Signature(jaxpr, varying, donated, alike), Emitter(limit, gpu=True)
        _emit_thread(emit, self._signature)
        arrays = range(len(jaxpr.in_avals) + len(jaxpr.out_avals))
        parameters = "".join(f", i64 %address{i}, i64 %stride{i}, i64 %lanes{i}" for i in arrays)
        self.text = emit.text(_MODULE, self.width, parameters=parameters)
        self._functions: dict[int, Any] = {}  # by architecture
        self._compiling = threading.Lock()

    def bind(self, grid: tuple[int, int], *fixed: Any) -> Callable[..., list[LanesLast]]:
        """Move the leading inputs to the device once, and return a function of the others."""
        signature, (rows, lanes), device = self._signature, grid, default_device()
        queue = Queue(device)
        with self._compiling:
            if queue.architecture not in self._functions:
                self._functions[queue.architecture] = queue.load(self.text, "kernel")
        function = self._functions[queue.architecture]

        def lay_out(i: int, x: Any) -> jax.Array:
            signature.check(i, x, grid)
            x = x.stored if isinstance(x, LanesLast) else lanes_last(x)
            if i in signature.in_place.values() and len(x) < rows:
                x = x.repeat(rows, 0)
            return jax.device_put(x, device)

        assert all(i >= len(fixed) for i in signature.in_place.values())
        bound = [lay_out(i, x) for i, x in enumerate(fixed)]
        free = range(len(fixed), len(signature.inputs))
        shapes = tuple(((rows, *aval.shape, lanes), aval.dtype) for aval in signature.outputs)

        def call(*others: Any) -> list[LanesLast]:
            inputs = bound + [lay_out(i, x) for i, x in zip(free, others, strict=True)]
            with jax.default_device(device):
                outputs = _outputs(shapes, {o: inputs[i] for o, i in signature.in_place.items()})
            for output, i in signature.in_place.items():
                inputs[i] = outputs[output]
            arrays = jax.block_until_ready(inputs + outputs)
            queue.run(
                function, rows * lanes, [rows, lanes, *(n for x in arrays for n in _place(x))]
            )
            return [LanesLast(x) for x in outputs]

        return call


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _outputs(shapes: Any, updated: dict[int, jax.Array]) -> list[jax.Array]:
    """Allocate outputs. Donating an array gets us its memory, without JAX's copy on the host."""
    return [
        updated[i].reshape(shape) if i in updated else jnp.zeros(shape, dtype)
        for i, (shape, dtype) in enumerate(shapes)
    ]


def _place(x: jax.Array) -> tuple[int, int, int]:
    address = x.unsafe_buffer_pointer() if x.size else 0
    return address, x.nbytes // len(x) if len(x) > 1 else 0, x.shape[-1]


def _emit_thread(emit: Emitter, signature: Signature) -> None:
    op, work, done = emit.op, emit.new_name(), emit.new_name()
    number = op("add", op("mul", _BLOCK, BLOCK_THREADS), _THREAD)
    emit.branch_if_any(op("lt", number, op("mul", _ROWS, _LANES)), work, done)
    emit.start_block(work)
    row, lane = op("quotient", number, _LANES), op("remainder", number, _LANES)

    def locate(i: int, aval: Any, varying: bool) -> Memory:
        address, stride, lanes = (Value(f"%{x}{i}", INDEX) for x in ("address", "stride", "lanes"))
        address, dtype = op("add", address, op("mul", row, stride)), element_type(aval)
        if varying:
            address = op("add", address, op("mul", lane, dtype.itemsize))
        # Told that it is global memory, LLVM reads what never changes through the faster cache.
        pointer = emit.compute(f"inttoptr {address} to ptr addrspace(1)")
        pointer = emit.compute(f"addrspacecast ptr addrspace(1) {pointer} to ptr")
        return Memory(emit, pointer, aval.shape, dtype, lanes if varying else None)

    signature.emit_call(emit, locate)
    emit.jump(done)
    emit.start_block(done)
