"""Parts of a loop's body that are better computed earlier: before the loop, or a pass ahead."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from tts_jax.fusion.factors import numbers_first
from tts_jax.fusion.schedule import Schedule, Variable, flatten, pruned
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


def hoist(body: ClosedJaxpr, fixed: int, is_long: IsLong) -> tuple[Schedule, Schedule]:
    """Split off what a loop computes from long arrays among its first inputs, which never change.

    Return that part, and the rest, which takes that part's outputs before its own inputs.
    """
    inputs, equations, outputs, constants = numbers_first(flatten(body))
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
    rest = pruned(inputs, staying, outputs, constants)
    known = {*inputs, *constants, *(x for e in rest.equations for x in e.outvars)}
    read = [*(x for e in rest.equations for x in e.invars), *outputs]
    moved = [x for x in dict.fromkeys(read) if x not in known]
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
        name = equation.primitive.name
        if not known.issuperset(equation.invars) or equation.effects or name in _MAY_NOT_END:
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
    read = [*(x for equation in late for x in equation.invars), *outputs]
    made = exact.difference(inputs, constants)
    handed = [x for x in dict.fromkeys(read) if x in made]

    def renamed(atoms: Sequence[Variable]) -> list[Variable]:
        return [following.get(x, x) for x in atoms]

    for e in early + list(map(prefetch, look_ups)):
        late.append(e.replace(invars=renamed(e.invars), outvars=renamed(e.outvars)))
    return (
        pruned(inputs, early, handed, constants),
        Schedule(inputs + handed, late, outputs + renamed(handed), constants),
    )
