"""A function as a jaxpr, in a form that caches can recognise.

JAX's own caches know a function by identity, and would return stale code after a global or a
closure has changed. So users' code is traced afresh for every study, and only what it traced to
decides whether there is anything to compile.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from tts_jax.engine.groups import from_plain, to_plain
from tts_jax.engine.jaxprs import fingerprint, largest_array, literals, nested
from tts_jax.engine.rounding import trace_unrounded


@dataclass(frozen=True)
class Program:
    """A jaxpr, equal to any other that computes the same from its inputs.

    Its first inputs are `constants`, the arrays that the function closed over.
    """

    fingerprint: Hashable = field(hash=False)
    digest: int  # the fingerprint's hash, which is slow to take
    jaxpr: ClosedJaxpr = field(compare=False)
    constants: list[np.ndarray] = field(compare=False)
    outputs: Any = field(compare=False)  # the pytree of shapes that the function returns
    largest_array: int = field(compare=False)


_study = jax.make_user_context(None)
_studies = itertools.count()


def afresh() -> AbstractContextManager[None]:
    """Make JAX trace inner functions anew too: loop bodies, branches and the user's own jits."""
    return _study(next(_studies))


def stage(function: Callable[..., Any], *examples: Any) -> Any:
    """Return the `jaxpr` and `out_info` of a function, under a new identity that no cache knows."""
    return jax.jit(lambda *args: function(*args)).trace(*examples).lojax


def as_call(equation: Any, function: Callable[..., Any]) -> Any:
    """Return an equation that calls a function in place of another's primitive."""
    (call,) = stage(jax.jit(function), *(x.aval for x in equation.invars)).jaxpr.eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def trace(function: Callable[..., Any], *examples: Any) -> Program:
    """Trace a function of pytrees of plain arrays. Call it inside `float64_scope`."""
    traced = trace_unrounded(lambda: stage(function, *examples))
    closed = traced.jaxpr
    constants = [np.array(to_plain(x)) for x in closed.consts]
    if closed.consts:
        closed = _with_constants_as_inputs(closed, constants)
    _release_arrays(closed)
    key = fingerprint(closed)
    return Program(key, hash(key), closed, constants, traced.out_info, largest_array(closed))


def _with_constants_as_inputs(closed: ClosedJaxpr, constants: Sequence[np.ndarray]) -> ClosedJaxpr:
    def call(constants: Sequence[Any], arguments: Sequence[Any]) -> Any:
        consts = [from_plain(x, like) for x, like in zip(constants, closed.consts, strict=True)]
        return jax.core.eval_jaxpr(closed.jaxpr, consts, *arguments)

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in constants]
    return stage(call, shapes, closed.in_avals).jaxpr


def _release_arrays(closed: ClosedJaxpr) -> None:
    """Swap the user's arrays for copies.

    They may yet change theirs, and while we hold one, JAX serves their own code its float64 form.
    """
    for inner in nested(closed):
        for i, x in enumerate(getattr(inner, "consts", ())):
            inner.consts[i] = np.array(x) if isinstance(x, np.ndarray) else x
    for literal in literals(closed):
        if isinstance(literal.val, np.ndarray) and not literal.aval.weak_type:
            literal.val = np.array(literal.val)[()]
