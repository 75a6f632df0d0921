"""Means over seeds, with their bands."""

import numpy as np
import xarray as xr

LEVEL = 0.95


def t_quantile(count: np.ndarray | int) -> np.ndarray:
    """Return the half-width of a 95% interval in standard errors, for a mean of `count` runs."""
    from scipy import special  # slow to import

    return special.stdtrit(np.asarray(count) - 1, (1 + LEVEL) / 2)


def band(data: xr.Dataset, metric: str, survivors: bool) -> xr.Dataset:
    """Return `mean`, `low` and `high`, with the share of runs `lost` as a coordinate."""
    template = data[metric].isel(seed=0, drop=True)
    values, kept = data[metric].values, ~data["diverged"].values[..., None] | (not survivors)
    count = kept.sum(-2)
    mean, error = np.empty(template.shape), np.empty(template.shape)
    with np.errstate(all="ignore"):
        for point in np.ndindex(values.shape[:-2]):  # one at a time, to keep the copies small
            runs = values[point][kept[point][:, 0]]
            # Errors can be finite and still overflow when squared.
            scale = np.ldexp(0.5, np.frexp(np.abs(runs).max(0, initial=0))[1])
            centre = (runs / scale).sum(0) / len(runs)
            variance = ((runs / scale - centre) ** 2).sum(0) / (len(runs) - 1)
            mean[point], error[point] = centre * scale, np.sqrt(variance / len(runs)) * scale
        radius = np.where(np.isinf(mean), 0, t_quantile(count) * error)
        columns = {"mean": mean, "low": mean - radius, "high": mean + radius}
    result = xr.Dataset({name: template.copy(data=x) for name, x in columns.items()})
    return result.assign_coords(lost=data["diverged"].mean("seed"))
