"""A group's compiled programs, called for some settings × some seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from tts_jax.engine.groups import Group
from tts_jax.engine.programs import Programs
from tts_jax.fusion import default_device

if TYPE_CHECKING:
    from tts_jax.engine.backends import Compiled


@dataclass(frozen=True)
class Runnable:
    group: Group
    programs: Programs
    compiled: "Compiled"
    along_settings: bool  # lanes hold settings, and not seeds


class Ending(NamedTuple):
    diverged: np.ndarray
    final: list[np.ndarray]  # the leaves of the iterates


def study_devices() -> list[Any]:
    """Return every local device, or else the one that the caller has made the default."""
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices() if chosen is None else [default_device()]


class Runs:
    """The programs, bound to some of its settings and seeds and padded to a shape."""

    def __init__(
        self, job: Runnable, settings: Sequence[int], seeds: np.ndarray, shape: Sequence[int]
    ):
        self._job, self._own = job, (len(settings), len(seeds))
        self._picks = [
            np.arange(n).clip(max=own - 1) for n, own in zip(shape, self._own, strict=True)
        ]
        self._grid = tuple(shape[::-1] if job.along_settings else shape)
        rows = np.asarray(settings)[self._picks[0]]
        self._numbers = [
            self._oriented((x[rows] if len(x) > 1 else x)[:, None]) for x in job.group.arrays
        ]
        self._seed = self._oriented(seeds[None, self._picks[1]])
        self._bound: dict[str, Any] = {}

    def start(self) -> Sequence[Any]:
        return self._program("start", self._seed)()

    def restore(self, carry: list[np.ndarray]) -> Sequence[Any]:
        return [self._oriented(x[np.ix_(*self._picks)]) for x in carry]

    def advance(self, carry: Sequence[Any], begin: int, end: int, check: bool) -> Sequence[Any]:
        span = np.array([[[begin, end, check]]], np.int64)
        return self._program("advance", self._seed)(*carry, span)

    def audit(self, carry: Sequence[Any]) -> Sequence[Any]:
        return [*carry[:-1], *self._program("audit")(*carry)]

    def measure(self, carry: Sequence[Any]) -> np.ndarray:
        table = np.empty((len(self._job.programs.metrics), *self._own))
        for row, values in zip(table, self._program("measure")(*carry), strict=True):
            row[:] = self.fetch(values)
        return np.moveaxis(table, 0, -1)

    def finish(self, carry: Sequence[Any]) -> Ending:
        return Ending(self.fetch(carry[-1]), list(map(self.fetch, self._program("finish")(*carry))))

    def fetch(self, x: Any) -> np.ndarray:
        """Copy an output to the host, without its padding. The next step may overwrite it."""
        return self._oriented(np.asarray(x))[: self._own[0], : self._own[1]].copy("K")

    def _oriented(self, x: np.ndarray) -> np.ndarray:
        return x.swapaxes(0, 1) if self._job.along_settings else x

    def _program(self, name: str, *extra: np.ndarray) -> Any:
        if name not in self._bound:
            constants = [x[None, None] for x in getattr(self._job.programs, name).constants]
            batched = getattr(self._job.compiled, name)
            self._bound[name] = batched.bind(self._grid, *constants, *self._numbers, *extra)
        return self._bound[name]
