"""Long arrays that are not computed yet: a formula for the element at any index.

A formula reads arrays in memory, each through its own strides. So a slice, a transpose or a
broadcast only changes strides, and a chain of elementwise operations becomes one loop.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tts_jax.fusion.emitter import INDEX, Emitter, Value, constant

Shape = tuple[int, ...]


class Access(NamedTuple):
    """The element at an index is `pointer[start + first + index · strides]`.

    Without a pointer it is that position itself, which serves for a scalar and for a count.
    """

    pointer: str | None
    dtype: np.dtype
    start: Value  # where a run's array begins, if it varies
    first: int
    strides: Shape  # 0 on an axis of length 1
    invariant: bool = False


@dataclass(frozen=True, eq=False)
class Term:
    """A scalar function of other terms. Each takes some of this one's inputs, by position."""

    function: Callable[..., Value]
    operands: Sequence[tuple["Term | None", Sequence[int]]]  # None stands for an input itself
    depth: int


@dataclass(frozen=True, eq=False)
class Formula:
    shape: Shape
    dtype: np.dtype
    inputs: tuple[Access, ...]
    term: Term | None = None  # None for a view of the one input

    @classmethod
    def of_scalar(cls, x: Value, shape: Shape = ()) -> "Formula":
        return cls(shape, x.dtype, (Access(None, x.dtype, x, 0, (0,) * len(shape)),))

    @classmethod
    def counting(cls, shape: Shape) -> "Formula":
        """Return 0, 1, 2, … in a shape."""
        return cls(shape, INDEX, (Access(None, INDEX, constant(0, INDEX), 0, strides_of(shape)),))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def varying(self) -> bool:
        return any(x.start.varying for x in self.inputs)

    @property
    def depth(self) -> int:
        return self.term.depth if self.term else 0

    @property
    def is_cheap(self) -> bool:
        """Whether to compute it again, not store it. To read a state would delay its update."""
        constant = all(x.invariant or not x.pointer for x in self.inputs)
        return self.depth <= 2 * constant

    def arranged(self, shape: Sequence[int], sources: Sequence[int | None]) -> "Formula":
        """Return a view whose axis i is this one's `sources[i]`, or a broadcast for None."""

        def strides(x: Access) -> Shape:
            pairs = zip(shape, sources, strict=True)
            return tuple(0 if axis is None or n == 1 else x.strides[axis] for n, axis in pairs)

        inputs = tuple(x._replace(strides=strides(x)) for x in self.inputs)
        return replace(self, shape=tuple(shape), inputs=inputs)

    def transposed(self, axes: Sequence[int]) -> "Formula":
        """Reorder the axes. Any that is left out is taken at 0."""
        return self.arranged([self.shape[axis] for axis in axes], axes)

    def broadcast(self, shape: Sequence[int], places: Sequence[int]) -> "Formula":
        """Put each axis in its place in a larger shape."""
        sources = {place: axis for axis, place in enumerate(places)}
        return self.arranged(shape, [sources.get(i) for i in range(len(shape))])

    def sliced(self, ranges: dict[int, range]) -> "Formula":
        """Keep these positions on some of the axes."""
        kept = [ranges.get(axis, range(n)) for axis, n in enumerate(self.shape)]

        def cut(x: Access) -> Access:
            pairs = list(zip(kept, x.strides, strict=True))
            first = x.first + sum(part.start * stride for part, stride in pairs)
            strides = tuple(part.step * stride * (len(part) > 1) for part, stride in pairs)
            return x._replace(first=first, strides=strides)

        return replace(self, shape=tuple(map(len, kept)), inputs=tuple(map(cut, self.inputs)))

    def reshaped(self, shape: Sequence[int]) -> "Formula | None":
        """Return a view in another shape, if strides can express it."""
        old = [axis for axis, n in enumerate(self.shape) if n > 1]
        new = [axis for axis, n in enumerate(shape) if n > 1]
        if [self.shape[axis] for axis in old] == [shape[axis] for axis in new]:
            return self.transposed(old).broadcast(shape, new)
        inputs = []
        for x in self.inputs:
            step = x.strides[old[-1]]
            if x.strides != strides_of(self.shape, step):
                return None
            inputs.append(x._replace(strides=strides_of(shape, step)))
        return replace(self, shape=tuple(shape), inputs=tuple(inputs))

    def element(self, emit: Emitter, values: Sequence[Value], known: dict[Any, Value]) -> Value:
        """Emit the formula, given the value of each input. `known` gathers the terms done."""

        def evaluate(term: Term | None, values: Sequence[Value]) -> Value:
            if term is None:
                return values[0]
            if (key := (term, *values)) not in known:
                operands = [evaluate(x, [values[i] for i in picks]) for x, picks in term.operands]
                known[key] = term.function(emit, *operands)
            return known[key]

        return evaluate(self.term, values)


def combine(function: Callable[..., Value], dtype: Any, *operands: Formula) -> Formula:
    """Apply `function(emit, *scalars)` to each element of formulas of one shape."""
    inputs = list(dict.fromkeys(x for operand in operands for x in operand.inputs))
    parts = [(operand.term, list(map(inputs.index, operand.inputs))) for operand in operands]
    term = Term(function, parts, 1 + max(operand.depth for operand in operands))
    return Formula(operands[0].shape, np.dtype(dtype), tuple(inputs), term)


def strides_of(shape: Sequence[int], step: int = 1) -> Shape:
    """Return the strides of an array in row-major order."""
    return tuple(step * math.prod(shape[i + 1 :]) * (n > 1) for i, n in enumerate(shape))
