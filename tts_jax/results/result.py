"""What a study returns."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from tts_jax._arguments import flag, magnitude, one_of, real_array
from tts_jax._warn import warn
from tts_jax.results import labels, notes, statistics, storage, summary
from tts_jax.results.final import Leaves, nest
from tts_jax.results.notes import Note, ResultWarning
from tts_jax.results.predictions import (
    BOUND,
    CURVES,
    MAX_SECONDS,
    PREDICTED,
    TASKS,
    Predictions,
)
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

    Under `keep="summary"`, "group" stands for "seed": the variables hold sums over groups of
    runs, whose sizes are the coordinate `runs`.
    """

    data: xr.Dataset
    _final: Leaves
    settings: dict[str, Any]
    versions: dict[str, str]
    _live: Predictions | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", labels.selectable(self.data))

    @property
    def final(self) -> dict[str, Any]:
        """The last states, such as `final["theta"]`, as NumPy arrays led by (*axes, seed)."""
        if statistics.is_summary(self.data):
            raise ValueError('keep="summary" holds no final states; run with keep="runs"')
        return nest(self._final)

    @property
    def backend(self) -> str:
        """The back end: "fused", "scan", or "fused+scan" for a sweep that used both."""
        return "+".join(sorted({group["backend"] for group in self.settings["algorithms"]}))

    @property
    def metrics(self) -> list[str]:
        """The names of the recorded metrics."""
        return [str(name) for name in self.data.data_vars if name != "diverged"]

    @property
    def axes(self) -> list[str]:
        """The names of a sweep's axes, in the order of the dimensions."""
        return [str(name) for name in self.data["diverged"].dims[:-1]]

    @property
    def algorithms(self) -> np.ndarray:
        """The algorithm of each setting, in an array over the axes. A file keeps none of them."""
        return np.fromiter(self._predictions.algorithms, object).reshape(self._grid.shape)

    @property
    def notes(self) -> Any:
        """The reasons to doubt a linear algorithm's result, such as a step size that is unstable.

        A tuple of texts or, for a sweep, a DataArray over the axes that is "" where all is well.
        Reading a mean raises them as a `ResultWarning`. Reading them raises one if a check was
        skipped for its cost.
        """
        texts = self._notes_by_setting()
        if skipped := notes.skipped(self._predictions, self.data):
            advice = "call theory(max_seconds=60), or more, first"
            warn(f"the notes skip {' and '.join(skipped)}, as too costly; {advice}", ResultWarning)
        if not self.axes:
            return texts[0]
        joined = np.reshape(["\n".join(text) for text in texts], self._grid.shape)
        return self._grid.copy(data=joined).rename("notes")

    def theory(self, max_seconds: float = MAX_SECONDS) -> xr.Dataset:
        """Return what `tts.theory` says of each setting, with NaN where it has no answer.

        It has the curves of `exact_mse` and `error_bound` at the recorded steps, the
        `stability_threshold`, the Markov `squared_bias`, and `refusals`, the reason for each gap.
        `max_seconds` caps the estimated cost of each of those four, over all the settings.
        Answers are kept, so that `plot` and `save` use those found under a higher cap.
        """
        seconds = math.inf if max_seconds == math.inf else magnitude("max_seconds", max_seconds)
        self._predictions.work_out(*TASKS, max_seconds=float(seconds))
        return self._predictions.as_dataset(self._grid)

    def mean(self, metric: str | None = None, *, survivors: bool = False) -> xr.DataArray:
        """Return the mean over seeds. Its coordinate `lost` is the share of runs lost."""
        return self._band(metric, survivors)["mean"]

    def band(self, metric: str | None = None, *, survivors: bool = False) -> xr.Dataset:
        """Return `mean`, and `low` and `high`, the ends of its pointwise 95% interval."""
        return labels.dataset(self._band(metric, survivors))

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
        if lost := band["mean"]["lost"].values[point]:
            warn(f"the best setting lost {lost:.1%} of its runs", UserWarning)
        best = {axis: self.data[axis][i].item() for axis, i in zip(self.axes, point, strict=True)}
        part = self._take(dict(zip(self.axes, point, strict=True)))
        for note in map(str, part._notes()):
            warn(f"at the best setting, {note}" if self.axes else note, ResultWarning)
        return best

    def sel(self, chosen: Mapping[str, Any] | None = None, /, **more: Any) -> "Result":
        """Keep some settings of a sweep, by a label, a list or a slice: `grid.sel(noise=2)`."""
        places = {}
        for name, wanted in {**(chosen or {}), **more}.items():
            axis = self.data[one_of("axis", name, self.axes)]
            try:
                places[name] = axis.copy(data=np.arange(axis.size)).sel({name: wanted}).values
                found = places[name].size
            except KeyError:
                found = 0
            if not found:
                raise KeyError(f"{name} has no value {wanted}; choose from {axis.values.tolist()}")
        return self._take(places)

    def plot(
        self,
        metric: str | None = None,
        *,
        kind: str | None = None,
        slopes: float | Sequence[float] | None = None,
        reference: Any = None,
        theory: bool = True,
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
            theory: whether to draw the exact or predicted mean and the upper bound, where
                `theory()` has them.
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
        found = self._notes()
        band = labels.dataset(statistics.band(self.data, metric, survivors), plots.NAMES)
        doubted = np.isin(np.arange(self._grid.size), [note.row for note in found])
        band = band.assign_coords({plots.DOUBTED: (band["lost"].dims, doubted.reshape(grid))})
        if flag("theory", theory) and kind != "heatmap":
            bounded = metric == "error" and self._grid.size <= plots.MAX_BOUNDS
            self._predictions.work_out(CURVES, *[BOUND] * bounded)
            sources = {plots.EXACT: metric, plots.PREDICTED: f"{PREDICTED} {metric}"}
            for name, source in (sources | {plots.BOUND: BOUND * bounded}).items():
                if (curves := self._predictions.curves(source, band["step"].values)) is not None:
                    band[name] = band["mean"].dims, curves.reshape(band["mean"].shape)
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
        # Some exact means without the others would mislead; none at all do not.
        skipped = notes.skipped(self._predictions, self.data, curves=plots.EXACT in band)
        plots.headings(ax, notes.by_heading(found), skipped * theory, self._grid.size, label)
        return ax

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file, atomically, with `theory()` in it. `tts.load` reads it back."""
        self._predictions.work_out(*TASKS)
        columns = self._predictions.columns
        storage.write(path, (self.data, self._final, self.settings, self.versions, columns))

    def __repr__(self) -> str:
        return summary.as_text(self._rows())

    def _repr_html_(self) -> str:
        return summary.as_html(self._rows())

    def _rows(self) -> list[tuple[str, str]]:
        doubts = [("!", line) for line in summary.describe(self._notes(), self.data)]
        rows = summary.rows(self.data, self.settings, self.backend)
        return rows + summary.theory_rows(self._predictions, self.data) + doubts

    @functools.cached_property
    def _grid(self) -> xr.DataArray:
        """The number of each setting, over the axes."""
        template = statistics.lost_count(self.data)
        return template.copy(data=np.arange(template.size).reshape(template.shape))

    @functools.cached_property
    def _predictions(self) -> Predictions:
        return self._live or Predictions.stored(self.data, {})

    def _take(self, places: dict[str, Any]) -> "Result":
        rows = self._grid.isel(places).values
        final = {path: self._flat(x)[rows] for path, x in self._final.items()}
        data, predictions = self.data.isel(places), self._predictions.take(rows.ravel())
        return dataclasses.replace(self, data=data, _final=final, _live=predictions)

    def _flat(self, state: np.ndarray) -> np.ndarray:
        return state.reshape(self._grid.size, *state.shape[self._grid.ndim :])

    def _flat_final(self, name: str) -> np.ndarray:
        return self._flat(self._final[(("key", name),)])

    def _notes(self, theory: bool = True) -> list[Note]:
        if not (predictions := self._predictions).columns:
            return []
        if theory:
            notes.prepare(predictions, self.data)
        return notes.find(predictions, self._flat_final, self.data, self.settings["steps"])

    def _notes_by_setting(self) -> list[tuple[str, ...]]:
        texts: list[tuple[str, ...]] = [()] * self._grid.size
        for note in self._notes():
            texts[note.row] += (str(note),)
        return texts

    def _warn(self, found: list[Note]) -> None:
        for line in summary.describe(found, self.data):
            warn(line, ResultWarning)

    def _band(self, metric: str | None, survivors: bool) -> dict[str, xr.DataArray]:
        band = statistics.band(self.data, self._metric(metric), survivors)
        self._warn(self._notes())
        return band

    def _metric(self, metric: str | None) -> str:
        return self.metrics[0] if metric is None else one_of("metric", metric, self.metrics)

    def _rates(self, metric: str, window: Any, log_power: float, survivors: bool) -> list[Rate]:
        """Fit each setting, in the order of the flattened grid."""
        design = Design.choose(self.data["step"].values, window, log_power)
        settings = statistics.survivors_by_setting(self.data, metric)
        rates = (fit_rate(runs, design, survivors) for runs in settings)
        pairs = zip(rates, self._notes_by_setting(), strict=True)
        return [dataclasses.replace(rate, notes=rate.notes + more) for rate, more in pairs]

    def _default_guides(self, metric: str, survivors: bool) -> list[Rate]:
        if self.axes or np.count_nonzero(self.data["step"].values) < 2:
            return []
        return [rate for rate in self._rates(metric, None, 0, survivors) if np.isfinite(rate.slope)]

    def _rate_table(self, rates: list[Rate]) -> xr.Dataset:
        template = self._grid
        fields = ("slope", "low", "high", "lost", "reliable")
        columns = {name: [getattr(rate, name) for rate in rates] for name in fields}
        columns["notes"] = ["; ".join(rate.notes) for rate in rates]
        table = {
            name: template.copy(data=np.reshape(x, template.shape)) for name, x in columns.items()
        }
        return labels.dataset(table).assign_attrs(window=rates[0].window)


def load(path: str | os.PathLike[str]) -> Result:
    """Read a file that `Result.save` wrote."""
    data, final, settings, versions, columns = storage.read(path)
    return Result(data, final, settings, versions, Predictions.stored(data, columns))


def warn_of_runs(result: Result) -> None:
    """Raise the notes that need no theory, as a study ends."""
    result._warn(result._notes(theory=False))
