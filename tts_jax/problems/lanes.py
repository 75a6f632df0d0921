"""A function that lays out a batch of runs for itself, where `vmap` would do it badly.

`vmap` puts the runs on the first axis, so an entry at a computed position is fetched run by run.
It also takes both sides of a `cond`, and holds the working arrays of all runs at once. Here a few
runs at a time lie side by side on the last axis.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from tts_jax.fusion import default_device

# The `jax.named_scope` of such a call. The engine need not limit the batch for its sake.
LANES_MARK = "on_lanes"


def on_lanes(function: Callable[..., Any], width: int, model: Any, *arrays: Array) -> Any:
    """Call `function(model, *arrays)` for one run. It has no reverse derivative.

    The function gets its arrays, and gives its results, with a last axis of `width` runs or fewer.
    An accelerator takes all at once. It must close over no tracer.
    """

    def grouped(model: Any, arrays: Any) -> Any:
        runs = len(arrays[0])
        lanes = min(width, runs) if _on_cpu() else runs

        def split(x: Array) -> Array:
            x = jnp.concatenate([x, x[-1:].repeat(-runs % lanes, axis=0)])
            return x.reshape(-1, lanes, *x.shape[1:])

        def group(arrays: Any) -> Any:
            results = function(model, *(jnp.moveaxis(x, 0, -1) for x in arrays))
            return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), results)

        results = lax.map(group, [split(x) for x in arrays])
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:runs], results)

    call = jax.custom_batching.custom_vmap(grouped)

    @call.def_vmap
    def rule(size: int, batched: Any, model: Any, arrays: Any) -> Any:
        arrays = [
            x if flag else lax.broadcast(x, (size,))
            for x, flag in zip(arrays, batched[1], strict=True)
        ]
        own, shared = eqx.partition(model, batched[0])
        if jax.tree.leaves(own) and _on_cpu():  # through `call`, to meet any outer vmap too
            results = lax.map(lambda x: call(eqx.combine(x[0], shared), x[1]), (own, arrays))
        elif jax.tree.leaves(own):
            results = jax.vmap(lambda x, y: grouped(eqx.combine(x, shared), y))(own, arrays)
        else:
            results = call(model, [lax.collapse(x, 0, 2) for x in arrays])
            results = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    with jax.named_scope(LANES_MARK):
        results = call(model, [jnp.asarray(x)[None] for x in arrays])
    return jax.tree.map(lambda x: x[0], results)


def each_lane(function: Callable[..., Any], *arrays: Array) -> Any:
    """Map over the last axis. XLA's products are faster without a batch of one."""
    if arrays[0].shape[-1] > 1:
        return jax.vmap(function, -1, -1)(*arrays)
    return jax.tree.map(lambda x: x[..., None], function(*(x[..., 0] for x in arrays)))


def _on_cpu() -> bool:
    return bool(default_device().platform == "cpu")
