"""One block, run in legs: stretches of steps after which it can be put down and taken up again."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tts_jax.engine.blocks import Block, Job
from tts_jax.engine.options import log_steps
from tts_jax.engine.programs import EPOCH

# Between chunks the host reports progress and honours Ctrl-C.
CHUNK_SECONDS = 0.2


class Position(NamedTuple):
    """Runs that have taken `step` steps, and have not been measured there yet.

    Nor have they had the check that ends a study, which a longer study would not make.
    """

    step: int
    carry: list[np.ndarray]


class Ending(NamedTuple):
    diverged: np.ndarray
    final: list[np.ndarray]  # the leaves of the iterates


@dataclass
class Leg:
    """What a block did since its last leg. Arrays are led by its own (settings, seeds)."""

    metrics: dict[int, np.ndarray] = field(default_factory=dict)  # by step; metrics go last
    position: Position | None = None
    lost_at_start: np.ndarray | None = None
    ending: Ending | None = None


class Runs:
    """A job's programs, bound to some of its settings and seeds and padded to a shape."""

    def __init__(self, job: Job, settings: Sequence[int], seeds: np.ndarray, shape: Sequence[int]):
        self._job, self._own = job, (len(settings), len(seeds))
        self._picks = [
            np.arange(n).clip(max=own - 1) for n, own in zip(shape, self._own, strict=True)
        ]
        self._grid = tuple(shape[::-1] if job.along_settings else shape)
        rows = np.asarray(settings)[self._picks[0]]
        self._numbers = [
            self._oriented((x[rows] if len(x) > 1 else x)[:, None]) for x in job.group.arrays
        ]
        self._seed = self._oriented(seeds[None, self._picks[1]])
        self._bound: dict[str, Any] = {}

    def start(self) -> Sequence[Any]:
        return self._program("start", self._seed)()

    def restore(self, carry: list[np.ndarray]) -> Sequence[Any]:
        return [self._oriented(x[np.ix_(*self._picks)]) for x in carry]

    def advance(self, carry: Sequence[Any], begin: int, end: int, check: bool) -> Sequence[Any]:
        span = np.array([[[begin, end, check]]], np.int64)
        return self._program("advance", self._seed)(*carry, span)

    def audit(self, carry: Sequence[Any]) -> Sequence[Any]:
        return [*carry[:-1], *self._program("audit")(*carry)]

    def measure(self, carry: Sequence[Any]) -> np.ndarray:
        table = np.empty((len(self._job.programs.metrics), *self._own))
        for row, values in zip(table, self._program("measure")(*carry), strict=True):
            row[:] = self.fetch(values)
        return np.moveaxis(table, 0, -1)

    def finish(self, carry: Sequence[Any]) -> Ending:
        return Ending(self.fetch(carry[-1]), list(map(self.fetch, self._program("finish")(*carry))))

    def fetch(self, x: Any) -> np.ndarray:
        """Copy an output to the host, without its padding. The next step may overwrite it."""
        return self._oriented(np.asarray(x))[: self._own[0], : self._own[1]].copy("K")

    def _oriented(self, x: np.ndarray) -> np.ndarray:
        return x.swapaxes(0, 1) if self._job.along_settings else x

    def _program(self, name: str, *extra: np.ndarray) -> Any:
        if name not in self._bound:
            constants = [x[None, None] for x in getattr(self._job.programs, name).constants]
            batched = getattr(self._job.compiled, name)
            self._bound[name] = batched.bind(self._grid, *constants, *self._numbers, *extra)
        return self._bound[name]


def run_block(
    block: Block,
    position: Position | None,
    seconds: Callable[[], float],
    keep_last: bool,
    measured: Callable[[Block, float], None] = lambda *_: None,
) -> Iterator[int | Leg]:
    """Yield the step reached after each chunk, and a leg after so many seconds and at the end.

    The last leg has a position only with `keep_last`. `measured` gets each record's seconds.
    """
    job, study = block.job, block.job.study
    runs = Runs(job, block.settings, study.seeds[block.seeds.start : block.seeds.stop], block.shape)
    k, carry = (position.step, runs.restore(position.carry)) if position else (0, runs.start())
    recorded, checks = set(study.record.tolist()), set(log_steps(study.steps).tolist())
    unchecked = job.programs.unchecked
    leg, leg_began, chunk = Leg(), math.inf, 1

    def put_down() -> Leg:
        leg.position = Position(k, list(map(runs.fetch, carry)))
        return leg

    for stop in sorted(step for step in checks | recorded if step >= k):
        while True:
            end = min(stop, k + chunk, (k // EPOCH + 1) * EPOCH)
            began = time.perf_counter()
            carry = runs.advance(carry, k, end, end in checks and end < study.steps)
            now = time.perf_counter()
            rate = (end - k) / max(now - began, 1e-6)
            chunk = max(1, min(4 * chunk, study.steps, int(rate * CHUNK_SECONDS)))
            moved, k, leg_began = end > k, end, min(leg_began, now)
            yield k
            if moved and k < study.steps and now - leg_began >= seconds():
                yield put_down()
                leg, leg_began = Leg(), time.perf_counter()
            if k == stop:
                break
        if k == study.steps:
            if keep_last:
                put_down()
            carry = runs.advance(carry, k, k, True)
        if unchecked and k in checks and not 0 < k < min(unchecked, study.steps):
            carry = runs.audit(carry)
        if k == 0 and position is None and (lost := runs.fetch(carry[-1])).any():
            leg.lost_at_start = lost
            yield put_down()
            leg = Leg()
        if k in recorded:
            began = time.perf_counter()
            leg.metrics[k] = runs.measure(carry)
            measured(block, time.perf_counter() - began)
    leg.ending = runs.finish(carry)
    yield leg
