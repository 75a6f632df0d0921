"""Results as netCDF files. They hold data only; `docs/results.md` gives the layout."""

import json
import math
import os
import tempfile
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import xarray as xr

from tts_jax.results.final import Leaves
from tts_jax.results.predictions import Columns

FORMAT_VERSION = 2
CHUNK_ENTRIES = 2**16

Contents = tuple[xr.Dataset, Leaves, dict[str, Any], dict[str, str], Columns]


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    """Write beside the target and rename, so that a failure leaves any earlier file whole."""
    data, final, settings, versions, columns = contents
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"path is the folder {target}; add a file name, such as result.nc")
    runs = data["diverged"].dims
    states = xr.Dataset(
        {
            f"leaf {i}": (
                (*runs, *(f"leaf {i} axis {j}" for j in range(array.ndim - len(runs)))),
                array,
                {"path": json.dumps(leaf_path)},
            )
            for i, (leaf_path, array) in enumerate(final.items())
        }
    )
    data = data.assign_attrs(
        tts_jax_format=FORMAT_VERSION, settings=json.dumps(settings), versions=json.dumps(versions)
    )
    theory = xr.Dataset({name: (("setting", "step")[: x.ndim], x) for name, x in columns.items()})

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tts_jax-", dir=target.parent) as folder:
        draft = Path(folder, "result.nc")
        _write_group(draft, data.assign_attrs(has_theory=int(bool(columns))), mode="w")
        if columns:
            _write_group(draft, theory, mode="a", group=_THEORY)
        _write_group(draft, states, mode="a", group=_STATES)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)


def read(path: str | os.PathLike[str]) -> Contents:
    source = Path(path).expanduser()
    # Given a path, xarray may serve a handle that it holds to a file since replaced.
    with source.open("rb") as file:
        data = _read_group(file, None)
        _check_version(source, data.attrs.pop("tts_jax_format", None))
        states = _read_group(file, _STATES).values()
        theory = _read_group(file, _THEORY) if data.attrs.pop("has_theory", 0) else xr.Dataset()
    settings, versions = (json.loads(data.attrs.pop(name)) for name in ("settings", "versions"))
    final = {tuple(map(tuple, json.loads(x.attrs["path"]))): x.values for x in states}
    return data, final, settings, versions, {str(name): x.values for name, x in theory.items()}


def _check_version(source: Path, version: int | None) -> None:
    if version is None:
        raise ValueError(f"{source} is a netCDF file, but not one that Result.save wrote")
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"{source} has format version {version}, and this release reads 1 to {FORMAT_VERSION}; "
            "upgrade tts_jax"
        )


# No escaped name can be these, so they cannot clash with a metric or an axis.
_STATES, _THEORY = "final+states", "linear+theory"


def _write_group(path: Path, data: xr.Dataset, **options: Any) -> None:
    # netCDF forbids some characters in names, such as the slash in "loss/train". And it lists
    # the coordinates that are not dimensions with spaces between them.
    listed = set(data.coords) - set(data.dims)
    data = _renamed(
        data, lambda name: urllib.parse.quote(name, " " * (name not in listed)).replace(".", "%2E")
    )
    # HDF5 has no checksum for text of varying length.
    variables = data.variables.items()
    checksums = {
        name: {"fletcher32": True, "chunksizes": _chunk(x.shape)}
        for name, x in variables
        if x.size and x.ndim and x.dtype.kind not in "OU"
    }
    data.to_netcdf(path, engine="h5netcdf", encoding=checksums, **options)


def _chunk(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Choose chunks that are contiguous in memory. HDF5's own are gathered entry by entry."""
    lengths, room = list[int](), CHUNK_ENTRIES
    for length in reversed(shape):
        # Even parts, as the last chunk takes as much of the file as any.
        lengths.append(math.ceil(length / math.ceil(length / room)))
        room = max(room // length, 1)
    return tuple(reversed(lengths))


def _read_group(file: BinaryIO, group: str | None) -> xr.Dataset:
    try:
        file.seek(0)
        data = xr.load_dataset(file, engine="h5netcdf", group=group)
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(
            f"{file.name} is truncated, damaged or not a saved result: {error}"
        ) from error
    return _renamed(data.drop_encoding(), urllib.parse.unquote)


def _renamed(data: xr.Dataset, rename: Callable[[str], str]) -> xr.Dataset:
    names = {name: rename(str(name)) for name in {*data.variables, *data.dims}}
    return data.rename({old: new for old, new in names.items() if old != new})
