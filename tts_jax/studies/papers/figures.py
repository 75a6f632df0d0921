"""The figures' one style.

A figure is as wide as a page's text, and a panel as wide as one of its two columns. The colours
are Okabe and Ito's, each with its own marker. The one legend stands below the panels.
"""

import math
import string
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import matplotlib as mpl
import matplotlib.style
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
MARKERS = "os^Dv<"
THEORY: dict[str, Any] = {"color": "k", "lw": 0.8, "zorder": 3}
GUIDE: dict[str, Any] = {"color": "0.35", "lw": 0.9, "ls": "--"}
# For a simulation whose exact mean is drawn through it.
DOTS: dict[str, Any] = {"ls": "", "markevery": 2}
STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "figure.constrained_layout.wspace": 0.05,
    "figure.constrained_layout.hspace": 0.04,
    "grid.color": "0.92",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.4,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.columnspacing": 1.4,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 300,
}


@contextmanager
def styled() -> Iterator[Figure]:
    """Give an empty figure. Draw and save it inside the block, where the style applies."""
    with matplotlib.style.context(STYLE, after_reset=True):
        yield Figure(layout="constrained")


def panels(figure: Figure, *headings: tuple[str, str, str]) -> list[Axes]:
    """Add a log-log panel for each (title, x label, y label), two to a row."""
    rows = math.ceil(len(headings) / 2)
    figure.set_size_inches(6.5, 2.35 * rows + 0.6)
    axes = [figure.add_subplot(rows, 2, i + 1) for i in range(len(headings))]
    for ax, letter, (title, x, y) in zip(axes, string.ascii_lowercase, headings, strict=False):
        ax.set(title=f"({letter}) {title}", xlabel=x, ylabel=y, xscale="log", yscale="log")
    return axes


def series(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index], "marker": MARKERS[index]}


def shade(index: int, count: int) -> dict[str, Any]:
    """Style one of several ordered series."""
    return series(index) | {"color": mpl.colormaps["viridis"](0.85 * index / (count - 1))}


def curve(ax: Axes, band: xr.Dataset, label: str | None, style: dict[str, Any]) -> None:
    """Draw a band's `mean` against its one coordinate, shaded from `low` to `high`."""
    (along,) = band["mean"].dims
    if ax.get_xscale() == "log":
        band = band.sel({along: band[along] > 0})
    x, count = band[along].values, band.sizes[along]
    # Markers are staggered, so that curves which coincide can both be seen.
    every = max(count // 6, 1)
    first = MARKERS.find(style.get("marker") or "o") * every // 3 % every
    style = {"markevery": (first, every), **style}
    ax.plot(x, band["mean"], label=label, **style)
    ax.fill_between(x, band["low"], band["high"], color=style["color"], alpha=0.25, lw=0)


def point(ax: Axes, x: float, y: float, low: float, high: float, style: dict[str, Any]) -> None:
    ax.errorbar(x, y, [[y - low], [high - y]], capsize=3, zorder=4, **style)


def reference(ax: Axes, values: xr.DataArray, label: str | None, **style: Any) -> None:
    """Draw a curve that was not sampled, over `step`."""
    values = values.sel(step=values["step"] > 0)
    ax.plot(values["step"], values, label=label, **THEORY | style)


def guide(
    ax: Axes, exponent: float, band: xr.Dataset, symbol: str = "k", below: bool = False
) -> None:
    """Draw and name a power of the step, clear of the last two decades of a band."""
    last = band["step"][-1].item()
    mean = band["mean"].sel(step=slice(last / 100, None))
    ends = mean * (last / mean["step"]) ** exponent
    end = ends.min().item() / 3 if below else ends.max().item() * 1.7
    ax.plot([last / 100, last], [end / 100**exponent, end], **GUIDE)
    name = f"${symbol}^{{{Fraction(exponent).limit_denominator(10)}}}$"
    ax.annotate(name, (last, end), (2, 0), textcoords="offset points", va="center", color="0.25")


def finish(figure: Figure, columns: int) -> None:
    """Label log scales at powers of ten alone, two or more of them, and add the legend."""
    entries: dict[str, Any] = {}
    for ax in figure.axes:
        handles, labels = ax.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if ax.get_yscale() == "log":
            ax.tick_params("y", which="minor", labelleft=False)
            low, high = np.log10(ax.get_ylim())
            if math.floor(high) <= math.ceil(low):
                ax.set_ylim(10.0 ** math.floor(low), 10.0 ** math.ceil(high))
    figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=columns)
