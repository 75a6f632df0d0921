"""Stability and the discrete Lyapunov equation, by repeated squaring.

Only products are used, so these fuse, where an eigenvalue solver would not. n squarings sum 2ⁿ
terms of the series, all positive semidefinite, so nothing cancels.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# L^(2^56) is negligible for every spectral radius that float64 can tell from 1.
MAX_SQUARINGS = 56


def is_stable(L: Array) -> Array:
    """Tell whether the spectral radius is below 1: just then does some power have norm below 1."""

    def undecided(carry: tuple[Any, Array]) -> Array:
        return _keep_squaring(*carry, until=0.5)

    _, power = lax.while_loop(undecided, lambda c: (c[0] + 1, c[1] @ c[1]), (0, L))
    return jnp.sum(power**2) < 0.5


@jax.custom_jvp
def solve_lyapunov(L: Array, W: Array) -> Array:
    """Solve X = W + L X Lᵀ. The answer means nothing unless L is stable."""

    def unfinished(carry: tuple[Any, Array, Array]) -> Array:
        # The margin beyond rounding error is for coordinates in very different units.
        return _keep_squaring(*carry[:2], until=float(jnp.finfo(L.dtype).eps) ** 2)

    return lax.while_loop(unfinished, _double, (0, L, W))[2]


@solve_lyapunov.defjvp
def _solve_lyapunov_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (L, W), (dL, dW) = primals, tangents
    X = solve_lyapunov(L, W)
    source = dW + dL @ X @ L.T + L @ X @ dL.T
    # A loop of fixed length, which reverse mode can transpose.
    return X, lax.fori_loop(0, MAX_SQUARINGS, lambda _, c: _double(c), (0, L, source))[2]


def solve_lyapunov_on_host(L: np.ndarray, W: np.ndarray) -> np.ndarray:
    """The same in NumPy, so that building a problem compiles nothing."""
    carry = 0, L, W
    while carry[0] < MAX_SQUARINGS and carry[1].any():
        carry = _double(carry)
    return carry[2]


def _double(carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    count, power, total = carry
    return count + 1, power @ power, total + power @ total @ power.T


def _keep_squaring(count: Array, power: Array, until: float) -> Array:
    size = jnp.sum(power**2)
    return (count < MAX_SQUARINGS) & (size >= until) & (size < jnp.inf)
