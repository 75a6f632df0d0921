"""A group of settings cut into blocks of runs, and one block run from start to end.

A block is some settings × some seeds. Blocks are independent, so they may run anywhere.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tts_jax.engine.backends import Compiled, choose
from tts_jax.engine.groups import Group
from tts_jax.engine.options import log_steps
from tts_jax.engine.programs import EPOCH, Programs
from tts_jax.fusion import MAX_WIDTH, origin

# Between chunks the host reports progress and honours Ctrl-C.
CHUNK_SECONDS = 0.2
# The state of one block. A kernel keeps only its current lanes in cache, XLA the whole block.
BLOCK_BYTES = {"fused": 2**22, "scan": 2**18}
# XLA holds each intermediate array for the whole block too.
BLOCK_ENTRIES = 2**24


@dataclass(frozen=True)
class Study:
    """What all settings share, and the arrays over (setting, seed, …) that their blocks fill."""

    steps: int
    seeds: np.ndarray
    record: np.ndarray
    metrics: dict[str, np.ndarray]
    diverged: np.ndarray
    lost_at_start: np.ndarray


@dataclass(frozen=True)
class Job:
    """A group, ready to run."""

    study: Study
    group: Group
    programs: Programs
    compiled: Compiled
    along_settings: bool
    final: list[np.ndarray]  # the leaves of the iterates, over the group's own settings

    def iterates(self) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.programs.finish.outputs), self.final)


@dataclass(frozen=True)
class Block:
    """Ranges of a job's settings and seeds, which start the block's `shape`.

    All blocks of a job compute one shape, so that XLA compiles once. A short one repeats runs.
    """

    job: Job
    settings: range
    seeds: range
    shape: tuple[int, int]


def prepare(study: Study, group: Group, programs: Programs, backend: str) -> Job:
    settings, seeds = len(group.positions), len(study.seeds)

    def tiles(rows: int, lanes: int) -> int:
        return rows * math.ceil(lanes / MAX_WIDTH)

    # Lanes hold seeds, unless these are so few that most lanes would idle.
    along_settings = 2 * tiles(seeds, settings) < tiles(settings, seeds)
    compiled = choose(backend, group, programs, along_settings, settings * seeds * study.steps)
    final = [
        np.empty((settings, seeds, *x.shape), x.dtype) for x in programs.finish.jaxpr.out_avals
    ]
    return Job(study, group, programs, compiled, along_settings, final)


def cut(job: Job, workers: int) -> list[Block]:
    """Cut a job into blocks of one shape, which fit their budget and keep every worker busy."""
    sizes = len(job.group.positions), len(job.study.seeds)
    rows, lanes = sizes[::-1] if job.along_settings else sizes
    tile = job.compiled.advance.width
    tiles = math.ceil(lanes / tile)
    budget = max(1, _most_runs(job) // tile)
    wanted = math.ceil(rows * tiles / budget / workers) * workers

    def shape(row_parts: int) -> tuple[int, int]:
        return math.ceil(rows / row_parts), math.ceil(tiles / math.ceil(wanted / row_parts))

    def duration(shape: tuple[int, int]) -> int:
        count = math.ceil(rows / shape[0]) * math.ceil(tiles / shape[1])
        return math.ceil(count / workers) * math.prod(shape)

    shapes = map(shape, range(min(rows, wanted), 0, -1))
    best_rows, best_tiles = min((s for s in shapes if math.prod(s) <= 4 * budget), key=duration)
    best = best_rows, min(best_tiles * tile, lanes)
    height, width = best[::-1] if job.along_settings else best
    return [
        Block(job, range(sizes[0])[i : i + height], range(sizes[1])[j : j + width], (height, width))
        for i in range(0, sizes[0], height)
        for j in range(0, sizes[1], width)
    ]


def _most_runs(job: Job) -> int:
    programs = job.programs.start, job.programs.advance, job.programs.measure
    advance = job.programs.advance.jaxpr
    # An array that is updated in place need not fit in the cache.
    swept = [x for i, x in enumerate(advance.out_avals) if origin(advance, i) is None]
    state = sum(x.size * x.dtype.itemsize for x in swept)
    largest = max(program.largest_array for program in programs)
    return min(BLOCK_BYTES[job.compiled.backend] // state, BLOCK_ENTRIES // max(largest, 1))


def run_block(block: Block) -> Iterator[int]:
    """Run a block and write its results. After each chunk, yield the samples that it took."""
    job, study, (height, width) = block.job, block.job.study, block.shape
    settings = np.minimum(block.settings.start + np.arange(height), block.settings[-1])
    seeds = study.seeds[np.minimum(block.seeds.start + np.arange(width), block.seeds[-1])]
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

    columns = {step: i for i, step in enumerate(study.record.tolist())}
    checks = set(log_steps(study.steps).tolist())
    audits = {step for step in checks if not 0 < step < min(job.programs.unchecked, study.steps)}
    audit = bind("audit") if job.programs.unchecked else None
    k, chunk = 0, 1
    for stop in sorted({*checks, *columns}):
        while True:
            end = min(stop, k + chunk, (k // EPOCH + 1) * EPOCH)
            began = time.perf_counter()
            carry = advance(*carry, _span(k, end, checks))
            rate = (end - k) / max(time.perf_counter() - began, 1e-6)
            chunk = max(1, min(4 * chunk, study.steps, int(rate * CHUNK_SECONDS)))
            yield (end - k) * len(block.settings) * len(block.seeds)
            if (k := end) == stop:
                break
        if audit and stop in audits:
            carry = [*carry[:-1], *audit(*carry)]
        if stop == 0:
            study.lost_at_start[positions, own_seeds] = own(carry[-1])
            _check_start(study.lost_at_start, positions)
        if stop in columns:
            for name, values in zip(job.programs.metrics, measure(*carry), strict=True):
                study.metrics[name][positions, own_seeds, columns[stop]] = own(values)

    study.diverged[positions, own_seeds] = own(carry[-1])
    for table, values in zip(job.final, bind("finish")(*carry), strict=True):
        table[block.settings.start : block.settings.stop, own_seeds] = own(values)


def _check_start(lost: np.ndarray, positions: np.ndarray) -> None:
    for position in positions[lost[positions, 0]]:
        if lost[position].all():
            where = f" of setting number {position}" * (len(lost) > 1)
            raise ValueError(
                f"every run{where} is lost before its first step: init returns a state that is not "
                "finite, or that fails in_domain. In place of -inf use a number such as -1e30"
            )


def _span(begin: int, end: int, checks: set[int]) -> np.ndarray:
    return np.array([[[begin, end, end in checks]]], np.int64)
