"""From the values of a study file to the arguments of Python constructors, by their signatures."""

import re
from collections.abc import Iterator
from inspect import Parameter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from tts_jax._arguments import real_array, whole_number
from tts_jax.engine.study import run
from tts_jax.problems.mdp.model import FiniteMDP
from tts_jax.studies import constructors
from tts_jax.studies.constructors import check_keys
from tts_jax.studies.document import as_path
from tts_jax.studies.matrices import SUFFIXES, Purpose, read_matrix
from tts_jax.studies.mistakes import StudyError, blamed_on, suggestion
from tts_jax.studies.recipes import Call, Pick, Recipe
from tts_jax.tuning.choice import tune

MAX_VALUES = 10**6
SPACINGS = ("geomspace", "linspace", "range")
# A table with one of these keys stands for a value. Any other is a dict.
FORMS = ("type", "import", "file", "axis", *SPACINGS)

_NUMBER = r"\s*([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*"
_FRACTION = re.compile(f"{_NUMBER}(?:/{_NUMBER})?", re.ASCII)
_TEXT = {"str", "Path", "PathLike", "None", "NoneType", "Optional", "Union"}
_RUN_OPTIONS = set(constructors.parameters(run) or ()) - {"algorithm"}
ABOVE_THE_TABLES = "the options of a run go above the first [table]"


class Slot(NamedTuple):
    """Where a value goes: its place in the file, its argument, and the words of its annotation."""

    place: str
    purpose: Purpose
    words: set[str]

    def inner(self, step: str) -> "Slot":
        return Slot(self.place + step, self.purpose._replace(argument=""), set())


class Reader:
    """Reads values, and notes the files and the axes that they use."""

    def __init__(self, axes: dict[str, list[Any]], tables: dict[str, Any]):
        self.files: dict[Path, None] = {}
        self.shapes: dict[str, None] = {}
        self.uses: dict[str, list[str]] = {axis: [] for axis in axes}
        self.took_problem = False
        self._axes, self._open = axes, list[str]()
        self._by_name = set(axes) - set(_named_axes(tables))
        self._matrices: dict[str, Any] = {}
        self._problem = None
        self._problem = self.top("problem", tables)

    def top(self, name: str, tables: dict[str, Any]) -> Any:
        """Read the problem or the algorithm, which may be an axis. None if it is neither."""
        slot = Slot(name, Purpose(name, built_in=True), set())
        if name in tables:
            return self.value(tables[name], slot)
        return self._pick(name, slot) if name in self._by_name else None

    def value(self, raw: Any, slot: Slot) -> Any:
        if isinstance(raw, dict):
            return self._table(raw, slot)
        if isinstance(raw, list):
            return self._list(raw, slot)
        if isinstance(raw, str):
            return self._text(raw, slot)
        # TOML's 1e3 is a float, and its 1 an integer.
        if type(raw) is float and raw.is_integer() and slot.words - _TEXT == {"int"}:
            return int(raw)
        return float(raw) if type(raw) is int and slot.words - _TEXT == {"float"} else raw

    def _text(self, text: str, slot: Slot) -> Any:
        if text.lower() == "none" and slot.words != {"str"}:
            return None
        if slot.words and slot.words <= _TEXT:
            return as_path(text) if "Path" in slot.words else text
        if text.lower().endswith((*SUFFIXES, ".xlsx", ".xls", ".ods")) and not (
            "str" in slot.words or "FiniteMDP" in slot.words
        ):
            return self._matrix({"file": text}, slot)
        if slot.purpose.is_among(["problem", "algorithm"]):
            return self._call({"type": text}, slot)
        if "FiniteMDP" in slot.words:
            return Call(slot.place, FiniteMDP.from_gymnasium, {"env": text})
        if re.fullmatch(r"[-+]?\d[\d.]*,[\d,.]*\d([eE][-+]?\d+)?", text):
            raise StudyError(f"{slot.place} is {text!r}; write a decimal point, and no comma")
        with blamed_on(slot.place):
            number = as_number(text)
        return text if isinstance(number, str) else self.value(number, slot)

    def _list(self, raw: list[Any], slot: Slot) -> Any:
        items = [
            x if type(x) in (int, float) else self.value(x, slot.inner(f"[{i}]"))
            for i, x in enumerate(raw)
        ]
        # The built-in constructors take lists, and JAX code needs arrays.
        array = not slot.purpose.built_in and not slot.words & {"list", "List", "Sequence"}
        kind = tuple if slot.words & {"tuple", "Tuple"} else _as_array if array else list
        if any(isinstance(item, Recipe) for item in items):
            parts = {str(i): item for i, item in enumerate(items)}
            return Call(slot.place, lambda **parts: kind(list(parts.values())), parts)
        return kind(items)

    def _table(self, table: dict[str, Any], slot: Slot) -> Any:
        form = next((form for form in FORMS if form in table), None)
        if form == "type":
            return self._call(table, slot)
        if form == "file":
            return self._matrix(table, slot)
        if form is None:
            return self._dict(table, slot)
        check_keys(slot.place, table, [form], f"{form} stands alone in its table")
        if form == "axis":
            return self._pick(table[form], slot)
        with blamed_on(slot.place):
            return self._resolve(table[form]) if form == "import" else _spaced(form, table[form])

    def _dict(self, table: dict[str, Any], slot: Slot) -> Any:
        keys = [int(key) if key.isdecimal() else key for key in table]
        if slot.purpose.built_in and not (keys and all(isinstance(key, int) for key in keys)):
            close = next(filter(None, (suggestion(key, FORMS) for key in table)), "")
            raise StudyError(
                f'{slot.place} has no type{close}; name its constructor, with type = "...". '
                "To sweep it, list its values under [axes]"
            )
        parts = {key: self.value(x, slot.inner(f".{key}")) for key, x in table.items()}
        return Call(slot.place, lambda **parts: dict(zip(keys, parts.values(), strict=True)), parts)

    def _call(self, table: dict[str, Any], slot: Slot) -> Call:
        given, place = {key: x for key, x in table.items() if key != "type"}, slot.place
        with blamed_on(f"{place}.type"):
            if not callable(function := self._resolve(table["type"])):
                raise StudyError(
                    f"it cannot be called; for an object, use import = {table['type']!r}"
                )
        parameters = constructors.parameters(function)
        named = {k: x for k, x in (parameters or {}).items() if x.kind is not Parameter.VAR_KEYWORD}
        if named == parameters:
            check_keys(place, _RUN_OPTIONS.intersection(given), named, ABOVE_THE_TABLES)
            check_keys(
                place, given, named, f"{table['type']} takes {', '.join(named) or 'nothing'}"
            )

        arguments = {}
        for name in named | given:
            purpose = Purpose(name, tuple(named), constructors.is_built_in(function))
            inner = Slot(f"{place}.{name}", purpose, constructors.annotation_words(named.get(name)))
            if name in given:
                arguments[name] = self.value(given[name], inner)
            elif name == "problem" and self._problem is not None:
                arguments[name], self.took_problem = self._problem, True
            elif name in self._by_name and name not in self._open:
                arguments[name] = self._pick(name, inner)
            elif constructors.is_required(named[name]) and (function, name) != (tune, "steps"):
                fix = "add a [problem] table" if name == "problem" else f"{table['type']} needs it"
                close = suggestion(name, self._by_name) and ", and no axis has exactly that name"
                raise StudyError(f"{inner.place} is missing{close}; {fix}")
        return Call(place, None if function is tune else constructors.by_name(function), arguments)

    def _pick(self, axis: Any, slot: Slot) -> Pick:
        if not isinstance(axis, str) or axis not in self._axes:
            hint = suggestion(str(axis), self._axes)
            raise StudyError(f"{slot.place}: [axes] has no axis {axis!r:.60}{hint}")
        if axis in self._open:
            raise StudyError(f"{slot.place}: the values of the axis {axis!r} use that same axis")
        self.uses[axis].append(slot.place)
        self._open.append(axis)
        values = [self.value(x, slot) for x in self._axes[axis]]
        return Pick(self._open.pop(), values)

    def _resolve(self, name: Any) -> Any:
        value = constructors.resolve(name)
        if source := constructors.source_of(value):
            self.files[Path(source)] = None
        return value

    def _matrix(self, table: dict[str, Any], slot: Slot) -> Any:
        check_keys(slot.place, table, list(constructors.parameters(read_matrix) or ())[1:])
        if (key := repr((table, slot.purpose))) not in self._matrices:
            with blamed_on(slot.place):
                path = as_path(table["file"])
            with blamed_on(f"{slot.place}: {path}"):
                options = {name: x for name, x in table.items() if name != "file"}
                self._matrices[key] = value = read_matrix(slot.purpose, path, **options)
            self.files[path] = self.shapes[f"{slot.place}: {_shape(value)}, from {path}"] = None
        return self._matrices[key]


