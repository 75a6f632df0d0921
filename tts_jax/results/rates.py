"""The slope of a mean curve on log-log axes, with an interval and the reasons to doubt it.

The points of one curve share their runs, so the usual error of a least-squares line is far too
small: under 1/k steps its 95% interval covers the truth as little as a quarter of the time.
The interval here comes from resampling whole runs.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tts_jax._arguments import real_array
from tts_jax.results.statistics import Survivors, t_quantile

RESAMPLES = 1000
# A factor of ten, with slack for recorded steps that were rounded.
DECADE = 10.1
# With fewer runs the largest 5% cannot tell a heavy tail from chance.
MIN_RUNS_FOR_TAILS = 60


class RateWarning(UserWarning):
    """A fitted slope should not be published as it stands."""


@dataclass(frozen=True)
class Rate:
    """The `slope` p in mean ≈ c·kᵖ over the steps in `window`, with its 95% interval.

    That runs from `low` to `high`. `lost` is the share of runs lost. `notes` gives each reason to
    doubt the slope.
    """

    slope: float
    low: float
    high: float
    window: tuple[int, int]
    lost: float
    notes: tuple[str, ...]

    @property
    def reliable(self) -> bool:
        """Whether there are no notes."""
        return not self.notes

    def __repr__(self) -> str:
        return (
            f"slope {self.slope:.3f}, 95% interval [{self.low:.3f}, {self.high:.3f}], "
            f"steps {self.window[0]:,} to {self.window[1]:,}"
        ) + "".join(f"\n  ! {note}" for note in self.notes)


@dataclass(frozen=True)
class Design:
    """The recorded steps that a fit uses, and two stretches whose slopes should agree."""

    steps: np.ndarray
    log_power: float
    window: slice
    earlier: slice
    later: slice

    @classmethod
    def choose(cls, steps: np.ndarray, window: Any, log_power: Any) -> "Design":
        """Check a window of up to a decade against the decade before, a longer one by halves."""
        log_power = real_array("log_power", log_power).item()
        lowest = 2 if log_power else 1  # log k must be positive

        def between(low: float, high: float) -> slice:
            start = np.searchsorted(steps, max(low, lowest))
            return slice(int(start), int(np.searchsorted(steps, high, side="right")))

        if len(steps[between(0, np.inf)]) < 2:
            raise ValueError("a rate needs two recorded steps after the start; lengthen record")
        if window is None:
            fitted = between(min(steps[-1] / DECADE, steps[-2]), np.inf)
        else:
            fitted = between(*_ends(window))
        if len(steps[fitted]) < 2:
            raise ValueError(
                f"window is {window}; it must hold two or more of the recorded steps, which end "
                f"at {steps[-1]:,}"
            )
        first, last = steps[fitted][[0, -1]]
        if window is None or last <= DECADE * first:
            before = between(min(first / DECADE, steps[max(fitted.start - 1, 0)]), first)
            if window is None or len(steps[before]) > 1:
                return cls(steps, log_power, fitted, before, fitted)
        inside = np.log(steps[fitted])
        middle = fitted.start + int(np.abs(inside - (inside[0] + inside[-1]) / 2).argmin())
        halves = slice(fitted.start, middle + 1), slice(middle, fitted.stop)
        return cls(steps, log_power, fitted, *halves)

    def slopes(self, means: np.ndarray, part: slice) -> np.ndarray:
        """Fit curves whose last axis holds the steps of `part`."""
        x = np.log(self.steps[part])
        y = np.log(means) - (self.log_power * np.log(x) if self.log_power else 0)
        return y @ (x - x.mean()) / np.sum((x - x.mean()) ** 2)


def _ends(window: Any) -> tuple[float, float]:
    try:
        first, last = window
        return float(first or 0), float(np.inf if last is None else last)
    except (TypeError, ValueError):
        raise ValueError(f"window is {window}; it must be two steps, (first, last)") from None


@np.errstate(all="ignore")
def fit_rate(runs: Survivors, design: Design, survivors: bool) -> Rate:
    """Fit one setting. Unless `survivors` is set, it must have lost no run."""
    steps, count, groups = design.steps[design.window], int(runs.sizes.sum()), len(runs.sizes)
    answer = functools.partial(
        Rate, window=(int(steps[0]), int(steps[-1])), lost=runs.lost / (count + runs.lost)
    )
    notes = []
    if runs.lost:
        lost = f"{runs.lost} of {count + runs.lost} runs were lost (diverged)"
        if not survivors or not count:
            hint = "; survivors=True fits the others" if count else ""
            return answer(np.nan, np.nan, np.nan, notes=(f"{lost}, so there is no rate{hint}",))
        notes.append(f"{lost}; the slope is that of the survivors alone")
    mean = runs.sums.sum(0) / count
    if not (np.isfinite(mean) & (mean > 0))[design.window].all():
        notes.append("the mean is not positive and finite throughout the window, so it has no rate")
        return answer(np.nan, np.nan, np.nan, notes=tuple(notes))

    resample = _resampler(runs, design)
    slope = float(design.slopes(mean[design.window], design.window))
    error = np.std(design.slopes(resample(design.window), design.window))
    radius = float(t_quantile(groups) * _unbias(groups) * error)
    if not math.isfinite(radius):
        notes.append("too few runs, or too noisy a mean, for an interval; use more seeds")
    doubts = (
        _transient(mean, resample, design, groups),
        _stalled(mean, abs(slope) - np.nan_to_num(radius), design),
        _heavy_tailed(runs.largest[:, design.window], count),
    )
    return answer(slope, slope - radius, slope + radius, notes=(*notes, *filter(None, doubts)))


def _resampler(runs: Survivors, design: Design) -> Any:
    """Return a function that gives the bootstrap's mean curves on a part of the design."""
    first, end = min(design.earlier.start, design.window.start), design.window.stop
    # One product, since reading the multiplicities is most of the cost.
    totals = _multiplicities(len(runs.sizes)) @ np.c_[runs.sums[:, first:end], runs.sizes]
    means = totals[:, :-1] / totals[:, -1:]
    return lambda part: means[:, part.start - first : part.stop - first]


