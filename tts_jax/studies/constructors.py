"""What a study file's `type` names, and the arguments that it takes."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable
from inspect import Parameter
from typing import Any

import tts_jax
from tts_jax._extras import EXTRAS, import_extra
from tts_jax.studies.mistakes import StudyError, suggestion


def resolve(name: Any) -> Any:
    """Return a public name of tts_jax, such as "catalog.baird", or anything by its import path."""
    if not isinstance(name, str) or not re.fullmatch(r"\w+([.:]\w+)*", name):
        raise StudyError(f'{name!r:.60} is not a name, such as "LSA" or "my_module.MyProblem"')
    first, *rest = re.split("[.:]", name)
    if first in ("tts", "tts_jax"):
        found: Any = tts_jax
    elif first in tts_jax.__all__ and ":" not in name:
        found = getattr(tts_jax, first)
    elif not rest or (found := _module(first)) is None:
        catalog = {entry: f"catalog.{entry}" for entry in tts_jax.catalog.__all__}
        known = [*tts_jax.__all__, *catalog.values()]
        raise StudyError(
            f"{name!r} is unknown{suggestion(catalog.get(name, name), known)}. Give a name of "
            'tts_jax, or "module.Name" with the module installed or beside the study file'
        )
    for part in rest:
        if not hasattr(found, part) and hasattr(found, "__path__"):
            _module(f"{found.__name__}.{part}")
        if not hasattr(found, part):
            owner = getattr(found, "__file__", None) or getattr(found, "__name__", found)
            raise StudyError(f"{owner} has no {part!r}{suggestion(part, dir(found))}")
        found = getattr(found, part)
    return found


def _module(name: str) -> Any:
    """Import a module, or return None if there is none. What it fails to import is an error."""
    if name in EXTRAS:
        return import_extra(name)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None


def source_of(value: Any) -> str | None:
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    return None if is_built_in(value) else getattr(module, "__file__", None)


def is_built_in(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("tts_jax.")


def parameters(function: Callable[..., Any]) -> dict[str, Parameter] | None:
    """Return the named parameters, or None if the function does not tell them."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return None
    found = dict(signature.parameters)
    for name in [name for name, x in found.items() if x.kind is x.VAR_KEYWORD]:
        if is_built_in(function):
            # Their options go to the parent class, or to the class that they return.
            heir = (
                function.__mro__[1] if isinstance(function, type) else signature.return_annotation
            )
            more = inspect.signature(heir).parameters.items()
            del found[name]
            found |= {key: x.replace(default=None) for key, x in more if key not in found}
    return found


def is_required(parameter: Parameter) -> bool:
    variable = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return parameter.default is Parameter.empty and not variable


def annotation_words(parameter: Parameter | None) -> set[str]:
    """Return the names in an annotation, which may itself be a string."""
    if parameter is None or parameter.annotation is Parameter.empty:
        return set()
    text = inspect.formatannotation(parameter.annotation)
    return {name.rpartition(".")[2] for name in re.findall(r"[\w.]+", text)}


def by_name(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function take by name the parameters that have no keyword, such as `*args`."""
    kinds = {name: x.kind for name, x in (parameters(function) or {}).items()}

    def call(**named: Any) -> Any:
        positional = []
        for name in filter(named.__contains__, kinds):
            if kinds[name] is Parameter.POSITIONAL_ONLY:
                positional.append(named.pop(name))
            elif kinds[name] is Parameter.VAR_POSITIONAL:
                positional.extend(named.pop(name))
        return function(*positional, **named)

    return call


def check_keys(place: str, keys: Iterable[str], known: Collection[str], advice: str = "") -> None:
    for key in keys:
        if key not in known:
            raise StudyError(
                f"{place}{'.' * bool(place)}{key} is unknown{suggestion(key, known)}; "
                f"{advice or 'the keys here are ' + ', '.join(known)}"
            )
