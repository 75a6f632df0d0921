"""A group of settings cut into blocks of runs, and one block run from start to end.

A block is some settings × some seeds. Blocks are independent, so they may run anywhere.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tts_jax.engine.backends import Compiled
from tts_jax.engine.groups import Group
from tts_jax.engine.options import log_steps
from tts_jax.engine.programs import EPOCH, Programs
from tts_jax.fusion import MAX_WIDTH

# Between chunks the host reports progress and honours Ctrl-C.
CHUNK_SECONDS = 0.2
# The state of one block. A kernel keeps only its current lanes in cache, XLA the whole block.
BLOCK_BYTES = {"fused": 2**22, "scan": 2**18}


@dataclass(frozen=True)
class Job:
    """A group, ready to run, and the arrays over (setting, seed, …) that its blocks fill."""

    group: Group
    programs: Programs
    compiled: Compiled
    along_settings: bool
    seeds: np.ndarray
    steps: int
    record: np.ndarray
    metrics: list[np.ndarray]
    diverged: np.ndarray
    final: dict[int, np.ndarray]  # by position in the carry; over the group's own settings


@dataclass(frozen=True)
class Block:
    """Ranges of a job's settings and seeds, which start the block's `shape`.

    All blocks of a job compute one shape, so that XLA compiles once. A short one repeats runs.
    """

    job: Job
    settings: range
    seeds: range
    shape: tuple[int, int]


def lanes_hold_settings(settings: int, seeds: int) -> bool:
    """Lanes hold seeds, unless they are so few that most lanes would idle."""

    def slots(rows: int, lanes: int) -> int:
        return rows * math.ceil(lanes / MAX_WIDTH)

    return 1.5 * slots(seeds, settings) < slots(settings, seeds)


def cut(job: Job, workers: int) -> list[Block]:
    """Cut a job into equal blocks, about a multiple of `workers` in number."""
    sizes = len(job.group.positions), len(job.seeds)
    rows, lanes = sizes[::-1] if job.along_settings else sizes
    block_bytes = BLOCK_BYTES[job.compiled.backend]
    wanted = math.ceil(rows * lanes * state_bytes(job.programs) / block_bytes / workers) * workers
    unit = MAX_WIDTH if job.compiled.backend == "fused" else 1

    def shape(row_parts: int) -> tuple[int, int]:
        width = math.ceil(lanes / math.ceil(wanted / row_parts) / unit) * unit
        return math.ceil(rows / row_parts), min(width, lanes)

    def makespan(shape: tuple[int, int]) -> int:
        count = math.ceil(rows / shape[0]) * math.ceil(lanes / shape[1])
        return math.ceil(count / workers) * shape[0] * math.ceil(shape[1] / unit)

    fitting = [s for s in map(shape, range(min(rows, wanted), 0, -1))]
    limit = 2 * math.prod(fitting[0])
    best = min((s for s in fitting if math.prod(s) <= limit), key=makespan)
    height, width = best[::-1] if job.along_settings else best
    return [
        Block(job, range(sizes[0])[i : i + height], range(sizes[1])[j : j + width], (height, width))
        for i in range(0, sizes[0], height)
        for j in range(0, sizes[1], width)
    ]


def state_bytes(programs: Programs) -> int:
    return sum(x.size * x.dtype.itemsize for x in programs.start.jaxpr.out_avals)


def run_block(block: Block) -> Iterator[int]:
    """Run a block and write its results. After each chunk, yield the samples that it took."""
    job, (height, width) = block.job, block.shape
    settings = np.minimum(block.settings.start + np.arange(height), block.settings[-1])
    seeds = job.seeds[np.minimum(block.seeds.start + np.arange(width), block.seeds[-1])]
    own_seeds = slice(block.seeds.start, block.seeds.stop)
    positions = job.group.positions[block.settings]

    def oriented(x: np.ndarray) -> np.ndarray:
        return x.swapaxes(0, 1) if job.along_settings else x

    def own(x: Any) -> np.ndarray:
        return oriented(np.asarray(x))[: len(block.settings), : len(block.seeds)]

    def bind(name: str, *extra: np.ndarray) -> Any:
        constants = [x[None, None] for x in getattr(job.programs, name).constants]
        return getattr(job.compiled, name).bind(grid, *constants, *numbers, *extra)

    grid = (width, height) if job.along_settings else (height, width)
    numbers = [oriented((x[settings] if len(x) > 1 else x)[:, None]) for x in job.group.arrays]
    seed = oriented(seeds[None])
    carry, advance, measure = bind("start", seed)(), bind("advance", seed), bind("measure")

    columns = {step: i for i, step in enumerate(job.record.tolist())}
    checks = set(log_steps()[log_steps() <= job.steps].tolist())
    k, chunk = 0, 1
    for stop in sorted({*checks, *columns, job.steps}):
        while True:
            end = min(stop, k + chunk, (k // EPOCH + 1) * EPOCH)
            began = time.perf_counter()
            carry = advance(*carry, np.array([[[k, end, end in checks]]], np.int64))
            rate = (end - k) / max(time.perf_counter() - began, 1e-6)
            chunk = max(1, min(4 * chunk, job.steps, int(rate * CHUNK_SECONDS)))
            yield (end - k) * len(block.settings) * len(block.seeds)
            if (k := end) == stop:
                break
        if stop in columns:
            for table, values in zip(job.metrics, measure(*carry), strict=True):
                table[positions, own_seeds, columns[stop]] = own(values)

    job.diverged[positions, own_seeds] = own(carry[-1])
    for i, table in job.final.items():
        table[block.settings.start : block.settings.stop, own_seeds] = own(carry[i])
