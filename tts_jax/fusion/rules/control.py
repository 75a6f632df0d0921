"""Calls, branches and loops.

Lanes cannot part ways. Code runs if any lane needs it, and the others keep their old values.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr

from tts_jax.fusion.emitter import INDEX, Emitter, UnsupportedError, Value, Values, constant, each
from tts_jax.fusion.interpreter import element_type, evaluate, rule
from tts_jax.fusion.memory import Memory, Operand, in_memory, is_varying, loaded

Carry = list[Values]


def loop(
    emit: Emitter, running: Callable[[Carry], Value], body: Callable[[Carry], Carry], start: Carry
) -> Carry:
    """Emit `while running(carry): carry = body(carry)`."""
    # Only the body can tell which parts of the carry come to vary, so guess, and retry if wrong.
    varying = [is_varying(x) for x in start]
    while True:
        bookmark = emit.bookmark()
        test, again, done = (emit.new_name() for _ in range(3))
        variables = [Memory.holding(emit, x, flag) for x, flag in zip(start, varying, strict=True)]
        emit.jump(test)
        emit.start_block(test)
        carry = [variable.load() for variable in variables]
        active = running(carry)
        emit.branch_if_any(active, again, done)
        emit.start_block(again)
        following = body(carry)
        if active.varying:
            following = _select(emit, active, following, carry)
        found = [flag or is_varying(x) for flag, x in zip(varying, following, strict=True)]
        if found == varying:
            break
        varying = found
        emit.rewind(bookmark)
    _store(variables, following)
    emit.jump(test)
    emit.start_block(done)
    return carry


def repeat(
    emit: Emitter, count: Value, body: Callable[[Value, Carry], Carry], start: Carry
) -> Carry:
    """Emit `for i in range(count): carry = body(i, carry)`."""

    def running(carry: Carry) -> Value:
        return emit.op("lt", carry[0].item(), count)

    def counted(carry: Carry) -> Carry:
        i = carry[0].item()
        return [np.array(emit.op("add", i, 1)), *body(i, carry[1:])]

    return loop(emit, running, counted, [np.array(constant(0, INDEX)), *start])[1:]


def _select(emit: Emitter, where: Value, new: Carry, old: Carry) -> Carry:
    choose = functools.partial(emit.op, "select", where)
    return [each(choose, x, y) for x, y in zip(new, old, strict=True)]


def _store(variables: Sequence[Memory], arrays: Carry) -> None:
    for variable, array in zip(variables, arrays, strict=True):
        variable.store(array)


@rule("while", takes_memory=True)
def _while(
    emit: Emitter,
    *operands: Operand,
    cond_jaxpr: ClosedJaxpr,
    body_jaxpr: ClosedJaxpr,
    cond_nconsts: int,
    body_nconsts: int,
) -> Carry:
    fixed = cond_nconsts + body_nconsts

    def running(carry: Carry) -> Value:
        (active,) = evaluate(emit, cond_jaxpr, [*operands[:cond_nconsts], *carry])
        if active.ndim:
            raise UnsupportedError("a condition batched by vmap")
        return active.item()

    def body(carry: Carry) -> Carry:
        return evaluate(emit, body_jaxpr, [*operands[cond_nconsts:fixed], *carry])

    return loop(emit, running, body, [loaded(x) for x in operands[fixed:]])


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
    outputs = [_variable(emit, aval, length) for aval in jaxpr.out_avals[num_carry:]]

    def row(array: Memory, i: Value) -> Values:
        size = math.prod(array.shape[1:])
        steps = np.arange(size).reshape(array.shape[1:])
        return each(lambda step: emit.op("add", emit.op("mul", i, size), step), steps)

    def body(i: Value, carry: Carry) -> Carry:
        i = emit.op("sub", length - 1, i) if reverse else i
        items = [each(x.read, row(x, i)) for x in inputs]
        results = evaluate(emit, jaxpr, [*operands[:num_consts], *carry, *items])
        for output, result in zip(outputs, results[num_carry:], strict=True):
            for offset, value in zip(row(output, i).flat, result.flat, strict=True):
                output.write(offset, value)
        return results[:num_carry]

    carry = [loaded(x) for x in operands[num_consts : num_consts + num_carry]]
    if length:
        carry = repeat(emit, constant(length, INDEX), body, carry)
    return carry + [output.load() for output in outputs]


def _variable(emit: Emitter, aval: Any, *leading: int) -> Memory:
    return Memory.allocate(emit, (*leading, *aval.shape), element_type(aval), varying=True)


@rule("cond", takes_memory=True)
def _cond(
    emit: Emitter,
    index: Operand,
    *operands: Operand,
    branches: Sequence[ClosedJaxpr],
    branches_platforms: Any = None,
) -> Carry:
    if branches_platforms is not None:
        return evaluate(emit, branches[_host_branch(branches_platforms)], operands)
    variables = [_variable(emit, aval) for aval in branches[0].out_avals]
    _store(variables, [np.full(x.shape, constant(0, x.dtype)) for x in variables])
    which = loaded(index).item()  # JAX has clamped it to the branches
    for i, branch in enumerate(branches):
        taken, run, done = emit.op("eq", which, i), emit.new_name(), emit.new_name()
        emit.branch_if_any(taken, run, done)
        emit.start_block(run)
        results = evaluate(emit, branch, operands)
        _store(variables, _select(emit, taken, results, [x.load() for x in variables]))
        emit.jump(done)
        emit.start_block(done)
    return [variable.load() for variable in variables]


@rule("platform_index")
def _platform_index(_: Emitter, *, platforms: Any) -> Value:
    return constant(_host_branch(platforms), np.int32)


def _host_branch(platforms: Any) -> int:
    for i, names in enumerate(platforms):
        if names is None or "cpu" in names:
            return i
    raise UnsupportedError("no branch for the CPU")


# The other parameters of a call concern derivatives, which have been taken, or placement.
@rule("jit", takes_memory=True)
def _jit(emit: Emitter, *operands: Operand, jaxpr: ClosedJaxpr, **_: Any) -> Carry:
    return evaluate(emit, jaxpr, operands)


@rule("custom_jvp_call", "custom_vjp_call", takes_memory=True)
def _call(emit: Emitter, *operands: Operand, call_jaxpr: ClosedJaxpr, **_: Any) -> Carry:
    return evaluate(emit, call_jaxpr, operands)


@rule("remat2", takes_memory=True)
def _checkpoint(emit: Emitter, *operands: Operand, jaxpr: Any, **_: Any) -> Carry:
    return evaluate(emit, ClosedJaxpr(jaxpr, ()), operands)
