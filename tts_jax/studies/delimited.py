"""A matrix from CSV or other delimited text.

Nothing is sniffed. The text is read under each delimiter and decimal mark that could apply, and
it is accepted only if every reading that works gives the same numbers.
"""

import array
import csv
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tts_jax.studies.mistakes import StudyError, check_file, suggestion

MAX_BYTES = 2**26

_NOT_UTF8 = "it is not UTF-8, but UTF-16 or another encoding; save it as CSV in UTF-8"
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_MISSING = re.compile(r"|[-+]?nan|<?n/?a>?|null|none|missing|[-–—?.]+|#n/?[av]|#.*[!?]", re.I)
_UNSPLIT = re.compile(r",\S|, *-?\d|\t")
_YEAR = re.compile(r"(19|20)\d\d").fullmatch
_NUMERIC = re.compile(r"\W*\d")
# What np.savetxt and MATLAB's users write. Excel's #N/A is no comment.
_COMMENT = re.compile(r"\s*[#%](\s|$)")


@dataclasses.dataclass(frozen=True)
class Options:
    """What the study file says of the text. None leaves a matter to the reader."""

    delimiter: str | None
    decimal: str | None
    header: bool | None
    index: bool | None
    columns: Sequence[str | int] | None


class Expected(NamedTuple):
    """What the argument says of the matrix, which its constructor goes on to check."""

    form: Literal["square", "vector", "wide", None] = None  # the last has several columns
    rows_checked: bool = False  # against another argument, so that a header cannot pass for data

    def fits(self, numbers: np.ndarray) -> bool:
        rows, columns = numbers.shape
        forms = {"square": rows == columns, "vector": min(rows, columns) == 1 < rows * columns}
        return (forms | {"wide": columns > 1}).get(self.form or "", False)


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Reading(NamedTuple):
    options: str
    numbers: np.ndarray
    doubt: str | None


class _Misfit(Exception):
    """A reading fails. Of several, the one that got furthest names the cause best."""

    def __init__(self, reached: tuple[float, int], message: str):
        super().__init__(message)
        self.reached = reached


def read_delimited(path: Path, options: Options, expected: Expected) -> np.ndarray:
    """Return a 2-D array. If a reading has the expected form, the others cannot be meant."""
    check_file(path, MAX_BYTES, "save the matrix as .npy")
    # Numbers are ASCII, so a header may be in any code page.
    text = path.read_text("utf-8-sig", errors="replace")
    lines = ["" if _COMMENT.match(line) else line for line in text.split("\n")]
    if declared := re.fullmatch(r'"?sep=(.)"?\1*', lines[0]):
        lines[0], options = (
            "",
            dataclasses.replace(options, delimiter=options.delimiter or declared[1]),
        )

    readings, misfits = [], []
    for delimiter, decimals in _dialects(lines, options):
        for decimal in decimals:
            try:
                readings.append(
                    _read(_rows(lines, delimiter), delimiter, decimal, options, expected)
                )
            except _Misfit as misfit:
                misfits.append(misfit.with_traceback(None))
    if not readings:
        cause = max(misfits, key=lambda misfit: misfit.reached)
        raise StudyError(_NOT_UTF8 if "\ufffd" in text else str(cause))
    # The lines 0,5 and 1,7 may be a vector after its index, rather than one with decimal commas.
    indexed = expected.form == "vector" and any(_may_be_indexed(x.numbers) for x in readings)
    first, *others = [x for x in readings if expected.fits(x.numbers) and not indexed] or readings
    for other in others:
        if not np.array_equal(first.numbers, other.numbers):
            ways = "".join(f"\n  {_describe(x.numbers)}: {x.options}" for x in (first, other))
            raise StudyError(
                "it can be read in two ways, by what is taken for a delimiter, a decimal mark or "
                f"a thousands separator; choose one:{ways}"
            )
    if first.doubt:
        raise StudyError(first.doubt)
    return first.numbers


def _dialects(lines: list[str], options: Options) -> list[tuple[str, str]]:
    """Return the delimiters to try, each with its decimal marks. ";" also stands for none."""
    last = next((line.strip(" ") for line in reversed(lines) if line.strip()), "")
    quoted = any('"' in line for line in lines)
    found = [mark for mark in "\t, " if mark in last and not (mark == " " and "\t" in last)]
    dialects = []
    for delimiter in options.delimiter or ([";"] if ";" in last else [*found, ";"]):
        possible = "." if delimiter == "," and not quoted else ".,"
        if options.delimiter or options.decimal in (None, *possible):
            dialects.append((delimiter, options.decimal or possible))
    return dialects


