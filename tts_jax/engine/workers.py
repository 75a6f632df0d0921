"""Blocks on threads, with a progress bar and prompt Ctrl-C.

Kernels and XLA release the GIL. The calling thread only waits, so it is always free to take a
signal, even while a worker compiles.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax
from tqdm import tqdm

from tts_jax._precision import float64_scope
from tts_jax.engine.blocks import Block, run_block
from tts_jax.fusion import STACK_BYTES

_stack_size_lock = threading.Lock()


def run_blocks(blocks: Sequence[Block], workers: int, progress: bool | None) -> None:
    stop, done = threading.Event(), [0] * len(blocks)
    device = jax.config.values["jax_default_device"]  # like the scope, it belongs to one thread

    def work(i: int) -> None:
        with float64_scope(), jax.default_device(device):
            for samples in run_block(blocks[i]):
                done[i] += samples
                if stop.is_set():
                    return

    total = sum(block.job.study.steps * len(block.settings) * len(block.seeds) for block in blocks)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="tts_jax")
    try:
        with _bar(total, progress) as bar:
            with _large_stacks():
                pending = {pool.submit(work, i) for i in range(len(blocks))}
            while pending:
                finished, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                bar.update(sum(done) - bar.n)
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def _large_stacks() -> Iterator[None]:
    with _stack_size_lock:
        usual = threading.stack_size(STACK_BYTES)
        try:
            yield
        finally:
            threading.stack_size(usual)


def _bar(total: int, progress: bool | None) -> Any:
    """By default a bar appears in a terminal or a notebook, once a study has taken a second."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    shown = watched if progress is None else progress
    delay = 1 if progress is None else 0
    return tqdm(total=total, unit=" samples", unit_scale=True, disable=not shown, delay=delay)
