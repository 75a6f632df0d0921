"""The largest trial step p, of a halving sequence, under which a probe shrinks in mean square.

A trial passes if the mean of g − 1 (see `algorithms.probe`) is three standard errors below zero,
and the products of g over longer stretches, which show the effect of dependent samples, have
means below 1. The first half of a trial is left out, for the probe to find the leading mode.
"""

import math
from typing import Any

import numpy as np

from tts_jax.algorithms import probe
from tts_jax.tuning.stream import CHUNK, Stream

# A trial is cut into this many batches, whose spread gives an error that allows for dependence.
BATCHES = 32
# A trial has failed once g − 1 sums to this, however uncertain its mean.
BLOWN_UP = 30
# A pass takes this many samples, times the number of steps over which they are correlated.
MIN_SAMPLES = 2048


def from_stream(stream: Stream, max_samples: int) -> float:
    """Return the first trial step that passes, or 0 if the samples run out."""
    vector, power = probe.first_direction(stream.shape), 0.0
    while not power and stream.count < max_samples:
        power = stream.push(vector, 0, CHUNK)[2].mean()
    # If A is normal, no larger step is stable.
    trial = 2 / math.sqrt(power or math.nan)
    while stream.count + 2 * CHUNK <= max_samples:
        vector, passed = _try(stream, vector, trial, max_samples)
        if passed is not False:
            return trial if passed else 0.0
        trial /= 2
    return 0.0


@np.errstate(over="ignore", divide="ignore", invalid="ignore")
def _try(
    stream: Stream, vector: Any, step_size: float, max_samples: int
) -> tuple[Any, bool | None]:
    """Double a trial's length until it passes or fails. The verdict is None if samples run out."""
    vector, count = stream.push(vector, step_size, CHUNK)[0], CHUNK
    while stream.count + count <= max_samples:
        vector, excess, powers = stream.push(vector, step_size, count)
        means = excess.reshape(BATCHES, -1).mean(1)
        variance = means.var(ddof=1) / BATCHES
        mean, margin = means.mean(), 3 * math.sqrt(variance)
        if mean > margin or excess.sum() > BLOWN_UP:
            return vector, False
        # A mode of a large problem may be touched only once in d samples.
        enough = max(MIN_SAMPLES * np.fmax(count * variance / excess.var(), 1), 4 * vector.size)
        if count >= min(enough, max_samples / 16):
            if mean < -margin:
                return vector, _stretches_shrink(excess)
            # Undecided. Halving helps only if it is the term in p² that cancels the decay.
            if step_size**2 * powers.mean() > 2 * margin:
                return vector, False
        count *= 2
    return vector, None


def _stretches_shrink(excess: np.ndarray) -> bool:
    logs = np.log1p(np.maximum(excess, -1))
    while len(logs) > BATCHES:
        logs = logs[::2] + logs[1::2]
        if np.expm1(logs).mean() >= 0:
            return False
    return True
