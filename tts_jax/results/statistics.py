"""Means over seeds, with their bands, from single runs or from their tally."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from tts_jax.results import tally

LEVEL = 0.95
# More runs than this are resampled in this many groups, which bounds the cost.
MAX_GROUPS = 1024


class Survivors(NamedTuple):
    """One setting's runs that were never lost. Arrays are over (…, step)."""

    sums: np.ndarray  # of each group of runs
    sizes: np.ndarray  # of the groups
    largest: np.ndarray  # at each step, some or all of the values, from the top
    lost: int  # the number of other runs


def is_summary(data: xr.Dataset) -> bool:
    return "seed" not in data.dims


def seed_count(data: xr.Dataset) -> int:
    return int(data["runs"].sum()) if is_summary(data) else data.sizes["seed"]


def lost_count(data: xr.Dataset) -> xr.DataArray:
    """Return the number of runs that each setting lost."""
    return data["diverged"].sum(data["diverged"].dims[-1:])


def t_quantile(count: np.ndarray | int) -> np.ndarray:
    """Return the half-width of a 95% interval in standard errors, for a mean of `count` runs."""
    from scipy import special  # slow to import

    return special.stdtrit(np.asarray(count) - 1, (1 + LEVEL) / 2)


@np.errstate(all="ignore")
def band(data: xr.Dataset, metric: str, survivors: bool) -> dict[str, xr.DataArray]:
    """Return `mean`, `low` and `high`, each with the share of runs `lost` as a coordinate."""
    template = data[metric].isel({data[metric].dims[-2]: 0}, drop=True)
    lost, seeds = lost_count(data), seed_count(data)
    if is_summary(data):
        rows = tally.SURVIVORS if survivors else tally.ALL
        mean, norm = np.moveaxis(data[tally.name_of(metric)].values[..., rows, :], -2, 0).copy()
    else:
        values, kept = data[metric].values, ~data["diverged"].values | (not survivors)
        mean, norm = np.empty((2, *template.shape))
        for point in np.ndindex(values.shape[:-2]):  # one at a time, to keep the copies small
            mean[point], norm[point] = tally.moments(values[point].T.copy(), kept[point])
    count = np.asarray(seeds - lost.values * bool(survivors), float)[..., None]
    radius = np.where(np.isinf(mean), 0, t_quantile(count) * norm / np.sqrt(count * (count - 1)))
    columns = {"mean": mean, "low": mean - radius, "high": mean + radius}
    template = template.assign_coords(lost=lost / seeds)
    return {name: template.copy(data=x) for name, x in columns.items()}


def survivors_by_setting(data: xr.Dataset, metric: str) -> Iterator[Survivors]:
    """Go through the settings in the order of the flattened grid."""
    diverged, summary = data["diverged"].values, is_summary(data)
    table = data[tally.name_of(metric) if summary else metric].values
    for point in np.ndindex(diverged.shape[:-1]):
        values, lost = table[point], diverged[point]
        if summary:
            sizes = data["runs"].values - lost
            sums, largest = values[tally.SURVIVORS_SUMS][sizes > 0], values[tally.LARGEST]
            yield Survivors(sums, sizes[sizes > 0], largest, int(lost.sum()))
            continue
        values = values[~lost] if lost.any() else values
        groups = min(len(values), MAX_GROUPS)
        edges = np.arange(groups + 1) * len(values) // max(groups, 1)
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(values, edges[:-1])
        yield Survivors(sums, np.diff(edges), values, int(lost.sum()))
