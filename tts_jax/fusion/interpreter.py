"""Walk a jaxpr, and let the rule for each primitive emit its instructions."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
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
from tts_jax.fusion.in_place import readers_first
from tts_jax.fusion.memory import Memory, Operand, loaded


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

    These are arrays of values. If the rule says so they may be `Memory` too, and it may overwrite
    those that are `writable`.
    """

    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(primitives, Rule(lower, takes_memory)))
        return lower

    return register


class _Scope:
    """The variables of one jaxpr, and for how long each piece of memory is needed."""

    def __init__(self, emit: Emitter, uses: Sequence[Sequence[Any]]):
        self._emit = emit
        self._last_use = {id(atom): time for time, atoms in enumerate(uses) for atom in atoms}
        self._known: dict[Any, Operand] = {}
        self._owned: set[str] = set()
        self._needed_until: dict[str, int] = {}

    def bind(self, variables: Sequence[Any], operands: Sequence[Operand]) -> None:
        for variable, x in zip(variables, operands, strict=True):
            self._known[variable] = x
            if isinstance(x, Memory):
                times = self._needed_until.get(x.pointer, -1), self._last_use.get(id(variable), -1)
                self._needed_until[x.pointer] = max(times)
                if x.writable:
                    self._owned.add(x.pointer)

    def read(self, atom: Any, time: int) -> Operand:
        if isinstance(atom, Literal):
            return _constants(self._emit, atom.val, atom.aval)
        if isinstance(x := self._known[atom], Memory):
            free = x.pointer in self._owned and self._needed_until[x.pointer] <= time
            return replace(x, writable=free)
        return x


def evaluate(emit: Emitter, closed: ClosedJaxpr, arguments: Sequence[Operand]) -> list[Operand]:
    """Emit the instructions of a jaxpr and return its outputs."""
    jaxpr = closed.jaxpr
    equations = readers_first(_needed(jaxpr))
    scope = _Scope(emit, [*(equation.invars for equation in equations), jaxpr.outvars])
    scope.bind(jaxpr.invars, arguments)
    for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
        scope.bind([variable], [_constants(emit, value, variable.aval)])
    for time, equation in enumerate(equations):
        try:
            results = _apply(emit, equation, [scope.read(atom, time) for atom in equation.invars])
        except UnsupportedError as error:
            if str(error).startswith("`"):  # an inner equation has named itself
                raise
            raise type(error)(f"`{equation.primitive.name}` with {error}") from error
        scope.bind(equation.outvars, results)
    return [scope.read(atom, len(equations)) for atom in jaxpr.outvars]


def element_type(aval: Any) -> np.dtype:
    """Return the type that stands for an element. A threefry key is held as one uint64."""
    if str(aval.dtype) == "key<fry>":
        return np.dtype(np.uint64)
    if aval.dtype not in TYPES:
        raise UnsupportedError(f"values of type {aval.dtype}")
    return aval.dtype


def _apply(emit: Emitter, equation: JaxprEqn, operands: list[Operand]) -> list[Operand]:
    name = equation.primitive.name
    if name not in RULES:
        raise UnsupportedError(f"`{name}`")
    lower, takes_memory = RULES[name]
    outputs: list[Any] = [variable.aval for variable in equation.outvars]
    if not takes_memory:
        emit.check_size(sum(math.prod(aval.shape) for aval in outputs))
    dtypes = [element_type(aval) for aval in outputs]
    if not equation.effects and all(0 in aval.shape for aval in outputs):
        return [np.empty(aval.shape, object) for aval in outputs]

    parameters = {key: value for key, value in equation.params.items() if key not in HINTS}
    try:
        results = lower(emit, *(operands if takes_memory else map(loaded, operands)), **parameters)
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"arguments that its rule does not cover ({error})") from error

    results = results if isinstance(results, list) else [results]
    results = [x if isinstance(x, Memory) else np.asarray(x, object) for x in results]
    for result, aval, dtype in zip(results, outputs, dtypes, strict=True):
        elements = [result] if isinstance(result, Memory) else result.flat
        if result.shape != aval.shape or any(x.dtype != dtype for x in elements):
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
