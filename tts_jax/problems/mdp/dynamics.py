"""The linear systems of a policy, in JAX, so that they batch over runs and differentiate.

A policy is an array over (state, action). Its matrix P leaves out the moves that end an episode.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve
from jax.scipy.sparse.linalg import gmres
from jax.typing import ArrayLike

from tts_jax.problems.markov import DENSE_STATES
from tts_jax.problems.mdp.planning import LEAK, Means
from tts_jax.problems.rows import Rows

# Up to this many states, the stationary law comes from an elimination that never subtracts.
ELIMINATED_STATES = 64
MAX_RESTARTS = 1000

Linear = Callable[[Array], Array]


class Solver(NamedTuple):
    solve: Linear
    solve_transposed: Linear


class Dynamics(eqx.Module):
    """An MDP's expectations. The moves are dense only where that is small or about as compact."""

    moves: Rows
    reward: np.ndarray
    ending: np.ndarray
    initial: np.ndarray

    def __init__(self, means: Means):
        moves = means.moves
        dense = np.prod(moves.shape) <= max(2**14, 4 * moves.nnz)
        self.moves = Rows.read("transitions", moves.toarray() if dense else moves)
        self.reward, self.ending, self.initial = means.reward, means.ending, means.initial

    def ahead(self, values: Array) -> Array:
        """Return the mean value of the next state, over (state, action). An ending counts 0."""
        return (self.moves @ values).reshape(self.reward.shape)

    def discounted(self, policy: Array, discount: ArrayLike) -> Solver:
        """Return the solver of I − γP."""
        if len(policy) <= DENSE_STATES:
            return _factorised(jnp.eye(len(policy)) - discount * self._matrix(policy))
        return _iterative(lambda v: v - discount * jnp.sum(policy * self.ahead(v), axis=1))

    def long_run(self, policy: Array) -> tuple[Array, Linear]:
        """Return the stationary law, and a solver of h − Ph + g = r, initial·h = 0, for h.

        Episodes follow one another, and the states must be one closed class.
        """
        size = len(policy)
        # The leak keeps the system regular when a saturated softmax splits the chain.
        kept = 1 - LEAK / 10

        def apply(unknowns: Array) -> Array:
            h, gain = unknowns[:-1], unknowns[-1]
            moved = kept * jnp.sum(policy * self.ahead(h), axis=1)
            return jnp.append(h - moved + gain, self.initial @ h)

        if size > DENSE_STATES:
            solver = _iterative(apply)
        else:
            P, corner = self._matrix(policy), jnp.zeros((1, 1))
            top = [jnp.eye(size) - kept * P, jnp.ones((size, 1))]
            solver = _factorised(jnp.block([top, [jnp.asarray(self.initial)[None], corner]]))
        if size <= ELIMINATED_STATES:
            law = _eliminate(
                P + jnp.sum(policy * self.ending, axis=1, keepdims=True) * self.initial
            )
        else:
            law = jnp.maximum(solver.solve_transposed(jnp.zeros(size + 1).at[-1].set(1))[:-1], 0)
        return law / law.sum(), lambda reward: solver.solve(jnp.append(reward, 0))[:-1]

    def _matrix(self, policy: Array) -> Array:
        states, actions = policy.shape
        if self.moves.is_dense:
            return jnp.einsum("sa,sat->st", policy, self.moves.values.reshape(states, actions, -1))
        pairs, columns, values = self.moves.entries()
        weighted = policy.ravel()[pairs] * values
        return jnp.zeros((states, states)).at[pairs // actions, columns].add(weighted)


def _factorised(matrix: Array) -> Solver:
    factors = lu_factor(matrix)
    return Solver(lambda b: lu_solve(factors, b), lambda b: lu_solve(factors, b, trans=1))


def _iterative(apply: Linear) -> Solver:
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


def _eliminate(P: Array) -> Array:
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
