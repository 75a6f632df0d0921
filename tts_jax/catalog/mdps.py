"""Finite MDPs."""

import numpy as np
import scipy.sparse

from tts_jax._arguments import fraction, whole_number
from tts_jax.problems.mdp.model import FiniteMDP

MAX_OUTCOMES = 10**8


def garnet(states: int = 10, actions: int = 4, branching: int = 3, seed: int = 0) -> FiniteMDP:
    """Return a Garnet MDP, with rewards uniform in [0, 1].

    Each state and action leads to `branching` distinct random states, with probabilities that
    are uniform on the simplex.

    >>> garnet(1000, 4)
    FiniteMDP(1,000 states, 4 actions, 12,000 outcomes)
    """
    states, actions = whole_number("states", states, 1), whole_number("actions", actions, 1)
    branching, pairs = whole_number("branching", branching, 1, states), states * actions
    whole_number("states × actions × branching", pairs * branching, 1, MAX_OUTCOMES)
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    if 4 * branching > states:
        targets = rng.random((pairs, states)).argsort(axis=1)[:, :branching]
    else:
        targets = np.zeros((pairs, branching), int)
        repeats = np.ones(targets.shape, bool)
        while repeats.any():
            targets[repeats] = rng.integers(states, size=repeats.sum())
            targets.sort(axis=1)
            repeats = np.diff(targets, prepend=-1) == 0
    chances, starts = rng.dirichlet(np.ones(branching), pairs), np.arange(pairs + 1) * branching
    moves = scipy.sparse.csr_array((chances.ravel(), targets.ravel(), starts), (pairs, states))
    return FiniteMDP(moves, rng.random((states, actions)), "state-action")


def forest(states: int = 3, fire: float = 0.1) -> FiniteMDP:
    """Return the forest of the MDP Toolbox, which starts at age 0. Action 0 waits and 1 cuts.

    The oldest forest pays 4 if it is kept and 2 if it is cut. Cutting any other but the
    youngest pays 1. A cut or a fire leads to age 0.

    >>> forest().optimal_values(0.9).round(9)
    array([26.244, 29.484, 33.484])
    """
    states, risk = whole_number("states", states, 2), float(fraction("fire", fire, allow_one=True))
    ages, ones = np.arange(states), np.ones(states)
    grow, cut = (
        scipy.sparse.csr_array((ones, (ages, following)), (states, states))
        for following in (np.minimum(ages + 1, states - 1), 0 * ages)
    )
    rewards = np.stack([0 * ones, ages > 0], axis=1)
    rewards[-1] = 4, 2
    return FiniteMDP([(1 - risk) * grow + risk * cut, cut], rewards, "action-state", initial=0)
