"""A short run of a few hundred seeds, by which one back end is held against another."""

from typing import Any, NamedTuple

import jax
import numpy as np

from tts_jax.engine.groups import Group
from tts_jax.engine.programs import CHECK_EVERY, Programs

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
    """The metrics and iterates by name, and the lost runs, all over (rows, lanes, …)."""

    first: dict[str, np.ndarray]
    last: dict[str, np.ndarray]
    lost: np.ndarray


def short_run(group: Group, programs: Programs, along_settings: bool, compiled: Any) -> Outcome:
    """Call all five programs of a `Compiled`, for settings from all over the group."""
    largest = max(programs.advance.largest_array, programs.measure.largest_array, 1)
    lanes = max(2, min(LANES, MOST_ENTRIES // (ROWS * largest)))
    grid, setting_axis = (ROWS, lanes), int(along_settings)
    settings = np.linspace(0, len(group.positions) - 1, grid[setting_axis]).astype(int)
    numbers = [
        np.expand_dims(x[settings] if len(x) > 1 else x, 1 - setting_axis) for x in group.arrays
    ]
    seed = np.expand_dims(np.arange(grid[1 - setting_axis], dtype=np.int64), setting_axis)

    def bind(name: str, *extra: np.ndarray) -> Any:
        constants = [x[None, None] for x in getattr(programs, name).constants]
        return getattr(compiled, name).bind(grid, *constants, *numbers, *extra)

    paths = jax.tree.leaves_with_path(programs.finish.outputs)
    names = [*programs.metrics, *("final" + jax.tree_util.keystr(path) for path, _ in paths)]
    advance, measure, finish = bind("advance", seed), bind("measure"), bind("finish")

    def read(carry: Any) -> dict[str, np.ndarray]:
        return dict(zip(names, map(np.array, [*measure(*carry), *finish(*carry)]), strict=True))

    first = read(carry := bind("start", seed)())
    for begin, end in zip((0, *STOPS), STOPS, strict=False):
        carry = advance(*carry, np.array([[[begin, end, True]]], np.int64))
    (lost,) = bind("audit")(*carry) if programs.unchecked else carry[-1:]
    return Outcome(first, read(carry), np.array(lost))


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
