"""The arrays that a kernel takes and returns, on any processor."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import ClosedJaxpr

from tts_jax.fusion.emitter import Emitter, each
from tts_jax.fusion.in_place import origin
from tts_jax.fusion.interpreter import evaluate
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.operands import assign


class Signature:
    """The inputs and outputs of a jaxpr that runs on a grid of rows × lanes.

    Each has two leading axes, (rows, lanes). An input that is the same for all rows may have
    length 1 there. One that is not marked `varying` has a single lane.

    A call may overwrite the `donated` inputs, which must not overlap any other. A large one that
    the function only updates is returned as the output, so its size costs nothing.

    Inputs that are `alike` have every lane, but the caller vouches that a row's lanes are equal.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        varying: Sequence[bool],
        donated: Collection[int],
        alike: Collection[int] = (),
    ):
        self._jaxpr, self.varying, self._alike = jaxpr, varying, alike
        self.inputs: list[Any] = jaxpr.in_avals
        self.outputs: list[Any] = jaxpr.out_avals
        origins = {
            i: output
            for output, aval in enumerate(self.outputs)
            if (i := origin(jaxpr, output)) is not None and self.inputs[i].shape == aval.shape
        }
        self.in_place = {  # the input that each such output takes the place of
            output: i for i, output in origins.items() if i in donated and varying[i]
        }

    def check(self, i: int, x: Any, grid: tuple[int, int]) -> None:
        """Refuse an input that native code would misread, or read past the end of."""
        aval = self.inputs[i]
        rest = (grid[1] if self.varying[i] else 1, *aval.shape)
        if x.dtype != aval.dtype or x.shape[1:] != rest or x.shape[0] not in (1, grid[0]):
            raise ValueError(
                f"the kernel takes {aval.dtype}{(grid[0], *rest)}, not {x.dtype}{x.shape}"
            )

    def emit_call(self, emit: Emitter, locate: Callable[[int, Any, bool], Memory]) -> None:
        """Emit the jaxpr. `locate(i, aval, varying)` finds array i; outputs follow the inputs."""
        inputs: list[Any] = []
        for i, (aval, varying) in enumerate(zip(self.inputs, self.varying, strict=True)):
            updated = i in self.in_place.values()
            inputs.append(
                replace(locate(i, aval, varying), writable=updated, invariant=not updated)
            )
            if i in self._alike and not updated and emit.is_long(aval.shape):
                inputs[i] = replace(inputs[i], starts=None)
            elif i in self._alike and not updated:
                inputs[i] = each(emit.first_lane, inputs[i].load())
        results = evaluate(emit, self._jaxpr, inputs)
        outputs = [
            inputs[self.in_place[i]] if i in self.in_place else locate(len(inputs) + i, aval, True)
            for i, aval in enumerate(self.outputs)
        ]
        assign(outputs, results)


def lanes_last(x: Any) -> Any:
    """Turn (rows, lanes, …) into (rows, …, lanes), so that lanes are neighbours in memory."""
    return x.transpose(0, *range(2, x.ndim), 1)


def lanes_second(x: Any) -> Any:
    return x.transpose(0, -1, *range(1, x.ndim - 1))
