"""A jaxpr as one flat list of equations, without repeats or waste, in a good order."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from tts_jax.fusion.in_place import CALLS, readers_first

_REDUCTIONS = ("reduce_", "dot_general")
_LOOK_UPS = ("dynamic_slice", "gather")
_MAY_NOT_END = ("while", "cond", "scan")
# On long arrays these cost nothing until they are stored.
_VIEWS = (
    "broadcast_in_dim",
    "copy",
    "reshape",
    "rev",
    "slice",
    "squeeze",
    "stop_gradient",
    "transpose",
)


@dataclass(frozen=True, eq=False)
class Variable:
    aval: Any


class Schedule(NamedTuple):
    inputs: list[Variable]
    equations: list[Any]
    outputs: list[Any]
    constants: dict[Variable, Any]


@functools.lru_cache(maxsize=64)
def flatten(closed: ClosedJaxpr) -> Schedule:
    """Inline the calls, and keep each equation once, if an output or an effect depends on it."""
    equations, constants = [], {}
    results: dict[Any, list[Variable]] = {}
    literals: dict[Any, Variable] = {}

    def constant(value: Any, aval: Any) -> Variable:
        opaque = aval.shape or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        key = aval, id(value) if opaque else np.asarray(value).tobytes()
        constants[variable := literals.setdefault(key, Variable(aval))] = value
        return variable

    def inline(closed: Any, arguments: Sequence[Variable]) -> list[Variable]:
        jaxpr = getattr(closed, "jaxpr", closed)
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            names[variable] = constant(value, variable.aval)

        def rename(atoms: Sequence[Any]) -> list[Variable]:
            return [constant(x.val, x.aval) if isinstance(x, Literal) else names[x] for x in atoms]

        for equation in jaxpr.eqns:
            operands, name = rename(equation.invars), equation.primitive.name
            key = name, *operands, *equation.params.items()
            if name in CALLS:
                results[key] = inline(equation.params[CALLS[name]], operands)
            elif equation.effects or key not in results:
                results[key] = [Variable(x.aval) for x in equation.outvars]
                equations.append(equation.replace(invars=operands, outvars=results[key]))
            names.update(zip(equation.outvars, results[key], strict=True))
        return rename(jaxpr.outvars)

    inputs = list(map(Variable, closed.in_avals))
    outputs = inline(closed, inputs)
    return _pruned(inputs, equations, outputs, constants)


def _pruned(
    inputs: list[Variable], equations: list[Any], outputs: list[Any], constants: dict[Variable, Any]
) -> Schedule:
    live, needed = set(outputs), []
    for equation in reversed(equations):
        if equation.effects or live.intersection(equation.outvars):
            live.update(equation.invars)
            needed.append(equation)
    used = {variable: value for variable, value in constants.items() if variable in live}
    return Schedule(inputs, needed[::-1], outputs, used)


def hoist(
    body: ClosedJaxpr, fixed: int, is_long: Callable[[Any], bool]
) -> tuple[Schedule, Schedule]:
    """Split off what a loop computes from long arrays among its first inputs, which never change.

    Return that part, and the rest, which takes that part's outputs before its own inputs.
    """
    inputs, equations, outputs, constants = flatten(body)
    steady = {*inputs[:fixed], *constants}
    tables = {x for x in steady if is_long(x.aval.shape)}
    movable, staying = [], []
    for equation in equations:
        name, moves = equation.primitive.name, False
        if steady.issuperset(equation.invars) and not equation.effects and name not in _MAY_NOT_END:
            movable.append(equation)
            steady.update(equation.outvars)
            if tables.intersection(equation.invars):
                tables.update(x for x in equation.outvars if is_long(x.aval.shape))
                moves = name not in _VIEWS
        staying += [] if moves else [equation]
    rest = _pruned(inputs, staying, outputs, constants)
    known = {*inputs, *constants, *(x for e in rest.equations for x in e.outvars)}
    read = [*(x for e in rest.equations for x in e.invars), *outputs]
    moved = [x for x in dict.fromkeys(read) if x not in known]
    return _pruned(inputs[:fixed], movable, moved, constants), rest._replace(inputs=moved + inputs)


def stages(equations: list[Any], is_long: Callable[[Any], bool]) -> list[list[Any]]:
    """Group equations so that none needs a sum over a long array from its own group.

    Each group then takes one pass over the long arrays. Look-ups that no pass needs are spread
    over the groups, so that the passes hide their waits for memory.
    """

    def on_long(atoms: Sequence[Variable]) -> bool:
        return any(is_long(x.aval.shape) for x in atoms)

    def sums(equation: Any) -> bool:
        reduces = equation.primitive.name.startswith(_REDUCTIONS)
        return reduces and on_long(equation.invars) and not on_long(equation.outvars)

    urgent: set[Variable] = set()
    for equation in reversed(equations):
        if sums(equation) or on_long(equation.outvars) or urgent.intersection(equation.outvars):
            urgent.update(equation.invars, equation.outvars)
    ready: dict[Variable, int] = {}
    stage: dict[int, int] = {}
    last = 0
    for equation in sorted(equations, key=lambda e: urgent.isdisjoint(e.outvars)):
        stage[id(equation)] = now = max((ready.get(x, 0) for x in equation.invars), default=0)
        if urgent.intersection(equation.outvars):
            last = max(last, now)
        elif equation.primitive.name in _LOOK_UPS and on_long(equation.invars) and now < last:
            stage[id(equation)] = now = now + 1
        ready.update(dict.fromkeys(equation.outvars, now + sums(equation)))
    groups: list[list[Any]] = [[]]
    for equation in readers_first(sorted(equations, key=lambda e: stage[id(e)])):
        groups += [[] for _ in range(len(groups), stage[id(equation)] + 1)]
        groups[-1].append(equation)
    return groups
