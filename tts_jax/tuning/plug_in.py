"""The mean-square threshold of the samples' own moments.

For independent samples it is that of a problem which draws one of them at random. Samples that
depend on each other can have a far lower threshold, which no moment of single samples shows. So
these are also multiplied in blocks, Π = (I − αA_L)⋯(I − αA_1), with L several times their memory.
Blocks are nearly independent, and α is stable if the mean of Π ⊗ Π has spectral radius below 1.
"""

import math

import numpy as np

from tts_jax import theory
from tts_jax.problems.linear_system import spectral_radius
from tts_jax.tuning.stream import Stream

FIRST_SAMPLES = 2048
# The thresholds of the two halves of the samples must be within this factor.
AGREEMENT = 1.25
# With fewer blocks their mean misses the rare ones that decide it.
MIN_BLOCKS = 256


def from_stream(stream: Stream, max_samples: int) -> tuple[float, str | None]:
    """Double the samples until they settle the threshold. Return what `from_matrices` does."""
    As = stream.matrices(min(FIRST_SAMPLES, max_samples))
    while 2 * len(As) <= max_samples:
        if len(As) >= MIN_BLOCKS * block_length(As) and not (answer := from_matrices(As))[1]:
            return answer
        As = np.concatenate([As, stream.matrices(len(As))])
    return from_matrices(As)


def from_matrices(As: np.ndarray) -> tuple[float, str | None]:
    """Return the threshold (0 if there is none) and any reason for doubt."""
    As = _without_shared_null_space(As)
    length = block_length(As)
    whole, *halves = (_threshold(part, length) for part in (As, *np.array_split(As, 2)))
    if not 0 < max(halves) <= AGREEMENT * min(halves):
        doubt = "their two halves give the thresholds {:.3g} and {:.3g}".format(*halves)
        return min(x for x in (whole, *halves) if x or not whole), doubt
    if length > 1 and len(As) < MIN_BLOCKS * length:
        return whole, f"they are correlated over about {length // 4} steps"
    return whole, None


def block_length(As: np.ndarray) -> int:
    """Return 1, or four times the first lag, a power of two, past the samples' correlation."""
    centred = (As - As.mean(0)).reshape(len(As), -1)
    # Four standard errors of a correlation that is zero. Constant samples leave only rounding.
    noise = 4 * np.vdot(centred, centred) / math.sqrt(len(As)) + 1e-20 * np.vdot(As, As)

    def correlated(lag: int) -> bool:
        return 32 * lag <= len(As) and abs(np.vdot(centred[lag:], centred[:-lag])) > noise

    lag = 1
    while correlated(lag) or correlated(2 * lag):
        lag *= 2
    return 1 if lag == 1 else 4 * lag


def _without_shared_null_space(As: np.ndarray) -> np.ndarray:
    """Drop the directions that no sample sees, such as those of redundant features."""
    rows = As.reshape(-1, As.shape[-1])
    _, sizes, basis = np.linalg.svd(np.linalg.qr(rows, mode="r"))
    basis = basis[sizes > 1e-12 * sizes[0]]
    return basis @ As @ basis.T if 0 < len(basis) < len(sizes) else As


def _threshold(As: np.ndarray, length: int) -> float:
    try:
        step_size = theory.max_step_size(As)
    except theory.UnstableError:
        return 0.0
    if length == 1:
        return step_size
    # Under dependence the stable steps need not form an interval, so a stretch of them must pass.
    stretch = 0
    for trial in step_size * 2 ** (-np.arange(160) / 4):
        stretch = stretch + 1 if _is_stable(As, trial, length) else 0
        if stretch == 5:
            return 2 * float(trial)
    return 0.0


@np.errstate(over="ignore", invalid="ignore")
def _is_stable(As: np.ndarray, step_size: float, length: int) -> bool:
    """Try every length up to L: a long block hides a burst of growth behind the decay after it."""
    size = As.shape[-1]
    products = np.eye(size) - step_size * As[: len(As) - len(As) % length]
    for _ in range(length.bit_length() - 1):
        products = products[1::2] @ products[::2]
        rows = products.reshape(len(products), -1)
        moments = (rows.T @ rows / len(rows)).reshape(4 * [size]).swapaxes(1, 2)
        if not np.isfinite(moments).all() or spectral_radius(moments.reshape(size**2, -1)) >= 1:
            return False
    return True
