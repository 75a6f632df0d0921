"""Multiply numbers before arrays: x + s·(a·u − b·v) becomes x + ((s·a)·u − (s·b)·v).

A step has this form, and so takes a product fewer for each entry. Only the update of a loop's
float64 state is rewritten. Where s·a is not finite, that state would hardly stay finite either.
"""

import collections
from typing import Any

import numpy as np

from tts_jax.fusion.schedule import Schedule, Variable, pruned

# A shorter array would save no more products than its numbers then take.
SHORTEST = 4


def numbers_first(schedule: Schedule) -> Schedule:
    inputs, equations, outputs, constants = schedule
    readers = collections.Counter([*(x for e in equations for x in e.invars), *outputs])
    makers: dict[Variable, Any] = {}  # of the arrays that have one reader
    written: list[Any] = []
    updates = (e for e in equations if e.primitive.name in ("add", "sub"))
    changes = {x for e in updates if e.outvars[0] in outputs for x in e.invars if readers[x] == 1}

    def absorbs(x: Variable, depth: int = 4) -> bool:
        """Tell whether each term of an array has a number in front."""
        if x not in makers or not depth:
            return False
        if makers[x].primitive.name in ("add", "sub", "neg"):
            return all(y.aval == x.aval and absorbs(y, depth - 1) for y in makers[x].invars)
        return _scaling(makers[x]) is not None

    def scaled(number: Variable, x: Variable, result: Variable) -> Variable:
        maker = makers[x]
        if found := _scaling(maker):
            operands = [product := Variable(found[0].aval), found[1]]
            written.append(maker.replace(invars=[number, found[0]], outvars=[product]))
        else:
            operands = [scaled(number, y, Variable(y.aval)) for y in maker.invars]
        written.append(maker.replace(invars=operands, outvars=[result]))
        return result

    for equation in equations:
        found = changes.intersection(equation.outvars) and _scaling(equation)
        if found and absorbs(found[1]):
            scaled(*found, equation.outvars[0])
        else:
            written.append(equation)
            makers.update((x, equation) for x in equation.outvars if readers[x] == 1)
    return pruned(inputs, written, outputs, constants)


def _scaling(equation: Any) -> tuple[Variable, Variable] | None:
    """Return the number and the array that an equation multiplies, if it does."""
    if equation.primitive.name != "mul":
        return None
    number, array = sorted(equation.invars, key=lambda x: x.aval.ndim)
    doubles = all(x.aval.dtype == np.float64 for x in (number, array, *equation.outvars))
    fits = doubles and not number.aval.ndim and array.aval.size >= SHORTEST
    return (number, array) if fits else None
