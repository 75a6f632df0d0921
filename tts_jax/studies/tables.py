"""A result as tidy tables: CSV for programs and spreadsheets, and text for a terminal."""

import csv
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from tts_jax._arguments import one_of
from tts_jax.results import statistics
from tts_jax.results.labels import PREFIX
from tts_jax.results.result import Result
from tts_jax.results.summary import short

MAX_PRINTED_SETTINGS = 24
_BAND = ("mean", "low", "high")


class Table(NamedTuple):
    """Each row starts with a label for each axis."""

    axes: list[str]
    columns: list[str]
    rows: Iterable[Sequence[Any]]


def summary(result: Result, metrics: Sequence[str], survivors: bool = False, **fit: Any) -> Table:
    """Return a row for each setting and metric: its last mean, and its rate."""
    end, rows = result.data.isel(step=[-1]), []
    for metric in metrics:
        band = statistics.band(end, one_of("metric", metric, result.metrics), survivors)
        parts = *map(band.__getitem__, _BAND), band["mean"]["lost"]
        means = zip(*(x.values.ravel().tolist() for x in parts), strict=True)
        rates = _rates(result, metric, survivors=survivors, **fit)
        for labels, mean, rate in zip(_settings(result), means, rates, strict=False):
            rows.append([*labels, metric, end["step"].item(), *mean, *rate])
    columns = ["metric", "step", *_BAND, "lost", "slope", "slope_low", "slope_high", "notes"]
    return Table(result.axes, columns, rows)


def curves(result: Result) -> Table:
    """Return a row for each setting, metric and recorded step."""

    def rows() -> Iterator[list[Any]]:
        for metric in result.metrics:
            band = statistics.band(result.data, metric, survivors=False)
            places = itertools.product(_settings(result), result.data["step"].values.tolist())
            values = zip(*(band[name].values.ravel().tolist() for name in _BAND), strict=True)
            for (labels, step), numbers in zip(places, values, strict=True):
                yield [*labels, metric, step, *numbers]

    return Table(result.axes, ["metric", "step", *_BAND], rows())


def save_csv(table: Table, path: Path) -> None:
    # Excel needs the byte-order mark to read labels that are not ASCII.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        write_csv(table, file)


def write_csv(table: Table, file: TextIO) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    axes = [PREFIX + axis if axis in table.columns else axis for axis in table.axes]
    writer.writerows(map(_cell, row) for row in itertools.chain([axes + table.columns], table.rows))


def as_text(result: Result, table: Table) -> str:
    """Write a summary, a metric at a time. A long one keeps the settings with the least means."""
    count, parts = len(table.axes), []
    for metric, group in itertools.groupby(table.rows, lambda row: row[count]):
        rows = [(row[:count], dict(zip(table.columns, row[count:], strict=True))) for row in group]
        title = f"{metric} at step {rows[0][1]['step']:,}"
        if len(rows) > MAX_PRINTED_SETTINGS:
            title += f", the {MAX_PRINTED_SETTINGS} least of {len(rows):,} settings"
            order = np.argsort([row["mean"] for _, row in rows], kind="stable")
            rows = [rows[i] for i in order[:MAX_PRINTED_SETTINGS]]
        lines = [[*table.axes, "mean", "95% interval", "lost", "slope", "95% interval", ""]]
        for labels, row in rows:
            mean = _estimate(row["mean"], row["low"], row["high"], ".4g")
            slope = _estimate(row["slope"], row["slope_low"], row["slope_high"], ".3f")
            doubt = "!" * bool(row["notes"])
            lines.append([*map(short, labels), *mean, f"{row['lost']:.1%}", *slope, doubt])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = [f"  {'  '.join(map(str.ljust, line, widths))}".rstrip() for line in lines]
        doubts = [row["notes"] for _, row in rows if row["notes"]]
        text += [f"  ! {'the first: ' * (len(doubts) > 1)}{doubt}" for doubt in doubts[:1]]
        parts.append("\n".join([title, *text]))
    return "\n\n".join([repr(result), *parts])


def _settings(result: Result) -> Iterator[tuple[Any, ...]]:
    return itertools.product(*(result.data[axis].values.tolist() for axis in result.axes))


def _rates(result: Result, metric: str, **fit: Any) -> Iterable[Sequence[Any]]:
    if np.count_nonzero(result.data["step"]) < 2 and not fit.get("window"):
        return itertools.repeat([math.nan] * 3 + ["a rate needs two recorded steps after 0"])
    with warnings.catch_warnings(action="ignore"):  # the doubts are in the notes
        rate = result.rate(metric, **fit)
    if not result.axes:
        return [(rate.slope, rate.low, rate.high, "; ".join(rate.notes))]
    fields = ("slope", "low", "high", "notes")
    return zip(*(rate[name].values.ravel().tolist() for name in fields), strict=True)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would take these for formulas.
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + value
    return None if isinstance(value, float) and math.isnan(value) else value


def _estimate(value: float, low: float, high: float, style: str) -> list[str]:
    interval = f"[{low:{style}}, {high:{style}}]" if math.isfinite(high) else ""
    return ["" if math.isnan(value) else f"{value:{style}}", interval]
