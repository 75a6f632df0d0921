"""A program of one run, as a function of a grid of runs: `fusion.Kernel` or `jit(vmap)`.

Arrays have two leading axes, (rows, lanes), with length 1 where they are shared.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import equinox as eqx
import jax
from jax import lax
from jax.extend.core import jaxpr_as_fun

from tts_jax._warn import warn
from tts_jax.engine.groups import Group
from tts_jax.engine.jaxprs import largest_factorisation
from tts_jax.engine.programs import Programs
from tts_jax.engine.tracing import Program
from tts_jax.fusion import MAX_INSTRUCTIONS, Kernel, TooLargeError, UnsupportedError

# A kernel of this many instructions compiles about as fast as XLA does. A larger one runs
# several times faster than scan too, but repays its compilation only over a long study.
QUICK_INSTRUCTIONS = 40_000
LONG_STUDY_SAMPLES = 2e7
# The seldom-called programs of a state with more entries in long arrays compile faster in XLA.
QUICK_ENTRIES = 256
# On a CPU, jaxlib spreads a batch of factorisations of over 2e5 operations across XLA's threads,
# and blocks one of them to wait. If all wait at once, it hangs for good. So batches stay under
# this many n³, which allows for 32 n³ operations each; a single matrix is never spread.
LAPACK_BATCH_WORK = 6250


class FallbackWarning(UserWarning):
    """`backend="auto"` could not fuse a step, and ran it on the slower scan back end."""


class Batched(Protocol):
    width: int  # lanes come in tiles of this many

    def bind(self, grid: tuple[int, int], *fixed: Any) -> Callable[..., Sequence[Any]]:
        """Fix the leading inputs, and return a function of the others."""


@dataclass(frozen=True)
class Compiled:
    backend: str
    start: Batched
    advance: Batched
    audit: Batched
    measure: Batched
    finish: Batched
    on_host: bool  # the steps run on the calling thread, and not on a JAX device


class Vmapped:
    """The scan back end. It runs anything that JAX runs, on JAX's default device."""

    width = 1

    def __init__(self, program: Program, donated: range):
        work = largest_factorisation(program.jaxpr)

        def batched(grid: tuple[int, int], on_cpu: bool, *arrays: Any) -> Any:
            function = jaxpr_as_fun(program.jaxpr)
            room = max(LAPACK_BATCH_WORK // work, 1) if work and on_cpu else math.prod(grid)
            # Unbatched inputs let runs share work, and keep the time loop's bounds scalar.
            for axis in (1, 0):
                function = _mapped(function, [x.shape[axis] > 1 for x in arrays], grid[axis], room)
                room = max(room // grid[axis], 1)
            return function(*(x.squeeze([i for i in (0, 1) if x.shape[i] == 1]) for x in arrays))

        self._function = jax.jit(
            batched, static_argnums=(0, 1), donate_argnums=[i + 2 for i in donated]
        )

    def bind(self, grid: tuple[int, int], *fixed: Any) -> Callable[..., Sequence[Any]]:
        on_device, on_cpu = jax.device_put(fixed), jax.device_put(0).device.platform == "cpu"

        def call(*others: Any) -> Sequence[Any]:
            return jax.block_until_ready(self._function(grid, on_cpu, *on_device, *others))

        return call


def _mapped(
    function: Callable[..., Any], batched: list[bool], size: int, at_once: int
) -> Callable[..., Any]:
    """Map a function over the first axis of some of its inputs, so many at a time."""
    if size <= at_once or not any(batched):
        return jax.vmap(function, [0 if flag else None for flag in batched], axis_size=size)

    def in_turns(*arrays: Any) -> Any:
        own, shared = eqx.partition(list(arrays), batched)
        return lax.map(lambda own: function(*eqx.combine(own, shared)), own, batch_size=at_once)

    return in_turns


def choose(
    backend: str, group: Group, programs: Programs, along_settings: bool, samples: int
) -> Compiled:
    """Pick the back end for a group. Lanes hold its settings, or else its seeds."""
    numbers = tuple(along_settings and len(x) > 1 for x in group.arrays)
    seed, carry = (not along_settings,), (True,) * len(programs.start.jaxpr.out_avals)

    def kernel(
        program: Program, varying: tuple[bool, ...], limit: int
    ) -> Kernel | UnsupportedError:
        varying = (False,) * len(program.constants) + numbers + varying
        return _kernel(program, varying, limit, donated(program))

    def vmapped(program: Program) -> Batched:
        return _vmapped(program, donated(program))

    def donated(program: Program) -> range:
        """Nothing needs a carry once it has been advanced."""
        span = len(program.jaxpr.in_avals) - 1
        return range(span - len(carry) if program is programs.advance else span, span)

    def helper(program: Program, varying: tuple[bool, ...]) -> Batched:
        """The others are called seldom, so XLA may run them without harm."""
        if programs.unchecked > QUICK_ENTRIES:
            return vmapped(program)
        fused = kernel(program, varying, QUICK_INSTRUCTIONS)
        return fused if isinstance(fused, Kernel) else vmapped(program)

    readers = programs.audit, programs.measure, programs.finish
    if backend != "scan":
        varying = (*seed, *carry, False)
        advance = kernel(programs.advance, varying, QUICK_INSTRUCTIONS)
        patient = backend == "fused" or samples >= LONG_STUDY_SAMPLES
        if isinstance(advance, TooLargeError) and patient:
            advance = kernel(programs.advance, varying, MAX_INSTRUCTIONS)
        if isinstance(advance, Kernel):
            fused = [helper(program, carry) for program in readers]
            return Compiled("fused", helper(programs.start, seed), advance, *fused, True)
        if backend == "fused":
            raise UnsupportedError(f'backend="fused" cannot compile {advance}; use backend="scan"')
        if patient or not isinstance(advance, TooLargeError):
            _report_fallback(group, str(advance))
    return Compiled("scan", *map(vmapped, (programs.start, programs.advance, *readers)), False)


_vmapped = functools.lru_cache(maxsize=256)(Vmapped)


@functools.lru_cache(maxsize=256)
def _kernel(
    program: Program, varying: tuple[bool, ...], limit: int, donated: range
) -> Kernel | UnsupportedError:
    """Return the kernel, or what stands in its way."""
    try:
        return Kernel(program.jaxpr, varying, limit, donated=donated)
    except UnsupportedError as error:
        return type(error)(*error.args)  # without the traceback, which holds all that was emitted


_reported: set[Hashable] = set()


def _report_fallback(group: Group, cause: str) -> None:
    if (group.first.treedef, cause) not in _reported:
        _reported.add((group.first.treedef, cause))
        warn(
            f"the fused back end cannot compile {cause}, so this study runs on the slower scan "
            'back end; pass backend="scan" to choose that without a warning',
            FallbackWarning,
        )
