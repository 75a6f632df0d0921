"""Load PTX and launch it, through NVIDIA's cuda-core. That is an extra, so it is imported late."""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tts_jax.fusion.ptx import compile_ptx

# Small blocks spread a few thousand threads over many multiprocessors.
BLOCK_THREADS = 64


def is_nvidia(device: Any) -> bool:
    return "cuda" in device.client.platform_version


def import_error() -> str | None:
    """Say why cuda-core cannot be imported, if it cannot."""
    try:
        _library()
    except ImportError as error:
        return repr(error)
    return None


def _library() -> Any:
    return importlib.import_module("cuda.core")


class Queue:
    """A stream on one of JAX's GPUs."""

    def __init__(self, device: Any):
        self._gpu = _library().Device(device.local_hardware_id)
        self._gpu.set_current()  # the primary context, which holds JAX's arrays
        self._stream = self._gpu.create_stream()
        self.architecture = int(self._gpu.arch)

    def load(self, text: str, name: str) -> Any:
        """Compile a function of a module, for every GPU of this architecture."""
        code = _library().ObjectCode.from_ptx(compile_ptx(text, self.architecture).encode())
        return code.get_kernel(name)

    def run(self, function: Any, threads: int, arguments: Sequence[int]) -> None:
        """Run at least so many threads, and wait for them without holding the GIL."""
        cuda = _library()
        self._gpu.set_current()  # each CPU thread has its own, and XLA changes it
        config = cuda.LaunchConfig(grid=math.ceil(threads / BLOCK_THREADS), block=BLOCK_THREADS)
        cuda.launch(self._stream, config, function, *map(np.int64, arguments))
        self._stream.sync()
