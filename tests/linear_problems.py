"""Small linear problems with known answers, and references in plain NumPy."""

import jax
import numpy as np

import tts_jax as tts
from tts_jax.problems.finite_linear import FiniteLinear

AS = np.array([[[2, 1], [0, 1]], [[0, -1], [1, 2]], [[1, 2], [-1, 0]]], float)
BS = np.array([[1, 0], [0, 2], [-1, 1]], float)
TRANSITIONS = np.array([[0.8, 0.15, 0.05], [0.2, 0.6, 0.2], [0.2, 0.15, 0.65]])
LAW = np.array([11, 6, 5]) / 22


def three_states(markov):
    return FiniteLinear(AS, BS, transitions=TRANSITIONS) if markov else FiniteLinear(AS, BS, LAW)


def sticky(low=0.2, high=1.8, stay=0.9):
    """A scalar chain that dwells on each of two values. θ* is 1 if they average 1."""
    return FiniteLinear([low, high], [1, 1], transitions=[[stay, 1 - stay], [1 - stay, stay]])


def samples_of(problem, seed, steps):
    """Return the samples that `tts.run` draws for a seed."""
    with jax.enable_x64(True):
        init_key, loop_key = jax.random.split(jax.random.key(seed))

        def step(x, k):
            x = problem.next_sample(jax.random.fold_in(jax.random.fold_in(loop_key, 0), k), x)
            return x, x

        start = problem.init_sample(init_key)
        return jax.tree.map(np.array, jax.lax.scan(step, start, np.arange(steps))[1])


def iterates(As, bs, step_size, theta):
    """Return θ_0, θ_1, … for a sequence of samples."""
    path = [np.asarray(theta, float)]
    for A, b in zip(As, bs, strict=True):
        path.append(path[-1] + step_size * (b - A @ path[-1]))
    return np.array(path)


def standard_scores(result: tts.Result, metric, exact):
    runs = result.data[metric]
    error = runs.std("seed", ddof=1) / np.sqrt(runs.sizes["seed"])
    return np.abs((runs.mean("seed") - exact) / error).values
