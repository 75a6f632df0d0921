"""Linear-quadratic regulators. Other options go to `LQR`."""

from typing import Any

import numpy as np

from tts_jax._arguments import magnitude, whole_number
from tts_jax.problems import linear_system
from tts_jax.problems.lqr import LQR


def paper_lqr(**options: Any) -> LQR:
    """Return the system of Zeng, Doan and Romberg's equation (83).

    >>> round(paper_lqr().optimal_value, 10)
    6.9578202411
    """
    A = [[0.5, 0.01, 0], [0.01, 0.5, 0.01], [0, 0.01, 0.5]]
    B = [[1, 0.1], [0, 0.1], [0, 0.1]]
    return LQR(A, B, np.eye(3), np.eye(2), **options)


def random_lqr(
    states: int = 4, inputs: int = 2, *, radius: float = 0.8, seed: int = 0, **options: Any
) -> LQR:
    """Return a system with normal A and B, where A is scaled to this spectral radius.

    Q and R are I by default. If A is unstable, the initial gain is the optimum for costs that
    weigh the input ten times as much.

    >>> random_lqr(8, 4, radius=1.2).optimum.shape
    (4, 8)
    """
    states, inputs = (
        whole_number("states", states, 1, 4096),
        whole_number("inputs", inputs, 1, 4096),
    )
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    A, B = rng.normal(size=(states, states)), rng.normal(size=(states, inputs)) / np.sqrt(states)
    A *= magnitude("radius", radius) / linear_system.spectral_radius(A)
    if radius >= 1 and options.get("initial_gain") is None:
        cautious, _ = linear_system.solve_riccati(A, B, np.eye(states), 10 * np.eye(inputs))
        options["initial_gain"] = cautious
    return LQR(A, B, options.pop("Q", 1), options.pop("R", 1), **options)
