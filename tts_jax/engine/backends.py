"""A program of one run, as a function of a grid of runs: `fusion.Kernel` or `jit(vmap)`.

Arrays have two leading axes, (rows, lanes), with length 1 where they are shared.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
from jax.extend.core import jaxpr_as_fun

from tts_jax._warn import warn
from tts_jax.engine.groups import Group
from tts_jax.engine.programs import Programs
from tts_jax.engine.tracing import Program
from tts_jax.fusion import Kernel, UnsupportedError

# `start` and `measure` are called too seldom to repay compiling more instructions than this.
MAX_HELPER_SIZE = 20_000


class FallbackWarning(UserWarning):
    """`backend="auto"` could not fuse a step, and ran it on the slower scan back end."""


class Batched(Protocol):
    def bind(self, grid: tuple[int, int], *fixed: Any) -> Callable[..., Sequence[Any]]:
        """Fix the leading inputs, and return a function of the others."""


@dataclass(frozen=True)
class Compiled:
    backend: str
    start: Batched
    advance: Batched
    measure: Batched


class Vmapped:
    """The scan back end. It runs anything that JAX runs, on JAX's default device."""

    def __init__(self, program: Program):
        def batched(*arrays: Any) -> Any:
            function = jaxpr_as_fun(program.jaxpr)
            # Unbatched inputs let runs share work, and keep the time loop's bounds scalar.
            for axis in (1, 0):
                axes = [None if x.shape[axis] == 1 else 0 for x in arrays]
                size = max(x.shape[axis] for x in arrays)
                function = jax.vmap(function, axes, axis_size=size)
            return function(*(x.squeeze([i for i in (0, 1) if x.shape[i] == 1]) for x in arrays))

        self._function = jax.jit(batched)

    def bind(self, grid: tuple[int, int], *fixed: Any) -> Callable[..., Sequence[Any]]:
        on_device = jax.device_put(fixed)

        def call(*others: Any) -> Sequence[Any]:
            outputs = jax.block_until_ready(self._function(*on_device, *others))
            return [
                x if x.shape[:2] == grid else jax.numpy.broadcast_to(x, grid + x.shape[2:])
                for x in outputs
            ]

        return call


def choose(backend: str, group: Group, programs: Programs, along_settings: bool) -> Compiled:
    """Pick the back end for a group. Lanes hold its settings, or else its seeds."""
    numbers = tuple(along_settings and len(x) > 1 for x in group.arrays)
    seed, carry = (not along_settings,), (True,) * len(programs.start.jaxpr.out_avals)

    def kernel(program: Program, varying: tuple[bool, ...]) -> Kernel | str:
        return _kernel(program, (False,) * len(program.constants) + numbers + varying)

    def helper(program: Program, varying: tuple[bool, ...]) -> Batched:
        fused = kernel(program, varying)
        small = isinstance(fused, Kernel) and fused.size <= MAX_HELPER_SIZE
        return fused if small else _vmapped(program)

    if backend != "scan":
        advance = kernel(programs.advance, (*seed, *carry, False))
        if isinstance(advance, Kernel):
            start, measure = helper(programs.start, seed), helper(programs.measure, carry)
            return Compiled("fused", start, advance, measure)
        if backend == "fused":
            raise UnsupportedError(f'backend="fused" cannot compile {advance}; use backend="scan"')
        _report_fallback(group, advance)
    return Compiled("scan", *map(_vmapped, (programs.start, programs.advance, programs.measure)))


_vmapped = functools.lru_cache(maxsize=256)(Vmapped)


@functools.lru_cache(maxsize=256)
def _kernel(program: Program, varying: tuple[bool, ...]) -> Kernel | str:
    """Return the kernel, or what stands in its way."""
    try:
        return Kernel(program.jaxpr, varying)
    except UnsupportedError as error:
        return str(error)


_reported: set[Hashable] = set()


def _report_fallback(group: Group, cause: str) -> None:
    if (group.first.treedef, cause) not in _reported:
        _reported.add((group.first.treedef, cause))
        warn(
            f"the fused back end cannot compile {cause}, so this study runs on the slower scan "
            'back end; pass backend="scan" to choose that without a warning',
            FallbackWarning,
        )
