"""Turn what users pass into private float64 arrays, or say what is wrong with it."""

import difflib
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import scipy.sparse


def is_traced(tree: Any) -> bool:
    if isinstance(tree, float | int | np.ndarray):  # a sweep asks this of each setting's numbers
        return False
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def real_array(name: str, value: Any, allow_minus_inf: bool = False) -> np.ndarray:
    """Return a float64 copy of an array of finite real numbers."""
    if isinstance(value, float | int) and abs(value) < 2**63:
        return np.array(value, np.float64)
    if is_traced(value):
        raise TypeError(
            f"{name} is traced by jit, vmap or grad, but needs concrete numbers; "
            "build it outside the transformation, and vary it with tts.sweep"
        )
    try:
        if np.iscomplexobj(value) or np.ma.is_masked(value):
            raise TypeError("it has complex or masked entries")
        if value is None or np.asarray(value).dtype.kind in "SUMm":
            raise TypeError(f"it is {value!r:.60}")
        array = np.array(value, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a real number or a dense array of them: {error}") from None
    if not (usable := _usable(array, allow_minus_inf)).all():
        index = np.argwhere(~usable)[0].tolist()
        raise ValueError(f"{name}{index or ''} is {array[tuple(index)]}; it must be finite")
    return array


def _usable(array: np.ndarray, allow_minus_inf: bool) -> np.ndarray:
    return array < np.inf if allow_minus_inf else np.isfinite(array)


def real_sparse(name: str, value: Any, allow_minus_inf: bool = False) -> scipy.sparse.coo_array:
    """Return a float64 copy of a SciPy sparse array, with no repeated or zero entries."""
    array = scipy.sparse.coo_array(value, copy=True)
    for i in np.flatnonzero(~_usable(array.data, allow_minus_inf))[:1]:
        index = [int(axis[i]) for axis in array.coords]
        raise ValueError(f"{name}{index} is {array.data[i]}; it must be finite")
    array.data = real_array(name, array.data, allow_minus_inf)
    array.sum_duplicates()
    array.eliminate_zeros()
    return array


def shaped(name: str, value: Any, shape: tuple[int, ...], reason: str) -> np.ndarray:
    """Return an array of the given shape. A vector may be given as a row or a column."""
    array = real_array(name, value)
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"{name} has shape {array.shape}; it must be {shape}, {reason}")
    return array.reshape(shape)


def square_matrix(name: str, value: Any) -> np.ndarray:
    array = real_array(name, value)
    if array.size == 1:
        return array.reshape(1, 1)
    if array.ndim != 2 or array.shape[0] != array.shape[1] or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}; it must be a square matrix")
    return array


def symmetric_matrix(name: str, value: Any, size: int, reason: str, definite: bool) -> np.ndarray:
    """Return a positive (semi)definite matrix. A number stands for that multiple of I."""
    array = real_array(name, value)
    matrix = array * np.eye(size) if array.ndim == 0 else shaped(name, array, (size, size), reason)
    unitless = _unit_diagonal(matrix)
    # The tolerances pass a matrix that was computed in float32.
    if np.abs(unitless - unitless.T).max() > 1e-5:
        raise ValueError(f"{name} is not symmetric; pass ({name} + {name}.T) / 2 if you mean that")
    matrix = (matrix + matrix.T) / 2
    semidefinite = np.diag(matrix).min() >= 0 and np.linalg.eigvalsh(unitless)[0] > -1e-6
    if not (is_definite(matrix) if definite else semidefinite):
        raise ValueError(
            f"{name} has the eigenvalue {np.linalg.eigvalsh(matrix)[0]:.3g}; "
            f"it must be positive {'definite' if definite else 'semidefinite'}"
        )
    return matrix


def is_definite(matrix: np.ndarray) -> bool:
    """Tell whether a symmetric matrix is positive definite, whatever the units of its axes."""
    return bool(np.linalg.eigvalsh(_unit_diagonal(matrix))[0] > 1e-13)


def _unit_diagonal(matrix: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.abs(np.diag(matrix)))
    scale[scale == 0] = scale.max() or 1
    return matrix / np.outer(scale, scale)


def magnitude(name: str, value: Any, *, allow_zero: bool = True) -> np.ndarray:
    """Return a single non-negative number."""
    number = real_array(name, value)
    if number.ndim:
        raise ValueError(
            f"{name} has shape {number.shape}; it must be one number (tts.sweep tries several)"
        )
    if (size := number.item()) < 0 or (size == 0 and not allow_zero):
        raise ValueError(f"{name} is {number:g}; it must be positive{' or zero' * allow_zero}")
    return number


def fraction(name: str, value: Any, *, allow_one: bool = False) -> np.ndarray:
    """Return a single number from 0 up to 1."""
    number = magnitude(name, value)
    if number > 1 or (number == 1 and not allow_one):
        raise ValueError(
            f"{name} is {number:g}; it must be {'at most' if allow_one else 'below'} 1"
        )
    return number


def whole_number(name: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    """Return an integer. Whole floats, such as 1e6, count."""
    if type(value) is not int and (np.ndim(value) or np.asarray(value).dtype.kind not in "iuf"):
        raise TypeError(f"{name} is {value!r:.60}; it must be a whole number")
    if not (low <= value < math.inf and value == int(value) and int(value) <= high):
        hint = ", so round it" if low <= value <= high else ""
        raise ValueError(f"{name} is {value}; it must be a whole number from {low} to {high}{hint}")
    return int(value)


def step_count(name: str, value: Any, low: int = 0) -> Any:
    """Return a number of steps as an array leaf, so that a new one compiles nothing."""
    return value if is_traced(value) else np.array(whole_number(name, value, low))


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r:.60}; it must be True or False")
    return bool(value)


def check_instance(name: str, value: Any, base: type, example: str) -> None:
    if not isinstance(value, base):
        found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise TypeError(
            f"{name} is {found}; it must be an instance of {base.__name__}, such as {example}"
        )


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        close = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise ValueError(f"{name}: {value!r} is unknown{hint}; choose from {choices}")
    return value