def as_number(text: str) -> str | float:
    """Return the value of a number or a fraction in quotes, and any other text as it is."""
    if not (found := _FRACTION.fullmatch(text)):
        return text
    return int(text) if text.isdecimal() else float(found[1]) / float(found[2] or 1)


def _named_axes(raw: Any) -> Iterator[Any]:
    if isinstance(raw, dict) and "type" not in raw and isinstance(raw.get("axis"), str):
        yield raw["axis"]
    if isinstance(raw, dict | list):
        for item in raw.values() if isinstance(raw, dict) else raw:
            yield from _named_axes(item)


def _spaced(form: str, raw: Any) -> np.ndarray:
    if not isinstance(raw, list) or len(raw) not in ((2, 3) if form == "range" else (3,)):
        wanted = (
            "[start, stop] or [start, stop, step]" if form == "range" else "[first, last, count]"
        )
        raise StudyError(f"{form} is {raw!r:.60}; it must be {wanted}")
    numbers = [as_number(x) if isinstance(x, str) else x for x in raw]
    if form == "range":
        values = range(*(whole_number(form, x, -(2**62), 2**62) for x in numbers))
        whole_number("the length of range", len(values), 1, MAX_VALUES)
        return np.array(values)
    first, last = real_array(form, numbers[:2])
    if form == "geomspace" and np.sign(first) * np.sign(last) <= 0:
        raise StudyError(f"geomspace goes from {first:g} to {last:g}; it cannot reach or cross 0")
    return getattr(np, form)(first, last, whole_number("the count", numbers[2], 1, MAX_VALUES))


def _as_array(items: list[Any]) -> Any:
    """Return an array if the items are numbers, or arrays of one shape."""
    numeric = all(isinstance(item, int | float | np.ndarray) for item in items)
    return np.array(items) if numeric and len(set(map(np.shape, items))) == 1 else items


def _shape(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value)} matrices"
    size = " × ".join(map(str, value.shape)) + " numbers" * (value.ndim == 1)
    return (size or "a number") + ", sparse" * scipy.sparse.issparse(value)
