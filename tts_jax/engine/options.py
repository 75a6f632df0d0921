"""The options of a study, checked before any work."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from tts_jax._arguments import one_of, whole_number
from tts_jax._precision import is_key
from tts_jax.results.labels import PREFIX

MAX_STEPS = 2**53  # schedules get k as a float64
RESERVED_NAMES = ("seed", "step", "diverged", "lost")
# xarray would take `sel(drop=1)` for its own option, and select nothing.
XARRAY_OPTIONS = ("drop", "indexers", "missing_dims")


class Axis(NamedTuple):
    values: list[Any]
    labels: np.ndarray


def check_memory(needed: int, what: str) -> None:
    # A third stays free for the copies that statistics make.
    free = psutil.virtual_memory().available
    if 3 * needed > 2 * free:
        raise MemoryError(
            f"{what} would take {needed / 1e9:,.1f} GB, too much for the {free / 1e9:,.1f} GB of "
            "free memory; use fewer seeds, a shorter record, fewer metrics or smaller axes, "
            'or keep="summary"'
        )


def as_seeds(seeds: Any) -> np.ndarray:
    if isinstance(seeds, jax.Array) and (is_key(seeds) or seeds.dtype == np.uint32):
        raise TypeError("seeds is a JAX key; pass a count, or a list of integers")
    if not _is_sequence(seeds):
        count = whole_number("seeds", seeds, 1)
        check_memory(32 * count, f"{count:,} seeds")
        return np.arange(count)
    array = _whole_numbers("seeds", seeds, 2**63 - 1)
    values, counts = np.unique(array, return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"seeds repeats {values[counts.argmax()]}; each run needs its own seed")
    return array


def as_record(record: Any, steps: int) -> np.ndarray:
    if record is None:
        return log_steps(steps)
    if not _is_sequence(record):
        raise TypeError(f"record is {record!r}; it must list steps, such as [0, {steps}]")
    return np.unique(_whole_numbers("record", record, steps))


def log_steps(last: int) -> np.ndarray:
    """Return 0, about ten steps a decade with every power of ten among them, and the last."""
    steps = {round(10 ** (tenth / 10) * 10**decade) for decade in range(16) for tenth in range(10)}
    return np.array(sorted({0, last, *(step for step in steps if step < last)}))


def as_dtype(dtype: Any) -> str:
    """Take a name, or a type of NumPy or JAX."""
    return one_of("dtype", getattr(dtype, "__name__", str(dtype)), ["float64", "float32"])


def as_metrics(metrics: Any) -> tuple[str, ...] | None:
    if metrics is None:
        return None
    names = tuple(metrics) if _is_sequence(metrics) else (metrics,)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"metrics is {metrics!r}; list some names, or pass None to record all")
    return tuple(dict.fromkeys(names))


def as_axes(axes: Any) -> dict[str, Axis]:
    if not isinstance(axes, Mapping):
        raise TypeError(f"axes is {axes!r:.60}; it must be a dict such as {{'step_size': [...]}}")
    return {name: _axis(name, values) for name, values in axes.items()}


def check_key(owner: str, name: Any) -> None:
    """Refuse a name that an axis or a metric cannot have in a result."""
    if not isinstance(name, str) or not name or name in RESERVED_NAMES:
        raise ValueError(f"{owner} has the key {name!r}; use a string other than {RESERVED_NAMES}")


def _axis(name: Any, values: Any) -> Axis:
    check_key("axes", name)
    if name in XARRAY_OPTIONS:
        raise ValueError(f"axes has the key {name!r}, which xarray keeps for an option; rename it")
    if name.startswith(PREFIX):
        raise ValueError(f"axes has the key {name!r}, and results keep {PREFIX!r}; rename it")
    if not _is_sequence(values) or isinstance(values, set | frozenset):
        raise TypeError(f"axes[{name!r}] is {values!r:.60}; it must be a list of values")
    if isinstance(values, range):
        check_memory(64 * len(values), f"axes[{name!r}]")
    keys = list(np.asarray(values) if isinstance(values, jax.Array) else values)
    if not keys:
        raise ValueError(f"axes[{name!r}] is empty; give it at least one value")
    labels = _labels(keys)
    if len(np.unique(labels)) < len(labels):
        raise ValueError(f"axes[{name!r}] repeats a value; list each one once")
    return Axis(list(values.values()) if isinstance(values, Mapping) else keys, labels)


def _labels(values: list[Any]) -> np.ndarray:
    """Label numbers by themselves, other short values by their text, and the rest by position."""
    # A float32 goes through its text, so that 0.1 is labelled 0.1.
    scalars: list[Any] = [float(str(x)) if isinstance(x, np.float32) else x for x in values]
    scalars = [x.item() if getattr(x, "shape", None) == () else x for x in scalars]
    if all(isinstance(x, int | float) for x in scalars) and np.array(scalars).dtype != object:
        return np.array(scalars)
    texts = [str(getattr(x, "__name__", x)) for x in scalars]
    readable = len(set(texts)) == len(texts) and all(len(t) <= 60 and "\n" not in t for t in texts)
    if readable or all(isinstance(x, str) for x in scalars):
        return np.array(texts, object)
    return np.arange(len(values))


def _is_sequence(value: Any) -> bool:
    return (
        isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    )


def _whole_numbers(name: str, values: Any, high: int) -> np.ndarray:
    if isinstance(values, range):
        check_memory(64 * len(values), f"{name}, with {len(values):,} entries,")
    values = np.asarray(values) if hasattr(values, "shape") else list(values)
    array = np.asarray(values)
    if array.ndim != 1 or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}; it must be a flat list, not empty")
    if array.dtype.kind not in "iu":  # from the originals, which a float array may have rounded
        return np.array([whole_number(f"{name}[{i}]", x, 0, high) for i, x in enumerate(values)])
    for i in (array.argmin(), array.argmax()):
        whole_number(f"{name}[{i}]", array[i], 0, high)
    return array.astype(np.int64)
