"""The last states of the runs, as arrays found by path.

A path is plain data, so states survive a file without the classes that held them: dicts come
back as dicts, sequences as tuples, and named tuples and modules as named tuples.
"""

import collections
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

# Each entry is ("key", a dict key), ("index", a position) or ("field", an attribute's name).
Path = tuple[tuple[str, Any], ...]
Leaves = dict[Path, np.ndarray]


def gather_final(groups: Iterable[tuple[np.ndarray, Any]], shape: tuple[int, ...]) -> Leaves:
    """Merge the states of groups of settings, each given with its positions in the flat grid.

    Where settings differ in what their states hold, or in its size, NaN fills the gaps.
    """
    parts: dict[Path, list[tuple[np.ndarray, np.ndarray]]] = {}
    for positions, tree in groups:
        for path, array in jax.tree.leaves_with_path(tree):
            parts.setdefault(tuple(map(_entry, path)), []).append((positions, array))
    return {path: _merge(pieces, shape) for path, pieces in parts.items()}


def nest(leaves: Leaves) -> Any:
    """Rebuild the pytree."""
    if set(leaves) == {()}:
        return leaves[()]
    branches: dict[tuple[str, Any], Leaves] = {}
    for path, array in leaves.items():
        # A path ends early only where one setting has an array and another a container.
        branches.setdefault(path[0] if path else ("key", ""), {})[path[1:]] = array
    children = {name: nest(branch) for (_, name), branch in branches.items()}
    kinds = {kind for kind, _ in branches}
    if kinds == {"index"}:
        return tuple(children.get(i) for i in range(max(children) + 1))
    if kinds == {"field"}:
        return _named_tuple(tuple(children), tuple(children.values()))
    return children


def _named_tuple(fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _named_tuple_class(fields)(*values)


@functools.cache
def _named_tuple_class(fields: tuple[str, ...]) -> Any:
    def reduce(self: Any) -> Any:  # pickle could not find the class by its name
        return _named_tuple, (fields, tuple(self))

    base = collections.namedtuple("base", fields, rename=True)  # type: ignore[misc]
    return type("State", (base,), {"__slots__": (), "__reduce__": reduce})


def _entry(key: Any) -> tuple[str, Any]:
    if isinstance(key, jax.tree_util.SequenceKey):
        return "index", key.idx
    if isinstance(key, jax.tree_util.GetAttrKey):
        return "field", key.name
    name = getattr(key, "key", key)
    return "key", name if isinstance(name, int | float | str) else str(name)


def _merge(pieces: list[tuple[np.ndarray, np.ndarray]], shape: tuple[int, ...]) -> np.ndarray:
    count, ndim = int(np.prod(shape[:-1])), max(x.ndim for _, x in pieces)
    if len(pieces[0][0]) == count:
        return pieces[0][1].reshape(shape + pieces[0][1].shape[2:])
    arrays = [x.reshape(x.shape + (1,) * (ndim - x.ndim)) for _, x in pieces]
    sizes = tuple(np.max([x.shape[1:] for x in arrays], axis=0))
    merged = np.empty((count, *sizes), np.result_type(*arrays))
    if sum(x.size for x in arrays) < merged.size:
        merged = np.full(merged.shape, np.nan, np.result_type(merged, float))
    for (positions, _), array in zip(pieces, arrays, strict=True):
        corner: Any = (positions, *map(slice, array.shape[1:]))
        merged[corner] = array
    return merged.reshape(shape + sizes[1:])
