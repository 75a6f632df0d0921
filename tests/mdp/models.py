"""Small MDPs, and the means of an oracle along a simulated chain."""

import jax
import numpy as np

import tts_jax as tts
from tts_jax.problems.sparse import dense_like

TWO_STATE_MOVES = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.7, 0.3], [0.05, 0.95]]])
TWO_STATE_REWARDS = np.array([[0.5, 0], [-0.2, 1]])
TWO_STATE_LOGITS = np.array([[0.3, -0.2], [0.1, 0.5]])


def two_state():
    return tts.FiniteMDP(TWO_STATE_MOVES, TWO_STATE_REWARDS, "state-action")


def awkward():
    """Episodic, with random rewards, an unavailable action and a state that is never reached."""
    return tts.FiniteMDP.from_outcomes(
        [
            {
                0: [(0.5, 1, 1, False), (0.3, 1, -2, False), (0.2, 0, 3, True)],
                2: [(1, 2, 0, False)],
            },
            [[(1, 0, 0.5, False)], [(0.6, 2, 0, False), (0.4, 3, 2, True)], [(1, 1, -1, False)]],
            [[(1, 0, 1, False)], [(0.9, 1, 0, False), (0.1, 2, 5, True)], [(1, 2, 0.2, False)]],
            [[(1, 3, 7, False)]],
        ],
        initial=[0.7, 0, 0.3, 0],
    )


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def z_scores(problem, theta, omega, expected, chains=200, steps=500):
    """Return how far the sampled means of (H, G) are from `expected`, in standard errors."""

    def step(x, key):
        oracles = problem.gradient(theta, omega, x), problem.residual(theta, omega, x)
        return problem.sample(key, x, theta), dense_like((theta, omega), oracles)

    def chain(key):
        first, *rest = jax.random.split(key, 2)
        values = jax.lax.scan(step, problem.init(first)[2], jax.random.split(*rest, steps + 100))[1]
        return jax.numpy.hstack([x[100:].mean(0).ravel() for x in jax.tree.leaves(values)])

    theta, omega = jax.tree.map(jax.numpy.asarray, (theta, omega))
    means = np.asarray(jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), chains)))
    return np.abs(means.mean(0) - flat(expected)) / (means.std(0) / np.sqrt(chains) + 1e-12)


def mean_fields(problem, theta, omega):
    return problem.mean_gradient(theta, omega), problem.mean_residual(theta, omega)
