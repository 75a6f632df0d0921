"""The values and the visits of a policy, in JAX, so that they batch over runs and differentiate.

A policy is an array over (state, action). Its matrix P leaves out the moves that end an episode.
The graph of the MDP decides the method, once:

    narrow cuts, or few states    `elimination`
    otherwise                     `sweeps`, which suit a chain that mixes fast

The general solvers of `systems` take the sizes in between, the policies on which sweeps give up,
and all derivatives. No method starts from an earlier answer, so each depends on the policy alone.
"""

import abc
import math
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.typing import ArrayLike

from tts_jax.problems.lanes import each_lane, on_lanes
from tts_jax.problems.layers import LANES, Layers
from tts_jax.problems.markov import DENSE_STATES
from tts_jax.problems.mdp import systems
from tts_jax.problems.mdp.elimination import Elimination
from tts_jax.problems.mdp.planning import LEAK, Means
from tts_jax.problems.mdp.sweeps import Chain

# Up to this many states nothing is iterated, and the stationary law never comes from subtracting.
ELIMINATED_STATES = 64
MAX_OPERATIONS, MAX_SWEEPS = 2**22, 1000
# Rough nanoseconds for an operation of an elimination, an entry of a product, and the softmaxes of
# a state and action. They choose a method from shapes, alike on any machine.
OPERATION, DENSE_ENTRY, SPARSE_ENTRY, PAIR = 0.8, 0.08, 0.5, 10

Answer = tuple[Array, Array]