@functools.lru_cache(maxsize=4)
def _multiplicities(groups: int) -> np.ndarray:
    # Seeded, so that one result always gives one interval.
    draws = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), RESAMPLES)
    return draws.astype(float)


def _unbias(runs: int) -> float:
    """The bootstrap underestimates a standard error by this factor."""
    return math.sqrt(runs / (runs - 1)) if runs > 1 else math.nan


def _transient(mean: np.ndarray, resample: Any, design: Design, runs: int) -> str | None:
    parts = design.earlier, design.later
    if min(len(design.steps[part]) for part in parts) < 2:
        return "too few steps were recorded to rule out a transient; run or record more"
    before, after = (design.slopes(mean[part], part) for part in parts)
    changes = np.subtract(*(design.slopes(resample(part), part) for part in parts))
    if abs(after - before) <= np.fmax(3 * _unbias(runs) * np.std(changes), 0.02):
        return None
    if after > max(before, 0):
        return f"the mean is growing ever faster, with slope {after:.2f}; the runs may be diverging"
    return (
        f"still in a transient: the slope is {before:.2f} before step "
        f"{design.steps[design.later][0]:,} and {after:.2f} after it; run longer"
    )


def _stalled(mean: np.ndarray, least_slope: float, design: Design) -> str | None:
    steps, so_far = design.steps[design.window], mean[: design.window.stop]
    if so_far.max() < 2 * so_far.min():
        return (
            "the curve has barely moved, by less than a factor of 2; use larger steps or run longer"
        )
    if least_slope * math.log(steps[-1] / steps[0]) < 0.1:
        return (
            "the curve has barely moved within the window, beyond its noise: it may be on a plateau"
        )
    return None


def _heavy_tailed(values: np.ndarray, runs: int) -> str | None:
    """Apply Hill's estimator to the largest 5%. Below an index of 2 there is no variance."""
    if runs < MIN_RUNS_FOR_TAILS:
        return None
    count = min(runs // 20, len(values) - 1)
    top = np.partition(values, -count - 1, axis=0)[-count - 1 :]
    index = 1 / np.mean(np.log(top[1:] / top[0]))
    if not 0 < index < 2:
        return None
    return (
        f"heavy-tailed (Hill index {index:.1f}): rare runs carry the mean, so it and its interval "
        "may be far too small; use smaller steps"
    )
