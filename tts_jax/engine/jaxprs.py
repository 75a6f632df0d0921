"""What the engine reads from a jaxpr without running it."""

import hashlib
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from tts_jax.engine.groups import to_plain
from tts_jax.fusion import origin
from tts_jax.problems.lanes import LANES_MARK

Digest = Callable[[Any], Hashable]


def nested(closed: Any) -> Iterator[Any]:
    """Yield a jaxpr and all those inside it."""
    yield closed
    for equation in closed.eqns:
        for inner in bodies(equation):
            yield from nested(inner)


def bodies(equation: Any) -> Iterator[Any]:
    """Yield the jaxprs that an equation calls, loops over or chooses from."""
    for parameter in equation.params.values():
        for inner in parameter if isinstance(parameter, tuple) else [parameter]:
            if isinstance(inner, ClosedJaxpr | Jaxpr):
                yield inner


def with_equations(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change each equation in a jaxpr, or in a parameter. What is unchanged keeps its identity."""
    if type(value) is tuple:
        parts = tuple(with_equations(x, change) for x in value)
        return value if all(map(operator.is_, parts, value)) else parts
    if not isinstance(value, ClosedJaxpr | Jaxpr):
        return value

    def changed(equation: Any) -> Any:
        old = tuple(equation.params.values())
        if (new := with_equations(old, change)) is not old:
            equation = equation.replace(params=dict(zip(equation.params, new, strict=True)))
        return change(equation)

    result = list(map(changed, value.eqns))
    if all(map(operator.is_, result, value.eqns)):
        return value
    if isinstance(value, ClosedJaxpr):
        return ClosedJaxpr(value.jaxpr.replace(eqns=result), value.consts)
    return value.replace(eqns=result)


def equations(closed: Any) -> Iterator[Any]:
    return (equation for inner in nested(closed) for equation in inner.eqns)


def constants(closed: Any) -> Iterator[Any]:
    return (x for inner in nested(closed) for x in getattr(inner, "consts", ()))


def literals(closed: Any) -> Iterator[Any]:
    atoms = [*(x for equation in equations(closed) for x in equation.invars), *closed.jaxpr.outvars]
    return (atom for atom in atoms if isinstance(atom, Literal))


def largest_array(closed: Any) -> int:
    """Return the most entries in any value that a jaxpr computes."""
    sizes = (getattr(x.aval, "size", 1) for equation in equations(closed) for x in equation.outvars)
    return max(sizes, default=1)


def swept_bytes(advance: Any) -> int:
    """Return the size of a carry, but for tables that are updated in place and need no cache."""
    swept = [x for i, x in enumerate(advance.out_avals) if origin(advance, i) is None]
    return sum(x.size * x.dtype.itemsize for x in swept)


def largest_factorisation(closed: Any) -> int:
    """Return the order of the work in a jaxpr's largest call of LAPACK: n³, or 0 if it has none."""
    lapack = {primitive for name, primitive in vars(lax.linalg).items() if name.endswith("_p")}
    batched = [e for e in closed.eqns if LANES_MARK not in str(e.source_info.name_stack)]
    operands = (x.aval for e in batched if e.primitive in lapack for x in e.invars)
    inner = [largest_factorisation(body) for e in batched for body in bodies(e)]
    return max([0, *inner, *(x.size * max(x.shape[-2:], default=1) for x in operands)])


def _digest(array: Any) -> bytes:
    return hashlib.sha256(np.asarray(to_plain(array)).tobytes()).digest()


def numbers_in(closed: Any) -> list[bytes]:
    """Return a digest of each constant and literal."""
    return [_digest(x) for x in (*constants(closed), *(x.val for x in literals(closed)))]


def fingerprint(value: Any, digest: Digest = _digest) -> Hashable:
    """Return a key that is equal for jaxprs, or parameters of theirs, that compute the same."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        jaxpr = getattr(value, "jaxpr", value)
        numbers: dict[Any, int] = {}

        def name(atom: Any) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, digest(atom.val)
            return atom.aval, numbers.setdefault(atom, len(numbers))

        return (
            tuple(map(digest, getattr(value, "consts", ()))),
            tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
            tuple(
                (e.primitive, _parameters(e, digest), *map(name, [*e.invars, *e.outvars]))
                for e in jaxpr.eqns
            ),
            tuple(map(name, jaxpr.outvars)),
        )
    if type(value) in (tuple, list) or hasattr(value, "_fields"):
        return tuple(fingerprint(x, digest) for x in value)
    if isinstance(value, float | np.generic):
        return repr(value)  # so that NaN equals NaN, and -0.0 is not 0.0
    return value if isinstance(value, Hashable) else object()


def _parameters(equation: Any, digest: Digest) -> Hashable:
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        # The derivative rules are new objects at each trace, and are never used.
        return fingerprint(equation.params["call_jaxpr"], digest)
    if equation.primitive.name == "custom_vmap_call":  # its rule must compute the same
        return fingerprint(equation.params["call"], digest)
    return fingerprint(sorted(equation.params.items()), digest)
