"""A step that was traced in float64, with its arithmetic in float32. `digits` says which."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from tts_jax.engine import dataflow
from tts_jax.engine.dataflow import Block, Statement, Value
from tts_jax.engine.digits import is_float64, narrowed
from tts_jax.engine.tracing import stage

Known = dict[Value, Any]

_TYPE_PARAMETERS = "new_dtype", "out_dtype", "preferred_element_type"


def in_float32(step: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """Narrow a function whose last argument is a state, as a list, and which returns the next."""

    def narrow_step(*arguments: Any) -> list[Array]:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        operands = jax.tree.leaves(arguments)
        state = range(len(operands) - len(arguments[-1]), len(operands))
        return _evaluate(stage(step, *shapes).jaxpr, operands, state, state)

    return narrow_step


def _evaluate(closed: Any, operands: Sequence[Any], state: range, carried: range) -> list[Array]:
    """Evaluate a jaxpr whose first outputs replace the `carried` inputs, among those of `state`."""
    inputs = [Value(aval) for aval in closed.in_avals]
    block = dataflow.read(closed, inputs)
    following = dict(zip(carried, block.outputs, strict=False))
    narrow = narrowed(block, {inputs[i]: following.get(i) for i in state})
    return _run(
        block, dict(zip(inputs, operands, strict=True)), narrow, [False] * len(block.outputs)
    )


def _run(block: Block, known: Known, narrow: set[Value], as_narrow: list[bool]) -> list[Array]:
    """Run a block, and return the outputs that `as_narrow` marks in float32."""
    for statement in block.statements:
        known.update(zip(statement.results, _apply(statement, known, narrow), strict=True))
    return [_fetch(x, known, flag) for x, flag in zip(block.outputs, as_narrow, strict=True)]


def _apply(statement: Statement, known: Known, narrow: set[Value]) -> Sequence[Any]:
    equation, flags = statement.equation, [x in narrow for x in statement.results]
    if statement.branches:
        branches = [lambda x=x: _run(x, dict(known), narrow, flags) for x in statement.branches]
        return lax.switch(_fetch(statement.operands[0], known, False), branches)

    single, params = any(flags), dict(equation.params)
    if single and equation.primitive.name == "scan":
        params["jaxpr"], single = _narrow_body(params), False
    for name in _TYPE_PARAMETERS:
        if single and params.get(name) is not None and params[name] == np.float64:
            params[name] = np.dtype(np.float32)
    operands = [_fetch(x, known, single) for x in statement.operands]
    with equation.ctx.manager:
        results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]


def _narrow_body(params: dict[str, Any]) -> Any:
    """Return the body of a scan, narrowed as a step of its own."""
    body = params["jaxpr"]
    if "ft_in" in params:  # how newer versions of JAX group the operands
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]
    state, carry = range(len(body.in_avals)), range(fixed, fixed + carried)
    return stage(lambda *operands: _evaluate(body, operands, state, carry), *body.in_avals).jaxpr


def _fetch(value: Value, known: Known, single: bool) -> Any:
    """Return a value. One that was traced as float64 comes in the type that is asked for."""
    x = known.get(value, value.constant)
    dtype = np.float32 if single else np.float64
    if not is_float64(value) or jax.typeof(x).dtype == dtype:
        return x
    return lax.convert_element_type(x, dtype)
