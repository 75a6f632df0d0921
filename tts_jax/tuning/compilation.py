"""A `jit` for functions that call the user's code: traced anew, and compiled only if it changed."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import jaxpr_as_fun

from tts_jax.engine.tracing import Program, afresh, trace


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Trace at the first call. Later calls may differ from it in their arrays' values alone."""
    traced: list[Any] = []

    def call(*arguments: Any) -> Any:
        arrays, rest = eqx.partition(arguments, eqx.is_array)
        if not traced:
            with afresh():
                program = trace(lambda arrays: function(*eqx.combine(arrays, rest)), arrays)
            structure = jax.tree.structure(program.outputs)
            traced.extend([_compile(program), jax.device_put(program.constants), structure])
        run, constants, structure = traced
        return jax.tree.unflatten(structure, run(*constants, *jax.tree.leaves(arrays)))

    return call


@functools.lru_cache(maxsize=128)
def _compile(program: Program) -> Callable[..., Any]:
    return jax.jit(jaxpr_as_fun(program.jaxpr))
