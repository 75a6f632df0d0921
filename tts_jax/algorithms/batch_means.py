"""A confidence interval for θ* from one run, by batch means.

The iterates are cut into batches of length L. Once L far exceeds the time 1/(αλ) in which the
recursion forgets, with λ the least real part of an eigenvalue of A, the batches' means are
independent normals. The first batch holds the start and is left out. With m other whole batches,
whose means have the standard deviation s, and N iterates after the first batch,

    θ* ∈ (mean of those iterates) ± t_{m−1} s √(L / N),        for each coordinate.

Whenever the table of batches fills, neighbours merge and L doubles. So no horizon is needed.
"""

from typing import NamedTuple, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from tts_jax._arguments import magnitude, whole_number
from tts_jax.algorithms.base import Algorithm
from tts_jax.algorithms.halving import HalvingLSA
from tts_jax.algorithms.lsa import LSA
from tts_jax.algorithms.richardson_romberg import RichardsonRomberg

ROUNDING = 1e-11


class BatchMeansState(NamedTuple):
    run: PyTree
    means: Array  # of the whole batches; later rows are stale
    current: Array  # the mean of the batch being filled
    steps: Array  # taken since the burn-in


class BatchMeans(Algorithm):
    """Run an algorithm, and keep an interval for each coordinate of θ*.

    `final` gains `estimate`, `low` and `high`, and `correlation`, that of neighbouring batches,
    which is near 0 once the run is long enough. The metrics gain the intervals' mean `width` and,
    if the problem has an `optimum`, `coverage`: the share of its coordinates that they contain.

    Args:
        algorithm: an `LSA`, a `HalvingLSA` or, for Markov samples, a `RichardsonRomberg`: an
            interval does not allow for bias.
        level: the chance that an interval contains its coordinate.
        batches: the least number of batches. There are fewer than twice as many.

    >>> import tts_jax as tts
    >>> lsa = tts.LSA(tts.GaussianLinear(A=1, b=2, vector_noise=1), step_size=0.1)
    >>> final = tts.run(BatchMeans(lsa), steps=10_000, seeds=4000).final
    >>> round(float(np.mean((final["low"] < 2) & (2 < final["high"]))), 2)
    0.95
    """

    algorithm: Algorithm
    level: np.ndarray
    batches: int = eqx.field(static=True)
    _quantiles: np.ndarray = eqx.field(repr=False)  # of Student's t, by degrees of freedom

    def __init__(self, algorithm: Algorithm, level: float = 0.95, batches: int = 10):
        from scipy import special  # slow to import

        if not isinstance(algorithm, LSA | HalvingLSA | RichardsonRomberg):
            raise TypeError(
                f"algorithm is {type(algorithm).__name__}; it must be an instance of LSA, "
                "HalvingLSA or RichardsonRomberg"
            )
        self.algorithm, self.level = algorithm, magnitude("level", level)
        if not 0 < self.level < 1:
            raise ValueError(f"level is {level}; it must lie between 0 and 1, such as 0.95")
        self.batches = whole_number("batches", batches, 3, 1000)
        freedom = np.arange(2 * self.batches).clip(1)
        self._quantiles = special.stdtrit(freedom, (1 + self.level) / 2)

    @property
    def lsa(self) -> LSA:
        return cast(LSA, getattr(self.algorithm, "lsa", self.algorithm))

    def init(self, key: Array) -> BatchMeansState:
        run = self.algorithm.init(key)
        zero = jnp.zeros_like(self.algorithm.iterates(run)["theta"])
        return BatchMeansState(run, jnp.stack([zero] * 2 * self.batches), zero, jnp.zeros((), int))

    def step(self, state: BatchMeansState, k: ArrayLike, key: Array) -> BatchMeansState:
        """Take a step, and add the new θ to its batch."""
        run = self.algorithm.step(state.run, k, key)
        # The counters come from k, which all runs share, so that they branch as one.
        count = jnp.maximum(jnp.asarray(k + 1 - self.lsa.burn_in, int), 0)
        row, place = self._position(jnp.maximum(count - 1, 0))
        theta = self.algorithm.iterates(run)["theta"]
        current = jnp.where(place, state.current + (theta - state.current) / (place + 1), theta)

        def close(means: Array) -> Array:
            means = jnp.where(self._rows(means) == row, current, means)
            merged = (means[::2] + means[1::2]) / 2
            return jnp.where(row == len(means) - 1, jnp.concatenate([merged, merged]), means)

        means = lax.cond(self._position(count)[1] == 0, close, lambda means: means, state.means)
        return BatchMeansState(run, means, current, count)

    def measure(self, state: BatchMeansState) -> dict[str, Array]:
        estimate, radius, _ = self._interval(state)
        metrics = self.algorithm.measure(state.run) | {"width": 2 * jnp.mean(radius)}
        optimum = self.lsa.problem.nearest_optimum(estimate)
        if optimum is None:
            return metrics
        return metrics | {"coverage": jnp.mean(jnp.abs(estimate - optimum) <= radius, dtype=float)}

    def iterates(self, state: BatchMeansState) -> dict[str, PyTree]:
        estimate, radius, correlation = self._interval(state)
        interval = {"estimate": estimate, "low": estimate - radius, "high": estimate + radius}
        return self.algorithm.iterates(state.run) | interval | {"correlation": correlation}

    def in_domain(self, state: BatchMeansState) -> ArrayLike:
        return self.algorithm.in_domain(state.run)

    def check(self, steps: np.ndarray) -> None:
        self.algorithm.check(steps)

    def _doublings(self, count: Array) -> Array:
        """Return log₂ L after `count` iterates."""
        return 8 * count.dtype.itemsize - lax.clz(count // (2 * self.batches))

    def _position(self, count: Array) -> tuple[Array, Array]:
        """Return the number of whole batches in `count` iterates, and of iterates left over."""
        doublings = self._doublings(count)
        return count >> doublings, count & ((1 << doublings) - 1)

    def _rows(self, means: Array) -> Array:
        return jnp.arange(len(means)).reshape(-1, *[1] * (means.ndim - 1))

    def _interval(self, state: BatchMeansState) -> tuple[Array, Array, Array]:
        """Return the centre, the radius (inf before there are batches) and the correlation."""
        (whole, rest), rows = self._position(state.steps), self._rows(state.means)
        used, enough = (rows > 0) & (rows < whole), whole > 2
        number, part = jnp.maximum(whole - 1, 2), rest / (1 << self._doublings(state.steps))
        centre = jnp.sum(jnp.where(used, state.means, 0), 0) / number
        deviations = jnp.where(used, state.means - centre, 0)
        squares = jnp.sum(deviations**2, 0)
        error = jnp.sqrt(squares / (number - 1) / (number + part))
        estimate = centre + (state.current - centre) * part / (number + part)
        # A coordinate without noise comes to rest a little short of θ*, by rounding.
        floor = ROUNDING * jnp.max(jnp.abs(estimate))
        # Independent batches show a correlation of −1/m, through their common centre.
        correlation = jnp.sum(deviations[1:] * deviations[:-1], 0) / squares + 1 / number
        return (
            jnp.where(enough, estimate, state.current),
            jnp.where(
                enough,
                jnp.asarray(self._quantiles)[number - 1] * jnp.maximum(error, floor),
                jnp.inf,
            ),
            jnp.where(enough & (error > floor), correlation, 0),
        )
