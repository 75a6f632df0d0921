"""Primitives that only arrange elements. They are NumPy calls and emit nothing."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tts_jax.fusion.emitter import INDEX, Emitter, Values, constant, each
from tts_jax.fusion.interpreter import loop_rule, rule
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.operands import Operand, loaded

_IDENTITIES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("copy", "stop_gradient", "random_clone"), lambda _, x: x),
    "name": lambda _, x, *, name: x,
    "device_put": lambda _, *xs, **placement: list(xs),
    "optimization_barrier": lambda _, *xs: list(xs),
}
for _name, _lower in _IDENTITIES.items():
    loop_rule(_name)(rule(_name, takes_memory=True)(_lower))

_ONE_LINERS: dict[str, Callable[..., Any]] = {
    "squeeze": lambda _, x, *, dimensions: x.squeeze(dimensions),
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


@rule("reshape", takes_memory=True)
def _reshape(_: Emitter, x: Operand, *, new_sizes: Any, dimensions: Any) -> Operand:
    if isinstance(x, Memory) and dimensions is None:
        return x.view(new_sizes)
    return loaded(x).transpose(dimensions or range(len(x.shape))).reshape(new_sizes)


@rule("slice", takes_memory=True)
def _slice(
    emit: Emitter, x: Operand, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Operand:
    bounds = start_indices, limit_indices, strides or [1] * len(x.shape)
    if not isinstance(x, Memory):
        return x[tuple(map(slice, *bounds))]
    shape = tuple(len(axis) for axis in map(range, *bounds))
    if x.shape and shape[1:] == x.shape[1:] and bounds[2][0] == 1:
        return x.view(shape, start_indices[0] * math.prod(shape[1:]))
    emit.check_size(math.prod(shape))
    steps = np.ravel_multi_index(np.ix_(*map(range, *bounds)), x.shape) if shape else 0
    return x.read(constant(0, INDEX), np.asarray(steps))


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
