"""The mean of the iterates θ_0, …, θ_n, kept as its distance behind the last of them.

    (θ_0 + … + θ_n) / (n + 1) = θ_n − lag / (n + 1),        lag = Σ_j j (θ_j − θ_{j−1})

A step changes the lag only where it changes θ, so a sparse step stays sparse. And the terms grow
with the sum, so it does not stall as a running mean does in float32.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from tts_jax.problems.sparse import Sparse, is_sparse, moved


class Averager(NamedTuple):
    lag: PyTree
    steps: Array  # n, as a float

    @classmethod
    def start(cls, theta: PyTree) -> Self:
        return cls(jax.tree.map(jnp.zeros_like, theta), jnp.zeros(()))

    def at_step(self, number: ArrayLike) -> Self:
        """Count step `number`, from 1. Until then the mean is the last iterate."""
        return self._replace(steps=jnp.maximum(jnp.asarray(number, float), 0))

    def record(self, change: PyTree) -> Self:
        """Take note of θ_n − θ_{n−1}."""
        return self._replace(lag=moved(self.lag, self.steps, change))

    def move(self, theta: PyTree, size: ArrayLike, direction: PyTree) -> tuple[PyTree, Self]:
        """Return θ + size · direction, and the averager that has recorded it."""

        def change(old: Array, slope: Any) -> Any:
            """Return the step as θ will round it."""
            if not is_sparse(slope):
                return (old + size * slope) - old
            return Sparse(slope.index, change(old[slope.index], slope.values))

        # A table is written from what was read of it, so that XLA knows the order and copies none.
        def following(old: Array, slope: Any, step: Any) -> Array:
            return old + (step if is_sparse(slope) else size * slope)

        steps = jax.tree.map(change, theta, direction)
        return jax.tree.map(following, theta, direction, steps), self.record(steps)

    def mean(self, theta: PyTree) -> PyTree:
        """Return the mean, given the last iterate. States stacked along leading axes work too."""

        def behind(last: Array, lag: Array) -> Array:
            count = self.steps.reshape(self.steps.shape + (1,) * (lag.ndim - self.steps.ndim)) + 1
            return last - lag / count

        return jax.tree.map(behind, theta, self.lag)


def with_last(at_average: dict[str, Array], at_last: dict[str, Array]) -> dict[str, Array]:
    """Name the metrics of an averaged algorithm."""
    if not isinstance(at_last, dict):
        raise TypeError(f"metrics returns {at_last!r:.60}; it must return a dict of named scalars")
    return at_average | {f"last_{name}": x for name, x in at_last.items()}
