"""A group of settings, cut into blocks of runs.

A block is some settings × some seeds. Blocks are independent, so they may run anywhere.
"""

import math
from dataclasses import dataclass

import numpy as np

from tts_jax.engine.backends import choose, lanes_hold_settings
from tts_jax.engine.groups import Group
from tts_jax.engine.jaxprs import swept_bytes
from tts_jax.engine.programs import Programs
from tts_jax.engine.runs import Runnable
from tts_jax.engine.scan import cached_runs

# The metrics that a block holds until it ends: on a processor, and on an accelerator.
RECORD_BYTES = 2**25, 2**28
# The state of one block. A kernel keeps only its current lanes in cache; for XLA, see `scan`.
BLOCK_BYTES = 2**22
# XLA holds each intermediate array for the whole block too.
BLOCK_ENTRIES = 2**24
# A block on an accelerator has enough runs to fill the largest, and takes this share of its memory.
DEVICE_BLOCK_RUNS, DEVICE_BLOCK_SHARE = 2**18, 1 / 8

Size = tuple[int, int]  # settings, seeds


@dataclass(frozen=True)
class Study:
    """What all settings share."""

    steps: int
    seeds: np.ndarray
    record: np.ndarray
    dtype: str


@dataclass(frozen=True)
class Job(Runnable):
    """A group, ready to run."""

    study: Study

    @property
    def size(self) -> Size:
        return len(self.group.positions), len(self.study.seeds)

    @property
    def accelerated(self) -> bool:
        return self.compiled.device_bytes > 0


@dataclass(frozen=True, eq=False)
class Block:
    """Ranges of a job's settings and seeds, which start the block's `shape`.

    The blocks of a job compute one shape, so that XLA compiles once. A short one repeats runs.
    """

    job: Job
    settings: range
    seeds: range
    shape: Size

    @property
    def size(self) -> int:
        return len(self.settings) * len(self.seeds)

    @property
    def positions(self) -> np.ndarray:
        """The places of its settings in the flattened grid."""
        return self.job.group.positions[self.settings]


def prepare(study: Study, group: Group, programs: Programs, backend: str, whole: Size) -> Job:
    """Pick a back end. `whole` is the size of the job of which this may be a part."""
    along_settings = lanes_hold_settings(backend, group, programs, whole)
    compiled = choose(backend, group, programs, along_settings, math.prod(whole) * study.steps)
    return Job(group, programs, compiled, along_settings, study)


def cut(job: Job, shape: Size) -> list[Block]:
    settings, seeds = map(range, job.size)
    return [
        Block(job, settings[i : i + shape[0]], seeds[j : j + shape[1]], shape)
        for i in settings[:: shape[0]]
        for j in seeds[:: shape[1]]
    ]


def block_shape(job: Job, workers: int) -> Size:
    """Choose blocks that fit their budget and keep every worker busy."""
    rows, lanes = job.size[::-1] if job.along_settings else job.size
    tile = job.compiled.advance.width
    tiles = math.ceil(lanes / tile)
    recorded = 8 * len(job.study.record) * max(len(job.programs.metrics), 1)
    roomy = max(1, RECORD_BYTES[job.accelerated] // recorded // tile)
    budget = min(max(1, _most_runs(job) // tile), roomy)
    wanted = math.ceil(rows * tiles / budget / workers) * workers

    def shape(row_parts: int) -> tuple[int, int]:
        return math.ceil(rows / row_parts), math.ceil(tiles / math.ceil(wanted / row_parts))

    def duration(shape: tuple[int, int]) -> int:
        count = math.ceil(rows / shape[0]) * math.ceil(tiles / shape[1])
        return math.ceil(count / workers) * math.prod(shape)

    # Where shapes tie, the first is taken: the one with the most seeds of each setting.
    shapes = list(map(shape, range(1, min(rows, wanted) + 1)))[:: 1 if job.along_settings else -1]
    most = max(min(4 * budget, roomy), min(map(math.prod, shapes)))
    best_rows, best_tiles = min((s for s in shapes if math.prod(s) <= most), key=duration)
    best = best_rows, min(best_tiles * tile, lanes)
    return best[::-1] if job.along_settings else best


def _most_runs(job: Job) -> int:
    programs = job.programs.start, job.programs.advance, job.programs.measure
    advance = job.programs.advance.jaxpr
    largest = max(1, *(program.largest_array for program in programs))
    if memory := int(job.compiled.device_bytes * DEVICE_BLOCK_SHARE):
        # The carry and its successor, and a few intermediate arrays of up to 8 bytes an entry.
        held = 2 * sum(x.size * x.dtype.itemsize for x in advance.out_avals) + 4 * 8 * largest
        return min(DEVICE_BLOCK_RUNS, memory // held)
    runs = BLOCK_BYTES // swept_bytes(advance)
    if job.compiled.backend == "scan":
        runs = min(runs, cached_runs(job.programs.advance)[1])
    return min(runs, BLOCK_ENTRIES // largest)
