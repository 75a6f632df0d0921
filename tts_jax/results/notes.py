"""Reasons to doubt a linear algorithm's result that its means do not show.

Each rule reads data alone, so a saved result says what the live one did.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from tts_jax.results.predictions import (
    BATCHES,
    BIAS,
    BURN_IN,
    CURVES,
    HALVES_FROM,
    STEP_SIZE,
    THRESHOLD,
    Predictions,
)
from tts_jax.results.statistics import seed_count

# A tuned step size has collapsed at this share of the threshold or, if that is unknown, after this
# many halvings.
LEAST_SHARE, MAX_HALVINGS = 1e-3, 24
# The share of the error that bias may make up. Beyond the second, a 95% interval covers under 92%.
MAX_BIAS, MAX_BIAS_OF_INTERVALS = 0.5, 0.2
# Signs that batches are too short.
MAX_CORRELATION, LEAST_VARIANCE = 0.1, 0.7

# Returns a final state by name, led by (setting, seed).
Final = Callable[[str], np.ndarray]


class ResultWarning(UserWarning):
    """A result's numbers do not mean what they seem to. `Result.notes` says why."""


class Note(NamedTuple):
    row: int  # of the setting, in the flattened grid
    heading: str
    detail: str

    def __str__(self) -> str:
        return f"{self.heading}: {self.detail}"


def prepare(predictions: Predictions, data: xr.Dataset) -> None:
    """Work out the theory that the rules read."""
    predictions.work_out(THRESHOLD, BIAS)
    biased = (predictions.column(BIAS) > 0).any()
    if (predictions.column(BATCHES) > 0).any() or (biased and "error" not in data.data_vars):
        predictions.work_out(CURVES)


def find(predictions: Predictions, final: Final, data: xr.Dataset, steps: int) -> list[Note]:
    """Apply every rule, with as much of the theory as has been worked out."""
    return [
        *_stability(predictions),
        *_halving(predictions, final, steps),
        *_bias(predictions, data),
        *_intervals(predictions, final, steps),
    ]


def skipped(predictions: Predictions, data: xr.Dataset, curves: bool = False) -> list[str]:
    """Say which checks, and if asked which exact curves, were left out for their cost."""
    dear = predictions.too_dear
    gaps = {
        "stability": dear(THRESHOLD),
        "Markov bias": dear(BIAS) | (dear(CURVES) & has_unjudged_bias(predictions, data)),
        "exact mean": dear(CURVES) & curves,
    }
    return [name + at_settings(gap.sum(), gap.size) for name, gap in gaps.items() if gap.any()]


def has_unjudged_bias(predictions: Predictions, data: xr.Dataset) -> np.ndarray:
    """Tell which settings have a bias, and no `error`, recorded or exact, to compare it with."""
    no_curve = np.isnan(predictions.column("error", 1)[:, -1])
    return (predictions.column(BIAS) > 0) & no_curve & ("error" not in data.data_vars)


def at_settings(count: int, settings: int) -> str:
    return f" at {count:,} of {settings:,} settings" * (settings > 1)


def by_heading(notes: Sequence[Note]) -> list[list[Note]]:
    headings = dict.fromkeys(note.heading for note in notes)
    return [[note for note in notes if note.heading == heading] for heading in headings]


def _stability(predictions: Predictions) -> Iterator[Note]:
    step_sizes, thresholds = predictions.column(STEP_SIZE), predictions.column(THRESHOLD)
    for row in _rows(thresholds == 0):
        yield Note(row, "no stable step size", predictions.refusals(THRESHOLD)[row])
    constant = predictions.column(HALVES_FROM) == 0
    for row in _rows(constant & (thresholds > 0) & (step_sizes >= thresholds)):
        yield _unstable(row, f"the step size is {step_sizes[row]:.4g}", thresholds[row])


