"""The slope of a mean curve on log-log axes, with an interval and the reasons to doubt it.

The points of one curve share their runs, so the usual error of a least-squares line is far too
small: under 1/k steps its 95% interval covers the truth as little as a quarter of the time.
The interval here comes from resampling whole runs.
"""

import functools
import itertools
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
# Slopes differ if they are this far apart, and also this many standard errors: the first number
# for the two stretches of a design, and the second for the further looks at their halves.
LEAST_CHANGE, ERRORS, FURTHER_ERRORS = 0.02, 3.0, 3.5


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
        return cls(steps, log_power, fitted, *_halves(steps, fitted))

    @functools.cached_property
    def comparisons(self) -> list[tuple[slice, slice]]:
        """The pairs of stretches that hold enough steps, led by `earlier` and `later` if they do.

        Those two agree by accident if the curve is steepest, or flattest, where they meet. Their
        halves then differ.
        """
        if not _are_fitted(self.earlier, self.later):
            return []
        further = (_halves(self.steps, part) for part in (self.later, self.earlier))
        return [(self.earlier, self.later), *(pair for pair in further if _are_fitted(*pair))]

    @functools.cached_property
    def span(self) -> slice:
        """All the steps that the fit and its comparisons read."""
        return slice(min(self.earlier.start, self.window.start), self.window.stop)

    def slopes(self, means: np.ndarray) -> np.ndarray:
        """Fit curves over `span`. The first axis becomes the window, then each compared stretch."""
        logs = np.log(means)
        if self.log_power:
            logs -= self.log_power * np.log(np.log(self.steps[self.span]))
        return np.array([logs[..., part] @ weights for part, weights in self._lines])

    @functools.cached_property
    def _lines(self) -> list[tuple[slice, np.ndarray]]:
        lines, first = [], self.span.start
        for part in (self.window, *itertools.chain(*self.comparisons)):
            x = np.log(self.steps[part])
            x -= x.mean()
            lines.append((slice(part.start - first, part.stop - first), x / (x @ x)))
        return lines


def _halves(steps: np.ndarray, part: slice) -> tuple[slice, slice]:
    inside = np.log(steps[part])
    middle = part.start + int(np.abs(inside - (inside[0] + inside[-1]) / 2).argmin())
    return slice(part.start, middle + 1), slice(middle, part.stop)


def _are_fitted(*parts: slice) -> bool:
    return all(part.stop - part.start >= 2 for part in parts)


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

    slopes, resampled = design.slopes(mean[design.span]), design.slopes(_resample(runs, design))
    slope = float(slopes[0])
    radius = float(t_quantile(groups) * _unbias(groups) * np.std(resampled[0]))
    if not math.isfinite(radius):
        notes.append("too few runs, or too noisy a mean, for an interval; use more seeds")
    doubts = (
        _transient(slopes[1:], resampled[1:], design, groups),
        _stalled(mean, abs(slope) - np.nan_to_num(radius), design),
        _heavy_tailed(runs.largest[:, design.window], count),
    )
    return answer(slope, slope - radius, slope + radius, notes=(*notes, *filter(None, doubts)))


def _resample(runs: Survivors, design: Design) -> np.ndarray:
    """Return the bootstrap's mean curves."""
    # One product, since reading the multiplicities is most of the cost.
    totals = _multiplicities(len(runs.sizes)) @ np.c_[runs.sums[:, design.span], runs.sizes]
    return totals[:, :-1] / totals[:, -1:]


@functools.lru_cache(maxsize=4)
def _multiplicities(groups: int) -> np.ndarray:
    # Seeded, so that one result always gives one interval.
    draws = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), RESAMPLES)
    return draws.astype(float)


def _unbias(runs: int) -> float:
    """The bootstrap underestimates a standard error by this factor."""
    return math.sqrt(runs / (runs - 1)) if runs > 1 else math.nan


def _transient(slopes: np.ndarray, resampled: np.ndarray, design: Design, runs: int) -> str | None:
    if not design.comparisons:
        return "too few steps were recorded to rule out a transient; run or record more"
    errors = _unbias(runs) * np.std(resampled[1::2] - resampled[::2], axis=1)
    for i, (earlier, later) in enumerate(design.comparisons):
        before, after = slopes[2 * i : 2 * i + 2]
        allowed = np.fmax((FURTHER_ERRORS if i else ERRORS) * errors[i], LEAST_CHANGE)
        if abs(after - before) <= allowed:
            continue
        if after > max(before, 1):
            return (
                f"the mean is growing ever faster, with slope {after:.2f}; the runs may be "
                "diverging"
            )
        first, middle, last = design.steps[[earlier.start, later.start, later.stop - 1]]
        return (
            f"still in a transient: the slope is {before:.2f} from step {first:,} to {middle:,} "
            f"and {after:.2f} from there to {last:,}; run longer"
        )
    return None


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
