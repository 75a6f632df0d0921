"""Solvers that suit any chain and that differentiate: LU, GMRES, and dense elimination."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve
from jax.scipy.sparse.linalg import gmres

MAX_RESTARTS = 1000

Linear = Callable[[Array], Array]


class Solver(NamedTuple):
    solve: Linear
    solve_transposed: Linear


def factorised(matrix: Array) -> Solver:
    """Factorise the transpose, which lies in memory as LAPACK wants it."""
    factors = lu_factor(matrix.T)
    return Solver(lambda b: lu_solve(factors, b, trans=1), lambda b: lu_solve(factors, b))


def iterative(apply: Linear) -> Solver:
    """Solve by GMRES. Where that does not converge the answer is NaN, never a wrong number."""

    def solve(operator: Linear, right: Array) -> Array:
        eps = jnp.finfo(right.dtype).eps

        def excess(x: Array) -> Array:
            allowed = 100 * eps * (jnp.linalg.norm(x) + jnp.linalg.norm(right))
            return jnp.linalg.norm(right - operator(x)) - allowed

        def restart(carry: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
            x, _, count = carry
            x = gmres(operator, right, x, tol=eps, maxiter=1, solve_method="incremental")[0]
            return x, excess(x), count + 1

        start = 0 * right, excess(0 * right), 0
        x, left, _ = lax.while_loop(lambda c: (c[1] > 0) & (c[2] < MAX_RESTARTS), restart, start)
        return jnp.where(left <= 0, x, jnp.nan)

    def transposed(y: Array) -> Array:
        return jax.linear_transpose(apply, y)(y)[0]

    return Solver(
        lambda b: lax.custom_linear_solve(apply, b, solve, solve),
        lambda b: lax.custom_linear_solve(transposed, b, solve, solve),
    )


def eliminated(P: Array) -> Array:
    """Return a multiple of the stationary law, as `markov._eliminate` does on the host."""
    size, states = len(P), jnp.arange(len(P))
    floor = jnp.sqrt(jnp.finfo(P.dtype).tiny)  # for a rate that has underflowed

    def remove(i: Array, P: Array) -> Array:
        k = size - 1 - i
        row = jnp.where(states < k, P[k], 0)
        column = jnp.where(states < k, P[:, k], 0) / jnp.maximum(row.sum(), floor)
        return jnp.where(states == k, column[:, None], P + jnp.outer(column, row))

    def restore(k: Array, law: Array) -> Array:
        law = jnp.where(states == k, law @ reduced[:, k], law)
        return law / law.max()

    reduced = lax.fori_loop(0, size - 1, remove, P)
    return lax.fori_loop(1, size, restore, 1.0 * (states == 0))
