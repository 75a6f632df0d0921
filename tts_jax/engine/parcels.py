"""Settings as bytes that another process can read, even if a notebook defined their code."""

import dataclasses
import functools
import io
import pickle
import types
from typing import Any

import cloudpickle
import equinox as eqx
import jax
import numpy as np

from tts_jax.engine.groups import Group, Setting


def pack(group: Group) -> bytes:
    """Pickle all but a group's arrays, of which each task needs only a part."""
    treedef, leaves = group.first
    hollow = [
        np.empty(0) if i in group.slots and isinstance(x, np.ndarray) else x
        for i, x in enumerate(leaves)
    ]
    algorithm, file = jax.tree.unflatten(treedef, hollow), io.BytesIO()
    try:
        _Pickler(file).dump(
            (algorithm, group.structure[1:], group.positions, group.slots, treedef.num_nodes)
        )
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"the algorithm cannot be sent to the executor's workers: {error}. Keep such objects "
            "out of its fields and of the globals that its code uses"
        ) from error
    return file.getvalue()


# JAX keeps every class that is made, and with it the globals of its methods.
@functools.lru_cache(maxsize=256)
def unpack(parcel: bytes) -> Group:
    algorithm, kinds, positions, slots, nodes = pickle.loads(parcel)
    treedef: Any
    leaves, treedef = jax.tree.flatten(algorithm)
    if treedef.num_nodes != nodes:
        raise TypeError(
            "the algorithm holds a class that is registered as a pytree, but not on the workers; "
            "make it an eqx.Module, or define it in a module that they can import"
        )
    return Group((treedef, *kinds), Setting(treedef, leaves), positions, slots, [])


class _Pickler(cloudpickle.Pickler):
    """cloudpickle makes a class empty and fills it in afterwards.

    Equinox registers the pytree as the class is made, so a module would lose its fields.
    """

    def reducer_override(self, value: Any) -> Any:
        recipe = super().reducer_override(value)
        if recipe is NotImplemented or not (
            isinstance(value, type) and issubclass(value, eqx.Module)
        ):
            return recipe
        bases = vars(value).get("__orig_bases__", value.__bases__)
        static = {f.name: f.metadata.get("static", False) for f in dataclasses.fields(value)}
        return (
            _module_class,
            (value.__name__, bases, value.__module__, static),
            *recipe[2:],
        )


def _module_class(name: str, bases: tuple[type, ...], module: str, static: dict[str, bool]) -> type:
    # Keyword-only fields may come in any order. The class gets its own __init__ later.
    fields = {field: eqx.field(static=flag, kw_only=True) for field, flag in static.items()}
    body = fields | {"__annotations__": dict.fromkeys(static, Any), "__module__": module}
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(body))
