"""float64 without a global flag, and without touching the user's settings or arrays.

JAX remembers the converted form of each NumPy array that a traced function has used, across
changes of `jax.enable_x64`. So arrays are copied on the way into the scope, and results leave
it as NumPy, since a float64 JAX array would drop to float32 outside.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from tts_jax._aligned import CACHE_LINE, aligned_copy
from tts_jax._arguments import is_traced

Method = TypeVar("Method", bound=Callable[..., Any])
# Code under a `jax.named_scope` of this name keeps float64 in a float32 study.
FLOAT64_MARK = "float64"


class PrecisionWarning(UserWarning):
    """A constant in the user's code had been rounded to float32 before the run began."""


@contextlib.contextmanager
def float64_scope() -> Iterator[None]:
    """Fix every JAX setting that a result depends on. It holds for this thread only."""
    with (
        jax.enable_x64(True),
        jax.threefry_partitionable(True),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        jax.debug_nans(False),  # divergence is data here
        jax.debug_infs(False),
    ):
        yield


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def private_copy(x: Any) -> Any:
    """Copy an array to NumPy, with floats as float64. A random key is returned as it is."""
    if is_key(x):
        return x
    array = np.asarray(x)
    dtype = np.dtype(np.float64) if jnp.issubdtype(array.dtype, np.floating) else array.dtype
    if array.size < CACHE_LINE:
        return np.array(array, dtype, order="C")
    return aligned_copy(array, dtype)


def exact(method: Method) -> Method:
    """Make a JAX method answer concrete arguments in float64, as NumPy.

    Under jit, vmap or grad it is ordinary JAX, in the caller's precision.
    """
    compiled = eqx.filter_jit(method)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_traced((args, kwargs)):
            return method(*args, **kwargs)
        with float64_scope(), jax.core.eval_context():
            args, kwargs = jax.tree.map(
                lambda x: private_copy(x) if eqx.is_array_like(x) else x, (args, kwargs)
            )
            return jax.tree.map(lambda x: np.array(x)[()], compiled(*args, **kwargs))

    return cast(Method, wrapper)
