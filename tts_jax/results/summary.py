"""A result in a few lines, for a terminal or a notebook."""

import html
from typing import Any

import numpy as np
import xarray as xr

from tts_jax.results import statistics


def short(value: Any) -> str:
    """Write one value of an axis."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def rows(data: xr.Dataset, settings: dict[str, Any], backend: str) -> list[tuple[str, str]]:
    diverged = data["diverged"]
    methods = [group["algorithm"] for group in settings["algorithms"]]
    lines = [
        ("algorithm", ", ".join(dict.fromkeys(map(_name, methods)))),
        ("runs", f"{data.sizes['seed']:,} seeds × {settings['steps']:,} steps, {backend} back end"),
        ("lost", f"{int(diverged.sum()):,} of {diverged.size:,} ({float(diverged.mean()):.2%})"),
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


def as_html(lines: list[tuple[str, str]]) -> str:
    def cell(tag: str, text: str) -> str:
        # A dollar sign in an element of its own cannot open a formula.
        text = html.escape(text).replace("$", "<span>$</span>")
        return f'<{tag} style="text-align:left">{text}</{tag}>'

    body = "".join(f"<tr>{cell('th', name)}{cell('td', text)}</tr>" for name, text in lines)
    return f'<table class="tex2jax_ignore mathjax_ignore"><caption>Result</caption>{body}</table>'


def _name(algorithm: dict[str, Any]) -> str:
    problem: Any = algorithm.get("problem")
    named = isinstance(problem, dict) and "class" in problem
    return algorithm["class"] + (f" on {problem['class']}" if named else "")
