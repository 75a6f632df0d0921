"""A claim, what was measured, and the verdict.

A claim is a range in which a number should lie. The verdict looks at the number's 95% interval
stretched to twice its width, about four standard errors each way, so that no seed decides it by
luck. The claim holds if that lies inside the range and does not hold if it lies outside.
Otherwise the run cannot tell, and the claim is undecided.
"""

import dataclasses
import math
from fractions import Fraction

import numpy as np

import tts_jax as tts
from tts_jax.results.statistics import t_quantile

HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "undecided"
STRETCH = 2
# How near a slope must be to an exponent. Up to 10⁸ steps, a factor log²k adds more than this.
TOLERANCE = 0.1


@dataclasses.dataclass(frozen=True)
class Measurement:
    """A number and its 95% interval, whose ends coincide if it is exact.

    `drift` is how far the number still moves as the run lengthens. It widens the interval, and
    such a number refutes nothing. One that is not `trusted` decides nothing at all.
    """

    value: float
    low: float
    high: float
    remark: str = ""
    drift: float = 0
    trusted: bool = True

    def verdict(self, least: float, most: float) -> str:
        low = self.value - STRETCH * (self.value - self.low) - self.drift
        high = self.value + STRETCH * (self.high - self.value) + self.drift
        if self.trusted and least <= low and high <= most:
            return HOLDS
        if self.trusted and not self.drift and (high < least or most < low):
            return FAILS
        return UNDECIDED


@dataclasses.dataclass(frozen=True)
class Claim:
    """A row of the table: `quantity` should lie from `least` to `most`, says `source`.

    `value`, `low` and `high` are the measurement and its 95% interval. `verdict` is "holds",
    "does not hold" or "undecided".
    """

    source: str
    statement: str
    quantity: str
    least: float
    most: float
    value: float
    low: float
    high: float
    remark: str
    verdict: str
    experiment: str = ""
    quick: bool = False

    @property
    def claimed(self) -> str:
        if math.isinf(self.least):
            return f"{self.quantity} ≤ {self.most:.3g}"
        if math.isinf(self.most):
            return f"{self.quantity} ≥ {self.least:.3g}"
        return f"{self.quantity} between {self.least:.3g} and {self.most:.3g}"

    @property
    def measured(self) -> str:
        interval = f" [{self.low:#.4g}, {self.high:#.4g}]" * (self.low < self.high)
        return f"{self.value:#.4g}{interval}" + f"; {self.remark}" * bool(self.remark)


def claim(
    source: str,
    statement: str,
    quantity: str,
    found: Measurement,
    least: float = -math.inf,
    most: float = math.inf,
) -> Claim:
    numbers = map(float, (least, most, found.value, found.low, found.high))
    least, most, value, low, high = numbers
    verdict = found.verdict(least, most)
    return Claim(source, statement, quantity, least, most, value, low, high, found.remark, verdict)


def rate_is(source: str, statement: str, found: Measurement, exponent: float) -> Claim:
    return claim(source, statement, "slope", found, exponent - TOLERANCE, exponent + TOLERANCE)


def rate_is_at_most(source: str, statement: str, found: Measurement, exponent: float) -> Claim:
    return claim(source, statement, "slope", found, most=exponent + TOLERANCE)


def power(symbol: str, exponent: float) -> str:
    return f"{symbol}^({Fraction(exponent).limit_denominator(10)})"


def exact(value: float, remark: str = "") -> Measurement:
    return Measurement(value, value, value, ", ".join(filter(None, ["exact", remark])))


def slope(result: tts.Result, metric: str, log_power: float = 0) -> Measurement:
    """Return the slope of the last decade, as an estimate of the asymptotic one."""
    rate = result.rate(metric, log_power=log_power)
    first, last = rate.window
    doubts = [note for note in rate.notes if "in a transient" not in note]
    remarks, drift = [f"steps {first:,} to {last:,}", *doubts], 0.0
    if len(doubts) < len(rate.notes):
        before = result.rate(metric, (first / 10, first), log_power).slope
        drift = abs(rate.slope - before)
        remarks.append(f"still moving, from {before:.2f} a decade earlier")
    return Measurement(rate.slope, rate.low, rate.high, "; ".join(remarks), drift, not doubts)


def ratio(top: np.ndarray, bottom: np.ndarray) -> Measurement:
    """Return the ratio of two means over the same seeds, with the delta method's interval.

    Seeds with a lost run are left out and counted. Past 1% of them, it decides nothing.
    """
    kept = np.isfinite(top) & np.isfinite(bottom)
    count, lost = int(kept.sum()), int((~kept).sum())
    remark = f"without {lost:,} of {len(kept):,} seeds, which lost a run" * bool(lost)
    if count < 2:
        return Measurement(math.nan, math.nan, math.nan, remark)
    top, bottom = top[kept], bottom[kept]
    value = top.mean() / bottom.mean()
    radius = t_quantile(count) * np.std(top - value * bottom, ddof=1) / bottom.mean() / count**0.5
    return Measurement(value, value - radius, value + radius, remark, trusted=lost <= count / 99)


def share(outcomes: np.ndarray, remark: str = "") -> Measurement:
    """Return the share of true outcomes, with the Clopper-Pearson interval."""
    from scipy import stats  # slow to import

    test = stats.binomtest(int(outcomes.sum()), outcomes.size)
    low, high = test.proportion_ci()
    return Measurement(test.statistic, low, high, remark)
