"""A function as a jaxpr, in a form that caches can recognise.

JAX's own caches know a function by identity, and would return stale code after a global or a
closure has changed. So users' code is traced afresh for every study, and only what it traced to
decides whether there is anything to compile.
"""

import gc
import hashlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from tts_jax._precision import PrecisionWarning, is_key
from tts_jax.engine.groups import from_plain, to_plain


@dataclass(frozen=True)
class Program:
    """A jaxpr, equal to any other that computes the same from its inputs.

    Its first inputs are `constants`, the arrays that the function closed over.
    """

    fingerprint: Hashable
    jaxpr: ClosedJaxpr = field(compare=False)
    constants: list[np.ndarray] = field(compare=False)
    outputs: Any = field(compare=False)  # the pytree of shapes that the function returns


def trace(function: Callable[..., Any], *examples: Any) -> Program:
    """Trace a function of pytrees of plain arrays. Call it inside `float64_scope`."""
    traced = jax.jit(lambda *args: function(*args)).trace(*examples).lojax
    closed = traced.jaxpr
    constants = [np.array(to_plain(x)) for x in closed.consts]
    if closed.consts:
        closed = _with_constants_as_inputs(closed, constants)
    return Program(_fingerprint(closed), closed, constants, traced.out_info)


def _with_constants_as_inputs(closed: ClosedJaxpr, constants: Sequence[np.ndarray]) -> ClosedJaxpr:
    def call(constants: Sequence[Any], arguments: Sequence[Any]) -> Any:
        consts = [from_plain(x, like) for x, like in zip(constants, closed.consts, strict=True)]
        return jax.core.eval_jaxpr(closed.jaxpr, consts, *arguments)

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in constants]
    return jax.jit(call).trace(shapes, closed.in_avals).lojax.jaxpr


def _fingerprint(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        jaxpr = getattr(value, "jaxpr", value)
        numbers: dict[Any, int] = {}

        def name(atom: Any) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, _digest(atom.val)
            return atom.aval, numbers.setdefault(atom, len(numbers))

        return (
            tuple(map(_digest, getattr(value, "consts", ()))),
            tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
            tuple(
                (e.primitive, _parameters(e), *map(name, [*e.invars, *e.outvars]))
                for e in jaxpr.eqns
            ),
            tuple(map(name, jaxpr.outvars)),
        )
    if type(value) in (tuple, list) or hasattr(value, "_fields"):
        return tuple(map(_fingerprint, value))
    if isinstance(value, float | np.generic):
        return repr(value)  # so that NaN equals NaN, and -0.0 is not 0.0
    return value if isinstance(value, Hashable) else object()


def _parameters(equation: Any) -> Hashable:
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        # The derivative rules are new objects at each trace, and are never used.
        return _fingerprint(equation.params["call_jaxpr"])
    return _fingerprint(sorted(equation.params.items()))


def _digest(array: Any) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(to_plain(array)).data).digest()
