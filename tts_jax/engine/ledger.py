"""Where legs are handed in: they go to the checkpoint, and finished blocks to the tables."""

import math
import threading
import time

import numpy as np

from tts_jax.engine.blocks import Block
from tts_jax.engine.checkpoint import Checkpoint
from tts_jax.engine.legs import Leg, Position
from tts_jax.engine.tables import Tables

# A leg lasts this long, or this many times what saving the last one took.
LEAST_SECONDS, LEGS_PER_SAVE = 0.5, 100
# A block's first record may include this much compilation.
COMPILE_SECONDS = 10


class Ledger:
    """Any thread may call these methods, but only one for each block."""

    def __init__(self, blocks: list[Block], tables: Tables, checkpoint: Checkpoint | None):
        self.blocks, self.checkpoint, self._tables = blocks, checkpoint, tables
        self.reached = dict.fromkeys(blocks, 0)
        self._metrics: dict[Block, dict[int, np.ndarray]] = {}
        self._lost_at_start = np.zeros(tables.settings, int)
        self._measuring: dict[Block, float] = {}  # the seconds of its latest record
        self._saving, self._lock = 0.0, threading.Lock()
        if checkpoint:
            self.reached = {block: checkpoint.reached(block) for block in blocks}

    def samples(self) -> int:
        return sum(block.size * step for block, step in self.reached.items())

    def measured(self, block: Block, seconds: float) -> None:
        self._measuring[block] = max(seconds - COMPILE_SECONDS * (block not in self._measuring), 0)

    def metric_seconds(self) -> float:
        """Estimate the time of all the study's records, on one thread, from the latest ones."""
        latest = [(seconds, block.size) for block, seconds in self._measuring.copy().items()]
        seconds, runs = np.reshape(latest, (-1, 2)).sum(axis=0)
        records = sum(block.size for block in self.blocks) * len(self.blocks[0].job.study.record)
        return float(records * seconds / max(runs, 1))

    def leg_seconds(self) -> float:
        return max(LEAST_SECONDS, LEGS_PER_SAVE * self._saving) if self.checkpoint else math.inf

    def take_up(self, block: Block) -> Position | None:
        """Return where a block was left, unless it is new."""
        position, self._metrics[block] = (
            self.checkpoint.read(block) if self.checkpoint else (None, {})
        )
        return position

    def hand_in(self, block: Block, leg: Leg) -> None:
        if leg.lost_at_start is not None:
            self._check_start(block, leg.lost_at_start)
        if leg.position:
            self.reached[block] = leg.position.step
        if self.checkpoint and leg.position and leg.position.step:
            began = time.perf_counter()
            self.checkpoint.write(block, leg.position, leg.metrics)
            self._saving = self._saving if leg.ending else time.perf_counter() - began
        self._metrics[block].update(leg.metrics)
        if leg.ending:
            self.reached[block] = block.job.study.steps
            metrics = self._metrics.pop(block)
            self._tables.add(block, [metrics[k] for k in block.job.study.record], leg.ending)

    def _check_start(self, block: Block, lost: np.ndarray) -> None:
        with self._lock:
            self._lost_at_start[block.positions] += lost.sum(axis=1)
        for position in np.flatnonzero(self._lost_at_start == len(block.job.study.seeds)):
            where = f" of setting number {position}" * (len(self._lost_at_start) > 1)
            raise ValueError(
                f"every run{where} is lost before its first step: init returns a state that is not "
                "finite, or that fails in_domain. In place of -inf use a number such as -1e30"
            )
