"""Settings as bytes that another process can read, even if a notebook defined their code."""

import dataclasses
import io
import pickle
import types
from typing import Any

import cloudpickle
import equinox as eqx
import jax

from tts_jax.engine.groups import Group, Setting


def pack(group: Group) -> bytes:
    algorithm, file = jax.tree.unflatten(*group.first), io.BytesIO()
    try:
        _Pickler(file).dump((algorithm, group.structure[1:], group.positions, group.slots))
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"the algorithm cannot be sent to the executor's workers: {error}. Keep such objects "
            "out of its fields and of the globals that its code uses"
        ) from error
    return file.getvalue()


def unpack(parcel: bytes, arrays: list[Any]) -> Group:
    algorithm, kinds, positions, slots = pickle.loads(parcel)
    leaves, treedef = jax.tree.flatten(algorithm)
    return Group((treedef, *kinds), Setting(treedef, leaves), positions, slots, arrays)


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
        static = {f.name: f.metadata.get("static", False) for f in dataclasses.fields(value)}
        return (
            _module_class,
            (value.__name__, value.__bases__, value.__module__, static),
            *recipe[2:],
        )


def _module_class(name: str, bases: tuple[type, ...], module: str, static: dict[str, bool]) -> type:
    # Keyword-only fields may come in any order. The class gets its own __init__ later.
    fields = {field: eqx.field(static=flag, kw_only=True) for field, flag in static.items()}
    body = fields | {"__annotations__": dict.fromkeys(static, Any), "__module__": module}
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(body))
