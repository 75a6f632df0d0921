"""Calls, branches and loops.

Lanes cannot part ways. Code runs if any lane needs it, and the others keep their old values.
A large array that a body only updates stays where it is, and only active lanes write to it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr

from tts_jax.fusion.emitter import INDEX, Emitter, UnsupportedError, Value, constant
from tts_jax.fusion.factors import numbers_first
from tts_jax.fusion.in_place import origin
from tts_jax.fusion.interpreter import element_type, evaluate, rule
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.motion import hoist, lead
from tts_jax.fusion.operands import (
    Operand,
    assign,
    copied,
    in_memory,
    is_varying,
    loaded,
    read_only,
)
from tts_jax.fusion.schedule import Schedule, flatten

Carry = list[Operand]


def loop(
    emit: Emitter, running: Callable[[Carry], Value], body: Callable[[Carry], Carry], start: Carry
) -> Carry:
    """Emit `while running(carry): carry = body(carry)`. Writable memory in it is overwritten."""
    # Only the body can tell which parts of the carry come to vary, so guess, and retry if wrong.
    varying = [is_varying(x) for x in start]
    while True:
        bookmark = emit.bookmark()
        test, again, done = (emit.new_name() for _ in range(3))
        variables = [
            x if isinstance(x, Memory) and x.writable else copied(emit, x, flag)
            for x, flag in zip(start, varying, strict=True)
        ]
        emit.jump(test)
        emit.start_block(test)
        carry = [
            x if x is y or emit.is_long(x.shape) else x.load()
            for x, y in zip(variables, start, strict=True)
        ]
        active = emit.narrowed(running([read_only(x) for x in carry]))
        emit.branch_if_any(active, again, done)
        emit.start_block(again)
        with emit.only(active), emit.costing(functools.partial(_repeated, active)):
            following = body(carry)
        found = [
            x.varying or active.varying or is_varying(y)
            for x, y in zip(variables, following, strict=True)
        ]
        if found == varying:
            break
        varying = found
        emit.rewind(bookmark)
    assign(variables, following, active if active.varying else emit.active)
    emit.jump(test)
    emit.start_block(done)
    return carry


def _repeated(running: Value, once: float, per_lane: float) -> tuple[float, float]:
    """Guess the passes of a loop. One that lanes leave at different times is an iteration."""
    passes = 2 if running.varying else 16
    return passes * once, passes * per_lane


def repeat(
    emit: Emitter, count: Value, body: Callable[[Value, Carry], Carry], start: Carry
) -> Carry:
    """Emit `for i in range(count): carry = body(i, carry)`."""

    def running(carry: Carry) -> Value:
        return emit.op("lt", loaded(carry[0]).item(), count)

    def counted(carry: Carry) -> Carry:
        i = loaded(carry[0]).item()
        return [np.array(emit.op("add", i, 1)), *body(i, carry[1:])]

    return loop(emit, running, counted, [np.array(constant(0, INDEX)), *start])[1:]


def _first_carry(
    emit: Emitter, body: ClosedJaxpr, operands: Sequence[Operand], parts: range, shift: int = 0
) -> Carry:
    """Take a loop's carry from its operands, of which `body` lacks the first `shift`."""
    pointers = [x.pointer for x in operands if isinstance(x, Memory)]
    carry: Carry = []
    for output, i in enumerate(parts):
        x = operands[i]
        updated = origin(body, output) == i - shift
        if not (updated or emit.is_long(x.shape)):
            carry.append(loaded(x))
        elif isinstance(x, Memory) and x.writable and pointers.count(x.pointer) == 1:
            carry.append(x)
        else:
            carry.append(copied(emit, x, varying=True) if updated else read_only(x))
    return carry


def _hoisted(emit: Emitter, jaxpr: ClosedJaxpr, fixed: Carry) -> tuple[Schedule, Carry]:
    """Emit what every pass of a loop would compute alike. Return the rest, and its fixed inputs."""
    before, rest = hoist(numbers_first(flatten(jaxpr)), len(fixed), emit.is_long)
    return rest, [*map(read_only, evaluate(emit, before, fixed)), *fixed]


@rule("while", takes_memory=True)
def _while(
    emit: Emitter,
    *operands: Operand,
    cond_jaxpr: ClosedJaxpr,
    body_jaxpr: ClosedJaxpr,
    cond_nconsts: int,
    body_nconsts: int,
) -> Carry:
    fixed = [read_only(x) for x in operands[: cond_nconsts + body_nconsts]]
    parts = range(len(fixed), len(operands))

    def running(carry: Carry) -> Value:
        (active,) = evaluate(emit, cond_jaxpr, [*fixed[:cond_nconsts], *carry[: len(parts)]])
        if active.shape:
            raise UnsupportedError("a condition batched by vmap")
        return loaded(active).item()

    rest, given = _hoisted(emit, body_jaxpr, fixed[cond_nconsts:])
    first, body = lead(rest, len(given), emit.is_long)
    start = _first_carry(emit, body_jaxpr, operands, parts, cond_nconsts)
    start += map(loaded, evaluate(emit, first, [*given, *map(read_only, start)]))
    end = loop(emit, running, lambda carry: evaluate(emit, body, [*given, *carry], carry), start)
    return end[: len(parts)]


