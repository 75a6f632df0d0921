"""Figures, drawn from a band (`mean`, `low`, `high` and `lost`) and nothing else.

The band also flags the settings that have notes, and may hold the theory's curves.

Every label is drawn with `parse_math=False`, so that users' names stay text.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from tts_jax.results.labels import axis_name
from tts_jax.results.notes import Note, at_settings
from tts_jax.results.rates import Rate
from tts_jax.results.summary import short

MAX_LEGEND_ENTRIES = 12
LINE_STYLES = ["-", "--", "-.", ":"]
# A setting on its way to diverging would flatten all the others. One whose mean has grown by
# this factor runs off the top of the scale.
RUNAWAY = 100
# Bounds for more settings than this could not be matched to their curves by eye.
MAX_BOUNDS = 4
# Names in a band, which also serve as labels.
NAMES = EXACT, PREDICTED, BOUND, DOUBTED = "exact mean", "predicted", "upper bound", "in doubt"


class Scale(NamedTuple):
    log: bool
    low: float
    high: float


def curves(
    ax: Axes,
    band: xr.Dataset,
    name: str,
    label: str | None,
    guides: Sequence[float | Rate],
    reference: Any,
) -> None:
    """Draw the mean against the step on log-log axes, with a line for each setting."""
    band = band.sel(step=band["step"] > 0)
    if not band.sizes["step"]:
        raise ValueError("only step 0 was recorded, so there is no curve; lengthen record")
    ax.set_xscale("log")
    steps = band["step"].values
    ax.update_datalim([(steps[0], 1), (steps[-1], 1)], updatey=False)  # past the end of lost curves
    lines = _lines(ax, band, "step", steps, name, label, _scale(band, slice(None)))
    for guide in guides:
        lines += _guide(ax, band, guide)
    title = getattr(reference, "attrs", {}).get("long_name", "reference")
    references = reference if isinstance(reference, Mapping) else {title: reference}
    for (text, curve), marker in zip(references.items(), itertools.cycle(["", *"s^ovD"])):
        if curve is not None:
            x, y = _points(curve, steps)
            lines += ax.plot(x, y, "k:", marker=marker, ms=3, markevery=0.1, label=str(text))
            _show(ax, np.asarray(y)[-1:])
    _finish(ax, lines, "step", name, band)


def sensitivity(ax: Axes, band: xr.Dataset, name: str, label: str | None) -> None:
    """Draw the last mean against the longest axis, with a line for each value of the others."""
    band, scale = band.isel(step=-1), _scale(band, slice(-1, None))
    axes = [str(axis) for axis in band["mean"].dims]
    along = max(axes, key=lambda axis: (_is_numeric(band[axis]), band.sizes[axis]))
    if _is_numeric(band[along]):
        band = band.sortby(along)
        x = band[along].values
        ax.set_xscale("log" if x[0] > 0 and x[-1] >= 20 * x[0] else "linear")
        lines = _lines(ax, band, along, x, name, label, scale, marker=".")
    else:
        lines = _lines(
            ax, band, along, _ticks(ax.xaxis, band[along]), name, label, scale, marker="o"
        )
    _finish(ax, lines, axis_name(along), f"{name} at step {band['step'].item():,}", band)


def heatmap(ax: Axes, band: xr.Dataset, name: str) -> None:
    """Colour the last mean over two axes. A cross marks a setting that lost runs."""
    band, (log, low, high) = band.isel(step=-1), _scale(band, slice(-1, None))
    across, up = map(str, band["mean"].dims)
    band = band.sortby([axis for axis in (across, up) if _is_numeric(band[axis])])
    mean = np.ma.masked_invalid(band["mean"].values.T)
    colours = mpl.colormaps["viridis"].with_extremes(bad="0.85")
    norm = (LogNorm if log else Normalize)(low, high)
    cells = _ticks(ax.xaxis, band[across]), _ticks(ax.yaxis, band[up])
    mesh = ax.pcolormesh(*cells, mean.clip(max=high), norm=norm, cmap=colours, shading="nearest")
    bar = ax.figure.colorbar(mesh, ax=ax, extend="max" if (mean > high).any() else "neither")
    bar.set_label(f"{name} at step {band['step'].item():,}", parse_math=False)
    ax.plot(*np.nonzero(band["lost"].transpose(across, up).values), "x", color="crimson", ms=4)
    doubted = (band[DOUBTED] & (band["lost"] == 0)).transpose(across, up).values
    _ring(ax, *np.nonzero(doubted))
    _finish(ax, [], axis_name(across), axis_name(up), band)


def headings(
    ax: Axes, kinds: list[list[Note]], skipped: list[str], settings: int, label: str | None
) -> None:
    """Name each kind of note and each gap above the axes, after those of earlier results."""
    lines, whose = ax.get_title(loc="left").strip("\n").splitlines(), f"{label}: " * bool(label)
    for notes in kinds:
        where = at_settings(len(notes), settings) + " (○)" * (settings > 1)
        lines.append(f"! {whose}{notes[0].heading}{where}")
    lines += [f"? {whose}skipped {gap}; see theory(max_seconds)" for gap in skipped]
    if kinds or skipped:
        # The last row is left to any other title, which a narrow figure has no room beside.
        text = "\n".join(dict.fromkeys(lines)) + "\n" * bool(ax.get_title(loc="right"))
        ax.set_title(text, loc="left", color="crimson", fontsize="small", parse_math=False)


def _lines(
    ax: Axes,
    band: xr.Dataset,
    along: str,
    x: Any,
    name: str,
    label: str | None,
    scale: Scale,
    marker: str = "",
) -> list[Any]:
    others = [axis for axis in band["mean"].dims if axis != along]
    points = list(np.ndindex(*(band.sizes[axis] for axis in others)))
    if scale.log:
        if not ax.lines or ax.get_yscale() != "log":
            ax.set(yscale="log", ylim=(scale.low / 2, scale.high * 2))
        _show(ax, np.array([scale.low, scale.high]))
    lines, settings = [], []
    for i, point in enumerate(points):
        one = band.isel(dict(zip(others, point, strict=True)))
        parts = [label] * bool(label) + [
            f"{axis_name(axis)} = {short(one[axis].item())}" for axis in others
        ]
        text = ", ".join(map(str, parts)) or name
        if one["lost"].ndim == 0 and one["lost"] > 0:
            text += f" ({100 * one['lost'].item():.3g}% lost)"
        style: dict[str, Any] = {}
        if len(points) > 10:  # more than there are colours: shade by one axis, dash by the rest
            size = band.sizes[others[0]]
            style["color"] = mpl.colormaps["viridis"](0.9 * point[0] / size)
            style["ls"] = LINE_STYLES[i % (len(points) // size) % len(LINE_STYLES)]
        y, low, high = (_drawable(one[column].values, scale) for column in ("mean", "low", "high"))
        (line,) = ax.plot(x, y, marker=marker, label=text, **style)
        colour = line.get_color()
        # A log scale has no place for a band that reaches 0, so that one mirrors its upper half.
        low = np.where(np.isnan(low), y * (y / high), low) if scale.log else low
        ax.fill_between(x, low, high, where=y <= scale.high, color=colour, alpha=0.2, lw=0)
        if one["lost"].ndim:  # along the top edge, a row for each line
            lost = np.asarray(x)[one["lost"].values > 0]
            row = np.full(len(lost), 0.98 - 0.025 * (i % 8))
            ax.plot(lost, row, "x", color=colour, ms=5, transform=ax.get_xaxis_transform())
        elif one["lost"] > 0 and np.isfinite(y).any() and np.isnan(y[-1]):
            end = np.flatnonzero(np.isfinite(y))[-1]
            ax.plot(x[end], y[end], "x", color=colour)
        lines.append(line)
        settings.append((one, colour))
    for one, _ in settings if others or along != "step" else []:
        y = _drawable(one["mean"].values, scale)
        at = one[DOUBTED].values & (one[DOUBTED].ndim > 0 or np.arange(len(y)) == len(y) - 1)
        above = y > (ax.get_ylim()[1] if scale.log else np.inf)
        _ring(ax, np.asarray(x)[at & ~above], y[at & ~above])
        off_scale = np.asarray(x)[at & above]
        _ring(ax, off_scale, np.full(len(off_scale), 0.98), transform=ax.get_xaxis_transform())
    return lines[:: math.ceil(len(lines) / MAX_LEGEND_ENTRIES)] + _theory(ax, settings, x, scale)


def _ring(ax: Axes, x: np.ndarray, y: np.ndarray, **options: Any) -> None:
    if len(x):
        ax.plot(x, y, "o", color="crimson", fillstyle="none", ms=8, **options)


def _theory(ax: Axes, settings: list[tuple[xr.Dataset, Any]], x: Any, scale: Scale) -> list[Any]:
    """Draw the exact or predicted means, and the bounds. Return the legend's new lines."""
    entries = []
    for name, (one, colour) in itertools.product((EXACT, PREDICTED, BOUND), settings):
        if name not in one or not np.isfinite(y := _drawable(one[name].values, scale)).any():
            continue
        style: dict[str, Any] = {"color": "k"} if name != BOUND else {"color": colour, "ls": "-."}
        style["marker"] = "" if one["step"].ndim else "_"
        first = name not in [line.get_label() for line in ax.lines]
        entries += ax.plot(x, y, lw=0.8, label=name if first else None, **style) * first
        if name == BOUND:
            _show(ax, np.nanmin(y, keepdims=True))
        elif name == EXACT and len(settings) == 1 and one["step"].ndim:
            # Far enough to show it leaving the runs.
            _show(ax, np.minimum(y, RUNAWAY * scale.high))
    return entries


