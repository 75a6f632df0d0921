"""The form that every description of an MDP is read into."""

from typing import NamedTuple

import numpy as np


class Outcomes(NamedTuple):
    """Everything that can follow each state and action, in any order.

    The shape of `available` gives the numbers of states and actions.
    """

    state: np.ndarray
    action: np.ndarray
    probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    available: np.ndarray
    row_name: str  # how the user would write the row of a {state} and an {action}, or of a {pair}
