"""Kernels compiled for an Arm processor, and run by an emulator on the caller's arrays."""

import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest

from tts_jax.fusion import kernel, native

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
needs_emulator = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="it needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
)

# The file holds the kernel's numbers, its table with offsets for addresses, and then its arrays.
DRIVER = """
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
void kernel(long *table, long rows, long lanes, long last);
int main(int count, char **arguments) {
    int file = open(arguments[1], O_RDWR);
    long *words = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (long i = 0; i < words[3]; i++) words[4 + 2 * i] += (long)words;
    kernel(words + 4, words[0], words[1], words[2]);
}
"""


def object_code(text):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    machine = target.create_target_machine(*native.host(), opt=2, reloc="pic", codemodel="small")
    module = llvm.parse_assembly(text, llvm.create_context())
    native.optimise(module, machine)
    return machine.emit_object(module)


def emulate(monkeypatch, folder):
    """Make every kernel that is compiled from now on run in the emulator, once for each `bind`."""
    lists, entries = [], kernel._entries

    def remember(arrays):
        lists.append(arrays)
        return entries(arrays)

    def compile_function(text, *_):
        program = folder / f"kernel{len(list(folder.iterdir()))}"
        program.with_suffix(".o").write_bytes(object_code(text))
        (driver := folder / "driver.c").write_text(DRIVER)
        command = [COMPILER, "-static", driver, program.with_suffix(".o"), "-lm", "-o", program]
        subprocess.run(command, check=True)
        return lambda *arguments: run(program, *arguments)

    def run(program, _, *numbers):
        used = lists[-2] + lists[-1]  # those that were bound, and those of this call
        rows = np.reshape(entries(used), (-1, 2))
        rows[:, 0] = np.cumsum([8 * (4 + rows.size)] + [x.nbytes for x in used[:-1]])
        file = folder / "arrays"
        file.write_bytes(
            b"".join(x.tobytes() for x in (np.array([*numbers, len(used)]), rows, *used))
        )
        subprocess.run([EMULATOR, program, file], check=True)
        # An array that is updated in place comes twice, and the kernel writes to the first.
        for x, offset in zip(used[::-1], rows[::-1, 0], strict=True):
            if x.flags.writeable:
                x.flat = np.fromfile(file, x.dtype, x.size, offset=offset)

    monkeypatch.setattr(kernel, "_entries", remember)
    monkeypatch.setattr(native, "compile_function", compile_function)
