"""Problems from the literature."""

from typing import Any

import numpy as np

from tts_jax.problems.lqr import LQR

__all__ = ["paper_lqr"]


def paper_lqr(**options: Any) -> LQR:
    """Return the system of Zeng, Doan and Romberg's equation (83). `options` go to `LQR`.

    >>> round(paper_lqr().optimal_value, 10)
    6.9578202411
    """
    A = [[0.5, 0.01, 0], [0.01, 0.5, 0.01], [0, 0.01, 0.5]]
    B = [[1, 0.1], [0, 0.1], [0, 0.1]]
    return LQR(A, B, np.eye(3), np.eye(2), **options)
