"""A result in a few lines, for a terminal or a notebook."""

import html
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from tts_jax.results import statistics
from tts_jax.results.notes import Note, at_settings, by_heading, has_unjudged_bias
from tts_jax.results.predictions import BIAS, STEP_SIZE, THRESHOLD, Predictions


def short(value: Any) -> str:
    """Write one value of an axis."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def describe(notes: Sequence[Note], data: xr.Dataset) -> list[str]:
    """Write a line for each kind of note. In a sweep it gives the first setting that has it."""
    *axes, _ = data["diverged"].dims
    shape, lines = data["diverged"].shape[:-1], []
    for first, *others in by_heading(notes):
        point = zip(axes, np.unravel_index(first.row, shape), strict=True)
        labels = ", ".join(f"{axis} = {short(data[axis][i].item())}" for axis, i in point)
        where = f" at {len(others) + 1:,} of {math.prod(shape):,} settings, first at {labels}"
        lines.append(f"{first.heading}{where if axes else ''}: {first.detail}")
    return lines


def theory_rows(predictions: Predictions, data: xr.Dataset) -> list[tuple[str, str]]:
    """Give the threshold, and own up to the checks that were not made."""
    thresholds, lines = predictions.column(THRESHOLD), []
    if (known := thresholds[thresholds > 0]).size:
        span = " to ".join(dict.fromkeys(f"{x:.4g}" for x in (known.min(), known.max())))
        lines.append(("threshold", f"step sizes below {span} are stable in mean square"))
    unchecked = np.isnan(thresholds) & (predictions.refusals(THRESHOLD) != "")
    may_be_stable = unchecked | (predictions.column(STEP_SIZE) < thresholds)
    no_bias = may_be_stable & np.isnan(predictions.column(BIAS))
    gaps = {"stability": unchecked, "Markov bias": no_bias | has_unjudged_bias(predictions, data)}
    for name, gap in gaps.items():
        if gap.any():
            where = at_settings(gap.sum(), gap.size)
            lines.append(("unchecked", f'{name}{where}; theory()["refusals"] says why'))
    return lines


def rows(data: xr.Dataset, settings: dict[str, Any], backend: str) -> list[tuple[str, str]]:
    diverged, lost = data["diverged"], statistics.lost_count(data)
    seeds, steps = statistics.seed_count(data), settings["steps"]
    manner = [f"{backend} back end", *["float32"] * (settings.get("dtype") == "float32")]
    manner += ["summary only"] * statistics.is_summary(data)
    methods = [group["algorithm"] for group in settings["algorithms"]]
    lines = [
        ("algorithm", ", ".join(dict.fromkeys(map(_name, methods)))),
        ("runs", f"{seeds:,} seeds × {steps:,} steps, {', '.join(manner)}"),
        (
            "lost",
            f"{int(lost.sum()):,} of {lost.size * seeds:,} ({float(lost.mean()) / seeds:.2%})",
        ),
    ]
    for axis in diverged.dims[:-1]:
        values = [short(value) for value in data[axis].values.tolist()]
        shown = values if len(values) <= 6 else [*values[:3], "…", values[-1]]
        lines.append((str(axis), f"{len(values)} values: {', '.join(shown)}"))
    end = data.isel(step=[-1])
    for metric in data.drop_vars("diverged").data_vars:
        band = statistics.band(end, str(metric), survivors=False)
        mean, high = band["mean"].values.ravel(), band["high"].values.ravel()
        if diverged.ndim == 1:
            text = f"{mean[0]:.4g}" + (f" ± {high[0] - mean[0]:.2g}" if high[0] < np.inf else "")
        else:
            text = f"{np.fmin.reduce(mean):.4g} to {np.fmax.reduce(mean):.4g}"
        lines.append((str(metric), f"mean {text} at step {end['step'].item():,}"))
    return lines


def as_text(lines: list[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in lines)
    return "\n".join(["Result", *(f"  {name:{width}}  {text}" for name, text in lines)])


def as_html(lines: list[tuple[str, str]], title: str = "Result") -> str:
    def cell(tag: str, text: str) -> str:
        # A dollar sign in an element of its own cannot open a formula.
        text = html.escape(text).replace("$", "<span>$</span>")
        return f'<{tag} style="text-align:left">{text}</{tag}>'

    body = "".join(f"<tr>{cell('th', name)}{cell('td', text)}</tr>" for name, text in lines)
    return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{title}</caption>{body}</table>'


def _name(algorithm: dict[str, Any]) -> str:
    if isinstance(wrapped := algorithm.get("algorithm"), dict) and "class" in wrapped:
        return f"{algorithm['class']} of {_name(wrapped)}"
    inner = algorithm.get("lsa")
    problem: Any = (inner if isinstance(inner, dict) else algorithm).get("problem")
    named = isinstance(problem, dict) and "class" in problem
    return algorithm["class"] + (f" on {problem['class']}" if named else "")
