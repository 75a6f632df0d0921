"""Where the theory stops: the errors that say so, and the estimate of what an answer costs.

Costs are nominal seconds of one core, worked out from sizes alone, so that a request is granted
or refused alike on every machine.
"""

import math
from typing import Any, NamedTuple

from tts_jax._arguments import magnitude

MAX_SECONDS = 60.0
# The largest single array, in float64 entries. A few of this size are alive at once.
MAX_ENTRIES = 2**26
# Work on many small arrays goes in batches of this many entries.
BATCH_ENTRIES = 2**21


class TheoryError(ValueError):
    """The theory does not cover this case, or the problem is too large for it."""


class UnstableError(TheoryError):
    """The answer does not exist, because the recursion does not settle."""


def seconds(flops: float = 0, entries: float = 0, calls: float = 0) -> float:
    """Price operations inside matrix products, entries that are copied, and calls to NumPy."""
    return flops / 3e10 + entries / 3e8 + calls / 2e5


class Budget(NamedTuple):
    """What the caller will wait for, and the size of the problem in words."""

    max_seconds: float
    size: str

    @classmethod
    def of(cls, max_seconds: Any, size: str) -> "Budget":
        unlimited = isinstance(max_seconds, float) and max_seconds == math.inf
        return cls(math.inf if unlimited else float(magnitude("max_seconds", max_seconds)), size)

    def require(self, task: str, cost: float, entries: float = 0, advice: str = "") -> None:
        if entries > MAX_ENTRIES:
            raise TheoryError(
                f"{self.size} is too large for {task}: it needs an array of {entries:.2g} numbers, "
                f"and the cap is {MAX_ENTRIES:.2g}; {advice}use a smaller problem, or simulate it"
            )
        if cost > self.max_seconds:
            raise TheoryError(
                f"{self.size} is too large for {task} within max_seconds={self.max_seconds:g}: it "
                f"would take about {cost:.2g} s; {advice}raise max_seconds, or simulate it"
            )
