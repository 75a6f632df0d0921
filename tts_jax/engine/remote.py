"""Blocks on a `concurrent.futures.Executor`, a leg at a time.

A task holds all that it needs and changes nothing, so an executor may run it again elsewhere.
"""

import collections
import dataclasses
import math
import os
import uuid
import weakref
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any

import joblib

from tts_jax._precision import float64_scope
from tts_jax.engine import identity, parcels
from tts_jax.engine.blocks import Block, Job, Size, Study, block_shape, prepare
from tts_jax.engine.groups import Group
from tts_jax.engine.ledger import Ledger
from tts_jax.engine.legs import Leg, Position, run_block
from tts_jax.engine.programs import programs_for
from tts_jax.engine.workers import on_a_thread, progress_bar

# This bounds the work that a lost worker wastes, and what goes on after Ctrl-C.
LEG_SECONDS = 10
# An executor does not tell how many workers it has, or will have. So a job is cut into as many
# blocks as are worth sending, each with this many samples and runs: on a processor, on a GPU.
LEAST_SAMPLES, LEAST_RUNS, MAX_BLOCKS = 1e8, (16, 2**16), 4096
# What the blocks under way may hold in the calling process.
HELD_BYTES = 2**30

_THIS_IMPORT = uuid.uuid4()
# For workers in this process. Unpickling here would tie the user's classes to copies of globals.
_own_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()


def as_executor(executor: Any) -> Executor:
    if not isinstance(executor, Executor):
        if not hasattr(executor, "get_executor"):
            raise TypeError(
                f"executor is {executor!r:.60}; it must be a concurrent.futures.Executor, or a "
                "Client of dask.distributed"
            )
        return executor.get_executor(pure=False)
    return executor


@dataclasses.dataclass(frozen=True)
class Order:
    """What a worker needs to make a job of its own."""

    parcel: bytes
    arrays: list[Any]
    study: Study
    whole: Size
    metrics: tuple[str, ...] | None
    backend: str
    sender: tuple[uuid.UUID, int, int]  # its import of this module, its process and its group
    installation: str
    trace: str

    def job(self, settings: int) -> Job:
        origin, process, group_id = self.sender
        if origin == _THIS_IMPORT and process != os.getpid():
            raise ValueError(
                "executor forks its workers, and JAX hangs in a forked process; make it with "
                'mp_context=multiprocessing.get_context("spawn")'
            )
        if identity.installation() != self.installation:
            raise ValueError(
                "a worker of executor has another version of tts_jax, JAX, Equinox or optax than "
                "the caller, so their results may differ; install the same, and restart both"
            )
        with float64_scope():
            group = _own_groups[group_id] if origin == _THIS_IMPORT else parcels.unpack(self.parcel)
            positions = group.positions[:settings]
            group = dataclasses.replace(group, positions=positions, arrays=self.arrays)
            programs = programs_for(group, self.metrics, self.study.dtype)
        if identity.trace_digest(group, programs) != self.trace:
            raise ValueError(
                "your code computes something else on a worker of executor, which imports its own "
                "copy of your modules. Restart the workers after editing one, and keep values "
                "that change in the problem's fields, not in a module's globals"
            )
        return prepare(self.study, group, programs, self.backend, self.whole)


class Cluster:
    def __init__(self, executor: Executor, metrics: tuple[str, ...] | None, backend: str):
        self._executor, self._metrics, self._backend = executor, metrics, backend
        self._orders: dict[int, Order] = {}

    def plan(self, job: Job) -> tuple[Size, str]:
        """Ask a worker for the shape and the back end, which depend on its hardware."""
        _own_groups[id(job.group)] = group = job.group
        order = Order(
            parcels.pack(group),
            group.arrays,
            job.study,
            job.size,
            self._metrics,
            self._backend,
            (_THIS_IMPORT, os.getpid(), id(group)),
            identity.installation(),
            identity.trace_digest(group, job.programs),
        )
        future = self._executor.submit(_plan, order, joblib.cpu_count())
        try:
            shape, backend = future.result()
        finally:
            future.cancel()
        # Under "auto", each worker tries a GPU kernel for itself.
        settled = dataclasses.replace(order, backend="scan") if backend == "scan" else order
        self._orders[id(job)] = settled
        return shape, backend

    def run(self, ledger: Ledger, progress: bool | None) -> None:
        waiting, running = collections.deque(ledger.blocks), dict[Future[Leg], Block]()
        room = HELD_BYTES

        def send(block: Block, position: Position | None) -> None:
            order, (settings, seeds) = self._orders[id(block.job)], (block.settings, block.seeds)
            part = dataclasses.replace(
                order,
                arrays=[x[settings] if len(x) > 1 else x for x in order.arrays],
                study=dataclasses.replace(order.study, seeds=order.study.seeds[seeds]),
            )
            task = len(settings), block.shape, position
            keep_last = ledger.checkpoint is not None
            running[self._executor.submit(_leg, part, *task, LEG_SECONDS, keep_last)] = block

        def held(block: Block) -> int:
            programs, record = block.job.programs, block.job.study.record
            numbers = len(record) * len(programs.metrics) + programs.state_size
            order, rows = self._orders[id(block.job)], len(block.settings)
            sent = len(order.parcel) + sum(x[:rows].nbytes for x in order.arrays)
            return 8 * block.size * numbers + sent

        try:
            with progress_bar(ledger, progress) as show:
                while waiting or running:
                    while waiting and (room > 0 or len(running) < 2):
                        room -= held(block := waiting.popleft())
                        send(block, ledger.take_up(block))
                    for future in wait(running, 0.1, FIRST_COMPLETED).done:
                        block, leg = running.pop(future), future.result()
                        ledger.hand_in(block, leg)
                        if leg.ending:
                            room += held(block)
                        else:
                            send(block, leg.position)
                    show()
        finally:
            for future in running:
                future.cancel()


def _plan(order: Order, cores: int) -> tuple[Size, str]:
    job, runs = order.job(order.whole[0]), math.prod(order.whole)
    worth = min(runs * order.study.steps / LEAST_SAMPLES, runs / LEAST_RUNS[job.accelerated])
    workers = max(math.ceil(min(worth, MAX_BLOCKS)), 1 if job.accelerated else cores)
    return block_shape(job, workers), job.compiled.backend


def _leg(
    order: Order,
    settings: int,
    shape: Size,
    position: Position | None,
    seconds: float,
    keep_last: bool,
) -> Leg:
    job = order.job(settings)
    block = Block(job, range(settings), range(len(order.study.seeds)), shape)
    events = run_block(block, position, lambda: seconds, keep_last)
    return on_a_thread(lambda: next(event for event in events if isinstance(event, Leg)))
