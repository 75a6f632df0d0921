"""What `keep="summary"` holds of the runs: statistics that add up, block by block.

Run number i belongs to group i mod 64. In the dataset, each metric holds the sum of each group, and
`diverged` the number that it lost. The coordinate `<metric>_tally` has the rest, over `statistic`:

    0, 1    the mean of all runs, and the root of their sum of squared deviations
    2, 3    the same of the survivors
    4 - 36  the largest values among the survivors, in rising order, for the test of heavy tails
    37 -    the sum of each group's survivors
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xarray as xr

GROUPS = 64
OTHER_STATISTICS = 37
ALL, SURVIVORS = slice(0, 2), slice(2, 4)
LARGEST, SURVIVORS_SUMS = slice(4, OTHER_STATISTICS), slice(OTHER_STATISTICS, None)


def reserved_names(metrics: Iterable[str]) -> set[str]:
    return {"group", "runs", "statistic", *map(name_of, metrics)}


def name_of(metric: str) -> str:
    return f"{metric}_tally"


@np.errstate(all="ignore")
def moments(values: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the kept values along the last axis, and the norm of their deviations."""
    kept_only = (lambda x: x) if kept.all() else (lambda x: np.where(kept, x, 0))
    values = kept_only(values)
    # Errors can be finite and still overflow when squared.
    scale = np.ldexp(0.5, np.frexp(np.abs(values).max(-1))[1])
    scaled = values / scale[..., None]
    centre = scaled.sum(-1) / kept.sum(-1)
    deviations = kept_only(np.subtract(scaled, centre[..., None], out=scaled))
    return centre * scale, np.sqrt(np.vecdot(deviations, deviations)) * scale


class Part(NamedTuple):
    """The tally of some runs, led by their settings."""

    runs: np.ndarray  # by group
    lost: np.ndarray
    metrics: dict[str, tuple[np.ndarray, np.ndarray]]  # by step: the groups' sums, and the rest


class Tally:
    def __init__(self, metrics: Iterable[str], settings: int, seeds: int, steps: int):
        self._groups = groups = min(seeds, GROUPS)
        self.runs, self._lost = np.zeros((2, settings, groups), np.int64)
        self._metrics = {
            name: [np.full((settings, steps, groups + n), np.nan) for n in (0, OTHER_STATISTICS)]
            for name in metrics
        }

    @np.errstate(all="ignore")
    def part(self, curves: dict[str, np.ndarray], lost: np.ndarray, first: int) -> Part:
        """Tally arrays over (setting, step, run), whose runs are numbered from `first`."""

        def by_group(x: np.ndarray) -> np.ndarray:
            ends = first % self._groups, -(first + x.shape[-1]) % self._groups
            padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [ends])
            return padded.reshape(*x.shape[:-1], -1, self._groups).sum(-2)

        def describe(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            alive, of_all = ~lost[:, None], np.stack(moments(values, np.ones_like(lost[0])), -1)
            sums = by_group(values)
            if not lost.any():
                return sums, np.concatenate([of_all, of_all, _largest(values), sums], -1)
            of_survivors = np.stack(moments(values, alive), -1)
            largest = _largest(np.where(alive, values, -np.inf))
            own_sums = by_group(np.where(alive, values, 0))
            return sums, np.concatenate([of_all, of_survivors, largest, own_sums], -1)

        metrics = {name: describe(values) for name, values in curves.items()}
        return Part(by_group(np.ones_like(lost)), by_group(lost), metrics)

    @np.errstate(all="ignore")
    def add(self, rows: np.ndarray, part: Part) -> None:
        """Add a part to some settings. Either all of these have runs already, or none has."""
        runs = self.runs[rows].sum(1), part.runs.sum(1)
        survivors = runs[0] - self._lost[rows].sum(1), runs[1] - part.lost.sum(1)
        for name, (sums, new) in part.metrics.items():
            all_sums, all_others = self._metrics[name]
            if runs[0].any():
                old, sums = all_others[rows], all_sums[rows] + sums
                merged = [
                    _pooled(old[..., ALL], new[..., ALL], *runs),
                    _pooled(old[..., SURVIVORS], new[..., SURVIVORS], *survivors),
                    _largest(np.concatenate([old[..., LARGEST], new[..., LARGEST]], -1)),
                    old[..., SURVIVORS_SUMS] + new[..., SURVIVORS_SUMS],
                ]
                new = np.concatenate(merged, -1)
            all_sums[rows], all_others[rows] = sums, new
        self.runs[rows] += part.runs
        self._lost[rows] += part.lost

    def as_dataset(self, axes: dict[str, np.ndarray], steps: np.ndarray) -> xr.Dataset:
        grid = tuple(map(len, axes.values()))

        def over(dim: str, x: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
            return (*axes, dim, "step"), x.reshape(*grid, *x.shape[1:]).swapaxes(-1, -2)

        sums = {name: over("group", x) for name, (x, _) in self._metrics.items()}
        others = {name_of(name): over("statistic", x) for name, (_, x) in self._metrics.items()}
        return xr.Dataset(
            sums | {"diverged": ((*axes, "group"), self._lost.reshape(*grid, -1))},
            {**axes, "step": steps, "runs": ("group", self.runs[0]), **others},
        )


def _largest(values: np.ndarray) -> np.ndarray:
    count = LARGEST.stop - LARGEST.start
    if (short := count - values.shape[-1]) > 0:
        values = np.pad(values, [(0, 0), (0, 0), (short, 0)], constant_values=-np.inf)
    return np.sort(np.partition(values, -count)[..., -count:])


def _pooled(old: np.ndarray, new: np.ndarray, *counts: np.ndarray) -> np.ndarray:
    """Merge the moments of two samples, by the formula of Chan, Golub and LeVeque."""
    m, n = (count[:, None] for count in counts)
    mean = old[..., 0] * (m / (m + n)) + new[..., 0] * (n / (m + n))
    between = (new[..., 0] - old[..., 0]) * np.sqrt(m * (n / (m + n)))
    both = np.stack([mean, np.hypot(np.hypot(old[..., 1], new[..., 1]), between)], -1)
    return np.where(m[..., None] == 0, new, np.where(n[..., None] == 0, old, both))
