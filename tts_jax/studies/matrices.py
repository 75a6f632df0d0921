"""The arrays that a study file names by their files."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from tts_jax._arguments import flag, one_of
from tts_jax.studies import archives
from tts_jax.studies.delimited import Expected, Options, read_delimited
from tts_jax.studies.mistakes import StudyError, check_file, suggestion

MAX_BYTES = 8 * archives.MAX_ENTRIES
_OPENERS = {".npy": archives.open_npy, ".npz": archives.open_npz, ".mat": archives.open_mat}
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
SUFFIXES = (*_OPENERS, *TEXT_SUFFIXES)

# What a file cannot say of itself, for the built-in problems' arguments.
_SQUARE = {"A", "Q", "R", "noise_cov", "transitions"}
_SPARSE = {"transitions", "rewards", "features", "next_features", "X"}
_POLICIES = {"target", "behavior"}
_VECTORS = {"b", "y", "probabilities", "initial", "ratios", "terminated"}
# Their rows are counted against those of A, X, the MDP or the features.
_ROWS_CHECKED = {*_VECTORS, *_POLICIES, "B", "rewards", "next_features"}


class Purpose(NamedTuple):
    """The argument that an array is for."""

    argument: str
    siblings: Collection[str] = ()
    built_in: bool = False

    def is_among(self, arguments: Collection[str]) -> bool:
        return self.built_in and self.argument in arguments


def read_matrix(
    purpose: Purpose,
    /,
    file: Path,
    *,
    name: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    index: bool | None = None,
    columns: str | int | Sequence[str | int] | None = None,
    transpose: bool | Sequence[int] = False,
    shape: Sequence[int] | None = None,
    sparse: bool | None = None,
) -> Any:
    """Return an array, dense or sparse, or a list of sparse ones. A study sets the keywords."""
    suffix = one_of("its ending", file.suffix.lower(), SUFFIXES)
    options = _options(delimiter, decimal, header, index, columns)
    if suffix in _OPENERS:
        if any(option is not None for option in vars(options).values()):
            raise StudyError(f"{', '.join(vars(options))} are for text files; leave them out")
        check_file(file, MAX_BYTES, "save each array in a file of its own")
        with _OPENERS[suffix](file) as variables:
            value = variables[_variable(variables, name, purpose)]()
    elif name is not None:
        raise StudyError("name is for .npz and .mat files; choose from a table by its columns")
    else:
        expected = _expected(purpose, bool(transpose)) if shape is None else Expected()
        value = read_delimited(file, options, expected)

    keep_sparse = purpose.is_among(_SPARSE) if sparse is None else flag("sparse", sparse)
    # MATLAB and spreadsheets have no vectors, and no integers.
    flat = suffix not in (".npy", ".npz")
    if isinstance(value, list):
        parts = [_numbers(part, keep_sparse, flat) for part in value]
        value = parts if any(map(scipy.sparse.issparse, parts)) else np.stack(parts)
        if isinstance(value, list):
            if transpose or shape is not None:
                raise StudyError("transpose and shape need one array; set sparse = false")
            return value
    else:
        value = _numbers(value, keep_sparse, flat and shape is None)
    if transpose:
        value = value.transpose(None if transpose is True else tuple(transpose))
    if flat and purpose.is_among(_POLICIES) and value.ndim == 1 and (value % 1 == 0).all():
        value = value.astype(int)
    return value if shape is None else value.reshape(tuple(shape))


def _expected(purpose: Purpose, transposed: bool) -> Expected:
    if purpose.is_among(_SQUARE):
        return Expected("square")
    if purpose.is_among(_VECTORS):
        return Expected("vector", rows_checked=True)
    if transposed:
        return Expected()
    of_states = purpose.is_among(["features"]) and "mdp" in purpose.siblings
    rows_checked = of_states or purpose.is_among(_ROWS_CHECKED)
    return Expected("wide" if purpose.is_among(_POLICIES) else None, rows_checked)


def _options(delimiter: Any, decimal: Any, header: Any, index: Any, columns: Any) -> Options:
    if columns is not None:
        columns = columns if isinstance(columns, list) else [columns]
        if not columns or not all(type(column) in (str, int) for column in columns):
            raise StudyError(f"columns is {columns!r:.60}; list their names, or positions from 0")
    return Options(
        None if delimiter is None else one_of("delimiter", delimiter, ",;\t |"),
        None if decimal is None else one_of("decimal", decimal, ".,"),
        None if header is None else flag("header", header),
        None if index is None else flag("index", index),
        columns,
    )


def _variable(names: Collection[str], name: str | None, purpose: Purpose) -> str:
    """Take the variable that is named, or named like the argument, or else the only one."""
    wanted = purpose.argument if name is None else str(name)
    if wanted in names:
        return wanted
    if name is None and len(names) == 1 and (only := next(iter(names))) not in purpose.siblings:
        return only
    raise StudyError(
        f"it has no variable {wanted!r}{suggestion(wanted, names)}; it holds "
        f'{sorted(names)!r:.200}. Choose one with {{ file = "...", name = "..." }}'
    )


def _numbers(value: Any, keep_sparse: bool, flat: bool) -> Any:
    if isinstance(value, list) or value.dtype.kind not in "biuf":
        kind = "nested cells" if isinstance(value, list) else f"entries of type {value.dtype}"
        raise StudyError(f"it holds {kind}; they must be real numbers")
    if 0 in value.shape:
        raise StudyError("the array is empty")
    vector = flat and value.ndim == 2 and 1 in value.shape
    if scipy.sparse.issparse(value):
        if keep_sparse and not vector:
            return scipy.sparse.coo_array(value)
        archives.check_size(value.shape)
        value = value.toarray()
    # MATLAB's order in memory would change the rounding of sums, and JAX needs native bytes.
    value = np.asarray(value, value.dtype.newbyteorder("="), order="C")
    return value.squeeze() if vector else value
