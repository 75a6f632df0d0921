"""`tts.run` agrees with `exact_mse`, within sampling error, on seeded random problems."""

import numpy as np
import pytest

import tts_jax as tts
from tests.theory.cases import random_finite
from tts_jax import theory

STEPS, SEEDS = [0, 1, 3, 10, 30, 100, 300], 8192


def gaussian(seed):
    rng = np.random.default_rng(seed)
    return tts.GaussianLinear(np.eye(3) + rng.normal(size=(3, 3)) / 4, rng.normal(size=3), 0.5, 1)


def redundant_regression(seed):
    rng = np.random.default_rng(seed)
    return tts.LeastSquares(rng.normal(size=(12, 2)) @ rng.normal(size=(2, 3)), rng.normal(size=12))


def off_policy_trajectory(seed):
    features = np.random.default_rng(seed).normal(size=(6, 3))
    mdp = tts.catalog.garnet(6, 2, seed=seed)
    return tts.PolicyEvaluation(mdp, features, 0.7, [0.6, 0.4], [0.5, 0.5], ratio=0.5)


def episodes(seed):
    return tts.catalog.random_walk(np.random.default_rng(seed).normal(size=(5, 3)), method="td")


def log(seed):
    rng = np.random.default_rng(seed)
    columns = *rng.normal(size=(2, 30, 3)), rng.normal(size=30), rng.uniform(0, 2, 30)
    return tts.PolicyEvaluation.from_transitions(*columns, discount=0.5, method="gtd2")


@pytest.mark.parametrize(
    ("method", "draw", "burn_in"),
    [
        (tts.LSA, random_finite, 0),
        (tts.RichardsonRomberg, lambda seed: random_finite(seed, markov=True), 10),
        (tts.LSA, gaussian, 20),
        (tts.LSA, redundant_regression, 0),
        (tts.LSA, off_policy_trajectory, 0),
        (tts.LSA, episodes, 5),
        (tts.LSA, log, 0),
    ],
)
def test_simulation_follows_the_exact_curves(method, draw, burn_in):
    for seed in range(3):
        problem = draw(seed)
        # Nearer the threshold the fourth moment is infinite, and standard errors mean nothing.
        step_size = theory.max_step_size(method(problem, 1)) / 4
        algorithm = method(problem, step_size, initial=[1, -1, 2], burn_in=burn_in)
        seeds = range(seed * SEEDS, (seed + 1) * SEEDS)
        runs = tts.run(algorithm, steps=STEPS[-1], seeds=seeds, record=STEPS).data
        exact = theory.exact_mse(algorithm, STEPS)
        for name in set(runs) - {"diverged"}:
            mean, error = runs[name].mean("seed"), runs[name].std("seed") / np.sqrt(SEEDS)
            assert (abs(mean - exact[name]) <= 4.5 * error + 1e-12 * mean).all(), name
            assert (error < 0.05 * mean).all()
