"""The steady state of a chain that mixes fast, by repeated products with its matrix.

The chain moves by M, and otherwise leaves and starts again, so its matrix is M + leaving ⊗ start.
Both iterations are rid of that matrix's eigenvalue 1. So they converge as fast as the chain
forgets its state, however near to 1 a discount in M is.

They stop at a residual of a few roundings, which is what a factorisation leaves, or else give up.
Arrays are over (state, run), and each run stops for itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tts_jax.problems.mdp.systems import Linear

ROUNDINGS = 16


class Chain(NamedTuple):
    ahead: Linear  # v ↦ Mv
    behind: Linear  # x ↦ Mᵀx
    leaving: Array
    start: Any
    limit: int  # the most sweeps that are worth taking
    stride: int  # the sweeps between two looks at the residual

    def law(self) -> tuple[Array, Array]:
        """Return the stationary law, and whether the iteration gave up.

        Nothing is subtracted, and each state's residual is held to that state's own share.
        """

        def sweep(law: Array) -> Array:
            return self.behind(law) + jnp.sum(self.leaving * law, 0) * self.start

        def errors(law: Array, change: Array) -> tuple[Array, Array]:
            return change.sum(0), jnp.max(change / jnp.maximum(law, jnp.finfo(law.dtype).tiny), 0)

        law, gave_up = self._settle(sweep, errors, self.start + 0 * self.leaving)
        return law / law.sum(0), gave_up

    def relative_values(self, reward: Array) -> tuple[Array, Array]:
        """Solve h = reward + Mh and start·h = 0, for a reward of mean 0. Tell if that failed."""

        def sweep(values: Array) -> Array:
            values = reward + self.ahead(values)
            return values - jnp.sum(self.start * values, 0)

        def errors(values: Array, change: Array) -> tuple[Array, Array]:
            size = jnp.max(jnp.abs(values) + jnp.abs(reward), 0) + jnp.finfo(values.dtype).tiny
            return (change.max(0) / size,) * 2

        return self._settle(sweep, errors, reward)

    def _settle(
        self, sweep: Linear, errors: Callable[..., tuple[Array, Array]], first: Array
    ) -> tuple[Array, Array]:
        """Sweep until the strict error is small, while the overall one is on course to be."""
        tolerance = ROUNDINGS * jnp.finfo(first.dtype).eps

        def stretch(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            x, going, gave_up, count = carry
            old, new = lax.fori_loop(0, self.stride, lambda _, x: (x[1], sweep(x[1])), (x, x))
            count += self.stride
            overall, strict = errors(new, jnp.abs(new - old))
            unsettled = going & (strict > tolerance)  # NaN is final: no solver would do better
            late = (overall > 4 * tolerance ** (count / self.limit)) | (count >= self.limit)
            return jnp.where(going, new, x), unsettled & ~late, gave_up | unsettled & late, count

        every = jnp.ones(first.shape[1], bool)
        x, _, gave_up, _ = lax.while_loop(lambda c: c[1].any(), stretch, (first, every, ~every, 0))
        return x, gave_up
