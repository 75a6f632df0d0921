"""The arrays in NumPy's and MATLAB's files. None is read before it is sized, or unpickled."""

import contextlib
import functools
import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from tts_jax.studies.mistakes import StudyError

MAX_ENTRIES = 2**28

# A reader for each array, by name. It returns an array, a sparse array or a list of those.
Variables = dict[str, Callable[[], Any]]


def check_size(shape: Sequence[int]) -> None:
    if math.prod(map(int, shape)) > MAX_ENTRIES:
        raise StudyError(f"the array has shape {shape}, and the limit is {MAX_ENTRIES:,} entries")


@contextlib.contextmanager
def open_npy(path: Path) -> Iterator[Variables]:
    yield {"": lambda: _npy(path.open("rb"))}


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Variables]:
    with zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        if {"format", "shape", "data"} <= set(members):
            check_size((max(member.file_size for member in archive.infolist()) // 8,))
            yield {"": lambda: scipy.sparse.load_npz(path)}
        else:
            yield {name: lambda x=x: _npy(archive.open(x)) for name, x in members.items()}  # type: ignore[misc]


@contextlib.contextmanager
def open_mat(path: Path) -> Iterator[Variables]:
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            yield {name: functools.partial(_hdf5, file[name]) for name in file if name[0] != "#"}
        return
    try:
        listed = scipy.io.whosmat(path)
    except (ValueError, TypeError, IndexError, OSError, scipy.io.matlab.MatReadError) as error:
        raise StudyError(
            f"it is damaged, or not a MAT-file ({error}); write it with save -v7, or give a text "
            "file the ending .txt"
        ) from error
    yield {name: functools.partial(_mat, path, name, shape, kind) for name, shape, kind in listed}


def _npy(file: IO[bytes]) -> np.ndarray:
    with file:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(file)
        if dtype.hasobject:
            raise StudyError("it holds Python objects, which need pickle; save an array of numbers")
        check_size(shape)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _mat(path: Path, name: str, shape: tuple[int, ...], kind: str) -> Any:
    _check_class(kind)
    if kind != "sparse":
        check_size(shape)
    value = scipy.io.loadmat(path, variable_names=[name], spmatrix=False)[name]
    return _cells(value, _as_saved) if kind == "cell" else _as_saved(value, kind)


def _as_saved(value: Any, kind: str = "double") -> Any:
    """MATLAB keeps logicals, and doubles that are whole, in integers."""
    if value.dtype.kind in "iu" and "int" not in kind:
        return value.astype(bool if kind == "logical" else float)
    return value


def _hdf5(node: Any) -> Any:
    """Read a variable of version 7.3, whose axes are stored last first."""
    if "MATLAB_class" not in node.attrs:
        raise StudyError("it is HDF5, but MATLAB did not write it; use save -v7")
    _check_class(kind := np.asarray(node.attrs["MATLAB_class"], str).item())
    if "MATLAB_empty" in node.attrs:
        return np.empty(0)
    if "MATLAB_sparse" in node.attrs:
        parts = [
            _hdf5_array(node[x]) if x in node else np.empty(0, int) for x in ("data", "ir", "jc")
        ]
        shape = int(node.attrs["MATLAB_sparse"]), len(parts[2]) - 1
        return _as_saved(scipy.sparse.csc_array(tuple(parts), shape=shape), kind)
    if kind == "cell":
        return _cells(_hdf5_array(node), lambda reference: _hdf5(node.file[reference]))
    return _as_saved(_hdf5_array(node), kind)


def _hdf5_array(dataset: Any) -> np.ndarray:
    check_size(dataset.shape[::-1])
    return dataset[()].T


def _cells(cells: np.ndarray, read: Callable[[Any], Any]) -> list[Any]:
    if cells.size != max(cells.shape):
        raise StudyError(f"it is a cell array of shape {cells.shape}; it must be one row or column")
    return list(map(read, cells.ravel()))


def _check_class(kind: str) -> None:
    if kind not in ("double", "single", "logical", "sparse", "cell") and "int" not in kind:
        advice = "write its fields with save -struct" if kind == "struct" else "save a matrix"
        raise StudyError(f"the variable is of MATLAB's class {kind}; {advice}")