def _show(ax: Axes, values: np.ndarray) -> None:
    """Widen a log scale to take in some values."""
    if ax.get_yscale() == "log":
        values = values[np.isfinite(values) & (values > 0)]
        limits = (*ax.get_ylim(), *values / 2, *values * 2)
        ax.set_ylim(min(limits), max(limits))


def _guide(ax: Axes, band: xr.Dataset, guide: float | Rate) -> list[Any]:
    """Draw a slope that ends just above the lowest curve. A fitted one spans just its window."""
    last = band["mean"].isel(step=-1).values
    last, steps = last[np.isfinite(last) & (last > 0)], band["step"].values
    if not last.size:
        return []
    if isinstance(guide, Rate):
        slope, x = guide.slope, np.geomspace(*guide.window)
        text = f"fitted slope {slope:.2f}" + " (doubtful: see rate)" * (not guide.reliable)
    else:
        slope, x = guide, np.geomspace(max(steps[0], steps[-1] / 300), steps[-1])
        simple = Fraction(slope).limit_denominator(6)
        text = f"slope {simple if math.isclose(simple, slope) else f'{slope:.2f}'}"
    style = LINE_STYLES[1 + sum(line.get_color() == "0.3" for line in ax.lines) % 3]
    y = 1.6 * last.min() * (x / x[-1]) ** slope
    return ax.plot(x, y, ls=style, color="0.3", lw=1, label=text)


