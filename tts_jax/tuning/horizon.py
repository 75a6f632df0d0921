"""The checks of an algorithm's step sizes, and the shortest study that shows its rate."""

import math
from typing import Any

import numpy as np

from tts_jax import theory
from tts_jax.algorithms.two_time_scale import TwoTimeScaleSGD
from tts_jax.engine.options import log_steps
from tts_jax.schedules import step_size_at
from tts_jax.theory.limits import TheoryError
from tts_jax.theory.linearisation import Linearisation
from tts_jax.theory.prediction import Asymptote, Prediction, power_law
from tts_jax.tuning.pilots import Pilots
from tts_jax.tuning.report import ALARM, NOTE, OK, WARNING, Check

# A study is long enough once the predicted slope over its last decade is this close to the
# asymptote's, and its last value is within this share of it.
SLOPE_TOLERANCE, VALUE_TOLERANCE = 0.04, 0.08
# Runs follow a prediction if they are within this share of it, besides their noise.
AGREEMENT = 0.1
LAST_STEP = 10**11
TRIAL_SEEDS, TRIAL_STEPS = 256, 10**5


class Trial:
    """Runs of the algorithm itself, which show what no linearisation can."""

    def __init__(self, algorithm: Any, steps: int | None, pilots: Pilots, curve: bool):
        """Without a `curve` to compare, take few metrics: on a large MDP they cost the most."""
        last = min(steps or TRIAL_STEPS, TRIAL_STEPS)
        recorded = log_steps(last)[::2] if curve else np.array([0, last // 100])
        self.steps, self.metric = np.union1d(recorded, [last]), pilots.metric
        self._warming_up = last <= (getattr(algorithm, "warmup", None) or 0) < (steps or math.inf)
        (self.values,) = pilots.curves([algorithm], self.steps, TRIAL_SEEDS)

    def check(self) -> Check:
        lost, last = np.isinf(self.values), self.steps[-1]
        if lost.any():
            count, first = lost.any(1).sum(), self.steps[lost.any(0).argmax()]
            text = f"{count} of {TRIAL_SEEDS} runs were lost in {last:,} steps"
            values = {"lost": count / TRIAL_SEEDS}
            return Check(ALARM, f"{text}, the first by step {first:,}", False, values)
        start, end = self.values[:, [0, -1]].mean(0)
        text = f"in {last:,} steps the mean {self.metric!r} went from {start:.3g} to {end:.3g}"
        values = {"lost": 0, "start": start, "end": end}
        if self._warming_up:
            return Check(NOTE, f"{text}, all within the warm-up", False, values)
        return Check(WARNING if end >= start != 0 else OK, text, False, values)

    @np.errstate(all="ignore")
    def agreement(self, predicted: np.ndarray) -> tuple[float, float]:
        """Return the step from which the runs follow a curve, and their last ratio to it."""
        ratios = self.values.mean(0) / predicted
        noise = self.values.std(0) / predicted / math.sqrt(TRIAL_SEEDS)
        return _from(self.steps, np.abs(ratios - 1) <= AGREEMENT + 1.5 * noise), ratios[-1]


def study_steps(steps: int | None, first: int = 0) -> list[int]:
    """Return steps at which to read a schedule, from the first to the end of the study."""
    return [first, *(k for k in log_steps(steps or 10**6).tolist() if k > first)]


def separation(algorithm: TwoTimeScaleSGD, model: Linearisation, steps: int | None) -> Check:
    """Compare the fastest mode of θ with the slowest of ω, and test the two together."""
    if min(model.slow.slowest, model.critic_rate) <= 0:
        raise TheoryError("the mean steps are not stable at any step size")
    ks = study_steps(steps, int(np.asarray(algorithm.warmup or 0)))
    pairs = {k: [float(step_size_at(x, k)) for x in (algorithm.alpha, algorithm.beta)] for k in ks}
    # A schedule may rise from zero, or end at it.
    if not (moving := [k for k in ks if min(pairs[k]) > 0]):
        return Check(WARNING, "a step size is zero, so θ or ω stands still", True)
    first, last = moving[0], moving[-1]
    sizes = pairs[first], pairs[last]
    ratios = [alpha * model.slow.fastest / (beta * model.critic_rate) for alpha, beta in sizes]
    text = (
        f"θ's fastest mode is {ratios[0]:.2g} times as fast as ω's slowest at step {first:,}, "
        f"and {ratios[1]:.2g} times at step {last:,}"
    )
    values = {"first": ratios[0], "last": ratios[1], "alpha_over_beta": sizes[1][0] / sizes[1][1]}
    if model.growth(*sizes[1]) > 0:
        return Check(
            ALARM, f"{text}, where the two are unstable together", model.fields.exact, values
        )
    laws = power_law(algorithm.alpha), power_law(algorithm.beta)
    if any(model.growth(*pairs[k]) > 0 for k in {first, max(moving, key=pairs.__getitem__)}):
        text += "; the first steps are unstable, so lower them by a larger offset"
    elif laws[0] and laws[1] and laws[0][1] < laws[1][1]:
        text += "; α decays more slowly than β, so θ will outrun ω"
    else:
        return Check(OK, text, model.fields.exact, values)
    return Check(WARNING, text, model.fields.exact, values)


def of_two_time_scale(
    algorithm: TwoTimeScaleSGD, model: Linearisation, trial: Trial
) -> tuple[Asymptote, float]:
    """Return the asymptote of the trial's metric, and the shortest study that shows it."""
    prediction, last = Prediction(algorithm, model), trial.steps[-1]
    asymptote = slope, constant, _ = prediction.asymptote(trial.metric)
    predicted = prediction.curves(trial.steps)[trial.metric].values
    agrees, ratio = trial.agreement(predicted)
    weight = 1.0
    if agrees == math.inf:
        if not 0 < ratio < math.inf:
            return asymptote, math.inf
        if constant and predicted[-1] > 2 * constant * last**slope:
            # The trial ends in the transient, so it is the size of that which is off.
            agrees, weight = last, max(ratio, 1)
        elif (decay := 2 * (power_law(algorithm.beta) or (0, 0))[1] + slope) > 0:
            # What the linearisation leaves out is chiefly a squared bias of order β².
            agrees = last * math.exp(min(math.log(abs(ratio - 1) / AGREEMENT) / decay, 100))
    column, points = model.fields.metric_names.index(trial.metric), []
    for k, values in prediction.course():
        points.append((k, values[column]))
        knots, curve = np.transpose(points)
        needed = _long_enough(knots, curve, asymptote, weight)
        if k >= LAST_STEP or (constant and k > max(30 * needed, last)):
            break
    return asymptote, max(needed if 10 * needed < k else math.inf, 10 * agrees)


def of_linear(algorithm: Any, metric: str) -> tuple[Asymptote, float]:
    """Read the same from the exact curve."""
    steps = log_steps(LAST_STEP)
    curve = theory.exact_mse(algorithm, steps, max_seconds=10)[metric].values
    if not 0 < curve[-1] < math.inf:
        raise TheoryError(f"the mean {metric!r} tends to {curve[-1]:g}")
    slope = min(max(round(math.log10(curve[-1] / curve[-11])), -2), 0)
    cause = {0: "a bias or a floor", -1: "the noise", -2: "the start"}[slope]
    asymptote = Asymptote(float(slope), float(curve[-1] / steps[-1] ** float(slope)), cause)
    needed = _long_enough(steps, curve, asymptote)
    return asymptote, needed if 10 * needed < LAST_STEP else math.inf


def verdict(asymptote: Asymptote, needed: float, metric: str, steps: Any, exact: bool) -> Check:
    slope, constant, cause = asymptote
    text = f"the mean {metric!r} tends to "
    if constant is None:
        text += f"a multiple of k^{slope:.3g}: for k^-1, α's scale must grow {-1 / slope:.3g}-fold"
    else:
        text += f"{constant:.3g}{f' k^{slope:.3g}' * bool(slope)}, set by {cause}"
    reach = f"about {needed:,.0f}" if needed < LAST_STEP else f"over {LAST_STEP // 10:,}"
    text += f"; that shows in a study of {reach} steps"
    if short := steps is not None and steps < needed:
        text += f", so {steps:,} are too few"
    status = WARNING if short or constant is None else NOTE if steps is None else OK
    return Check(status, text, exact, {"slope": slope, "min_steps": needed})


@np.errstate(all="ignore")
def _long_enough(
    steps: np.ndarray, curve: np.ndarray, asymptote: Asymptote, weight: float = 1
) -> float:
    """Return the first of the steps at which every later study shows the asymptote."""
    x, decade = np.log(np.maximum(steps, 1)), np.linspace(-math.log(10), 0, 11)
    excess = np.log(curve) - asymptote.slope * x
    excess -= math.log(asymptote.constant) if asymptote.constant else excess[-1]
    weights = (decade - decade.mean()) / (len(decade) * decade.var())
    slopes = np.interp(x[:, None] + decade, x, excess) @ weights
    close = np.maximum(np.abs(slopes) / SLOPE_TOLERANCE, np.abs(excess) / VALUE_TOLERANCE)
    return _from(steps, (weight * close <= 1) & (steps >= 10))


def _from(steps: np.ndarray, holds: np.ndarray) -> float:
    """Return the step from which on something holds."""
    return float(steps[1:][~holds[:-1]].max(initial=0)) if holds[-1] else math.inf