class Dynamics(eqx.Module):
    """An MDP's expectations. The moves are dense only where that is small or about as compact."""

    moves: np.ndarray | Layers
    reward: np.ndarray
    ending: np.ndarray
    initial: np.ndarray
    _plan: Elimination | None
    _products: tuple[Layers, Layers] | None  # P and its transpose, if sweeps keep them sparse
    _passes: eqx.AbstractClassVar[int]  # the eliminations that an answer takes

    def __init__(self, means: Means, graph: Any):
        """`graph` holds the moves to eliminate, with rows as in `means.moves`."""
        self.reward, self.ending, self.initial = means.reward, means.ending, means.initial
        (states, actions), moves = means.reward.shape, means.moves.tocoo()
        pairs, targets, chances = moves.row, moves.col, moves.data
        dense = np.prod(moves.shape) <= max(2**10, 4 * moves.nnz)
        if dense:
            self.moves = moves.toarray().reshape(states, actions, states)
        else:
            self.moves = Layers(moves.shape, pairs, targets, chances)
        # Removing the states of a plane grid takes about 3√states operations for each move.
        narrow = 8 * math.sqrt(states) * (moves.nnz + states)
        budget = min(self._general_cost() / (self._passes * OPERATION), narrow, MAX_OPERATIONS)
        self._plan = Elimination.plan(graph, np.arange(graph.shape[0]) // actions, budget)
        self._products = None
        if self._sweeps and SPARSE_ENTRY * moves.nnz < DENSE_ENTRY * states**2:
            ends, shape = (pairs // actions, targets), (states, states)
            forward, backward = (Layers(shape, *x, chances, pairs) for x in (ends, ends[::-1]))
            self._products = forward, backward

    def ahead(self, values: Array) -> Array:
        """Return the mean value of the next state, over (state, action). An ending counts 0."""
        moves = self.moves if isinstance(self.moves, Layers) else jnp.asarray(self.moves)
        return (moves @ values).reshape(self.reward.shape)

    def evaluate(self, policy: Array, reward: Array, discount: ArrayLike = 1.0) -> Answer:
        """Return the value and the visits of each state, given its mean reward."""
        # The weight of each action, and the chance that an ending or the discount stops the chain.
        shares = jnp.multiply(discount, policy)
        leaving = (1 - discount) + jnp.sum(shares * self.ending, axis=1)
        if self._plan is None and not self._sweeps:
            return self._solve(shares, leaving, reward)
        return _quickly(self, shares, leaving, reward)

    def nanoseconds(self) -> float:
        """Estimate the time of the metrics of one policy, if sweeps do not give up on it."""
        reading = 0 if isinstance(self.moves, Layers) else DENSE_ENTRY * self.moves.size
        if self._plan is not None:
            solving = self._passes * OPERATION * self._plan.work
        elif self._sweeps:
            solving = reading + (100 if self._products else 30) * self._sweep_cost()
        else:
            solving = self._general_cost()
        return solving + reading + PAIR * self.reward.size

    @abc.abstractmethod
    def _solve(self, shares: Array, leaving: Array, reward: Array) -> Answer:
        """Evaluate by a general solver."""

    @abc.abstractmethod
    def _eliminate(
        self, plan: Elimination, shares: Array, leaving: Array, reward: Array
    ) -> Answer: ...

    @abc.abstractmethod
    def _clock(self, leaving: Array) -> Array:
        """Return the weights under which the visits sum to 1."""

    @property
    def _sweeps(self) -> bool:
        return self._plan is None and len(self.reward) > ELIMINATED_STATES

    def _general_cost(self) -> float:
        states = len(self.reward)
        return 2000 + 7 * states**2 + 0.007 * states**3

    def _sweep_cost(self) -> float:
        if self._products:
            return 500 + SPARSE_ENTRY * len(self._products[0].values)
        return 500 + DENSE_ENTRY * len(self.reward) ** 2

    def _sweep(self, shares: Array, leaving: Array, reward: Array) -> Answer:
        """The visits never wait for the values, so XLA drops those if no metric needs them."""
        width, kind, policy = LANES if self._products else 1, type(self), (shares, leaving)

        def rescued(failed: Array, *answer: Array) -> Any:
            return on_lanes(kind._rescue, 1, self, failed, *policy, reward, *answer)

        values, visits, slow, stuck = on_lanes(kind._sweep_lanes, width, self, *policy, reward)
        values, visits = rescued(slow, values, visits)
        return rescued(stuck, values)[0], visits

    def _sweep_lanes(self, shares: Array, leaving: Array, reward: Array) -> tuple[Array, ...]:
        """Sweep some runs, for as long as that can beat a general solver. Flag those that fail."""
        limit = min(int(self._general_cost() / self._sweep_cost()), MAX_SWEEPS)
        if self._products:
            ahead, behind = (x.times(lax.collapse(shares, 0, 2)) for x in self._products)
        else:
            P = each_lane(self._matrix, shares)
            ahead, behind = lambda v: each_lane(jnp.dot, P, v), lambda x: each_lane(jnp.dot, x, P)
        stride = 4 if self._products else 3
        chain = Chain(ahead, behind, leaving, self.initial[:, None], limit, stride)
        (law, slow), clock = chain.law(), self._clock(leaving)
        visits = law / jnp.sum(clock * law, 0)
        total = jnp.sum(visits * reward, 0)
        values, stuck = chain.relative_values(jnp.where(slow, 0, reward - total * clock))
        return values + total, visits, slow, stuck

    def _rescue(self, failed: Array, *arrays: Array) -> Any:
        """Take the three arguments of `_solve`, then the answers to replace in failed runs."""

        def solve() -> Any:
            solved = each_lane(self._solve, *arrays[:3])
            return tuple(jnp.where(failed, *x) for x in zip(solved, arrays[3:], strict=False))

        return lax.cond(failed.any(), solve, lambda: arrays[3:])

    def _matrix(self, shares: Array) -> Array:
        states, actions = shares.shape
        if not isinstance(self.moves, Layers):
            return jnp.einsum("sa,sat->st", shares, self.moves)
        pairs, columns, values = self.moves.entries()
        weighted = shares.ravel()[pairs] * values
        return jnp.zeros((states, states)).at[pairs // actions, columns].add(weighted)


class Discounted(Dynamics):
    """The values are (I − γP)⁻¹r, and the visits (I − γP)⁻ᵀ initial."""

    _passes: ClassVar[int] = 1

    def __init__(self, means: Means):
        super().__init__(means, means.moves)

    def _solve(self, shares: Array, leaving: Array, reward: Array) -> Answer:
        if len(shares) <= DENSE_STATES:
            solver = systems.factorised(jnp.eye(len(shares)) - self._matrix(shares))
        else:
            solver = systems.iterative(lambda v: v - jnp.sum(shares * self.ahead(v), axis=1))
        return solver.solve(reward), solver.solve_transposed(jnp.asarray(self.initial))

    def _eliminate(self, plan: Elimination, shares: Array, leaving: Array, reward: Array) -> Answer:
        values, visits = plan.solve(shares.ravel(), leaving, reward, self.initial)
        return values, visits

    def _clock(self, leaving: Array) -> Array:
        return leaving


class LongRun(Dynamics):
    """The visits are the stationary law, and the values are relative ones, up to a constant.

    Episodes follow one another, and the states must be one closed class.
    """

    _passes: ClassVar[int] = 2
    # It keeps the values finite when a saturated softmax splits the chain.
    _leak: ClassVar[float] = LEAK / 10

    def __init__(self, means: Means):
        graph = means.moves
        if means.ending.any():  # add a state between episodes, as `Means.resetting_chain` does
            blocks = [[graph, means.ending.reshape(-1, 1)], [means.initial[None], None]]
            graph = scipy.sparse.block_array(blocks)
        super().__init__(means, graph)

    def _solve(self, shares: Array, leaving: Array, reward: Array) -> Answer:
        """Solve h − Ph + g = r and initial·h = 0. The law solves the transposed system."""
        size, kept = len(shares), 1 - self._leak

        def apply(unknowns: Array) -> Array:
            h, gain = unknowns[:-1], unknowns[-1]
            moved = kept * jnp.sum(shares * self.ahead(h), axis=1)
            return jnp.append(h - moved + gain, self.initial @ h)

        if size > DENSE_STATES:
            solver = systems.iterative(apply)
        else:
            P, corner = self._matrix(shares), jnp.zeros((1, 1))
            top = [jnp.eye(size) - kept * P, jnp.ones((size, 1))]
            solver = systems.factorised(jnp.block([top, [jnp.asarray(self.initial)[None], corner]]))
        if size <= ELIMINATED_STATES:
            law = systems.eliminated(P + leaving[:, None] * self.initial)
        else:
            law = jnp.maximum(solver.solve_transposed(jnp.zeros(size + 1).at[-1].set(1))[:-1], 0)
        law = law / law.sum()
        return solver.solve(jnp.append(reward - law @ reward, 0))[:-1], law

    def _eliminate(self, plan: Elimination, shares: Array, leaving: Array, reward: Array) -> Answer:
        size, nodes = len(shares), plan.answers.shape[1]
        shares, ones = jnp.append(shares.ravel(), jnp.ones(nodes - size)), jnp.ones(nodes)
        # A chain that all but never leaves spends its visits as the stationary law does.
        seldom = jnp.sqrt(jnp.finfo(ones.dtype).tiny)
        visits = plan.solve(shares, seldom * ones, 0 * ones, ones)[1, :size]
        law = visits / visits.sum()
        # Values that were pinned at a rare state would be lost in a huge constant.
        pin = jnp.arange(nodes) == law.argmax()
        excess = jnp.pad(reward - law @ reward, (0, nodes - size))
        return plan.solve(shares, self._leak + pin, excess, 0 * ones)[0, :size], law

    def _clock(self, leaving: Array) -> Array:
        return jnp.ones_like(leaving)

    def _general_cost(self) -> float:
        states = len(self.reward)
        return super()._general_cost() + 0.3 * states**3 * (states <= ELIMINATED_STATES)


@eqx.filter_custom_jvp
def _quickly(dynamics: Dynamics, shares: Array, leaving: Array, reward: Array) -> Answer:
    if dynamics._plan is None:
        return dynamics._sweep(shares, leaving, reward)
    return dynamics._eliminate(dynamics._plan, shares, leaving, reward)


@_quickly.def_jvp
def _slopes(primals: Any, tangents: Any) -> Any:
    return eqx.filter_jvp(type(primals[0])._solve, primals, tangents)
