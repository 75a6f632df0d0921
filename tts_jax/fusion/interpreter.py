"""Walk a jaxpr, and let the rule for each primitive emit its instructions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from tts_jax.fusion.emitter import (
    TYPES,
    Emitter,
    UnsupportedError,
    Values,
    constant,
    each,
)
from tts_jax.fusion.memory import Operand, loaded


class Rule(NamedTuple):
    lower: Callable[..., Any]
    takes_memory: bool


RULES: dict[str, Rule] = {}

# Hints to XLA that do not change what is computed. A rule must name every other parameter,
# so a parameter that a later JAX adds is refused, never overlooked.
HINTS = {"sharding", "out_sharding", "weak_type", "accuracy", "unroll"}
HINTS |= {"indices_are_sorted", "unique_indices"}


def rule(*primitives: str, takes_memory: bool = False) -> Callable[[Any], Any]:
    """Register `lower(emit, *operands, **parameters)`, which returns an array or a list of them.

    Operands are arrays of values, or may be `Memory` too if the rule says so.
    """

    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(primitives, Rule(lower, takes_memory)))
        return lower

    return register


def evaluate(emit: Emitter, closed: ClosedJaxpr, arguments: Sequence[Operand]) -> list[Values]:
    """Emit the instructions of a jaxpr and return its outputs."""
    jaxpr = closed.jaxpr
    known: dict[Any, Operand] = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
        known[variable] = _constants(emit, value, variable.aval)

    def read(atom: Any) -> Operand:
        return _constants(emit, atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

    for equation in _needed(jaxpr):
        try:
            results = _apply(emit, equation, [read(atom) for atom in equation.invars])
        except UnsupportedError as error:
            if str(error).startswith("`"):  # an inner equation has named itself
                raise
            raise type(error)(f"`{equation.primitive.name}` with {error}") from error
        known.update(zip(equation.outvars, results, strict=True))
    return [loaded(read(atom)) for atom in jaxpr.outvars]


def element_type(aval: Any) -> np.dtype:
    """Return the type that stands for an element. A threefry key is held as one uint64."""
    if str(aval.dtype) == "key<fry>":
        return np.dtype(np.uint64)
    if aval.dtype not in TYPES:
        raise UnsupportedError(f"values of type {aval.dtype}")
    return aval.dtype


def _apply(emit: Emitter, equation: JaxprEqn, operands: list[Operand]) -> list[Values]:
    name = equation.primitive.name
    if name not in RULES:
        raise UnsupportedError(f"`{name}`")
    lower, takes_memory = RULES[name]
    outputs: list[Any] = [variable.aval for variable in equation.outvars]
    emit.check_size(sum(math.prod(aval.shape) for aval in outputs))
    dtypes = [element_type(aval) for aval in outputs]
    if not equation.effects and all(0 in aval.shape for aval in outputs):
        return [np.empty(aval.shape, object) for aval in outputs]

    parameters = {key: value for key, value in equation.params.items() if key not in HINTS}
    try:
        results = lower(emit, *(operands if takes_memory else map(loaded, operands)), **parameters)
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"arguments that its rule does not cover ({error})") from error

    results = [np.asarray(r, object) for r in (results if isinstance(results, list) else [results])]
    for result, aval, dtype in zip(results, outputs, dtypes, strict=True):
        if result.shape != aval.shape or any(value.dtype != dtype for value in result.flat):
            raise UnsupportedError(f"a result of type {aval.str_short()}")
    return results


def _needed(jaxpr: Any) -> list[JaxprEqn]:
    """Return the equations that an output or a side effect depends on."""
    live = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    needed = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or live.intersection(equation.outvars):
            live.update(atom for atom in equation.invars if not isinstance(atom, Literal))
            needed.append(equation)
    return needed[::-1]


def _constants(emit: Emitter, array: Any, aval: Any) -> Values:
    emit.check_size(math.prod(aval.shape))
    dtype = element_type(aval)
    if dtype != aval.dtype:
        words = np.asarray(jax.random.key_data(array), np.uint64)
        array = words[..., 0] << 32 | words[..., 1]
    return each(functools.partial(constant, dtype=dtype), np.asarray(array))
