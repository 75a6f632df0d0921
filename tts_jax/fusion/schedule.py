"""A jaxpr as one flat list of equations, without repeats or waste."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from tts_jax.fusion.in_place import CALLS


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
    return pruned(inputs, equations, outputs, constants)


def pruned(
    inputs: list[Variable], equations: list[Any], outputs: list[Any], constants: dict[Variable, Any]
) -> Schedule:
    """Keep the equations that the outputs or an effect depend on."""
    live, needed = set(outputs), []
    for equation in reversed(equations):
        if equation.effects or live.intersection(equation.outvars):
            live.update(equation.invars)
            needed.append(equation)
    used = {variable: value for variable, value in constants.items() if variable in live}
    return Schedule(inputs, needed[::-1], outputs, used)
