"""Features of states, and the directions in which they are redundant."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from tts_jax.problems.rows import Rows

# The exact answers factorise a matrix with a row and a column for each feature.
MAX_FEATURES = 4096


def read(features: Any, states: int) -> Rows:
    """Check the argument `features`. None, or an identity matrix, is tabular."""
    rows = Rows.identity(states) if features is None else Rows.read("features", features)
    if rows.shape[0] != states:
        raise ValueError(f"features has shape {rows.shape}; it must have {states} rows, by state")
    if (
        rows.is_dense
        and rows.shape == (states, states)
        and np.array_equal(rows.values, np.eye(states))
    ):
        return Rows.identity(states)
    if not rows.is_identity:
        check_count(rows.shape[1])
    return rows


def check_count(count: int) -> None:
    if count > MAX_FEATURES:
        raise ValueError(
            f"features has {count:,} columns, and exact answers are limited to {MAX_FEATURES:,}; "
            "use fewer, or tabular features with no trace, which have no limit"
        )


def dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


def gram(left: Any, weights: np.ndarray, right: Any) -> np.ndarray:
    """Return leftᵀ diag(weights) right."""
    return dense(left.T @ (scipy.sparse.diags_array(weights) @ right))


def whiten(moment: np.ndarray, squares: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return W with W · moment · Wᵀ = I, and columns that span the null space of the moment.

    The rank does not depend on the units of the features, which `squares` gives: by default the
    diagonal. A direction under 1e-7 of the largest, in those units, counts as null.
    """
    scale = np.sqrt(np.diag(moment) if squares is None else squares)
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(moment / np.outer(scale, scale))
    kept, vectors = values > 2e-14 * max(values[-1], 1), vectors / scale[:, None]
    return (vectors[:, kept] / np.sqrt(values[kept])).T, vectors[:, ~kept]


def complement(null: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that span what is orthogonal to some independent columns."""
    return scipy.linalg.qr(null)[0][:, null.shape[1] :] if null.size else np.eye(len(null))