def _rows(lines: list[str], delimiter: str) -> list[_Row]:
    """Split the lines, leaving out blank ones and the empty cells around the table."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            while cells and not cells[-1]:
                cells.pop()
            if cells or lines[reader.line_num - 1] == '""':  # pandas's NaN, in a single column
                rows.append(_Row(reader.line_num, cells or [""]))
    except csv.Error as error:
        raise _Misfit((0, 0), f"line {reader.line_num}: {error}") from None
    starts = (next((j for j, cell in enumerate(row.cells) if cell), 0) for row in rows)
    if margin := min(starts, default=0):
        return [_Row(line, cells[margin:]) for line, cells in rows]
    return rows


def _read(
    rows: list[_Row], delimiter: str, decimal: str, given: Options, expected: Expected
) -> _Reading:
    header, rows = _split_header(rows, given)
    index = _has_index(header, rows) if given.index is None else given.index
    checked = header if given.header is None or given.columns is not None else None
    widest = max([*rows, header or rows[0]], key=lambda row: len(row.cells))
    width = len(widest.cells)
    if checked and width == 1 and delimiter == ";" and _UNSPLIT.search(checked.cells[0]):
        raise _Misfit((0, 0), f"line {checked.line} has several cells, and the others have one")
    chosen = range(index, width) if given.columns is None else _find(given.columns, header, width)
    if not chosen:
        raise _Misfit((0, 0), "it holds no numbers")
    # Under a header, the columns that are not chosen may have empty cells.
    needed = max(chosen) + 1 if header else width
    numbers = _numbers(rows, widest, needed, chosen, _grammar(delimiter, decimal, given))
    if checked and len(checked.cells) < width:
        raise _Misfit(
            (np.inf, 0),
            f"line {checked.line} has names for {len(checked.cells)} of {width} columns. If it is "
            "a title, delete it; if the numbers have decimal commas, put quotes around them",
        )

    doubt, options = None, f'delimiter = "{delimiter}", decimal = "{decimal}"'.replace("\t", r"\t")
    cells = (cell for row in rows for cell in row.cells)
    one_column = header or given.decimal or given.delimiter or expected.fits(numbers)
    if width == 1 and delimiter == ";" and not one_column:
        # Only the delimiter's absence speaks for one column, and a row cut short looks the same.
        for cell in [cell for cell in cells if "," in cell or " " in cell][:1]:
            doubt = (
                f"{cell!r} may be one number, with a decimal comma or a thousands separator, or "
                f"several, in rows of unequal length; for one column, set {options}"
            )
    if not (expected.form == "square" and expected.fits(numbers)):
        if header is None and given.header is None and not expected.rows_checked:
            doubt = doubt or _header_doubt(rows, index, numbers, given)
        doubt = doubt or _doubt(header, rows, index, given)
    return _Reading(options, numbers, doubt)


def _split_header(rows: list[_Row], given: Options) -> tuple[_Row | None, list[_Row]]:
    def is_header(row: _Row) -> bool:
        return any(row.cells) and all(_is_name(cell) for cell in row.cells if cell)

    titles = next((i for i, x in enumerate(rows) if len(x.cells) > 1 or not is_header(x)), 0)
    if titles and is_header(rows[titles]):
        rows = rows[titles:]
    present = given.header
    if rows and present is None:
        first = rows[0].cells
        labelled = not first[0] and _has_index(None, rows[1:], counted=True)
        named = any(isinstance(column, str) for column in given.columns or ())
        present = named or is_header(rows[0]) or (labelled and _counts(first[1:]))
    if len(rows) <= bool(present):
        raise _Misfit((0, 0), "it holds no numbers")
    return (rows[0], rows[1:]) if present else (None, rows)


def _has_index(header: _Row | None, rows: list[_Row], counted: bool = False) -> bool:
    """Tell whether the first column is surely one of labels, as pandas and R write it."""
    labels = [row.cells[0] for row in rows]
    if (header and header.cells[0] in ("", "Unnamed: 0")) or (counted and _counts(labels)):
        return True
    several = bool(rows) and len(rows[0].cells) > 1
    return several and all(map(_is_name, labels)) and len(set(labels)) == len(labels)


def _find(columns: Sequence[str | int], header: _Row | None, width: int) -> list[int]:
    names = header.cells[:width] if header else []
    for column in columns:
        if isinstance(column, str) and names.count(column) != 1:
            hint = suggestion(column, set(names) - {column})
            raise _Misfit((0, 1), f"{column!r} must be once in the header{hint}: {names!r:.200}")
        if isinstance(column, int) and not -width <= column < width:
            raise _Misfit((0, 1), f"columns has {column}, and they count from 0 to {width - 1}")
    return [names.index(x) if isinstance(x, str) else x % width for x in columns]


def _numbers(
    rows: list[_Row], widest: _Row, needed: int, chosen: Sequence[int], grammar: tuple[Any, Any]
) -> np.ndarray:
    (plain, grouped), values, flags = grammar, array.array("d"), 0
    for line, cells in rows:
        if len(cells) < needed:
            raise _Misfit(
                (line, len(cells)),
                f"line {line} has {len(cells)} of the {len(widest.cells)} cells that line "
                f"{widest.line} has; fill any empty cell, and put quotes around a number that "
                "has a decimal comma",
            )
        for j in chosen:
            cell = cells[j].replace("−", "-")
            if plain(cell):
                values.append(float(cell.replace(",", ".")))
            elif match := grouped(cell):
                values.append(float(cell.replace(match["group"], "").replace(",", ".")))
            elif cell.lower() in _WORDS:
                values.append(_WORDS[cell.lower()])
                flags += cell.lower() in ("true", "false")
            else:
                raise _Misfit((line, j), f"line {line}, column {j + 1}: {_fault(cell)}")
    numbers = np.array(values).reshape(len(rows), -1)
    return numbers > 0 if flags == numbers.size else numbers


def _grammar(delimiter: str, mark: str, given: Options) -> tuple[Any, Any]:
    """Return tests for a number without thousands separators, and for one with them.

    Where commas or spaces part the cells, 0,05 is no pair of numbers, and 1.234 is not 1234.
    """
    spaced = delimiter in ", " and not given.decimal
    other = "," if mark == "." else r"\.(?=.*,)" if spaced else r"\."
    groups = f"[ \u00a0\u202f'’]|{other}"
    point, padded = re.escape(mark), r"(?!0\d)" * (spaced and not given.delimiter)
    plain = rf"[-+]?{padded}(\d+({point}\d*)?|{point}\d+)([eE][-+]?\d+)?"
    grouped = rf"[-+]?[1-9]\d?\d?(?P<group>{groups})\d\d\d((?P=group)\d\d\d)*({point}\d*)?"
    return re.compile(plain, re.ASCII).fullmatch, re.compile(grouped, re.ASCII).fullmatch


def _fault(cell: str) -> str:
    if _MISSING.fullmatch(cell):
        return f"the value is missing ({repr(cell) if cell else 'an empty cell'}); fill it in"
    if re.fullmatch(r"0\d+", cell):
        return f"{cell!r:.40} seems to follow a decimal comma or a thousands separator; set decimal"
    if re.fullmatch(r"[-+]?[\d.,' ]+", cell):
        return (
            f"{cell!r:.40} does not fit the other numbers' decimal mark and thousands separator; "
            "write them all alike, or set delimiter and decimal"
        )
    return (
        f"{cell!r:.40} is not a number; if it is a label, set header = true, index = true or "
        "columns = [...]"
    )


def _header_doubt(rows: list[_Row], index: bool, numbers: np.ndarray, given: Options) -> str | None:
    """Ask about a first row of numbers that look like labels."""
    if len(rows) == 1:
        return None
    first, second = (row.cells[index:] for row in rows[:2])
    # 1, 2, 3 or 10, 20, 30 begins too many matrices of whole numbers to be doubted in one.
    unlike = (
        len(first) > 2 and all(map(str.isdecimal, first)) and (numbers != numbers.round()).any()
    )
    steps = set(np.diff(list(map(float, first)))) if unlike else set()
    spaced = len(steps) == 1 and min(steps) > 0
    years = len(first) > 1 and all(map(_YEAR, first)) and not any(map(_YEAR, second))
    if spaced or years or _counts(first, (0,)) or (index and given.index is None):
        return (
            f"line {rows[0].line}, {', '.join(rows[0].cells)!r:.40}, may be a header; "
            "set header = true to skip it, or header = false to keep it"
        )
    return None


def _doubt(header: _Row | None, rows: list[_Row], index: bool, given: Options) -> str | None:
    """Ask about a gap, a last row or a first column that may or may not be data."""
    gaps = np.diff([row.line for row in rows])
    if len(rows[0].cells) == 1 and len(set(gaps)) > 1:
        blank = rows[gaps.argmax()].line + 1
        return f"line {blank} is blank, like an empty cell of this one column; fill or delete it"
    labels = [row.cells[0] for row in rows]
    if index and labels[-1].lower() in ("total", "sum"):
        return f"line {rows[-1].line} is a total; delete it"
    unsettled = (
        not index and given.index is None and given.columns is None and len(rows[0].cells) > 1
    )
    if (
        unsettled
        and len(rows) > (1 if header else 2)
        and _counts(labels, (0, 1) if header else (0,))
    ):
        return (
            f"the first column counts {labels[0]} to {labels[-1]}, and may be an index, such as "
            "pandas writes; set index = true to skip it, or index = false to keep it"
        )
    return None


def _may_be_indexed(numbers: np.ndarray) -> bool:
    labels = [f"{x:.15g}" for x in numbers[:, 0]]
    return min(numbers.shape) > 1 and _counts(labels, (0, 1) if len(labels) > 2 else (0,))


def _is_name(cell: str) -> bool:
    return not (_NUMERIC.match(cell) or _MISSING.fullmatch(cell) or cell.lower() in _WORDS)


def _counts(cells: list[str], starts: Sequence[int] = (0, 1)) -> bool:
    return bool(cells) and any(
        all(cell == str(n) for n, cell in enumerate(cells, start)) for start in starts
    )


def _describe(numbers: np.ndarray) -> str:
    start = ", ".join(f"{x:.10g}" for x in numbers.ravel()[:4]) + ", …" * (numbers.size > 4)
    return f"{numbers.shape[0]} × {numbers.shape[1]}, holding {start}"