def _halving(predictions: Predictions, final: Final, steps: int) -> Iterator[Note]:
    firsts, thresholds = predictions.column(HALVES_FROM), predictions.column(THRESHOLD)
    for row in _rows(firsts > 0):
        first, last, halved_at = firsts[row], final("step_size")[row], final("halved_at")[row]
        floor = first * 2.0**-MAX_HALVINGS
        if (threshold := thresholds[row]) > 0:
            floor = min(first, LEAST_SHARE * threshold)
            if (past := last >= threshold).any():
                ending = f"{_share(past)} ended at a step size of up to {np.nanmax(last):.4g}"
                yield _unstable(row, ending, threshold)
        # A mean that is not Hurwitz brings a halving whenever the count of steps about doubles.
        unsettled = (halved_at[:, 0] > steps / 16) & (halved_at[:, -1] > steps / 4)
        if (collapsed := last < floor).any():
            yield Note(
                row,
                "step size collapsed",
                f"{_share(collapsed)} halved it from {first:.3g} to as little as "
                f"{np.nanmin(last):.3g}; see what tts.estimate_step_size finds",
            )
        elif unsettled.any():
            yield Note(
                row,
                "step size still falling",
                f"{_share(unsettled)} kept halving it to the end; run longer, and if that goes on "
                "the mean of A_t is not Hurwitz",
            )


def _unstable(row: int, found: str, threshold: float) -> Note:
    return Note(
        row,
        "past the mean-square threshold",
        f"{found} and the threshold is {threshold:.4g}, so the true mean can grow without bound "
        "on runs too rare to be drawn; use a smaller step",
    )


@np.errstate(all="ignore")
def _bias(predictions: Predictions, data: xr.Dataset) -> Iterator[Note]:
    biases = predictions.column(BIAS)
    if not (biases > 0).any():
        return
    if "error" in data.data_vars:
        errors = data["error"].values[..., -1].sum(-1).ravel() / seed_count(data)
    else:
        errors = predictions.column("error", 1)[:, -1]
    limits = np.where(predictions.column(BATCHES) > 0, MAX_BIAS_OF_INTERVALS, MAX_BIAS)
    # A bias that is zero comes out as rounding, which an error that has vanished would not exceed.
    for row in _rows((biases > limits * errors) & (biases > 1e-20)):
        yield Note(
            row,
            "Markov bias " + ("dominates" if biases[row] > MAX_BIAS * errors[row] else "matters"),
            f"the error of the average is {errors[row]:.3g}, and no number of steps takes it below "
            f"{biases[row]:.3g}; use a smaller step, or RichardsonRomberg in place of LSA",
        )


def _intervals(predictions: Predictions, final: Final, steps: int) -> Iterator[Note]:
    batches = predictions.column(BATCHES)
    for row in _rows(batches > 0):
        correlations = final("correlation")[row]
        means = correlations.mean(0).ravel()
        # Chance alone lifts the largest of d means by about √(2 log d) standard errors.
        chance = math.sqrt(2 * math.log(10 * means.size) / (batches[row] * len(correlations)))
        if (worst := np.fmax.reduce(means)) > MAX_CORRELATION + chance:
            sign = f"neighbouring batches have a correlation of {worst:.2f}"
        elif (share := _variance_in_a_batch(predictions, row, steps)) < LEAST_VARIANCE:
            sign = f"a batch is too short, with {share:.0%} of the long-run variance"
        else:
            continue
        yield Note(row, "intervals too narrow", f"{sign}; run longer, or use a larger step size")


@np.errstate(all="ignore")
def _variance_in_a_batch(predictions: Predictions, row: int, steps: int) -> float:
    """Compare the exact t · Var(θ̂_t) over one batch with that over the run. One run suffices."""
    burn_in, batches = (predictions.column(name)[row] for name in (BURN_IN, BATCHES))
    later = predictions.steps[predictions.steps > burn_in]
    if not later.size or (variances := predictions.curves("error_variance", later)) is None:
        return math.nan
    length = 2 ** np.floor(np.log2(max((steps - burn_in) / batches, 1)))
    terms = later - burn_in + 1
    spreads = terms * variances[row]
    return float(np.interp(np.log(length), np.log(terms), spreads) / spreads[-1])


def _rows(chosen: np.ndarray) -> list[int]:
    return np.flatnonzero(chosen).tolist()


def _share(runs: np.ndarray) -> str:
    return f"{runs.sum():,} of {runs.size:,} runs"
