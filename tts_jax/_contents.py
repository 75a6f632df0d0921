"""Tell arrays apart by their entries, reading those that cannot change only once.

The settings of a sweep mostly hold the very same problem, whose arrays may be large.
"""

import hashlib
import weakref
from typing import Any

import jax
import numpy as np

from tts_jax._precision import private_copy

# An array of up to this many entries is its own digest.
SHORT = 256
WIDEST = {"f": np.float64, "i": np.int64}

_digests: dict[int, bytes] = {}


def freeze(array: np.ndarray) -> np.ndarray:
    """Make a private array read-only, with any that it is a view of."""
    part: Any = array
    while isinstance(part, np.ndarray):
        part.setflags(write=False)
        part = part.base
    return array


def frozen_copy(array: Any) -> np.ndarray:
    """Return a read-only `private_copy`, which need not be read again for its digest."""
    copy = freeze(private_copy(array))
    if id(array) in _digests and is_frozen(array) and array.dtype == copy.dtype:
        _remember(copy, _digests[id(array)])
    return copy


def is_frozen(array: Any) -> bool:
    if not isinstance(array, np.ndarray):
        return isinstance(array, jax.Array)
    return not array.flags.writeable and (array.base is None or is_frozen(array.base))


def digest(array: Any) -> bytes:
    """Return bytes that depend on an array's values alone, in order, and not on their width."""
    if id(array) in _digests and is_frozen(array):
        return _digests[id(array)]
    values = np.asarray(array)
    values = values.astype(WIDEST.get(values.dtype.kind, values.dtype), "C", copy=False)
    if values.size <= SHORT:
        return values.tobytes()
    found = hashlib.sha256(values.data).digest()
    if is_frozen(array):
        _remember(array, found)
    return found


def _remember(array: Any, found: bytes) -> None:
    weakref.finalize(array, _digests.pop, id(array), None)
    _digests[id(array)] = found
