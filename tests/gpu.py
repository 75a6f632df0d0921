"""A stand-in for an NVIDIA GPU and for cuda-core, on JAX's CPU devices.

It runs a kernel's own LLVM text on the CPU, one thread after another, on JAX's real buffers.
Where ptxas is installed, loading a kernel also assembles its PTX for sm_80 and sm_90.
"""

import contextlib
import ctypes
import functools
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest

import tts_jax as tts
from tts_jax.engine import backends
from tts_jax.fusion import default_device, launcher, native
from tts_jax.fusion.launcher import Queue
from tts_jax.fusion.ptx import compile_ptx

ARCHITECTURES = 80, 90
MEMORY = 80 * 2**30


@functools.cache
def ptxas():
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:
        return None
    return find_nvidia_binary_utility("ptxas")


needs_ptxas = pytest.mark.skipif(not ptxas(), reason="ptxas is not installed")


def assemble(text, architecture):
    """Return a module's PTX, and ptxas's report on it."""
    ptx = compile_ptx(text, architecture)
    assert f".target sm_{architecture}" in ptx
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas(), "-v", f"-arch=sm_{architecture}", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return ptx, done.stderr


def _for_the_cpu(text):
    """Return `thread(block, thread, arguments)`, with the C library in place of libdevice."""
    head, *body = text.strip().replace("@__nv_", "@").splitlines()
    names = re.findall(r"i64 (%\w+)", head)
    lines = ["define void @kernel(i32 %block32, i32 %thread32, ptr %arguments) {"]
    for i, name in enumerate(names):
        lines.append(f"{name}.at = getelementptr i64, ptr %arguments, i64 {i}")
        lines.append(f"{name} = load i64, ptr {name}.at")
    lines += [line for line in body if "@llvm.nvvm.read.ptx.sreg" not in line]
    types = ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p
    return native.compile_function("\n".join(lines), "kernel", *types), len(names)


class Cuda:
    """The part of `cuda.core` that the launcher calls, with the driver's rules on contexts."""

    LaunchConfig = SimpleNamespace

    def __init__(self, architectures):
        self.launches = []  # (device, arguments)
        self.ObjectCode = SimpleNamespace(from_ptx=self._load)
        self._architectures, self._current = architectures, threading.local()

    def Device(self, number):
        def create_stream():
            assert self._current.device == number
            queued = []
            return SimpleNamespace(device=number, queued=queued, sync=lambda: queued.pop()())

        set_current = functools.partial(setattr, self._current, "device", number)
        return SimpleNamespace(arch="90", set_current=set_current, create_stream=create_stream)

    def launch(self, stream, config, kernel, *arguments):
        """Nothing runs until the stream is waited for."""
        thread, count = kernel
        assert self._current.device == stream.device
        assert [type(x) for x in arguments] == [np.int64] * count
        self.launches.append((stream.device, values := np.array(arguments)))

        def run():
            address = values.ctypes.data
            for block, number in np.ndindex(config.grid, config.block):
                thread(config.grid - 1 - block, number, address)

        stream.queued.append(run)

    def _load(self, code):
        text = code.decode()
        for architecture in self._architectures if ptxas() else ():
            assemble(text, architecture)
        return SimpleNamespace(get_kernel={"kernel": _for_the_cpu(text)}.__getitem__)


def on_the_cpu():
    if default_device().platform == "cpu":
        return contextlib.nullcontext()  # with no default device, studies use them all
    return jax.default_device(jax.devices("cpu")[0])


@contextlib.contextmanager
def stand_in(architectures=ARCHITECTURES):
    """Make JAX's CPU devices pass for NVIDIA GPUs."""
    with pytest.MonkeyPatch.context() as patch, on_the_cpu():
        patch.setitem(sys.modules, "cuda.core", cuda := Cuda(architectures))
        patch.setattr(launcher, "is_nvidia", lambda device: True)
        patch.setattr(launcher, "compile_ptx", lambda text, architecture: text)
        patch.setattr(backends, "accelerator_bytes", lambda device: MEMORY)
        yield cuda


def any_gpu(architectures=ARCHITECTURES):
    """Use JAX's default device if it is an NVIDIA GPU, or else the stand-in."""
    real = launcher.is_nvidia(default_device())
    return contextlib.nullcontext() if real else stand_in(architectures)


def run_on_gpu(algorithm, **options):
    """Return `tts.run`'s result from the GPU kernels."""
    with any_gpu(), mock.patch.object(Queue, "run", autospec=True, side_effect=Queue.run) as run:
        result = tts.run(algorithm, backend="fused", **options)
    assert run.called
    return result


def threads(kernel, *arrays):
    """Call a GPU kernel with one lane for each row of the arrays."""
    outputs = kernel.bind((1, len(arrays[0])))(*(x[None] for x in arrays))
    return [np.asarray(x)[0] for x in outputs]
