"""Blocks on threads and local devices, with a progress bar and prompt Ctrl-C.

Kernels and XLA release the GIL. The calling thread only waits, so it is always free to take a
signal, even while a worker compiles.
"""

import collections
import contextlib
import functools
import itertools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax
import joblib
from tqdm import tqdm

from tts_jax._precision import float64_scope
from tts_jax.engine.blocks import Block, Job, block_shape
from tts_jax.engine.ledger import Ledger
from tts_jax.engine.legs import Leg, run_block
from tts_jax.engine.runs import study_devices
from tts_jax.fusion import STACK_BYTES

T = TypeVar("T")

# Without a bar: the wait for the first line of the log, and the longest between two.
LOG_SECONDS = 2.0, 300.0

_log = logging.getLogger("tts_jax")
# Progress tells the time of the metrics if it is over this.
NOTE_SECONDS = 60

_stack_size_lock = threading.Lock()


class Threads:
    """This process. It uses every local device, unless the caller has set a default one."""

    def __init__(self) -> None:
        self._devices = study_devices()

    def plan(self, job: Job) -> tuple[tuple[int, int], str]:
        """Return the shape of a job's blocks, and the back end that will run them."""
        return block_shape(job, self._count(job)), job.compiled.backend

    def run(self, ledger: Ledger, progress: bool | None) -> None:
        jobs = {id(block.job): block.job for block in ledger.blocks}.values()
        count, stop = max(map(self._count, jobs)), threading.Event()
        queue = collections.deque(ledger.blocks[count:])

        def work(block: Block) -> None:
            while not stop.is_set():
                position, keep_last = ledger.take_up(block), ledger.checkpoint is not None
                events = run_block(block, position, ledger.leg_seconds, keep_last, ledger.measured)
                for event in events:
                    if stop.is_set():
                        return
                    if isinstance(event, Leg):
                        ledger.hand_in(block, event)
                    else:
                        ledger.reached[block] = event
                try:
                    block = queue.popleft()
                except IndexError:
                    return

        tasks = [functools.partial(work, block) for block in ledger.blocks[:count]]
        try:
            with progress_bar(ledger, progress) as show:
                _on_threads(tasks, self._devices, show)
        finally:
            stop.set()

    def _count(self, job: Job) -> int:
        if job.accelerated:
            return len(self._devices)
        return max(joblib.cpu_count(), 1 if job.compiled.on_host else len(self._devices))


def on_a_thread(task: Callable[[], T]) -> T:
    """Call a function with the stack and the JAX settings that programs need."""
    return _on_threads([task], [jax.config.values["jax_default_device"]], lambda: None)[0]


def _on_threads(
    tasks: Sequence[Callable[[], T]], devices: Sequence[Any], meanwhile: Callable[[], object]
) -> list[T]:
    def call(task: Callable[[], T], device: Any) -> T:
        with float64_scope(), jax.default_device(device):  # both belong to one thread
            return task()

    pool = ThreadPoolExecutor(len(tasks), thread_name_prefix="tts_jax")
    try:
        with _large_stacks():
            futures = list(
                map(pool.submit, itertools.repeat(call), tasks, itertools.cycle(devices))
            )
        pending = set(futures)
        while pending:
            finished, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
            for future in finished:
                future.result()
            meanwhile()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def _large_stacks() -> Iterator[None]:
    with _stack_size_lock:
        usual = threading.stack_size(STACK_BYTES)
        try:
            yield
        finally:
            threading.stack_size(usual)


@contextlib.contextmanager
def progress_bar(ledger: Ledger, progress: bool | None) -> Iterator[Callable[[], object]]:
    """By default a bar appears in a terminal or a notebook, once a study has taken a second."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    total = sum(block.job.study.steps * block.size for block in ledger.blocks)
    with tqdm(
        total=total,
        initial=ledger.samples(),
        unit=" samples",
        unit_scale=True,
        disable=not (watched if progress is None else progress),
        delay=1 if progress is None else 0,
    ) as bar:
        if not bar.disable:

            def show() -> None:
                bar.set_postfix_str(_metrics_note(ledger), refresh=False)
                bar.update(ledger.samples() - bar.n)

            yield show
        else:
            yield (lambda: None) if progress is False else _progress_log(ledger, total)


def _metrics_note(ledger: Ledger) -> str:
    """Samples alone mislead where metrics are dear, as most records fall in the first steps."""
    if (seconds := ledger.metric_seconds()) < NOTE_SECONDS:
        return ""
    return f"metrics take about {seconds / 60:,.0f} core-min; see record= and metrics="


def _progress_log(ledger: Ledger, total: int) -> Callable[[], None]:
    """Log the share that is done, at level INFO, whenever the time so far has doubled."""
    first, began, due = ledger.samples(), time.monotonic(), LOG_SECONDS[0]
    if first:
        _log.info("resuming: the checkpoint holds %.1f%% of the study", 100 * first / total)

    def show() -> None:
        nonlocal due
        if (elapsed := time.monotonic() - began) >= due and (done := ledger.samples()) > first:
            left = tqdm.format_interval(elapsed * (total - done) / (done - first))
            note = (note := _metrics_note(ledger)) and f"; {note}"
            _log.info("%.1f%% done, about %s left%s", 100 * done / total, left, note)
            due = elapsed + min(elapsed, LOG_SECONDS[1])

    return show
