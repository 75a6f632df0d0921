"""A short run of a few hundred seeds, by which one back end is held against another."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from tts_jax.engine.programs import CHECK_EVERY
from tts_jax.engine.runs import Runnable, Runs

# These fill some blocks of GPU threads, and a part of one more. Large states get fewer.
ROWS, LANES, MOST_ENTRIES = 2, 165, 2**22
# The second chunk takes over a carry, and passes a check.
STOPS = 3, CHECK_EVERY + 6
# A value may be off by this share of the distance that it has moved, as normal draws are made in
# float32, and by this share of its size.
OF_CHANGE, OF_SIZE = 1e-3, 1e-10
# Rounding may tip a comparison, and set a run on another path.
STRAY_SHARE = 0.01


class Outcome(NamedTuple):
    """The metrics and iterates by name, and the lost runs, all over (settings, seeds, …)."""

    first: dict[str, np.ndarray]
    last: dict[str, np.ndarray]
    lost: np.ndarray


def short_run(job: Runnable) -> Outcome:
    """Call all five programs, for settings from all over the group."""
    programs = job.programs
    largest = max(programs.advance.largest_array, programs.measure.largest_array, 1)
    lanes = max(2, min(LANES, MOST_ENTRIES // (ROWS * largest)))
    shape = (lanes, ROWS) if job.along_settings else (ROWS, lanes)
    settings = np.linspace(0, len(job.group.positions) - 1, shape[0]).astype(int).tolist()
    runs = Runs(job, settings, np.arange(shape[1], dtype=np.int64), shape)
    paths = jax.tree.leaves_with_path(programs.finish.outputs)
    names = [*programs.metrics, *("final" + jax.tree_util.keystr(path) for path, _ in paths)]

    def read(carry: Any) -> dict[str, np.ndarray]:
        values = [*np.moveaxis(runs.measure(carry), -1, 0), *runs.finish(carry).final]
        return dict(zip(names, values, strict=True))

    first = read(carry := runs.start())
    for begin, end in itertools.pairwise((0, *STOPS)):
        carry = runs.advance(carry, begin, end, True)
    lost = (runs.audit(carry) if programs.unchecked else carry)[-1]
    return Outcome(first, read(carry), runs.fetch(lost))


def difference(actual: Outcome, expected: Outcome) -> str | None:
    """Name something in which two outcomes differ by more than rounding would make them."""
    stray = {"diverged": actual.lost != expected.lost}
    for name in expected.last:
        ours, theirs, start = (
            x[name].reshape(*expected.lost.shape, -1).astype(float)
            for x in (actual.last, expected.last, expected.first)
        )
        with np.errstate(all="ignore"):
            room = OF_CHANGE * _largest(theirs - start) + OF_SIZE * np.maximum(_largest(theirs), 1)
            close = np.isclose(ours, theirs, rtol=0, atol=room, equal_nan=True)
        stray[name] = ~close.all(-1) & ~expected.lost
    counts = {name: int(runs.sum()) for name, runs in stray.items()}
    worst = max(counts, key=counts.__getitem__)
    return worst if counts[worst] > STRAY_SHARE * expected.lost.size else None


def _largest(x: np.ndarray) -> np.ndarray:
    """Return each run's largest finite magnitude."""
    return np.max(np.abs(x), -1, keepdims=True, initial=0, where=np.isfinite(x))
