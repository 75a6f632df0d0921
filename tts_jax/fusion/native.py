"""LLVM text to machine code for the processor at hand."""

import ctypes
import functools
import itertools
from typing import Any

import llvmlite.binding as llvm

_libraries = itertools.count()


@functools.cache
def host() -> tuple[str, str]:
    """Return the name and the features of this processor."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def doubles_per_register() -> int:
    features = host()[1].split(",")
    return 8 if "+avx512f" in features else 4 if "+avx2" in features else 2


def compile_function(text: str, name: str, *argument_types: Any) -> Any:
    """Compile a module and return one of its functions. Calls release the GIL."""
    cpu, features = host()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")
    module = llvm.parse_assembly(text, llvm.create_context())
    optimise(module, machine)

    linker = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(module))
    library = linker.add_current_process().export_symbol(name).link(_jit(), f"k{next(_libraries)}")
    function: Any = ctypes.CFUNCTYPE(None, *argument_types)(library[name])
    function.library = library  # the code is unloaded when this is collected
    return function


def optimise(module: Any, machine: Any) -> None:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The code is already unrolled and vectorised.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)


@functools.cache
def _jit() -> Any:
    # JITLink keeps code and constants together. The default linker maps them separately, and
    # aborts the process if they land over 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)
