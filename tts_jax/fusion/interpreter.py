"""Walk a jaxpr, and let the rule for each primitive emit its instructions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from tts_jax.fusion.emitter import (
    TYPES,
    Emitter,
    UnsupportedError,
    Values,
    constant,
    each,
)
from tts_jax.fusion.formulas import Formula
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.operands import Operand, loaded, stored
from tts_jax.fusion.schedule import Schedule, flatten
from tts_jax.fusion.scope import Scope
from tts_jax.fusion.stages import stages


class Rule(NamedTuple):
    lower: Callable[..., Any]
    takes_memory: bool


RULES: dict[str, Rule] = {}
LOOP_RULES: dict[str, Callable[..., Any]] = {}

# Hints to XLA that do not change what is computed. A rule must name every other parameter,
# so a parameter that a later JAX adds is refused, never overlooked.
HINTS = {"sharding", "out_sharding", "weak_type", "accuracy", "unroll"}
HINTS |= {"indices_are_sorted", "unique_indices"}


def rule(*primitives: str, takes_memory: bool = False) -> Callable[[Any], Any]:
    """Register `lower(emit, *operands, **parameters)`, which returns an array or a list of them.

    These are arrays of values. If the rule says so they may be `Memory` too, and it may overwrite
    those that are `writable`.
    """

    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(primitives, Rule(lower, takes_memory)))
        return lower

    return register


def loop_rule(*primitives: str) -> Callable[[Any], Any]:
    """Register a rule for long arrays. Its operands and its results may be formulas too.

    It may return `NotImplemented`, and the primitive is then unrolled.
    """

    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        LOOP_RULES.update(dict.fromkeys(primitives, lower))
        return lower

    return register


def evaluate(
    emit: Emitter,
    closed: ClosedJaxpr | Schedule,
    arguments: Sequence[Operand],
    homes: Sequence[Operand] = (),
) -> list[Operand]:
    """Emit the instructions of a jaxpr and return its outputs.

    The caller may say in `homes` where it will put the first of them. A long one may go straight
    there.
    """
    inputs, equations, outputs, constants = (
        closed if isinstance(closed, Schedule) else flatten(closed)
    )
    groups = stages(equations, emit.is_long)
    scope = Scope(emit, [e.invars for group in groups for e in group], outputs, homes)
    scope.bind(inputs, arguments)
    scope.bind(list(constants), [_constants(emit, x, name.aval) for name, x in constants.items()])
    for group in groups:
        for equation in group:
            try:
                results = _apply(emit, equation, scope)
            except UnsupportedError as error:
                if str(error).startswith("`"):  # an inner equation has named itself
                    raise
                raise type(error)(f"`{equation.primitive.name}` with {error}") from error
            scope.advance(equation.outvars, results)
        scope.settle(everything=group is groups[-1])
    return scope.operands(outputs)


def element_type(aval: Any) -> np.dtype:
    """Return the type that stands for an element. A threefry key is held as one uint64."""
    if str(aval.dtype) == "key<fry>":
        return np.dtype(np.uint64)
    if aval.dtype not in TYPES:
        raise UnsupportedError(f"values of type {aval.dtype}")
    return aval.dtype


def _apply(emit: Emitter, equation: JaxprEqn, scope: Scope) -> list[Operand | Formula]:
    name = equation.primitive.name
    if name not in RULES:
        raise UnsupportedError(f"`{name}`")
    outputs: list[Any] = [variable.aval for variable in equation.outvars]
    dtypes = [element_type(aval) for aval in outputs]
    if outputs and not equation.effects and all(0 in aval.shape for aval in outputs):
        return [np.empty(aval.shape, object) for aval in outputs]

    parameters = {key: value for key, value in equation.params.items() if key not in HINTS}
    avals: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    try:
        results: Any = NotImplemented
        if name in LOOP_RULES and any(emit.is_long(aval.shape) for aval in avals):
            results = LOOP_RULES[name](emit, *map(scope.read, equation.invars), **parameters)
        if results is NotImplemented:
            lower, takes_memory = RULES[name]
            if not takes_memory:
                emit.check_size(sum(math.prod(aval.shape) for aval in outputs))
            operands = scope.operands(equation.invars)
            results = lower(
                emit, *(operands if takes_memory else map(loaded, operands)), **parameters
            )
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"arguments that its rule does not cover ({error})") from error

    results = [_plainest(emit, x) for x in (results if isinstance(results, list) else [results])]
    for result, aval, dtype in zip(results, outputs, dtypes, strict=True):
        elements = result.flat if isinstance(result, np.ndarray) else [result]
        if result.shape != aval.shape or any(x.dtype != dtype for x in elements):
            raise UnsupportedError(f"a result of type {aval.str_short()}")
    return results


def _plainest(emit: Emitter, x: Any) -> Operand | Formula:
    if not isinstance(x, Formula):
        return x if isinstance(x, Memory) else np.asarray(x, object)
    return Memory.viewed_by(emit, x) or (x if emit.is_long(x.shape) else stored(emit, [x])[0])


def _constants(emit: Emitter, array: Any, aval: Any) -> Values:
    emit.check_size(math.prod(aval.shape))
    dtype = element_type(aval)
    if dtype != aval.dtype:
        words = np.asarray(jax.random.key_data(array), np.uint64)
        array = words[..., 0] << 32 | words[..., 1]
    return each(functools.partial(constant, dtype=dtype), np.asarray(array))
