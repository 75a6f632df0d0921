"""The plan of a nest of loops that stores or reduces some formulas, for one run."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tts_jax.fusion import native
from tts_jax.fusion.formulas import Access, Formula

# What it takes to combine the lanes of a register, in instructions.
FOLD_COST = 8


class Output(NamedTuple):
    place: Access  # its stride is 0 on the axes that are reduced
    formula: Formula
    operation: str | None = None  # what reduces it


class Axis(NamedTuple):
    length: int
    reduced: bool
    strides: tuple[int, ...]  # of each access


@dataclass
class Nest:
    """Loops over a shape, of which the last is vectorised.

    At each index everything is read before anything is written.
    """

    shape: tuple[int, ...]
    reduced: tuple[bool, ...]
    outputs: list[Output]
    prefetched: Sequence[Access] = ()  # rows that a later nest will read

    @classmethod
    def planned(cls, outputs: Sequence[Output], reduced: Sequence[int] = ()) -> "Nest":
        """Join the axes that can be joined, and order the others."""
        accesses = [x for out in outputs for x in (out.place, *out.formula.inputs)]
        axes = [
            Axis(int(n), i in reduced, tuple(x.strides[i] for x in accesses))
            for i, n in enumerate(outputs[0].formula.shape)
            if n > 1
        ]
        axes = _joined(axes) or [Axis(1, False, (0,) * len(accesses))]
        best = min(reversed(range(len(axes))), key=lambda i: _cost(axes[i], axes))
        vectorised = axes.pop(best)
        axes = [*sorted(axes, key=lambda axis: axis.reduced), vectorised]
        shape = tuple(axis.length for axis in axes)
        moved = (
            x._replace(strides=tuple(axis.strides[i] for axis in axes))
            for i, x in enumerate(accesses)
        )

        def arranged(out: Output) -> Output:
            place, *inputs = itertools.islice(moved, 1 + len(out.formula.inputs))
            formula = replace(out.formula, shape=shape, inputs=tuple(inputs))
            return Output(place, formula, out.operation)

        return cls(shape, tuple(axis.reduced for axis in axes), list(map(arranged, outputs)))

    @property
    def reads(self) -> list[Access]:
        return [x for out in self.outputs for x in out.formula.inputs]

    @property
    def writes(self) -> list[Access]:
        return [out.place for out in self.outputs]

    @property
    def shared_bytes(self) -> int:
        """The size of the largest array that every run reads whole."""
        shared = [x for x in self.reads if x.pointer and not x.start.varying]
        sizes = (
            math.prod(itertools.compress(self.shape, x.strides)) * x.dtype.itemsize for x in shared
        )
        return max(sizes, default=0)

    @property
    def varying(self) -> bool:
        return self.outputs[0].place.start.varying


def _joined(axes: list[Axis]) -> list[Axis]:
    for (i, outer), (j, inner) in itertools.permutations(enumerate(axes), 2):
        follows = outer.strides == tuple(inner.length * stride for stride in inner.strides)
        if follows and outer.reduced == inner.reduced:
            axes[j] = inner._replace(length=outer.length * inner.length)
            return _joined(axes[:i] + axes[i + 1 :])
    return axes


def _cost(axis: Axis, axes: list[Axis]) -> float:
    """Estimate the instructions for each element, if this axis is the vectorised one."""
    registers = math.ceil(axis.length / native.doubles_per_register()) / axis.length
    scattered = sum(stride not in (0, 1) for stride in axis.strides)
    terms = math.prod(x.length for x in axes if x.reduced)
    return registers * len(axis.strides) + 2 * scattered + axis.reduced * FOLD_COST / terms
