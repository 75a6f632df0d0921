"""Inner products of long vectors, in a form that XLA computes in one pass on a CPU.

There it writes out both vectors and their product, and then sums that. Parts of the product that
are added to one another first take a single loop, which reads a row of a table where it lies.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from tts_jax.engine.jaxprs import with_equations
from tts_jax.engine.tracing import as_call

PARTS, SHORTEST = 8, 128


def folded(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Rewrite the jaxpr of one run. Call it inside `float64_scope`."""
    return with_equations(jaxpr, lambda e: as_call(e, _inner) if _is_inner(e) else e)


def _is_inner(equation: Any) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    x, y, result = (atom.aval for atom in (*equation.invars, *equation.outvars))
    long = x.ndim == y.ndim == 1 and not result.shape and x.size >= SHORTEST
    return long and x.dtype == y.dtype == result.dtype and x.dtype in (jnp.float32, jnp.float64)


def _inner(x: Array, y: Array) -> Array:
    length, terms = len(x) // PARTS, x * y
    parts = [terms[i * length : (i + 1) * length] for i in range(PARTS)]
    return sum(parts[1:], parts[0]).sum() + terms[PARTS * length :].sum()
