"""A study file, read and checked. `docs/command-line.md` gives its form."""

import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tts_jax._arguments import check_instance, whole_number
from tts_jax.algorithms.base import Algorithm
from tts_jax.engine import options
from tts_jax.engine.study import run
from tts_jax.results.summary import short
from tts_jax.studies import constructors, recipes
from tts_jax.studies.document import as_path, read_document
from tts_jax.studies.matrices import TEXT_SUFFIXES, Purpose
from tts_jax.studies.mistakes import StudyError, blamed_on
from tts_jax.studies.values import ABOVE_THE_TABLES, FORMS, MAX_VALUES, Reader, Slot, as_number

_PARTS = ("problem", "algorithm", "axes", "output")
_MISREAD = (
    "\n  If a text file's shape is not what you meant: a header of numbers needs header = true, a "
    "column of labels needs index = true, and decimal commas between commas need quotes"
)
_OPTIONS = {
    name: parameter
    for name, parameter in (constructors.parameters(run) or {}).items()
    if name not in ("algorithm", "checkpoint")
}


@dataclasses.dataclass(frozen=True)
class StudyFile:
    name: str
    text: str
    output: Path
    labels: dict[str, list[Any]]  # of each axis
    options: dict[str, Any]  # of `sweep`, but for the executor
    executor: Any
    algorithm: Any
    files: list[Path]  # of the data and the code
    readings: list[str]  # how its files and axes were understood

    @property
    def settings(self) -> int:
        return math.prod(map(len, self.labels.values()))

    @property
    def seeds(self) -> int:
        return len(options.as_seeds(self.options["seeds"]))

    @property
    def records(self) -> int:
        return len(options.as_record(self.options.get("record"), self.options["steps"]))

    @property
    def tunes(self) -> bool:
        return getattr(self.algorithm, "tunes", False)

    def digest(self) -> str:
        """Hash the text, and the files that it names."""
        return hashlib.sha256(
            "".join([self.text, *map(file_digest, self.files)]).encode()
        ).hexdigest()

    def algorithms(
        self, tuner: recipes.Tuner, announce: Callable[[str], None] = lambda setting: None
    ) -> dict[tuple[int, ...], Algorithm]:
        """Build every setting, by its positions along the axes."""
        built = {}
        for positions in itertools.product(*(range(len(x)) for x in self.labels.values())):
            point = dict(zip(self.labels, positions, strict=True))
            at = ", ".join(f"{axis} = {short(self.labels[axis][i])}" for axis, i in point.items())
            announce(at)
            try:
                built[positions] = recipes.build(self.algorithm, point, tuner)
            except StudyError as error:
                message = f"{error}" + f"\n  at the setting {at}" * bool(at)
                texts = any(file.suffix.lower() in TEXT_SUFFIXES for file in self.files)
                misread = texts and bool(re.search(r"\b(shape|rows)\b", message))
                raise StudyError(message + _MISREAD * misread) from error
            check_instance("algorithm", built[positions], Algorithm, '"LSA" or "TwoTimeScaleSGD"')
        return built


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_study(path: Path) -> StudyFile:
    """Read a study, whose folder must be the working directory and on `sys.path`."""
    text, tables = read_document(path)
    if "checkpoint" in tables:
        raise StudyError('checkpoint is always kept in the output folder; set output = "..."')
    if "sweep" in tables:
        raise StudyError("sweep is unknown (did you mean 'axes'?); a study with [axes] is a sweep")
    constructors.check_keys("", tables, [*_PARTS, *_OPTIONS])
    for name, parameter in _OPTIONS.items():
        if constructors.is_required(parameter) and name not in tables:
            raise StudyError(f"{name} is missing; {ABOVE_THE_TABLES}")

    constants = Reader({}, {})
    if not isinstance(axes := tables.get("axes", {}), dict):
        raise StudyError("axes must be a table, with a list of values for each name")
    for name in axes.keys() & _OPTIONS.keys():
        raise StudyError(f"axes.{name}: the options of a run are the same for all its settings")
    grid = {name: _axis(name, raw, constants) for name, raw in axes.items()}
    if (count := math.prod(len(axis.values) for axis in grid.values())) > MAX_VALUES:
        raise StudyError(f"axes make {count:,} settings, and the limit is {MAX_VALUES:,}")
    given = {
        name: constants.value(tables[name], Slot(name, Purpose(name, built_in=True), set()))
        for name in _OPTIONS.keys() & tables.keys()
    }
    executor = given.pop("executor", None)
    given = _checked({name: recipes.build(x) for name, x in given.items()})
    with blamed_on("output"):
        output = as_path(tables["output"]) if "output" in tables else Path(f"{path.stem}-results")

    reader = Reader({name: axis.values for name, axis in grid.items()}, tables)
    if (algorithm := reader.top("algorithm", tables)) is None:
        raise StudyError('[algorithm] is missing; name one, or let type = "tune" choose it')
    if "problem" in tables and not reader.took_problem:
        raise StudyError("[problem] is not used, as the algorithm leaves no argument for it")
    labels = {name: axis.labels.tolist() for name, axis in grid.items()}
    readings = [*constants.shapes, *reader.shapes]
    for name, places in reader.uses.items():
        if not places:
            raise StudyError(
                f"axes.{name} is not used. Leave the argument of that name out of its table, or "
                f'set an argument to {{ axis = "{name}" }}'
            )
        readings.append(
            f"axes.{name}: {_some(labels[name])}, for {', '.join(dict.fromkeys(places))}"
        )
    files = [*constants.files, *reader.files]
    return StudyFile(path.name, text, output, labels, given, executor, algorithm, files, readings)


def _axis(name: str, raw: Any, constants: Reader) -> options.Axis:
    """Return the values as the file has them, since their meaning depends on their argument."""
    if isinstance(raw, dict) and raw.keys() & set(FORMS):
        slot = Slot(f"axes.{name}", Purpose(name), set())
        raw = np.asarray(recipes.build(constants.value(raw, slot))).tolist()
    if not isinstance(raw, list):
        return options.as_axes({name: raw})[name]
    with blamed_on(f"axes.{name}"):
        shown = [as_number(x) if isinstance(x, str) else x for x in raw]
    names = [
        x.get("type", x.get("file", x.get("import"))) if isinstance(x, dict) else x for x in shown
    ]
    distinct = len(set(map(str, names))) == len(names) and None not in names
    return options.Axis(raw, options.as_axes({name: names if distinct else shown})[name].labels)


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """Make the checks that need no algorithm, before a large problem is built."""
    steps = given["steps"] = whole_number("steps", given["steps"], 1, options.MAX_STEPS)
    options.as_seeds(given["seeds"])
    if isinstance(record := given.get("record"), np.ndarray):  # such as a geomspace
        given["record"] = record.round()
    options.as_record(given.get("record"), steps)
    return given


def _some(labels: list[Any]) -> str:
    texts = list(map(short, labels if len(labels) <= 8 else [*labels[:3], "…", labels[-1]]))
    return ", ".join(texts) + f" ({len(labels):,} values)" * (len(labels) > 8)
