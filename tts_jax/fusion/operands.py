"""An array as values in registers, as memory or as a formula, and the moves between the three."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tts_jax.fusion.emitter import INDEX, Emitter, Value, Values, constant
from tts_jax.fusion.formulas import Formula
from tts_jax.fusion.looping import submit
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.nests import Output

Operand = Values | Memory


def type_of(operand: Operand | Formula) -> np.dtype:
    if not isinstance(operand, np.ndarray):
        return operand.dtype
    return operand.flat[0].dtype if operand.size else INDEX


def is_varying(operand: Operand | Formula) -> bool:
    if not isinstance(operand, np.ndarray):
        return operand.varying
    return any(value.varying for value in operand.flat)


def is_writable(operand: Operand) -> bool:
    return isinstance(operand, Memory) and operand.writable


def read_only(operand: Operand) -> Operand:
    return replace(operand, writable=False) if isinstance(operand, Memory) else operand


def loaded(operand: Operand) -> Values:
    return operand.load() if isinstance(operand, Memory) else operand


def copied(emit: Emitter, operand: Operand | Formula, varying: bool = False) -> Memory:
    """Copy an array to the stack."""
    memory = Memory.allocate(emit, operand.shape, type_of(operand), varying or is_varying(operand))
    assign([memory], [operand])
    return memory


def in_memory(emit: Emitter, operand: Operand | Formula) -> Memory:
    return operand if isinstance(operand, Memory) else copied(emit, operand)


def as_formula(emit: Emitter, x: Operand | Formula) -> Formula:
    if isinstance(x, Formula):
        return x
    if x.size == 1 or not isinstance(x, Memory) or x.lanes is not None:
        values = loaded(x)
        if len(set(values.flat)) == 1:
            return Formula.of_scalar(values.flat[0], x.shape)
        x = Memory.for_loops(emit, x.shape, type_of(x), is_varying(x))
        x.store(values)
    return Formula(x.shape, x.dtype, (x.access,))


def reusable(emit: Emitter, x: Operand | Formula) -> Formula:
    """Return a formula that is cheap to read many times."""
    formula = as_formula(emit, x)
    return snapshot(emit, formula) if formula.term else formula


def snapshot(emit: Emitter, formula: Formula) -> Formula:
    """Compute a formula now, and return a view of the result."""
    return as_formula(emit, stored(emit, [formula])[0])


def stored(
    emit: Emitter, formulas: Sequence[Formula], homes: Sequence[Memory | None] = ()
) -> list[Memory]:
    """Compute formulas, each in its home unless one of them still needs what that holds."""
    results: dict[int, Memory] = {}
    homes = homes or [None] * len(formulas)
    varying = [
        f.varying or bool(home and home.varying) for f, home in zip(formulas, homes, strict=True)
    ]
    # What is shared is written first, so it is queued last, behind those that read the old.
    for i in sorted(range(len(formulas)), key=lambda i: not varying[i]):
        if i in results:
            continue
        waiting = [j for j in range(len(formulas)) if j not in results]
        group = [
            j for j in waiting if (formulas[j].shape, varying[j]) == (formulas[i].shape, varying[i])
        ]
        reads = [(j, x) for j in waiting for x in formulas[j].inputs]
        for j in group:
            home, formula = homes[j], formulas[j]
            free = home and all(
                k in group and x == home.access for k, x in reads if x.pointer == home.pointer
            )
            if not (home and free and home.varying == varying[j]):
                home = Memory.for_loops(emit, formula.shape, formula.dtype, varying[j])
            results[j] = home
        submit(emit, [Output(results[j].access, formulas[j]) for j in group])
    return [results[i] for i in range(len(formulas))]


def assign(variables: list[Memory], results: Sequence[Any], where: Value | None = None) -> None:
    """Put each result in its variable, unless it is there already, in the lanes that `where` says.

    All are read before any is written, since a result may lie in another's variable.
    """
    moves = [(x, y) for x, y in zip(variables, results, strict=True) if not x.holds(y)]
    long = [(x, y) for x, y in moves if x.emit.is_long(x.shape)]
    for variable, values in [(x, loaded(y)) for x, y in moves if not x.emit.is_long(x.shape)]:
        if where is not None and variable.varying:
            values = variable.emit.select(where, values, variable.load())
        variable.store(values)
    while long:  # twice, if some must wait in other memory
        homes, emit = [x for x, _ in long], long[0][0].emit
        with emit.only(where or constant(True, bool)):
            copies = stored(emit, [as_formula(emit, y) for _, y in long], homes)
        long = [(x, y) for x, y in zip(homes, copies, strict=True) if x is not y]
