"""Settings sorted by structure. Those of one structure share a compilation."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from tts_jax._arguments import is_traced
from tts_jax._contents import SHORT, digest, frozen_copy, is_frozen
from tts_jax._precision import is_key
from tts_jax.algorithms.base import Algorithm


class Setting(NamedTuple):
    """An algorithm, flattened, with its own float64 copy of every array."""

    treedef: Any
    leaves: list[Any]


@dataclass(frozen=True)
class Group:
    """Settings that differ in their numbers alone.

    `arrays[i]` stacks leaf `slots[i]` over the settings, or has length 1 if they all agree.
    """

    structure: tuple[Hashable, ...]  # the treedef, and the kind of each leaf
    first: Setting
    positions: np.ndarray  # of the settings, in the flattened grid
    slots: list[int]
    arrays: list[np.ndarray]

    def assemble(self, numbers: Sequence[Any]) -> Algorithm:
        """Return the algorithm with these numbers in its slots."""
        leaves = list(self.first.leaves)
        for slot, number in zip(self.slots, numbers, strict=True):
            leaves[slot] = from_plain(number, leaves[slot])
        return jax.tree.unflatten(self.first.treedef, leaves)

    def is_built_in(self) -> bool:
        """Tell whether the structure holds none of the user's code, which could change unseen."""

        def ours(treedef: Any) -> bool:
            node = treedef.node_data()
            mine = node is None or node[0].__module__.partition(".")[0] in ("tts_jax", "builtins")
            return mine and all(map(ours, treedef.children()))

        return len(self.slots) == len(self.first.leaves) and ours(self.first.treedef)


def to_plain(x: Any) -> Any:
    """Return a key's data, as kernels and files hold plain arrays only."""
    return jax.random.key_data(x) if is_key(x) else x


def from_plain(x: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(x, dtype=like.dtype) if is_key(like) else x


def flatten(algorithm: Algorithm, previous: Setting | None) -> Setting:
    """Copy an algorithm. An array that equals its like in the previous setting is stored once."""
    leaves, treedef = jax.tree.flatten(algorithm)
    if is_traced(leaves):
        raise TypeError(
            "the algorithm is traced by jit, vmap or grad; tts.run and tts.sweep need concrete "
            "numbers. Inside a transformation, call its init and step in your own lax.scan"
        )
    earlier = dict(enumerate(previous.leaves if previous else []))
    for i, leaf in enumerate(leaves):
        if _is_array(leaf):
            if _identical(leaf, earlier.get(i)):
                leaves[i] = earlier[i]
                continue
            leaves[i] = leaf if is_key(leaf) else frozen_copy(leaf)
        if eqx.is_inexact_array_like(leaf) and np.isnan(leaves[i]).any():
            path = jax.tree_util.keystr(jax.tree.leaves_with_path(algorithm)[i][0])
            raise ValueError(f"algorithm{path} holds NaN; it must hold numbers")
    return Setting(treedef, leaves)


def group_settings(
    settings: Sequence[Setting], positions: Iterable[int], floats: bool
) -> list[Group]:
    """Sort some of the settings. With `floats`, Python floats count as numbers, not structure."""

    def is_number(leaf: Any) -> bool:
        return _is_array(leaf) or (floats and isinstance(leaf, float))

    def kind(leaf: Any) -> tuple[Any, Any]:
        if is_number(leaf):
            return np.shape(leaf), getattr(leaf, "dtype", np.dtype(float))
        return type(leaf), leaf if isinstance(leaf, int | float | str) else id(leaf)

    members: dict[tuple[Hashable, ...], list[int]] = {}
    for position in positions:
        treedef, leaves = settings[position]
        members.setdefault((treedef, *map(kind, leaves)), []).append(position)

    groups = []
    for structure, chosen in members.items():
        first = settings[chosen[0]]
        slots = [i for i, leaf in enumerate(first.leaves) if is_number(leaf)]
        arrays = [_stack([settings[position].leaves[i] for position in chosen]) for i in slots]
        groups.append(Group(structure, first, np.array(chosen), slots, arrays))
    return groups


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"
    return eqx.is_array(leaf) and (is_key(leaf) or leaf.dtype.kind not in "OSU")


def _identical(x: Any, copy: Any) -> bool:
    """Tell whether `copy` is what `private_copy` would make of an array."""
    if not isinstance(copy, np.ndarray) or x.shape != copy.shape:
        return False
    if x.dtype != copy.dtype and (is_key(x) or not x.dtype.kind == copy.dtype.kind == "f"):
        return False
    if x.size <= SHORT:
        return np.asarray(x, copy.dtype).tobytes() == copy.tobytes()
    if is_frozen(x):
        return digest(x) == digest(copy)
    bits = np.dtype(f"u{min(copy.itemsize, 8)}")  # so that -0.0 is not 0.0
    return np.array_equal(np.ascontiguousarray(x, copy.dtype).view(bits), copy.view(bits))


def _stack(leaves: list[Any]) -> np.ndarray:
    arrays = [x if isinstance(x, np.ndarray) else np.asarray(to_plain(x)) for x in leaves]
    agree = all(x is arrays[0] or _identical(x, arrays[0]) for x in arrays)
    return arrays[0][None] if agree else np.stack(arrays)
