"""The fixed point of linear TD, and the errors measured from it. They are solved on the host.

With z the eligibility trace, which is ρφ for λ = 0,

    A = E[z (φ − γφ')ᵀ]        b = E[z r]        C = E[φφᵀ]        MSPBE = (b − Aθ)ᵀ C⁺ (b − Aθ).
"""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from tts_jax.problems import markov
from tts_jax.problems.features import check_count, complement, dense, gram, whiten
from tts_jax.problems.layers import Layers, among_runs
from tts_jax.problems.mdp.planning import Means
from tts_jax.problems.rows import Rows

# A dense product takes about this many entries in the time of one sparse entry.
DENSE_RATIO = 16
# A sparse matrix of up to this many entries is left in a form that a kernel can hold.
FUSED_ENTRIES = 1024


class Quadratic(eqx.Module):
    """‖root (θ − centre)‖² + floor: a squared error, in a form in which nothing cancels."""

    root: Rows | Layers
    centre: np.ndarray
    floor: np.ndarray

    def __init__(self, root: Any, centre: np.ndarray, floor: float = 0.0):
        self.root, self.centre, self.floor = _compact(root), centre, np.array(floor)

    def nanoseconds(self) -> float:
        """Estimate the time of a call, among many."""
        entries = 0 if self.root.values is None else self.root.values.size
        return entries * (0.5 if isinstance(self.root, Layers) else 0.025) + len(self.centre)

    def __call__(self, theta: Array) -> Array:
        root, change = self.root, jnp.asarray(theta) - self.centre
        long = isinstance(root, Layers) and len(root.values) > FUSED_ENTRIES
        return jnp.sum((among_runs(root, change) if long else root @ change) ** 2) + self.floor


class TDSolution(eqx.Module):
    """The means A, b and C, and the metrics by name.

    `error` is the squared distance to the nearest minimiser of the MSPBE. Its centre is the
    shortest of them.
    """

    A: Rows | Layers
    b: np.ndarray
    C: Rows
    errors: dict[str, Quadratic]

    @classmethod
    def from_model(
        cls, means: Means, law: np.ndarray, target: np.ndarray, features: Rows, *decays: float
    ) -> Self:
        """Solve on the states that the behaviour keeps visiting, given γ and λ."""
        (discount, trace_decay), states = decays, np.flatnonzero(law)
        d, identity = law[states], scipy.sparse.eye_array(len(states))
        P = discount * means.chain(target)[states][:, states]
        reward = (target * means.reward).sum(axis=1)[states]
        values, Phi = markov.solver(identity - P)(reward), features.matrix()[states]
        change = Phi - P @ Phi
        if features.is_identity and not trace_decay:
            root, weights, optimum = scipy.sparse.diags_array(d**0.5), Phi.T * d, Phi.T @ values
            roots = {"error": Phi, "mspbe": root @ change, "value_error": root @ Phi}
            errors = {name: Quadratic(x, optimum) for name, x in roots.items()}
            return cls(_compact(weights @ change), weights @ reward, _rows(weights @ Phi), errors)

        check_count(features.shape[1])
        if trace_decay:
            trace = markov.solver(identity - trace_decay * P)
            change, reward = trace(dense(change)), trace(reward)
        C = gram(Phi, d, Phi)
        A, b, (W, null) = gram(Phi, d, change), Phi.T @ (d * reward), whiten(C)
        fit = W.T @ (W @ (Phi.T @ (d * values)))
        value_error = Quadratic(W @ C, fit, d @ (Phi @ fit - values) ** 2)
        errors = _fixed_point(A, b, W, W, null) | {"value_error": value_error}
        return cls(_rows(A), b, _rows(C), errors)

    @classmethod
    def from_log(cls, now: Any, then: Any, rewards: np.ndarray, ratios: np.ndarray) -> Self:
        """Solve by LSTD, given the features φ and γφ' of each transition."""
        check_count(now.shape[1])
        share = np.full(len(rewards), 1 / len(rewards))
        A, b = gram(now, share * ratios, now - then), now.T @ (share * ratios * rewards)
        C = gram(now, share, now)
        # A log can lead to features that no transition starts from.
        errors = _fixed_point(A, b, whiten(C)[0], *whiten(C + gram(then, share, then)))
        return cls(_rows(A), b, _rows(C), errors)


def _fixed_point(
    A: np.ndarray, b: np.ndarray, W: np.ndarray, V: np.ndarray, null: np.ndarray
) -> dict[str, Quadratic]:
    """Minimise ‖W(b − Aθ)‖², where θ = Vᵀy has the same units in every direction of y."""
    if len(W) == 0:
        raise ValueError("features is zero in every state that is visited; there is nothing to fit")
    left, values, right = np.linalg.svd(W @ A @ V.T)
    rank = int(np.sum(values > 1e-13 * max(values[0], 1)))
    targets = left.T @ (W @ b)
    optimum = V.T @ (right[:rank].T @ (targets[:rank] / values[:rank]))
    basis = complement(np.hstack([null, V.T @ right[rank:].T]))
    optimum = basis @ (basis.T @ optimum)
    distance = scipy.sparse.eye_array(len(b)) if rank == len(b) else basis.T
    return {
        "error": Quadratic(distance, optimum),
        "mspbe": Quadratic(W @ A, optimum, np.sum(targets[rank:] ** 2)),
    }


def _rows(matrix: Any) -> Rows:
    return Rows.read("features", matrix if matrix.shape[0] else np.zeros((1, matrix.shape[1])))


def _compact(matrix: Any) -> Rows | Layers:
    """Keep a matrix in the form that multiplies many vectors fastest."""
    rows = _rows(matrix)
    if rows.is_dense or rows.is_identity:
        return rows
    if np.prod(rows.shape) <= DENSE_RATIO * matrix.nnz:
        return _rows(matrix.toarray())
    entries = rows.matrix().tocoo()
    return Layers(rows.shape, entries.row, entries.col, entries.data)
