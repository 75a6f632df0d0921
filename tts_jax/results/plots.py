"""Figures, drawn from a band (`mean`, `low`, `high` and `lost`) and nothing else.

Every label is drawn with `parse_math=False`, so that users' names stay text.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from tts_jax.results.summary import label

MAX_LEGEND_ENTRIES = 12
# One setting on its way to diverging would flatten all the others, so a scale that spans more
# decades than this is cut off at the top.
MAX_DECADES = 12


def curves(ax: Axes, band: xr.Dataset, name: str, slopes: Sequence[float], reference: Any) -> None:
    """Draw the mean against the step on log-log axes, with a line for each setting."""
    band = band.sel(step=band["step"] > 0)
    if not band.sizes["step"]:
        raise ValueError("only step 0 was recorded, so there is no curve; lengthen record")
    ax.set_xscale("log")
    lines = _lines(ax, band, "step", band["step"].values, name)
    for slope in slopes:
        lines += _guide(ax, band, slope)
    references = reference if isinstance(reference, Mapping) else {"reference": reference}
    for text, curve in references.items():
        if curve is not None:
            lines += ax.plot(*_points(curve, band["step"].values), "k:", label=str(text))
    _finish(ax, lines, "step", name, band)


def sensitivity(ax: Axes, band: xr.Dataset, name: str) -> None:
    """Draw the last mean against the longest axis, with a line for each value of the others."""
    band = band.isel(step=-1)
    axes = [str(axis) for axis in band["mean"].dims]
    along = max(axes, key=lambda axis: (_is_numeric(band[axis]), band.sizes[axis]))
    if _is_numeric(band[along]):
        band = band.sortby(along)
        x = band[along].values
        ax.set_xscale("log" if x[0] > 0 and x[-1] >= 20 * x[0] else "linear")
        lines = _lines(ax, band, along, x, name, marker=".")
    else:
        lines = _lines(ax, band, along, _ticks(ax.xaxis, band[along]), name, marker="o")
    _finish(ax, lines, along, f"{name} at step {band['step'].item():,}", band)


def heatmap(ax: Axes, band: xr.Dataset, name: str) -> None:
    """Colour the last mean over two axes. A cross marks a setting that lost runs."""
    band = band.isel(step=-1)
    across, up = map(str, band["mean"].dims)
    band = band.sortby([axis for axis in (across, up) if _is_numeric(band[axis])])
    mean = np.ma.masked_invalid(band["mean"].values.T)
    log, low, high = _scale(mean.compressed())
    colours = mpl.colormaps["viridis"].with_extremes(bad="0.85")
    norm = (LogNorm if log else Normalize)(low, high)
    cells = _ticks(ax.xaxis, band[across]), _ticks(ax.yaxis, band[up])
    mesh = ax.pcolormesh(*cells, mean.clip(max=high), norm=norm, cmap=colours, shading="nearest")
    bar = ax.figure.colorbar(mesh, ax=ax, extend="max" if (mean > high).any() else "neither")
    bar.set_label(f"{name} at step {band['step'].item():,}", parse_math=False)
    ax.plot(*np.nonzero(band["lost"].transpose(across, up).values), "x", color="crimson", ms=4)
    _finish(ax, [], across, up, band)


def _lines(
    ax: Axes, band: xr.Dataset, along: str, x: Any, name: str, marker: str = ""
) -> list[Any]:
    others = [axis for axis in band["mean"].dims if axis != along]
    points = list(np.ndindex(*(band.sizes[axis] for axis in others)))
    mean = band["mean"].values
    log, low, high = _scale(mean[np.isfinite(mean)])
    ax.set_yscale("log" if log else "linear")
    lines = []
    for i, point in enumerate(points):
        one = band.isel(dict(zip(others, point, strict=True)))
        text = ", ".join(f"{axis} = {label(one[axis].item())}" for axis in others) or name
        if one["lost"].ndim == 0 and one["lost"] > 0:
            text += f" ({100 * one['lost'].item():.3g}% lost)"
        colour = mpl.colormaps["viridis"](0.9 * i / len(points)) if len(points) > 10 else None
        y, lower, upper = (
            _drawable(one[column].values, log, high) for column in ("mean", "low", "high")
        )
        (line,) = ax.plot(x, y, marker=marker, color=colour, label=text)
        lower = np.where(one["low"] <= 0, low / 10, lower) if log else lower
        ax.fill_between(
            x, lower, upper, where=np.isfinite(y), color=line.get_color(), alpha=0.2, lw=0
        )
        if one["lost"].ndim:  # along the top edge, a row for each line
            lost = np.asarray(x)[one["lost"].values > 0]
            row = np.full(len(lost), 0.98 - 0.025 * (i % 8))
            ax.plot(
                lost, row, "x", color=line.get_color(), ms=5, transform=ax.get_xaxis_transform()
            )
        lines.append(line)
    if log:
        ax.set_ylim(low / 2, high * 2)
    return lines[:: math.ceil(len(lines) / MAX_LEGEND_ENTRIES)]


def _guide(ax: Axes, band: xr.Dataset, slope: float) -> list[Any]:
    """Draw a line of the given slope that ends just above the lowest curve."""
    last = band["mean"].isel(step=-1).values
    last, steps = last[np.isfinite(last) & (last > 0)], band["step"].values
    if not last.size:
        return []
    x = np.geomspace(max(steps[0], steps[-1] / 300), steps[-1])
    simple = Fraction(slope).limit_denominator(6)
    text = f"slope {simple if math.isclose(simple, slope) else f'{slope:.2f}'}"
    dashes = ["--", "-.", (0, (5, 1, 1, 1, 1, 1))]
    style: Any = dashes[sum(line.get_color() == "0.3" for line in ax.lines) % len(dashes)]
    return ax.plot(
        x, 1.6 * last.min() * (x / x[-1]) ** slope, ls=style, color="0.3", lw=1, label=text
    )


def _points(curve: Any, steps: np.ndarray) -> tuple[Any, Any]:
    if isinstance(curve, xr.DataArray) and curve.dims == ("step",):
        return curve["step"].values, curve.values
    if callable(curve):
        return steps, np.broadcast_to(curve(steps.astype(float)), steps.shape)
    if isinstance(curve, tuple) and len(curve) == 2:
        return curve
    raise TypeError(
        f"reference is {curve!r:.60}; it must be a function of the step, a DataArray over step, "
        "a pair (steps, values), or a dict of those"
    )


def _scale(finite: np.ndarray) -> tuple[bool, float, float]:
    """Return whether to use a log scale, and the range to show."""
    positive = finite[finite > 0]
    if (finite < 0).any() or not positive.size:
        return False, *((finite.min(), finite.max()) if finite.size else (0, 1))
    low, high = positive.min(), positive.max()
    if np.log10(high) - np.log10(low) > MAX_DECADES:
        ceiling = 100 * max(np.quantile(positive, 0.25), 10.0 ** (np.log10(low) + MAX_DECADES / 2))
        high = positive[positive <= max(ceiling, positive[0])].max()
    return True, low, high


def _drawable(y: np.ndarray, log: bool, high: float) -> np.ndarray:
    """Leave gaps for what the scale cannot place, and cap what would overflow it."""
    y = np.where(np.isfinite(y) & ((y > 0) | (not log)), y, np.nan)
    return np.minimum(y, min(high, 1e280) * 1e20) if log else y


def _is_numeric(axis: xr.DataArray) -> bool:
    return axis.dtype.kind in "iuf" and bool(np.isfinite(axis.values).all())


def _ticks(axis: Any, values: xr.DataArray) -> np.ndarray:
    """Put the values at 0, 1, 2, … and return those places."""
    places, texts = np.arange(len(values)), [label(value) for value in values.values.tolist()]
    every = math.ceil(len(values) / 7) if _is_numeric(values) else 1
    axis.set_ticks(places[::every], texts[::every], parse_math=False)
    return places


def _finish(ax: Axes, lines: list[Any], x_name: str, y_name: str, band: xr.Dataset) -> None:
    ax.set_xlabel(x_name, parse_math=False)
    ax.set_ylabel(y_name, parse_math=False)
    lost = float(band["lost"].mean())
    if lost:
        marks = "" if "step" in band.dims else " (×)"
        ax.set_title(f"{100 * lost:.3g}% of runs lost{marks}", loc="right", fontsize="small")
    if lines:
        # Entries from an earlier call on these axes stay.
        earlier = ax.get_legend()
        shown = {text.get_text() for text in earlier.get_texts()} if earlier else set()
        lines = [line for line in ax.lines if line in lines or line.get_label() in shown]
        legend = ax.legend(lines, [""] * len(lines), fontsize="small")
        for text, line in zip(legend.get_texts(), lines, strict=True):
            text.set(text=line.get_label(), parse_math=False)
