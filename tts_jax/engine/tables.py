"""Finished blocks, gathered into the arrays of a result."""

import math
import threading
from typing import Any

import jax
import numpy as np
import xarray as xr

from tts_jax.engine.blocks import Block, Job
from tts_jax.engine.runs import Ending
from tts_jax.results import tally
from tts_jax.results.final import Leaves, gather_final
from tts_jax.results.tally import Tally


class Tables:
    """Every run's metrics. A metric that a setting does not have stays NaN."""

    def __init__(self, jobs: list[Job], names: list[str], axes: dict[str, np.ndarray]):
        self._jobs, self._names, self._axes, self._study = jobs, names, axes, jobs[0].study
        self._grid = tuple(map(len, axes.values()))
        self.settings, self._kept = math.prod(self._grid), self.runs_kept(len(self._study.seeds))
        self._final = {
            id(job): [
                np.empty((len(job.group.positions), self._kept, *x.shape), x.dtype)
                for x in job.programs.finish.jaxpr.out_avals
            ]
            for job in jobs
        }
        self._allocate()

    @staticmethod
    def runs_kept(seeds: int) -> int:
        """Return how many runs of each setting keep their last state."""
        return seeds

    @staticmethod
    def curves_kept(seeds: int) -> int:
        """Return how many numbers each setting keeps of a metric at a step."""
        return seeds

    def add(self, block: Block, metrics: list[np.ndarray], ending: Ending) -> None:
        """Take a block's metrics at each recorded step, and how it ended."""
        kept = range(self._kept)[block.seeds.start : block.seeds.stop]
        for table, values in zip(self._final[id(block.job)], ending.final, strict=True):
            table[_slice(block.settings), _slice(kept)] = values[:, : len(kept)]
        curves = {
            name: np.stack([at_step[..., i] for at_step in metrics], axis=1)
            for i, name in enumerate(block.job.programs.metrics)
        }
        self._add_curves(block, curves, ending.diverged)

    def final(self) -> Leaves:
        def iterates(job: Job) -> Any:
            treedef = jax.tree.structure(job.programs.finish.outputs)
            return jax.tree.unflatten(treedef, self._final[id(job)])

        groups = [(job.group.positions, iterates(job)) for job in self._jobs]
        return gather_final(groups, (*self._grid, self._kept))

    def data(self) -> xr.Dataset:
        dims, shape = (*self._axes, "seed"), (*self._grid, self._kept)
        metrics = {k: ((*dims, "step"), x.reshape(*shape, -1)) for k, x in self._curves.items()}
        return xr.Dataset(
            metrics | {"diverged": (dims, self._diverged.reshape(shape))},
            self._axes | {"seed": self._study.seeds, "step": self._study.record},
        )

    def _allocate(self) -> None:
        shape = self.settings, self._kept, len(self._study.record)
        self._curves = {name: np.full(shape, np.nan) for name in self._names}
        self._diverged = np.zeros(shape[:2], bool)

    def _add_curves(self, block: Block, curves: dict[str, np.ndarray], lost: np.ndarray) -> None:
        """Take arrays over (setting, step, seed)."""
        self._diverged[block.positions, _slice(block.seeds)] = lost
        for name, values in curves.items():
            self._curves[name][block.positions, _slice(block.seeds)] = values.swapaxes(1, 2)


class Summaries(Tables):
    """Tallies in place of the runs. The first runs keep their states, for the result's notes."""

    @staticmethod
    def runs_kept(seeds: int) -> int:
        return min(seeds, tally.GROUPS)

    @staticmethod
    def curves_kept(seeds: int) -> int:
        return 2 * min(seeds, tally.GROUPS) + tally.OTHER_STATISTICS

    def data(self) -> xr.Dataset:
        return self._tally.as_dataset(self._axes, self._study.record)

    def _allocate(self) -> None:
        sizes = self.settings, len(self._study.seeds), len(self._study.record)
        self._tally, self._lock = Tally(self._names, *sizes), threading.Lock()
        self._early: list[tuple[Block, Any]] = []

    def _add_curves(self, block: Block, curves: dict[str, np.ndarray], lost: np.ndarray) -> None:
        part = self._tally.part(curves, lost, block.seeds.start)
        with self._lock:
            # Sums are taken in the order of the seeds, so that they round alike every time.
            waiting, self._early = [*self._early, (block, part)], []
            for other, part in sorted(waiting, key=lambda pair: pair[0].seeds.start):
                if (self._tally.runs[other.positions].sum(axis=1) == other.seeds.start).all():
                    self._tally.add(other.positions, part)
                else:
                    self._early.append((other, part))


def _slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop)
