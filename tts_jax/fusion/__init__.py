"""A jaxpr in, a native SIMD loop out: `Kernel(jaxpr, ...)` stands in for `jit(vmap(f))`.

The jaxpr describes one call of `f`. It is interpreted once, on NumPy object arrays whose
elements are LLVM values, and every rule writes its instructions as a side effect. Arrays are
thus unrolled into scalars, and each scalar becomes a vector with one lane per call.
A kernel may instead keep its long arrays in memory, and loop over each call's in turn.
`GpuKernel` unrolls at width 1: scalars stay scalars, and each call is a thread.

Read the files in this order:

    instructions   the table of LLVM instructions
    emitter        values, and the text of the function being written
    lanes          rows read and written at each lane's own address
    memory         arrays behind a pointer
    operands       arrays in any form, and the moves between forms
    in_place       which updates need no copy
    schedule       a jaxpr as one list of equations
    stages         their order
    factors        the order of their products
    motion         those that a loop computes early
    scope          its variables, and the memory that they hold
    interpreter    the walk over that list, and the table of rules
    cipher         the arithmetic of random keys
    rules/         one file per family of primitives
    signature      the arrays that a kernel takes and returns
    width          how many lanes it takes, and at what cost
    kernel         the loop over lanes, and the call from NumPy
    sinking        the order of its instructions
    native         LLVM text to machine code

For long arrays:

    formulas       arrays that are not computed yet
    nests          the plan of the loops that compute some
    vectors        the instructions of those loops
    looping        the queue of nests, and the loop over calls

For a GPU:

    gpu_kernel     one thread's function, and the call from JAX arrays
    ptx            LLVM text to NVIDIA's assembly
    launcher       the calls of the CUDA driver
"""

from tts_jax.fusion import cipher, launcher
from tts_jax.fusion import rules as _rules  # noqa: F401  (fills the table of rules)
from tts_jax.fusion.emitter import TooLargeError, UnsupportedError
from tts_jax.fusion.gpu_kernel import GpuKernel, LanesLast, default_device
from tts_jax.fusion.in_place import CALLS, origin
from tts_jax.fusion.kernel import MAX_INSTRUCTIONS, STACK_BYTES, Kernel, fastest_kernel
from tts_jax.fusion.width import MAX_WIDTH

__all__ = [
    "CALLS",
    "MAX_INSTRUCTIONS",
    "MAX_WIDTH",
    "STACK_BYTES",
    "GpuKernel",
    "Kernel",
    "LanesLast",
    "TooLargeError",
    "UnsupportedError",
    "cipher",
    "default_device",
    "fastest_kernel",
    "launcher",
    "origin",
]
