"""The settings and library versions that a result carries, as JSON data."""

import dataclasses
import functools
import importlib.metadata
import platform
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tts_jax._contents import digest
from tts_jax.engine.blocks import Job
from tts_jax.engine.groups import Group
from tts_jax.random import STREAM_VERSION

# A larger array is recorded by its shape and a hash.
MAX_ENTRIES = 10_000


@functools.cache
def versions() -> dict[str, str]:
    libraries = ("tts_jax", "jax", "jaxlib", "equinox", "llvmlite", "numpy", "scipy", "xarray")
    installed = {name: importlib.metadata.version(name) for name in libraries}
    return installed | {"python": platform.python_version()}


def settings(axes: dict[str, np.ndarray], jobs: list[Job], backends: list[str]) -> dict[str, Any]:
    study = jobs[0].study
    algorithms = [
        {
            "positions": job.group.positions.tolist(),
            "backend": backend,
            "algorithm": _describe_group(job.group),
        }
        for job, backend in zip(jobs, backends, strict=True)
    ]
    counted = np.array_equal(study.seeds, np.arange(len(study.seeds)))
    return {
        "steps": study.steps,
        "seeds": len(study.seeds) if counted else _describe(study.seeds),
        "dtype": study.dtype,
        "stream_version": STREAM_VERSION,
        "axes": {name: labels.tolist() for name, labels in axes.items()},
        "algorithms": algorithms,
    }


def _describe_group(group: Group) -> Any:
    """Return the algorithm's fields, nested. One that varies is listed under "by_setting"."""
    leaves = list(group.first.leaves)
    for slot, array in zip(group.slots, group.arrays, strict=True):
        if len(array) > 1:
            leaves[slot] = {"by_setting": array}
        elif not isinstance(leaves[slot], np.ndarray):  # whose digest may be known
            leaves[slot] = array[0]
    return _describe(jax.tree.unflatten(group.first.treedef, leaves))


def _describe(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.repr]
        described = {name: _describe(getattr(value, name, None)) for name in fields}
        return {"class": type(value).__name__} | described
    if isinstance(value, Mapping):
        return {str(key): _describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        if value.size <= MAX_ENTRIES:
            return value.tolist()
        return {"shape": list(value.shape), "sha256": digest(value).hex()}
    if value is None or isinstance(value, int | float | str):
        return value
    return getattr(value, "__qualname__", None) or repr(value)
