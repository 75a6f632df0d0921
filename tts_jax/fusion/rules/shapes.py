"""Primitives that only arrange elements. They are NumPy calls and emit nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tts_jax.fusion.emitter import Emitter, Values, constant, each
from tts_jax.fusion.interpreter import rule

_ONE_LINERS: dict[str, Callable[..., Any]] = {
    "copy": lambda _, x: x,
    "random_clone": lambda _, x: x,
    "name": lambda _, x, *, name: x,
    "device_put": lambda _, *xs, **placement: list(xs),
    "stop_gradient": lambda _, x: x,
    "optimization_barrier": lambda _, *xs: list(xs),
    "squeeze": lambda _, x, *, dimensions: x.squeeze(dimensions),
    "reshape": lambda _, x, *, new_sizes, dimensions: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "transpose": lambda _, x, *, permutation: x.transpose(permutation),
    "rev": lambda _, x, *, dimensions: np.flip(x, dimensions),
    "tile": lambda _, x, *, reps: np.tile(x, reps),
    "concatenate": lambda _, *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda _, *xs, axis: np.stack(xs, axis),
    "unstack": lambda _, x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda _, x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "empty": lambda _, *, shape, dtype: np.full(shape, constant(0, dtype)),
    "empty2": lambda _, *, dtype, memory_space: constant(0, dtype),
}
for _name, _lower in _ONE_LINERS.items():
    rule(_name)(_lower)


@rule("slice")
def _slice(
    _: Emitter, x: Values, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Values:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


@rule("broadcast_in_dim")
def _broadcast(_: Emitter, x: Values, *, shape: Any, broadcast_dimensions: Any) -> Values:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(x.reshape([lengths.get(axis, 1) for axis in range(len(shape))]), shape)


@rule("iota")
def _iota(_: Emitter, *, dtype: np.dtype, shape: Any, dimension: int) -> Values:
    return each(lambda i: constant(i, dtype), np.indices(shape)[dimension])


@rule("pad")
def _pad(_: Emitter, x: Values, fill: Values, *, padding_config: Any) -> Values:
    for axis, (before, after, between) in enumerate(padding_config):
        x = np.moveaxis(x, axis, 0)
        length = before + len(x) + max(len(x) - 1, 0) * between + after
        padded = np.full((length, *x.shape[1:]), fill.item())
        places = before + np.arange(len(x)) * (between + 1)
        kept = (places >= 0) & (places < length)  # negative padding crops
        padded[places[kept]] = x[kept]
        x = np.moveaxis(padded, 0, axis)
    return x
