"""The figures of a study. Axes that one plot has no room for are spread over panels."""

import itertools
import math
import urllib.parse
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tts_jax.results.result import Result
from tts_jax.results.summary import short

MAX_PANELS, MAX_CURVES = 12, 6
PANEL_WIDTH, PANEL_HEIGHT = 5.6, 4.2  # inches


def figures(result: Result) -> Iterator[tuple[str, Figure]]:
    """Yield file names with figures: each metric's curves and, for a sweep, its last means."""
    longest_first = sorted(result.axes, key=lambda axis: -result.data.sizes[axis])
    for metric in result.metrics:
        name = urllib.parse.quote(metric, safe="")
        if result.data["step"].values.any():
            yield f"{name}-curves.png", _panels(result, metric, longest_first, "curves")
        if result.axes:
            yield f"{name}-sweep.png", _panels(result, metric, longest_first, None)


def _panels(result: Result, metric: str, axes: list[str], kind: str | None) -> Figure:
    within, across = (axes[:1], axes[1:]) if kind == "curves" else (axes[:2], axes[2:])
    sizes = {axis: result.data.sizes[axis] for axis in axes}
    shown = sizes | {axis: min(sizes[axis], MAX_CURVES) for axis in within if kind == "curves"}
    room = MAX_PANELS
    for i, axis in enumerate(reversed(across)):  # the shortest first, as it may leave room over
        shown[axis] = min(sizes[axis], int(room ** (1 / (len(across) - i)) + 1e-9))
        room //= shown[axis]
    labels = {axis: _spread(result.data[axis].values.tolist(), shown[axis]) for axis in axes}
    cuts = [axis for axis in axes if shown[axis] < sizes[axis]]
    result = result.sel({axis: labels[axis] for axis in cuts})
    points = list(itertools.product(*map(labels.__getitem__, across)))

    columns = len(labels[across[-1]]) if len(across) > 1 else 0
    if not 1 < columns <= 4:
        columns = 2 if len(points) == 4 else min(len(points), 3)
    rows = math.ceil(len(points) / columns)
    figure = Figure((PANEL_WIDTH * columns, PANEL_HEIGHT * rows), dpi=150, layout="constrained")
    panels = figure.subfigures(rows, columns, squeeze=False).flat
    for panel, point in zip(panels, points, strict=False):
        chosen = dict(zip(across, point, strict=True))
        result.sel(chosen).plot(metric, kind=kind, ax=panel.subplots())
        if chosen:
            title = ", ".join(f"{axis} = {short(label)}" for axis, label in chosen.items())
            panel.suptitle(title, parse_math=False)
    if cuts:
        text = "; ".join(f"{shown[x]} of {sizes[x]:,} values of {x}" for x in cuts)
        figure.supxlabel(f"shown: {text}", fontsize="small", parse_math=False)
    return figure


def _spread(items: list[Any], count: int) -> list[Any]:
    return [items[i] for i in np.linspace(0, len(items) - 1, count).round().astype(int)]
