"""What a study does about metrics that cost as much as its steps: record fewer, and say so."""

import math

import jax
import numpy as np

from tts_jax._warn import warn
from tts_jax.algorithms.base import Algorithm
from tts_jax.engine.options import log_steps
from tts_jax.problems.base import Cost, Problem

# Metrics that cost more steps than this are recorded less often, with so many times their cost
# between two records.
CHEAP_STEPS, SPACING = 1000, 3
WARN_SECONDS = 120


class CostWarning(UserWarning):
    """The metrics of a study will take minutes, and longer than its steps."""


def cost_of(algorithm: Algorithm) -> Cost:
    parts = jax.tree.leaves(algorithm, lambda x: isinstance(x, Problem))
    return next((Cost(*x.cost()) for x in parts if isinstance(x, Problem)), Cost())


def default_record(steps: int, costs: list[Cost]) -> np.ndarray:
    """Return `log_steps`, or for dear metrics 0, 10, two a decade from 100, and what else is due.

    Whether a step is kept depends neither on `steps` nor on the seeds, so a checkpoint extends.
    """
    dearest = max(cost.metrics / cost.step for cost in costs)
    if dearest <= CHEAP_STEPS:
        return log_steps(steps)
    kept = [0]
    for k in log_steps(steps)[1:].tolist():
        always = k in (10, steps) or (k >= 100 and round(10 * math.log10(k)) % 5 == 0)
        if always or k - kept[-1] >= SPACING * dearest:
            kept.append(k)
    return np.array(kept)


def warn_if_dear(costs: list[tuple[Cost, int]], steps: int, records: int) -> None:
    """Take the cost of each kind of run, and the number of them."""
    measuring = 1e-9 * records * sum(cost.metrics * runs for cost, runs in costs)
    stepping = 1e-9 * steps * sum(cost.step * runs for cost, runs in costs)
    if measuring > max(WARN_SECONDS, stepping):
        share = measuring / (measuring + stepping)
        warn(
            f"the exact metrics of {sum(runs for _, runs in costs):,} runs at {records:,} steps "
            f"will take roughly {measuring / 60:,.0f} minutes of one core, {share:.0%} of the "
            "study; to spend less, list fewer steps in record= or fewer names in metrics=",
            CostWarning,
        )
