"""One block, run in legs: stretches of steps after which it can be put down and taken up again."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tts_jax.engine.blocks import Block
from tts_jax.engine.options import log_steps
from tts_jax.engine.programs import EPOCH
from tts_jax.engine.runs import Ending, Runs

# Between chunks the host reports progress and honours Ctrl-C.
CHUNK_SECONDS = 0.2


class Position(NamedTuple):
    """Runs that have taken `step` steps, and have not been measured there yet.

    Nor have they had the check that ends a study, which a longer study would not make.
    """

    step: int
    carry: list[np.ndarray]


@dataclass
class Leg:
    """What a block did since its last leg. Arrays are led by its own (settings, seeds)."""

    metrics: dict[int, np.ndarray] = field(default_factory=dict)  # by step; metrics go last
    position: Position | None = None
    lost_at_start: np.ndarray | None = None
    ending: Ending | None = None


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
