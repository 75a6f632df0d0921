"""The arguments of an LQR problem: reading the system, and checking that it can be solved."""

from typing import Any

import numpy as np
import scipy.linalg

from tts_jax._arguments import real_array, shaped, square_matrix


def is_system(value: Any) -> bool:
    """Tell a python-control or SciPy system from a matrix, without importing either."""
    return hasattr(value, "dt")


def system_matrices(system: Any) -> tuple[Any, Any]:
    if not (hasattr(system, "A") and hasattr(system, "B")):
        raise TypeError(
            f"the system is a {type(system).__name__}, which has no state; "
            "convert it with control.ss(system) or system.to_ss()"
        )
    if not system.dt:  # SciPy marks continuous time by None; python-control by 0, or None if open
        raise ValueError(
            f"the system is continuous-time, or does not say (dt={system.dt}); LQR needs a "
            "discrete one: use control.c2d(system, dt) or system.to_discrete(dt)"
        )
    return system.A, system.B


def dynamics(A: Any, B: Any) -> tuple[np.ndarray, np.ndarray]:
    A, B = square_matrix("A", A), real_array("B", B)
    inputs = max(B.shape[1], 1) if B.ndim == 2 else 1
    if B.ndim == 2 and len(B) != len(A):
        raise ValueError(f"B has shape {B.shape}; it must have {len(A)} rows, one for each state")
    return A, shaped("B", B, (len(A), inputs), "one row for each state")


def spectral_radius(matrix: np.ndarray) -> float:
    return float(np.abs(np.linalg.eigvals(matrix)).max())


def solve_riccati(
    A: np.ndarray, B: np.ndarray, Q: np.ndarray, R: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the optimal gain and its cost matrix, or raise with the reason that there is none."""
    try:
        P = scipy.linalg.solve_discrete_are(A, B, Q, R)
        gain = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
        if spectral_radius(A - B @ gain) < 1 - 1e-12:
            return gain, P
    except (np.linalg.LinAlgError, ValueError):
        pass
    for mode in np.linalg.eigvals(A):
        reach = np.linalg.svd(np.hstack([A - mode * np.eye(len(A)), B]), compute_uv=False)
        if abs(mode) > 1 - 1e-8 and reach[-1] <= 1e-8 * reach[0]:
            raise ValueError(
                f"(A, B) is not stabilisable: no input reaches the mode of A with eigenvalue "
                f"{mode:.4g}; add a column to B that does, or remove that mode"
            )
    raise ValueError(
        "no stabilising gain is optimal: Q puts no cost on a mode of A on the unit circle, or the "
        "system is too badly scaled to solve; make Q positive definite, or rescale the states"
    )


def stabilising_gain(gain: Any, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """Check the initial gain, which is zero unless given."""
    shape = B.T.shape
    K = np.zeros(shape) if gain is None else shaped("initial_gain", gain, shape, "inputs by states")
    radius = spectral_radius(A - B @ K)
    if radius > 1 - 1e-12:
        raise ValueError(
            f"initial_gain{' (zero by default)' * (gain is None)} does not stabilise the system: "
            f"A - B @ initial_gain has spectral radius {radius:.4g}; pass a gain K, for u = -Kx, "
            "that brings it below 1 (scipy.signal.place_poles finds one)"
        )
    return K
