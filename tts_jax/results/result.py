"""What a study returns."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from tts_jax._arguments import one_of, real_array
from tts_jax._warn import warn
from tts_jax.results import statistics, storage, summary
from tts_jax.results.final import Leaves, nest
from tts_jax.results.rates import Design, Rate, RateWarning, fit_rate

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The metrics of every run of a study, and how it was made.

    `data` has a variable for each metric over (*axes, "seed", "step"), and `diverged` over
    (*axes, "seed"). A lost run's metrics are inf from then on, and so is their mean. Where a
    method takes `survivors=True`, it uses only the runs that were never lost. Where it is
    given no metric, it takes the first.
    """

    data: xr.Dataset
    _final: Leaves
    settings: dict[str, Any]
    versions: dict[str, str]

    @property
    def final(self) -> dict[str, Any]:
        """The last states, such as `final["theta"]`, as NumPy arrays led by (*axes, seed)."""
        return nest(self._final)

    @property
    def backend(self) -> str:
        """The back end: "fused", "scan", or "fused+scan" for a sweep that used both."""
        return "+".join(sorted({group["backend"] for group in self.settings["algorithms"]}))

    @property
    def metrics(self) -> list[str]:
        return [str(name) for name in self.data.data_vars if name != "diverged"]

    @property
    def axes(self) -> list[str]:
        return [str(name) for name in self.data["diverged"].dims[:-1]]

    def mean(self, metric: str | None = None, *, survivors: bool = False) -> xr.DataArray:
        """Return the mean over seeds. Its coordinate `lost` is the share of runs lost."""
        return self.band(metric, survivors=survivors)["mean"].rename(self._metric(metric))

    def band(self, metric: str | None = None, *, survivors: bool = False) -> xr.Dataset:
        """Return `mean`, and `low` and `high`, the ends of its pointwise 95% interval."""
        return statistics.band(self.data, self._metric(metric), survivors)

    def rate(
        self,
        metric: str | None = None,
        window: tuple[float, float] | None = None,
        log_power: float = 0,
        *,
        survivors: bool = False,
    ) -> Any:
        """Fit mean ≈ c · k^slope · (log k)^log_power, by default over the last decade.

        Returns a `Rate` or, for a sweep, a Dataset over the axes with the same fields. Any
        reason to doubt a slope is in its `notes` and is raised as a `RateWarning` too.
        """
        metric = self._metric(metric)
        rates = self._rates(metric, window, log_power, survivors)
        doubtful = [rate for rate in rates if rate.notes]
        if doubtful:
            count = f" at {len(doubtful)} of {len(rates)} settings (see .notes); the first"
            where = count if self.axes else ""
            warn(f"the rate of {metric!r}{where}: {'; '.join(doubtful[0].notes)}", RateWarning)
        return self._rate_table(rates) if self.axes else rates[0]

    def best(self, metric: str | None = None, *, survivors: bool = False) -> dict[str, Any]:
        """Return the setting of a sweep with the least mean at the last recorded step."""
        metric = self._metric(metric)
        band = statistics.band(self.data.isel(step=[-1]), metric, survivors)
        means = band["mean"].values[..., 0]
        if not (means < np.inf).any():
            raise ValueError(
                f"no setting has a finite mean {metric!r}: all lost runs; use smaller steps, "
                "or pass survivors=True"
            )
        point = np.unravel_index(np.argmin(np.where(means < np.inf, means, np.inf)), means.shape)
        if lost := band["lost"].values[point]:
            warn(f"the best setting lost {lost:.1%} of its runs", UserWarning)
        return {axis: self.data[axis][i].item() for axis, i in zip(self.axes, point, strict=True)}

    def sel(self, labels: Mapping[str, Any] | None = None, /, **more: Any) -> "Result":
        """Keep some settings of a sweep, by a label, a list or a slice: `grid.sel(noise=2)`."""
        labels, runs = {**(labels or {}), **more}, self.data["diverged"]
        for name, wanted in labels.items():
            axis = self.data[one_of("axis", name, self.axes)]
            try:
                found = axis.sel({name: wanted}).size
            except KeyError:
                found = 0
            if not found:
                raise KeyError(f"{name} has no value {wanted}; choose from {axis.values.tolist()}")
        numbers = runs.copy(data=np.arange(runs.size).reshape(runs.shape)).sel(labels).values
        final = {
            path: x.reshape(runs.size, *x.shape[runs.ndim :])[numbers]
            for path, x in self._final.items()
        }
        return dataclasses.replace(self, data=self.data.sel(labels), _final=final)

    def plot(
        self,
        metric: str | None = None,
        *,
        kind: str | None = None,
        slopes: float | Sequence[float] | None = None,
        reference: Any = None,
        survivors: bool = False,
        label: str | None = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw the mean with its band, and return the Matplotlib axes.

        Args:
            kind: "curves" (against the step, log-log; the default for `run`), "sensitivity" (the
                last mean against an axis; the default for `sweep`) or "heatmap" (the default
                for two axes of more than six values each).
            slopes: reference slopes for "curves". By default, a single run's fitted slope.
            reference: other curves for "curves": a number, a function of the step, a DataArray
                over `step`, a pair (steps, values), or a dict of those by label.
            label: the name in the legend, for several results on one `ax`.
        """
        import matplotlib.pyplot as plt  # slow to import, and batch jobs do without it

        from tts_jax.results import plots

        metric, grid = self._metric(metric), self.data["diverged"].shape[:-1]
        if not grid or slopes is not None or reference is not None:
            fitting, default = ["curves"], "curves"
        elif len(grid) == 2:
            fitting = ["curves", "sensitivity", "heatmap"]
            default = "heatmap" if min(grid) > 6 else "sensitivity"
        else:
            fitting, default = ["curves", "sensitivity"], "sensitivity"
        kind = one_of(f"kind (with {len(grid)} axes and these options)", kind or default, fitting)
        band = self.band(metric, survivors=survivors)
        name = f"mean {metric}" + " of the survivors" * survivors
        if ax is None:
            ax = plt.subplots(layout="constrained")[1]
        if kind == "heatmap":
            plots.heatmap(ax, band, name)
        elif kind == "sensitivity":
            plots.sensitivity(ax, band, name, label)
        elif slopes is None:
            plots.curves(ax, band, name, label, self._default_guides(metric, survivors), reference)
        else:
            guides = real_array("slopes", slopes).ravel().tolist()
            plots.curves(ax, band, name, label, guides, reference)
        return ax

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file, atomically. `tts.load` reads it back."""
        storage.write(path, (self.data, self._final, self.settings, self.versions))

    def __repr__(self) -> str:
        return summary.as_text(summary.rows(self.data, self.settings, self.backend))

    def _repr_html_(self) -> str:
        return summary.as_html(summary.rows(self.data, self.settings, self.backend))

    def _metric(self, metric: str | None) -> str:
        return self.metrics[0] if metric is None else one_of("metric", metric, self.metrics)

    def _rates(self, metric: str, window: Any, log_power: float, survivors: bool) -> list[Rate]:
        """Fit each setting, in the order of the flattened grid."""
        design = Design.choose(self.data["step"].values, window, log_power)
        values, diverged = self.data[metric].values, self.data["diverged"].values
        points = np.ndindex(diverged.shape[:-1])
        return [fit_rate(values[i], diverged[i], design, survivors) for i in points]

    def _default_guides(self, metric: str, survivors: bool) -> list[Rate]:
        if self.axes or np.count_nonzero(self.data["step"].values) < 2:
            return []
        return [rate for rate in self._rates(metric, None, 0, survivors) if np.isfinite(rate.slope)]

    def _rate_table(self, rates: list[Rate]) -> xr.Dataset:
        template = self.data["diverged"].isel(seed=0, drop=True)
        fields = ("slope", "low", "high", "lost", "reliable")
        columns = {name: [getattr(rate, name) for rate in rates] for name in fields}
        columns["notes"] = ["; ".join(rate.notes) for rate in rates]
        table = {
            name: template.copy(data=np.reshape(x, template.shape)) for name, x in columns.items()
        }
        return xr.Dataset(table, attrs={"window": rates[0].window})


def load(path: str | os.PathLike[str]) -> Result:
    """Read a file that `Result.save` wrote."""
    return Result(*storage.read(path))
