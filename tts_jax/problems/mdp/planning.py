"""Optimal values by policy iteration, on the host."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from scipy.special import logsumexp, xlogy

from tts_jax.problems import markov

MAX_ITERATIONS = 2000
# A greedy policy may split the chain, and then has no average-reward evaluation. This leak gives
# it one, which points to its best class. It moves a gain by that share of the values' spread.
LEAK = 1e-13
# Relative values grow with the steps between states, and regrets are their differences. Up to
# this many steps, those keep six digits.
LONGEST_WAIT = 1e10


class Means(NamedTuple):
    """An MDP's expectations. Arrays are over (state, action), but for the first and last."""

    moves: Any  # CSR, over (state × actions + action, next state), without the moves that end
    reward: np.ndarray
    ending: np.ndarray
    available: np.ndarray
    initial: np.ndarray

    def uniform_policy(self) -> np.ndarray:
        return self.available / self.available.sum(axis=1, keepdims=True)

    def chain(self, policy: np.ndarray) -> Any:
        """Return the moves between states under a policy, again without those that end."""
        starts = np.arange(0, policy.size + 1, policy.shape[1])
        mixing = scipy.sparse.csr_array((policy.ravel(), np.arange(policy.size), starts))
        return mixing @ self.moves

    def resetting_chain(self, policy: np.ndarray) -> tuple[Any, np.ndarray]:
        """Return the chain with one more state, last, between episodes, and a start in that state.

        It stands for a matrix with an entry from every ending state to every initial one.
        """
        ending = (policy * self.ending).sum(axis=1, keepdims=True)
        blocks = [[self.chain(policy), ending], [self.initial[None], None]]
        return scipy.sparse.block_array(blocks, format="csr"), np.append(0 * self.initial, 1)

    def within(self, states: np.ndarray) -> Self:
        """Keep some states, which must be closed under the policies that will be used."""
        actions = self.reward.shape[1]
        moves = self.moves[(states[:, None] * actions + np.arange(actions)).ravel()][:, states]
        reward, ending, available, initial = (x[states] for x in self[1:])
        if not ending.any():  # no episode begins here, and any weights can fix h's constant
            initial = np.full(len(states), 1 / len(states))
        return type(self)(moves, reward, ending, available, initial)


def discounted(
    model: Means, discount: float, temperature: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return V* and Q*, with the entropy of each action rewarded at this temperature."""

    def evaluate(chain: Any, reward: np.ndarray) -> np.ndarray:
        return markov.solver(scipy.sparse.eye_array(len(reward)) - discount * chain)(reward)

    return _iterate(model, evaluate, discount, temperature)[:2]


def average_reward(model: Means) -> tuple[float, np.ndarray]:
    """Return the optimal gain and each action's regret, for a model that is one closed class.

    Relative values h are 0 on average over the initial states, so an ending needs no term.
    """

    def evaluate(chain: Any, reward: np.ndarray) -> np.ndarray:
        system = markov.bordered((1 - LEAK) * chain, model.initial)
        return markov.solver(system)(np.append(reward, 0))[:-1]

    h, Q, policy = _iterate(model, evaluate, 1 - LEAK, 0.0)
    if len(markov.closed_classes(model.resetting_chain(policy)[0])) == 1:
        system = markov.bordered(model.chain(policy), model.initial)
        h = markov.solver(system)(np.append((policy * model.reward).sum(axis=1), 0))[:-1]
        Q = _action_values(model, h, 1.0)
    scale = np.abs(model.reward[model.available]).max()
    if not np.abs(h).max() <= LONGEST_WAIT * scale:
        raise ValueError(
            f"mdp nearly splits: under its best policy, some states take over {LONGEST_WAIT:.0e} "
            "steps to reach others, so rounding would decide the optimal average reward and no "
            "run would settle; make the rare moves likelier, or use RegularizedMDP"
        )
    best = Q.max(axis=1)
    return float(np.median(best - h)), np.where(model.available, best[:, None] - Q, 0)


def _action_values(model: Means, values: np.ndarray, discount: float) -> np.ndarray:
    ahead = (model.moves @ values).reshape(model.reward.shape)
    return np.where(model.available, model.reward + discount * ahead, -np.inf)


def _iterate(
    model: Means, evaluate: Callable[..., np.ndarray], discount: float, temperature: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the optimal values of the states and of the actions, and an optimal policy."""
    policy, previous = model.uniform_policy(), np.inf
    for _ in range(MAX_ITERATIONS):
        bonus = -temperature * xlogy(policy, policy).sum(axis=1)
        values = evaluate(model.chain(policy), (policy * model.reward).sum(axis=1) + bonus)
        Q = _action_values(model, values, discount)
        if temperature:
            best = temperature * logsumexp(Q / temperature, axis=1)
            greedy = np.exp((Q - best[:, None]) / temperature)
        else:
            best = Q.max(axis=1)
            greedy = 1.0 * (best[:, None] == Q)
        gain = best - (policy * np.where(model.available, Q, 0)).sum(axis=1) - bonus
        rounding = 1e-15 * (np.abs(values).max() + np.abs(best).max())
        # The second test ends a cycle among actions that tie but for the solver's error.
        if gain.max() <= rounding or previous / 2 <= gain.max() <= 1e3 * rounding:
            return values, Q, policy
        greedy /= greedy.sum(axis=1, keepdims=True)
        policy, previous = np.where(gain[:, None] > rounding, greedy, policy), gain.max()
    raise ArithmeticError(f"policy iteration did not settle in {MAX_ITERATIONS} rounds")
