"""Finite Markov chains on the host: distributions, closed classes, and linear systems.

Matrices are dense or SciPy sparse. Past `DENSE_STATES` states no dense one is formed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph, linalg

from tts_jax._arguments import real_array

DENSE_STATES = 1024
# A sum may be this far from 1, which passes probabilities that were computed in float32.
SUM_TOLERANCE = 1e-5


def distributions(name: str, value: Any) -> np.ndarray:
    """Check that an array holds a distribution along its last axis, and make each sum exact."""
    array = real_array(name, value)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}; it must list probabilities")
    for index in np.argwhere(array < 0)[:1].tolist():
        raise ValueError(f"{name}{index} is {array[*index]:g}; a probability cannot be negative")
    sums = array.sum(axis=-1)
    for index in np.argwhere(np.abs(sums - 1) > SUM_TOLERANCE)[:1].tolist():
        raise ValueError(
            f"{name}{index or ''} sums to {sums[*index]:.7g}, not 1; "
            f"{'each row' if index else 'it'} must be a distribution"
        )
    return array / sums[..., None]


def closed_classes(matrix: Any, start: np.ndarray | None = None) -> list[np.ndarray]:
    """Return the closed classes that a chain can reach from the support of `start`."""
    graph = scipy.sparse.csr_array(matrix != 0)
    count, labels = csgraph.connected_components(graph, connection="strong")
    sources, targets = (labels[states] for states in graph.nonzero())
    closed = np.ones(count, bool)
    closed[sources[sources != targets]] = False
    wanted = closed[labels] if start is None else closed[labels] & reachable(graph, start)
    states = np.flatnonzero(wanted)
    states = states[np.argsort(labels[states], kind="stable")]
    return sorted(np.split(states, np.flatnonzero(np.diff(labels[states])) + 1), key=min)


def reachable(matrix: Any, start: np.ndarray) -> np.ndarray:
    """Mark the states that some path leads to from the support of `start`."""
    graph, sources = scipy.sparse.csr_array(matrix != 0), np.flatnonzero(start)
    return np.isfinite(csgraph.dijkstra(graph, indices=sources, unweighted=True, min_only=True))


def recurrent_states(name: str, matrix: Any, start: np.ndarray | None = None) -> np.ndarray:
    """Return the one closed class of a chain, which `name` describes, or refuse the chain."""
    classes = closed_classes(matrix, start)
    if len(classes) > 1:
        raise ValueError(
            f"{name} has {len(classes)} closed classes (states {classes[0][0]} and "
            f"{classes[1][0]} never reach each other), so its long-run averages depend on where a "
            "run ends up; connect the classes, or keep one of them"
        )
    return classes[0]


def check_not_absorbed(name: str, states: np.ndarray, initial: np.ndarray) -> None:
    """Refuse a closed class of one state, which is how arrays often mark the end of an episode."""
    if len(states) == 1 and initial[states[0]] < 1:
        raise ValueError(
            f"{name} ends up in state {states[0]} for good, so in the long run no other state "
            f"counts; if that ends an episode, use FiniteMDP(..., terminal=[{states[0]}])"
        )


def stationary_law(name: str, matrix: Any, start: np.ndarray | None = None) -> np.ndarray:
    """Return the stationary law of a chain with one closed class."""
    states, law = recurrent_states(name, matrix, start), np.zeros(matrix.shape[0])
    inner = scipy.sparse.csr_array(matrix)[states][:, states]
    if len(states) <= DENSE_STATES:
        law[states] = _eliminate(inner.toarray())
    else:
        uniform = np.full(len(states), 1 / len(states))
        solution = solver(bordered(inner, uniform).T)(np.append(0 * uniform, 1))
        law[states] = np.maximum(solution[:-1], np.finfo(float).tiny)
    return law / law.sum()


def _eliminate(P: np.ndarray) -> np.ndarray:
    """Grassmann, Taksar and Heyman's elimination. It never subtracts, so rare moves stay exact."""
    for k in range(len(P) - 1, 0, -1):
        # A state takes in the moves around those removed before it only when its turn comes.
        P[k, :k] += P[k, k + 1 :] @ P[k + 1 :, :k]
        P[:k, k] = (P[:k, k] + P[:k, k + 1 :] @ P[k + 1 :, k]) / P[k, :k].sum()
    law = np.ones(len(P))
    for k in range(1, len(P)):
        law[k] = law[:k] @ P[:k, k]
        law[: k + 1] /= max(law[k], 1)  # a drift along a long chain would overflow
    return law


def bordered(P: Any, weights: np.ndarray) -> Any:
    """Return the matrix of h − Ph + g = r and weights·h = 0, in the unknowns (h, g)."""
    size = len(weights)
    blocks = [[scipy.sparse.eye_array(size) - P, np.ones((size, 1))], [weights[None], None]]
    return scipy.sparse.block_array(blocks, format="csr")


def solver(matrix: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that solves a sparse system, such as I − γP, for a vector or a matrix.

    A large chain that mixes fast suits GMRES, and its factors would fill in. One that mixes slowly
    has narrow cuts, which keep its factors sparse. So GMRES is given a short try first.
    """
    factors = [linalg.splu(matrix.tocsc())] if matrix.shape[0] <= DENSE_STATES else []

    def solve(right: np.ndarray) -> np.ndarray:
        if factors:
            return factors[0].solve(right)
        if right.ndim == 2:
            return np.stack([solve(column) for column in right.T], axis=1)
        x, residual = np.zeros(len(right)), np.linalg.norm(right)
        while residual > 1e-15 * (np.linalg.norm(x) + np.linalg.norm(right)):
            x, before = (
                linalg.gmres(matrix, right, x, rtol=1e-15, restart=30, maxiter=1)[0],
                residual,
            )
            residual = np.linalg.norm(right - matrix @ x)
            if residual > before / 2:
                break
        if residual > 1e-12 * (np.linalg.norm(x) + np.linalg.norm(right)):
            factors.append(linalg.splu(matrix.tocsc()))
            return solve(right)
        return x

    return solve
