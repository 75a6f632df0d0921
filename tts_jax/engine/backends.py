"""A program of one run, as a function of a grid of runs: a fused kernel or `jit(vmap)`.

Arrays have two leading axes, (rows, lanes), with length 1 where they are shared.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax

from tts_jax._precision import float64_scope
from tts_jax._warn import warn
from tts_jax.engine.groups import Group
from tts_jax.engine.programs import Programs
from tts_jax.engine.runs import Runnable, study_devices
from tts_jax.engine.scan import Vmapped
from tts_jax.engine.sharing import varying_carry
from tts_jax.engine.tracing import Program
from tts_jax.engine.trial import Outcome, difference, short_run
from tts_jax.fusion import (
    MAX_INSTRUCTIONS,
    MAX_WIDTH,
    GpuKernel,
    Kernel,
    TooLargeError,
    UnsupportedError,
    default_device,
    fastest_kernel,
    launcher,
)

# The most instructions in a kernel. The first limit compiles in a second or two, as XLA does, and
# the others only pay over a long study. The last is for a step that fuses in no shorter way.
QUICK_INSTRUCTIONS, LONG_INSTRUCTIONS = 22_000, 36_000
LONG_STUDY_SAMPLES = 2e7
# The same for the programs that are seldom called, other than the metrics of a long study.
SELDOM_INSTRUCTIONS = 4_000
# XLA takes the metrics if there is a larger table, as it multiplies one by all runs at once.
SELDOM_ENTRIES = 2**14
# A kernel reads a shared matrix once for each run. Past the second cache, that is slower than XLA.
MATRIX_BYTES = 2**20
# With fewer settings, most lanes would idle if they held settings.
SHARING_SETTINGS = 12
# What an accelerator is taken to have, if it does not say.
DEVICE_BYTES = 2**32

_FROM_FUSED = (
    'runs on the slower scan back end; pass backend="scan" to choose that without a warning'
)


class FallbackWarning(UserWarning):
    """A study could not run fused on JAX's default device, and ran in a slower way."""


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
    device_bytes: int = 0  # the memory of the accelerator that runs them, if one does


def lanes_hold_settings(
    backend: str, group: Group, programs: Programs, size: Sequence[int]
) -> bool:
    """Tell whether so many settings × seeds run faster with settings in the lanes than seeds.

    Settings share their draws, but may need a `pow` or a table each, and may leave lanes idle.
    """

    def tiles(along_settings: bool, width: int) -> int:
        lanes, rows = size if along_settings else size[::-1]
        return rows * math.ceil(lanes / width)

    if 2 * tiles(True, MAX_WIDTH) < tiles(False, MAX_WIDTH):
        return True
    if backend == "scan" or size[0] < SHARING_SETTINGS or accelerator_bytes(default_device()):
        return False

    def cost(along_settings: bool) -> float:
        kernel = _Builder(group, programs, along_settings, 0).advance(False, [QUICK_INSTRUCTIONS])
        fuses = isinstance(kernel, Kernel)
        return kernel.cost * tiles(along_settings, kernel.width) if fuses else math.inf

    return cost(True) < cost(False)


def choose(
    backend: str, group: Group, programs: Programs, along_settings: bool, samples: int
) -> Compiled:
    """Pick the back end for a group. Lanes hold its settings, or else its seeds."""
    device = default_device()
    build = _Builder(group, programs, along_settings, accelerator_bytes(device))
    if backend == "scan":
        return build.scan()
    long = samples >= LONG_STUDY_SAMPLES
    patient = long or backend == "fused"
    limits = [LONG_INSTRUCTIONS if long else QUICK_INSTRUCTIONS] + [MAX_INSTRUCTIONS] * patient
    no_launcher = launcher.is_nvidia(device) and launcher.import_error()
    try:
        fused = build.fused(launcher.is_nvidia(device) and not no_launcher, limits)
    except UnsupportedError as error:
        if backend == "fused":
            message = f'backend="fused" cannot compile {error}; use backend="scan"'
            raise UnsupportedError(message) from None
        if patient or not isinstance(error, TooLargeError):
            _report(
                group, f"the fused back end cannot compile {error}, so this study {_FROM_FUSED}"
            )
        return build.scan()

    kernel = fused.advance
    if backend == "auto" and isinstance(kernel, Kernel) and kernel.matrix_bytes > MATRIX_BYTES:
        return build.scan()
    if no_launcher:
        _report(
            None,
            f"the fused back end needs cuda-core to use the GPU ({no_launcher}), so it runs on "
            "the CPU; install tts_jax with the extra cuda12 or cuda13, to match JAX, or pass "
            'backend="scan" for XLA on the GPU',
        )
    elif backend == "auto" and not fused.on_host and (doubt := build.doubt(fused)):
        _report(group, f"the fused kernel {doubt}, so this study {_FROM_FUSED}")
        return build.scan()
    return fused


def accelerator_bytes(device: Any) -> int:
    """Return the memory that JAX may use on a device, or 0 for a CPU."""
    if device.platform == "cpu":
        return 0
    return (device.memory_stats() or {}).get("bytes_limit") or DEVICE_BYTES


