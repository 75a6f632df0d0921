"""LLVM text to PTX, the assembly that NVIDIA's driver compiles for the GPU at hand."""

import functools
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from tts_jax.fusion.native import optimise

# Later GPUs run this architecture's PTX, and offer nothing more that a kernel could use.
NEWEST_ARCHITECTURE = 90


def compile_ptx(text: str, architecture: int) -> str:
    """Compile a module for a compute capability, such as 80 for 8.0."""
    machine = _target().create_target_machine(f"sm_{min(architecture, NEWEST_ARCHITECTURE)}", opt=2)
    context = llvm.create_context()
    module = llvm.parse_assembly(text, context)
    if "@__nv_" in text:
        library = llvm.parse_bitcode(_libdevice(), context)
        for part in (module, library):
            part.triple, part.data_layout = machine.triple, str(machine.target_data)
        own = {function.name for function in module.functions if not function.is_declaration}
        module.link_in(library)
        for function in module.functions:
            if not function.is_declaration and function.name not in own:
                function.linkage = "internal"  # so that it is dropped once nothing calls it
    optimise(module, machine)
    return machine.emit_assembly(module)


@functools.cache
def _target() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple("nvptx64-nvidia-cuda")


@functools.cache
def _libdevice() -> bytes:
    """Return CUDA's mathematical functions, which XLA uses too, so `jax[cuda]` installs them."""
    from cuda.pathfinder import find_bitcode_lib

    return Path(find_bitcode_lib("device")).read_bytes()
