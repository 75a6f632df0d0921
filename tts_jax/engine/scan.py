"""The scan back end: a program of one run, under `jit(vmap)`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jax import lax
from jax.extend.core import jaxpr_as_fun

from tts_jax.engine.jaxprs import largest_factorisation, swept_bytes
from tts_jax.engine.products import folded
from tts_jax.engine.threefry import vectorised
from tts_jax.engine.tracing import Program, stage
from tts_jax.engine.unrolling import unrolled
from tts_jax.fusion import LanesLast, default_device

# On a CPU, jaxlib spreads a batch of factorisations of over 2e5 operations across XLA's threads,
# and blocks one of them to wait. If all wait at once, it hangs for good. So batches stay under
# this many n³, which allows for 32 n³ operations each; a single matrix is never spread.
LAPACK_BATCH_WORK = 6250
# XLA goes through the state of all its runs at each step, so a block's should fit the cache. If
# few runs do, a block has more, which share its calls and its metrics, and step in turns.
CACHED_BYTES, FEW_RUNS, MORE_RUNS = 2**18, 8, 32
# XLA stops at 256 bits by default. A processor with narrower registers ignores this.
XLA_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def cached_runs(advance: Program) -> tuple[int, int]:
    """Return how many runs should step at once on a CPU, and how many a block should have."""
    runs = max(CACHED_BYTES // swept_bytes(advance.jaxpr), 1)
    return runs, runs if runs > FEW_RUNS else MORE_RUNS


class Vmapped:
    """The scan back end. It runs anything that JAX runs, on JAX's default device."""

    width = 1

    def __init__(self, program: Program, donated: range, unroll: bool):
        work = largest_factorisation(program.jaxpr)
        at_once, per_block = cached_runs(program) if donated else (0, 0)
        jaxpr = unrolled(program.jaxpr) if unroll else program.jaxpr

        def batched(grid: tuple[int, int], on_cpu: bool, *arrays: Any) -> Any:
            function = jaxpr_as_fun(folded(jaxpr) if on_cpu else jaxpr)
            arrays = tuple(x.as_jax() if isinstance(x, LanesLast) else x for x in arrays)
            room = max(LAPACK_BATCH_WORK // work, 1) if work and on_cpu else math.prod(grid)
            # Unbatched inputs let runs share work, and keep the time loop's bounds scalar.
            for axis in (1, 0):
                if on_cpu and at_once < per_block:  # a rest would be compiled separately
                    room = min(room, at_once)
                    even = (n for n in range(room, room // 2, -1) if grid[axis] % n == 0)
                    room = next(even, room) if room < grid[axis] else room
                function = _mapped(function, [x.shape[axis] > 1 for x in arrays], grid[axis], room)
                room = max(room // grid[axis], 1)
            arrays = tuple(x.squeeze([i for i in (0, 1) if x.shape[i] == 1]) for x in arrays)
            if on_cpu:
                function = jaxpr_as_fun(vectorised(stage(function, *arrays).jaxpr))
            return function(*arrays)

        self._function = jax.jit(
            batched,
            static_argnums=(0, 1),
            donate_argnums=[i + 2 for i in donated],
            compiler_options=XLA_OPTIONS,
        )

    def bind(self, grid: tuple[int, int], *fixed: Any) -> Callable[..., Sequence[Any]]:
        on_device, on_cpu = jax.device_put(fixed), default_device().platform == "cpu"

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
