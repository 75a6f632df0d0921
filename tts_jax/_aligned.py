"""Arrays that start a cache line. A vector that straddles two takes twice as long to load."""

import math

import numpy as np

CACHE_LINE = 64


def whole_lines(count: int, dtype: np.dtype) -> int:
    """Return the entries in the cache lines that so many need."""
    return count + -count % (CACHE_LINE // dtype.itemsize)


def aligned_copy(array: np.ndarray, dtype: np.dtype, row_length: int | None = None) -> np.ndarray:
    """Copy an array, with room after each row if that is to be longer."""
    shape = (*array.shape[:-1], row_length or array.shape[-1])
    room = np.empty(math.prod(shape) + CACHE_LINE, dtype)
    copy = room[-room.ctypes.data % CACHE_LINE // dtype.itemsize :][: math.prod(shape)]
    (copy := copy.reshape(shape))[..., : array.shape[-1]] = array
    return copy
