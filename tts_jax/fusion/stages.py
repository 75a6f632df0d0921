"""An order of equations that takes few passes over long arrays, and waits little for memory."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Primitive

from tts_jax.fusion.in_place import readers_first
from tts_jax.fusion.schedule import Variable, pruned

# A smaller table stays in the second cache, whose latency the processor hides by itself.
DISTANT_BYTES = 2**19

_REDUCTIONS = ("reduce_", "dot_general")
_LOOK_UPS = ("dynamic_slice", "gather")
_PREFETCH = Primitive("prefetch")

IsLong = Callable[[Any], bool]


def stages(equations: list[Any], is_long: IsLong) -> list[list[Any]]:
    """Group equations so that none needs a sum over a long array from its own group.

    Each group then takes one pass over the long arrays. Look-ups that no pass needs are spread
    over the groups and prefetched a group earlier, so that the passes hide their waits for memory.
    """

    def on_long(atoms: Sequence[Variable]) -> bool:
        return any(is_long(x.aval.shape) for x in atoms)

    def sums(equation: Any) -> bool:
        reduces = equation.primitive.name.startswith(_REDUCTIONS)
        return reduces and on_long(equation.invars) and not on_long(equation.outvars)

    rows = [e for e in equations if e.primitive is _PREFETCH]
    equations = [e for e in equations if e.primitive is not _PREFETCH]
    urgent: set[Variable] = set()
    for equation in reversed(equations):
        if sums(equation) or on_long(equation.outvars) or urgent.intersection(equation.outvars):
            urgent.update(equation.invars, equation.outvars)
    ready: dict[Variable, int] = {}
    stage: dict[int, int] = {}
    last, entries = 0, []

    def earliest(equation: Any) -> int:
        return max((ready.get(x, 0) for x in equation.invars), default=0)

    for equation in sorted(equations, key=lambda e: urgent.isdisjoint(e.outvars)):
        stage[id(equation)] = now = earliest(equation)
        if urgent.intersection(equation.outvars):
            last = max(last, now)
        elif equation.primitive.name in _LOOK_UPS and on_long(equation.invars) and now < last:
            if is_distant(equation, is_long):
                entries.append(prefetch(equation))
                stage[id(entries[-1])] = now
            stage[id(equation)] = now = now + 1
        ready.update(dict.fromkeys(equation.outvars, now + sums(equation)))
    # Long rows are prefetched during the last pass, unless it would have to wait for an address.
    rows = [e for e in rows if earliest(e) < last]
    stage.update(dict.fromkeys(map(id, rows), last))
    # A branch in the code that finds an address would start the group's pass, so that code leads.
    finders = pruned([], equations, [x for e in entries for x in e.invars], {}).equations
    leading = set(map(id, finders + entries))
    order = sorted(equations + entries + rows, key=lambda e: (stage[id(e)], id(e) not in leading))
    groups: list[list[Any]] = [[]]
    for equation in readers_first(order):
        groups += [[] for _ in range(len(groups), stage[id(equation)] + 1)]
        groups[-1].append(equation)
    return groups


def is_distant(equation: Any, is_long: IsLong) -> bool:
    """Tell whether an equation is a look-up that is worth prefetching."""
    if equation.primitive.name not in _LOOK_UPS:
        return False
    table, *indices = (x.aval for x in equation.invars)
    large = is_long(table.shape) and table.size * table.dtype.itemsize > DISTANT_BYTES
    return large and not any(is_long(x.shape) for x in indices)


def prefetch(look_up: Any) -> Any:
    """Return an equation with a look-up's operands and parameters, and no result."""
    return look_up.replace(primitive=_PREFETCH, outvars=[])
