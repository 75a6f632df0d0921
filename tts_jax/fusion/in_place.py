"""Which results of a jaxpr can take the place of an operand, and an order that lets them.

This only plans. The interpreter permits a write in place when it sees that nothing needs the old
value, and the array is copied otherwise, so a wrong plan costs time and nothing else.
"""

import math
from typing import Any

from jax.extend.core import Literal

from tts_jax.fusion.memory import SMALL

_OF_THE_FIRST = ("scatter", "dynamic_update_slice", "copy", "reshape", "convert_element_type")
# The parameter that holds each kind of call's body. Derivatives have been taken by now.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def origin(jaxpr: Any, output: int) -> int | None:
    """Return the input that a large output is made from by updates alone, if there is one."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    atom = jaxpr.outvars[output]
    if math.prod(atom.aval.shape) <= SMALL:
        return None
    for equation in reversed(jaxpr.eqns):
        if not isinstance(atom, Literal) and atom in equation.outvars:
            atom = _source(equation, equation.outvars.index(atom))
            if atom is None:
                return None
    return next((i for i, variable in enumerate(jaxpr.invars) if variable is atom), None)


def _source(equation: Any, output: int) -> Any:
    """Return the operand that an output is made from by updates alone, or None."""
    name, params, operands = equation.primitive.name, equation.params, equation.invars
    if name.startswith(_OF_THE_FIRST):
        return operands[0] if operands[0].aval.dtype == equation.outvars[0].aval.dtype else None
    if name == "cond":
        bodies, operands = params["branches"], operands[1:]
    elif name == "while":
        bodies, operands = [params["body_jaxpr"]], operands[params["cond_nconsts"] :]
    elif name == "scan" or name in CALLS:
        bodies = [params[CALLS.get(name, "jaxpr")]]
    else:
        return None
    found = [None if (i := origin(body, output)) is None else operands[i] for body in bodies]
    if found[0] is None or any(atom is not found[0] for atom in found):
        return None
    # The body of a scan may see one row of the operand, or make one row of the output.
    return found[0] if found[0].aval.size == equation.outvars[output].aval.size else None


def readers_first(equations: list[Any]) -> list[Any]:
    """Delay each update of a large array until the old array has been read, where that can be."""
    order = list(equations)
    for update in equations:
        large = [i for i, x in enumerate(update.outvars) if math.prod(x.aval.shape) > SMALL]
        old = [atom for i in large if (atom := _source(update, i)) is not None]
        if not old:
            continue
        begin = next(i for i, equation in enumerate(order) if equation is update)
        end = 1 + max(i for i, e in enumerate(order) if any(x is y for x in e.invars for y in old))
        free, delayed, made = [], [update], set(update.outvars)
        for equation in order[begin + 1 : end]:
            if any(not isinstance(atom, Literal) and atom in made for atom in equation.invars):
                delayed.append(equation)
                made.update(equation.outvars)
            else:
                free.append(equation)
        order[begin:end] = free + delayed
    return order
