"""Compare settings by runs that go all the way to the horizon, and walk to a better one."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tts_jax._arguments import one_of
from tts_jax.algorithms.base import Algorithm
from tts_jax.engine.study import sweep

# A setting is a point of whole numbers, which count factors from the first guess.
Point = tuple[int, ...]
# Returns each algorithm's score on each seed. Lower is better.
Scorer = Callable[[list[Algorithm]], Sequence[np.ndarray]]

# The ratio between neighbouring settings.
FACTOR = 3.0
# A move must gain this share of the score.
LEAST_GAIN = 0.2
# In aiming at another metric, the pilots' own may rise by this share.
MAX_RISE = 1.0
MAX_SEED = 2**32 - 1


class Pilots(NamedTuple):
    """Runs that share their seeds with each other, and with no study of under 2⁴⁰ seeds."""

    metric: str
    seed: int
    progress: bool | None = None

    def curves(self, algorithms: list[Algorithm], record: Any, seeds: int) -> np.ndarray:
        """Return the metric over (algorithm, seed, recorded step). It is inf for a lost run."""
        return self._run(algorithms, record, seeds, [self.metric])[0]

    def scorer(self, steps: int, seeds: int, aim: str | None = None) -> Scorer:
        """Score by the end of each run. Three steps near it are steadier than the last alone.

        Given another metric to `aim` at, score by that. An algorithm then counts as lost if its
        `metric` is far above that of the first one scored.
        """
        record, ceiling = np.ceil(steps * np.array([0.8, 0.9, 1])), None

        def score(algorithms: list[Algorithm]) -> list[np.ndarray]:
            nonlocal ceiling
            if aim in (None, self.metric):
                return list(self.curves(algorithms, record, seeds).mean(-1))
            own, scores = self._run(algorithms, record, seeds, [self.metric, aim]).mean(-1)
            means = own.mean(1, keepdims=True)
            ceiling = means[0] + MAX_RISE * abs(means[0]) if ceiling is None else ceiling
            return list(np.where(means <= ceiling, scores, np.inf))

        return score

    def _run(self, algorithms: list[Algorithm], record: Any, seeds: int, names: Any) -> np.ndarray:
        first, record = 2**40 + 2**20 * self.seed, np.unique(np.round(record).astype(int))
        result = sweep(
            lambda pilot: algorithms[pilot],
            {"pilot": range(len(algorithms))},
            steps=record[-1],
            seeds=range(first, first + seeds),
            record=record,
            metrics=names,
            progress=self.progress,
        )
        values = np.array([result.data[name].values for name in names])
        return np.where(np.isnan(values), np.inf, values)


def metric_among(names: list[str], metric: str | None) -> str:
    """Check a metric's name. The default is `gap` or `error`, or else the first."""
    usual = min(names, key=lambda name: name not in ("gap", "error"))
    return usual if metric is None else one_of("metric", metric, names)


def seeds_for(unknowns: int) -> int:
    """Return the seeds of a pilot: about the runs that its kernel computes at once, wanted or not.

    Asking the kernel would make the choice depend on the machine.
    """
    return 64 if unknowns < 24 else 32


def search(
    build: Callable[..., Algorithm | None], moves: Any, score: Scorer, budget: int
) -> tuple[Point, dict[Point, np.ndarray]]:
    """Return the best of at most `budget` points, starting from the origin, and all their scores.

    Each round tries each move and its opposite, and then goes on in the direction of the gains.
    `build` returns None for a point that is out of bounds.
    """
    scores: dict[Point, np.ndarray] = {}

    def attempt(points: Sequence[Point]) -> list[Point]:
        built = ((point, build(*point)) for point in dict.fromkeys(points) if point not in scores)
        usable = ((point, algorithm) for point, algorithm in built if algorithm is not None)
        if new := dict(itertools.islice(usable, budget - len(scores))):
            scores.update(zip(new, score(list(new.values())), strict=True))
        return [x for x in points if x in scores and is_better(scores[x], scores[best])]

    def least(points: Sequence[Point]) -> Point:
        return min(points, key=lambda point: scores[point].mean())

    def moved(move: Any) -> Point:
        return tuple(np.add(best, move).tolist())

    best: Point = (0,) * len(moves[0])
    while budget > 1:
        pairs = [(moved(move), moved(np.negative(move))) for move in moves]
        if not (gains := attempt([best, *itertools.chain(*pairs)])):
            break
        chosen = [least(good) for pair in pairs if (good := [x for x in pair if x in gains])]
        direction = np.sign(np.sum(np.subtract(chosen, best), axis=0))
        onward = [moved(direction), moved(2 * direction)]
        best = least(gains)
        best = least(attempt(onward) or [best])
    return best, scores


def rounded(number: float) -> float:
    """Keep three digits, so that a setting is easy to copy."""
    return float(f"{number:.3g}")


def is_better(new: np.ndarray, old: np.ndarray) -> bool:
    """Ask for a gain beyond the noise of the seeds, and large enough to matter."""
    if not np.isfinite(new).all() or not np.isfinite(old).all():
        return bool(np.isfinite(new).all())
    gains, size = old - new, abs(old.mean())
    if len(old) > 1:
        # The spread stands in for the size of a metric whose least value is far from zero.
        size = min(size, 10 * old.std())
    with np.errstate(over="ignore"):
        return bool(gains.mean() > max(LEAST_GAIN * size, 0.9 * gains.std() / math.sqrt(len(old))))