@dataclass(frozen=True)
class _Builder:
    """The five programs of a group, on either back end."""

    group: Group
    programs: Programs
    along_settings: bool
    device_bytes: int

    def scan(self, tuned: bool = True) -> Compiled:
        p, unroll = self.programs, tuned and self.device_bytes > 0
        start, audit, measure, finish = map(_seldom_called, (p.start, p.audit, p.measure, p.finish))
        advance = _vmapped(p.advance, self._donated(), unroll)
        return Compiled("scan", start, advance, audit, measure, finish, False, self.device_bytes)

    def fused(self, gpu: bool, limits: Sequence[int]) -> Compiled:
        """Raise `UnsupportedError` if the step does not fuse. XLA may run the other programs."""
        p, advance = self.programs, self.advance(gpu, limits)
        seed, carry = (not self.along_settings,), (True,) * len(self._donated())

        def helper(program: Program, varying: tuple[bool, ...]) -> Batched:
            inputs: list[Any] = program.jaxpr.in_avals
            if program is p.measure and max(x.size for x in inputs) > SELDOM_ENTRIES:
                return _seldom_called(program)
            varying = (False,) * len(program.constants) + self._numbers() + varying
            costly = gpu or (program is p.measure and limits[0] > QUICK_INSTRUCTIONS)
            fused = _kernel(
                gpu, program, varying, QUICK_INSTRUCTIONS if costly else SELDOM_INSTRUCTIONS
            )
            return _seldom_called(program) if isinstance(fused, UnsupportedError) else fused

        if isinstance(advance, UnsupportedError):
            raise type(advance)(*advance.args)  # the cache's own must not gather tracebacks
        start = helper(p.start, seed)
        audit, measure, finish = (helper(x, carry) for x in (p.audit, p.measure, p.finish))
        memory = self.device_bytes if gpu else 0
        return Compiled("fused", start, advance, audit, measure, finish, not gpu, memory)

    def advance(self, gpu: bool, limits: Sequence[int]) -> Any:
        """Return the time loop's kernel within the first limit that holds it, or the obstacle."""
        program, numbers, donated = self.programs.advance, self._numbers(), self._donated()
        varying = (False,) * len(program.constants) + numbers
        varying += (not self.along_settings, *[True] * len(donated), False)
        alike: tuple[int, ...] = ()
        if not gpu:
            flags = varying_carry(self.programs, numbers, seed=not self.along_settings)
            alike = tuple(i for i, flag in zip(donated, flags, strict=True) if not flag)
        for limit in limits:
            kernel = _kernel(gpu, program, varying, limit, donated, alike)
            if not isinstance(kernel, TooLargeError):
                break
        return kernel

    def doubt(self, fused: Compiled) -> str | None:
        """Try GPU kernels on each device that may get a block, and say what went wrong."""

        def run(compiled: Compiled) -> Outcome:
            return short_run(Runnable(self.group, self.programs, compiled, self.along_settings))

        expected = {}
        for device in study_devices():
            with float64_scope(), jax.default_device(device), jax.core.eval_context():
                if device.device_kind not in expected:  # XLA would compile again for each
                    expected[device.device_kind] = run(self.scan(tuned=False))
                try:
                    found = difference(run(fused), expected[device.device_kind])
                except Exception as error:  # from LLVM, cuda-core or the driver
                    return f"failed on {device} ({type(error).__name__}: {str(error)[:300]})"
            if found:
                return f"differs from scan on {device} in {found}"
        return None

    def _numbers(self) -> tuple[bool, ...]:
        """Tell which of the algorithm's arrays vary from lane to lane."""
        return tuple(self.along_settings and len(x) > 1 for x in self.group.arrays)

    def _donated(self) -> range:
        """Return where `advance` takes its carry, which nothing needs once it is advanced."""
        span = len(self.programs.advance.jaxpr.in_avals) - 1
        return range(span - len(self.programs.start.jaxpr.out_avals), span)


_vmapped = functools.lru_cache(maxsize=256)(Vmapped)


def _seldom_called(program: Program) -> Batched:
    return _vmapped(program, range(0), False)


@functools.lru_cache(maxsize=256)
def _kernel(
    gpu: bool,
    program: Program,
    varying: tuple[bool, ...],
    limit: int,
    donated: range = range(0),
    alike: tuple[int, ...] = (),
) -> Batched | UnsupportedError:
    """Return the kernel, or what stands in its way."""
    try:
        on_cpu = functools.partial(fastest_kernel, seldom=not donated)
        return (GpuKernel if gpu else on_cpu)(
            program.jaxpr, varying, limit, donated=donated, alike=alike
        )
    except UnsupportedError as error:
        return type(error)(*error.args)  # without the traceback, which holds all that was emitted


_reported: set[Hashable] = set()


def _report(group: Group | None, message: str) -> None:
    """Warn once for each structure of algorithm, or once in all."""
    if (key := (group and group.first.treedef, message)) not in _reported:
        _reported.add(key)
        warn(message, FallbackWarning)