def _points(curve: Any, steps: np.ndarray) -> tuple[Any, Any]:
    if isinstance(curve, xr.DataArray) and curve.dims == ("step",):
        curve = curve.isel(step=curve["step"].values > 0)
        return curve["step"].values, curve.values
    if isinstance(curve, int | float):
        return steps, np.full(steps.shape, curve)
    if callable(curve):
        return steps, np.broadcast_to(curve(steps.astype(float)), steps.shape)
    if isinstance(curve, tuple) and len(curve) == 2:
        return curve
    raise TypeError(
        f"reference is {curve!r:.60}; it must be a number, a function of the step, "
        "a DataArray over step, a pair (steps, values), or a dict of those"
    )


def _scale(band: xr.Dataset, steps: slice) -> Scale:
    """Choose the scale for the means at some of the steps."""
    curves = np.ma.masked_invalid(band["mean"].values.reshape(-1, band.sizes["step"]))
    shown = curves[:, steps].compressed()
    if (shown < 0).any() or not shown.any():
        return Scale(False, *((shown.min(), shown.max()) if shown.size else (0, 1)))
    curves = np.ma.masked_equal(curves, 0)
    starts = np.take_along_axis(curves, np.ma.getmaskarray(curves).argmin(1)[:, None], 1)
    grown = (curves / RUNAWAY > starts).filled(True)
    modest = np.ma.masked_where(grown & grown[:, -1:], curves)[:, steps]
    values = modest.compressed() if modest[:, -1].count() else curves[:, steps].compressed()
    return Scale(True, min(values.min(), 1e99), min(values.max(), 1e100))


def _drawable(y: np.ndarray, scale: Scale) -> np.ndarray:
    """Leave gaps for what the scale cannot place, and cap what would overflow it."""
    y = np.where(np.isfinite(y) & ((y > 0) | (not scale.log)), y, np.nan)
    return np.minimum(y, scale.high * 1e20) if scale.log else y


def _is_numeric(axis: xr.DataArray) -> bool:
    return axis.dtype.kind in "iuf" and bool(np.isfinite(axis.values).all())


def _ticks(axis: Any, values: xr.DataArray) -> np.ndarray:
    """Put the values at 0, 1, 2, … and return those places."""
    places, texts = np.arange(len(values)), [short(value) for value in values.values.tolist()]
    every = math.ceil(len(values) / 6) if _is_numeric(values) else 1
    axis.set_ticks(places[::every], texts[::every], parse_math=False)
    return places


def _finish(ax: Axes, lines: list[Any], x_name: str, y_name: str, band: xr.Dataset) -> None:
    ax.set_xlabel(x_name, parse_math=False)
    ax.set_ylabel(y_name if ax.get_ylabel() in ("", y_name) else "mean", parse_math=False)
    lost = float(band["lost"].mean())
    if lost:
        ax.set_title(f"{100 * lost:.3g}% of runs lost (×)", loc="right", fontsize="small")
    if lines:
        # Entries from an earlier call on these axes stay.
        earlier = ax.get_legend()
        shown = {text.get_text() for text in earlier.get_texts()} if earlier else set()
        lines = [line for line in ax.lines if line in lines or line.get_label() in shown]
        legend = ax.legend(lines, [""] * len(lines), fontsize="small")
        for text, line in zip(legend.get_texts(), lines, strict=True):
            text.set(text=line.get_label(), parse_math=False)
