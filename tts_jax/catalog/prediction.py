"""The classic tests of TD methods. Other options go to `PolicyEvaluation`."""

from typing import Any

import numpy as np

from tts_jax._arguments import fraction, one_of
from tts_jax.problems.mdp.model import FiniteMDP
from tts_jax.problems.policy_evaluation import PolicyEvaluation

_DEPENDENT = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 0, 1]])
WALK_FEATURES = {
    "tabular": np.eye(5),
    "inverted": (1 - np.eye(5)) / 2,
    "dependent": _DEPENDENT / np.linalg.norm(_DEPENDENT, axis=1, keepdims=True),
}


def random_walk(
    features: Any = "tabular", right: float = 0.5, *, left_reward: float = -1, **options: Any
) -> PolicyEvaluation:
    """Return the five-state random walk, which starts in the middle.

    Leaving on the right pays 1, and on the left `left_reward`. The behaviour goes either way
    equally often, and the target goes right, by action 1, with probability `right`. `features`
    is "tabular", "inverted", "dependent" or a matrix.

    >>> (3 * random_walk().optimum).round(9) + 0
    array([-2., -1.,  0.,  1.,  2.])
    """
    if isinstance(features, str):
        features = WALK_FEATURES[one_of("features", features, WALK_FEATURES)]
    left = [(1, 0, left_reward, True), *((1, s, 0, False) for s in range(4))]
    onward = [*((1, s, 0, False) for s in range(1, 5)), (1, 4, 1, True)]
    mdp = FiniteMDP.from_outcomes([[[a], [b]] for a, b in zip(left, onward, strict=True)], 2)
    chance = fraction("right", right, allow_one=True)
    usual: Any = {"discount": 1, "target": [1 - chance, chance], "behavior": [0.5, 0.5]}
    return PolicyEvaluation(mdp, features, **usual | options)


def boyan(**options: Any) -> PolicyEvaluation:
    """Return Boyan's chain: from state 12 down to 0, by one or two, with four hat features.

    >>> boyan().optimum.round(9) + 0
    array([-24., -16.,  -8.,   0.])
    """
    moves = (np.eye(13, k=-1) + np.eye(13, k=-2)) / 2
    moves[1, 0] = 1
    mdp = FiniteMDP(moves, [0, -2, *[-3] * 11], initial=12, terminal=0)
    features = np.maximum(0, 1 - np.abs(np.arange(13)[:, None] - [12, 8, 4, 0]) / 4)
    return PolicyEvaluation(mdp, features, options.pop("discount", 1), **options)


def baird(**options: Any) -> PolicyEvaluation:
    """Return Baird's counter-example, on which off-policy TD(0) diverges at any step size.

    Action 0 leads to one of the first six states, and action 1, which the target always takes, to
    the seventh. The eight features have rank 7, and every reward is 0.

    >>> problem = baird()
    >>> print(f"{problem.metrics(problem.initial)['mspbe']:.4f}")
    67.5915
    """
    moves = np.broadcast_to([[*[1 / 6] * 6, 0], [*[0] * 6, 1]], (7, 2, 7))
    features = np.hstack([np.diag([*[2] * 6, 1]), np.c_[[*[1] * 6, 2]]])
    usual: Any = {"discount": 0.99, "target": [0, 1], "behavior": [6 / 7, 1 / 7]}
    start = {"initial": [1, 1, 1, 1, 1, 1, 10, 1]}
    return PolicyEvaluation(FiniteMDP(moves, 0), features, **usual | start | options)