@rule("scan", takes_memory=True)
def _scan(
    emit: Emitter,
    *operands: Operand,
    jaxpr: ClosedJaxpr,
    length: int,
    reverse: bool,
    num_consts: int = 0,
    num_carry: int = 0,
    ft_in: Any = None,
    ft_out: Any = None,
) -> Carry:
    if ft_in is not None:  # how newer versions of JAX group the operands
        num_consts, num_carry, _ = map(len, ft_in.unpack())
    inputs = [in_memory(emit, x) for x in operands[num_consts + num_carry :]]
    avals: list[Any] = jaxpr.out_avals[num_carry:]
    outputs = [Memory.allocate(emit, (length, *x.shape), element_type(x), True) for x in avals]
    step, given = _hoisted(emit, jaxpr, [read_only(x) for x in operands[:num_consts]])

    def body(i: Value, carry: Carry) -> Carry:
        i = emit.op("sub", length - 1, i) if reverse else i
        results = evaluate(emit, step, [*given, *carry, *(_row(x, i) for x in inputs)], carry)
        for output, result in zip(outputs, results[num_carry:], strict=True):
            assign([_row(output, i)], [result])
        return results[:num_carry]

    carry = _first_carry(emit, jaxpr, operands, range(num_consts, num_consts + num_carry))
    if length:
        carry = repeat(emit, constant(length, INDEX), body, carry)
    return [*carry, *outputs]


def _row(array: Memory, i: Value) -> Memory:
    emit, shape = array.emit, array.shape[1:]
    corner = emit.op("add", array.corner, emit.op("mul", i, math.prod(shape)))
    return replace(array.view(shape), corner=corner, writable=False)


@rule("cond", takes_memory=True)
def _cond(
    emit: Emitter,
    index: Operand,
    *operands: Operand,
    branches: Sequence[ClosedJaxpr],
    branches_platforms: Any = None,
) -> Carry:
    if branches_platforms is not None:
        return evaluate(emit, branches[_own_branch(emit, branches_platforms)], operands)
    which = loaded(index).item()  # JAX has clamped it to the branches
    if not (which.varying or any(map(is_varying, operands))):
        bookmark = emit.bookmark()
        if (results := _branch(emit, which, operands, branches, varying=False)) is not None:
            return results
        emit.rewind(bookmark)
    return _branch(emit, which, operands, branches, varying=True) or []


def _branch(
    emit: Emitter,
    which: Value,
    operands: Sequence[Operand],
    branches: Sequence[ClosedJaxpr],
    varying: bool,
) -> Carry | None:
    """Emit the branches. Return None if a result varies, where none was to."""
    variables: list[Memory] = []
    for output, aval in enumerate(branches[0].out_avals):
        # A long array that one branch leaves where it is, another may overwrite.
        long = emit.is_long(aval.shape)
        kept = [origin(branch, output) for branch in (branches if long else branches[:1])]
        x = next((operands[i] for i in kept if i is not None), None)
        if isinstance(x, Memory) and x.writable and all(x.pointer != y.pointer for y in variables):
            variables.append(x.view(aval.shape))
        else:
            variables.append(Memory.allocate(emit, aval.shape, element_type(aval), varying))
            if not long:
                variables[-1].store(np.full(aval.shape, constant(0, variables[-1].dtype)))
    share = 1 if which.varying else 1 / len(branches)  # of the calls that run a branch
    for i, branch in enumerate(branches):
        taken, run, done = emit.narrowed(emit.op("eq", which, i)), emit.new_name(), emit.new_name()
        emit.branch_if_any(taken, run, done)
        emit.start_block(run)
        with emit.only(taken), emit.costing(lambda once, own: (share * once, share * own)):
            results = evaluate(emit, branch, operands, variables)
            if not varying and any(map(is_varying, results)):
                return None
            assign(variables, results, emit.active)
        emit.jump(done)
        emit.start_block(done)
    return list(variables)


@rule("platform_index")
def _platform_index(emit: Emitter, *, platforms: Any) -> Value:
    return constant(_own_branch(emit, platforms), np.int32)


def _own_branch(emit: Emitter, platforms: Any) -> int:
    own = "cuda" if emit.gpu else "cpu"
    for i, names in enumerate(platforms):
        if names is None or own in names:
            return i
    raise UnsupportedError(f"no branch for the platform {own!r}")
