"""float32 constants in the user's code, which would cap a float64 study at seven digits.

There are two kinds. `jnp.array(0.1)`, made with x64 off, is rounded for good, and earns a
warning. A float64 NumPy array that the user's own `jit` has closed over is intact, but JAX keeps
serving its rounded copy until its caches are cleared.
"""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from tts_jax._precision import PrecisionWarning
from tts_jax._warn import warn
from tts_jax.engine.jaxprs import constants, equations

# Hashes of the constants that stayed float32 after clearing, so that it is done once for each.
_genuine: set[int] = set()


def trace_unrounded(trace: Callable[[], Any]) -> Any:
    """Call `trace`, which returns an object with a `jaxpr`, again if JAX's caches spoilt it."""
    traced = trace()
    if _suspects(traced.jaxpr) - _genuine:
        del traced
        jax.clear_caches()
        gc.collect()
        traced = trace()
        _genuine.update(_suspects(traced.jaxpr))
    for array in map(np.asarray, _float32_constants(traced.jaxpr)):
        # Numbers such as 3 and 0.5 lose nothing: their lowest bits are zero.
        inexact = array[array.view(np.uint32) & 0xFF != 0]
        if inexact.size:
            warn(
                f"your code closes over a float32 array (it holds {inexact[0]}), so results rest "
                "on seven digits of it; make it with NumPy, in float64, in place of jax.numpy",
                PrecisionWarning,
            )
            break
    return traced


def _suspects(closed: ClosedJaxpr) -> set[int]:
    from_numpy = [x for x in _float32_constants(closed) if not isinstance(x, jax.Array)]
    return {hash(np.asarray(x).tobytes()) for x in from_numpy}


def _float32_constants(closed: ClosedJaxpr) -> Iterator[Any]:
    yield from (x for x in constants(closed) if x.dtype == np.float32)
    for equation in equations(closed):
        atoms = [*equation.invars, *equation.outvars]
        # A float32 literal among float32 values, as in `tts.random`, is meant.
        if any(getattr(atom.aval, "dtype", None) == np.float64 for atom in atoms):
            literals = [atom for atom in atoms if hasattr(atom, "val")]
            yield from (np.float32(x.val) for x in literals if x.aval.dtype == np.float32)
