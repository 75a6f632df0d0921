"""Parts of a loop's body that are better computed earlier: before the loop, or a pass ahead."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from tts_jax.fusion.schedule import Schedule, Variable, pruned
from tts_jax.fusion.stages import IsLong, is_distant, prefetch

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


def hoist(body: Schedule, fixed: int, is_long: IsLong) -> tuple[Schedule, Schedule]:
    """Split off what a loop computes from long arrays among its first inputs, which never change.

    Return that part, and the rest, which takes that part's outputs before its own inputs.
    """
    inputs, equations, outputs, constants = body
    steady = {*inputs[:fixed], *constants}
    tables = {x for x in steady if is_long(x.aval.shape)}
    movable, staying = [], []
    for equation in equations:
        moves = False
        if _may_run_early(equation, steady):
            movable.append(equation)
            steady.update(equation.outvars)
            if tables.intersection(equation.invars):
                tables.update(x for x in equation.outvars if is_long(x.aval.shape))
                moves = equation.primitive.name not in _VIEWS
        staying += [] if moves else [equation]
    rest = pruned(inputs, staying, outputs, constants)
    known = {*inputs, *constants, *(x for e in rest.equations for x in e.outvars)}
    moved = [x for x in _read_by(rest.equations, outputs) if x not in known]
    return pruned(inputs[:fixed], movable, moved, constants), rest._replace(inputs=moved + inputs)


def lead(body: Schedule, fixed: int, is_long: IsLong) -> tuple[Schedule, Schedule]:
    """Let each pass of a loop find the long rows that the next will look up, and prefetch them.

    Return what a pass takes over of that work, and a pass that carries it after the loop's own
    outputs. It takes over no arithmetic on floats: LLVM may round that otherwise before the loop
    than in it, and a result would depend on where its chunks began.
    """
    inputs, equations, outputs, constants = body
    tables, early, look_ups = set(inputs[:fixed]), [], []
    known = {*tables, *constants, *(x for x in inputs if not is_long(x.aval.shape))}
    for equation in equations:
        if not _may_run_early(equation, known):
            continue
        if not any(is_long(x.aval.shape) for x in equation.outvars):
            early.append(equation)
            known.update(equation.outvars)
        elif is_distant(equation, is_long) and equation.invars[0] in tables:
            look_ups.append(equation)
    early = pruned(inputs, early, [x for e in look_ups for x in e.invars], constants).equations
    following = dict(zip(inputs[fixed:], outputs, strict=True))
    following |= {x: Variable(x.aval) for equation in early for x in equation.outvars}
    exact = {*inputs, *constants}
    for equation in early:
        floats = any(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in equation.outvars)
        exact.update(equation.outvars if exact.issuperset(equation.invars) and not floats else ())
    late = [equation for equation in equations if exact.isdisjoint(equation.outvars)]
    made = exact.difference(inputs, constants)
    handed = [x for x in _read_by(late, outputs) if x in made]

    def renamed(atoms: Sequence[Variable]) -> list[Variable]:
        return [following.get(x, x) for x in atoms]

    for e in early + list(map(prefetch, look_ups)):
        late.append(e.replace(invars=renamed(e.invars), outvars=renamed(e.outvars)))
    return (
        pruned(inputs, early, handed, constants),
        Schedule(inputs + handed, late, outputs + renamed(handed), constants),
    )


def _may_run_early(equation: Any, known: set[Variable]) -> bool:
    """Tell whether an equation needs only what is known, and is harmless if its pass never runs."""
    harmless = not equation.effects and equation.primitive.name not in _MAY_NOT_END
    return harmless and known.issuperset(equation.invars)


def _read_by(equations: list[Any], outputs: list[Variable]) -> list[Variable]:
    return list(dict.fromkeys([*(x for equation in equations for x in equation.invars), *outputs]))
