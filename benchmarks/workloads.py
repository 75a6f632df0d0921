"""The peers' workloads as tts_jax algorithms, and a stopwatch."""

import time
from collections.abc import Callable

import numpy as np

import tts_jax as tts


def lsa(features: int = 2, step_size: float = 0.005) -> tts.LSA:
    matrix = np.eye(features) + 0.1 * np.random.default_rng(0).normal(size=(features, features))
    return tts.LSA(tts.GaussianLinear(matrix, matrix.sum(1), matrix_noise=2), step_size)


def lqr(states: int = 3, actions: int = 2, critic: str = "plain") -> tts.TwoTimeScaleSGD:
    rng = np.random.default_rng(0)
    A = 0.5 * np.eye(states) + 0.01 * rng.normal(size=(states, states))
    B = 0.2 * rng.normal(size=(states, actions))
    problem = tts.LQR(A, B, Q=1, R=1, noise_cov=0.25, exploration=0.5, critic=critic)
    return tts.TwoTimeScaleSGD(problem, tts.PowerLaw(0.01, 1, 100), tts.PowerLaw(0.001, 2 / 3, 100))


def _dense_mdp(states: int, actions: int) -> tts.FiniteMDP:
    rng = np.random.default_rng(0)
    moves = rng.dirichlet(np.full(states, 0.3), (states, actions))
    return tts.FiniteMDP(moves, rng.uniform(-1, 1, (states, actions)), "state-action")


def actor_critic(states: int = 32, actions: int = 4) -> tts.TwoTimeScaleSGD:
    problem = tts.RegularizedMDP(_dense_mdp(states, actions), discount=0.9, temperature=0.1)
    return tts.TwoTimeScaleSGD(problem, tts.PowerLaw(0.1, 1, 100), tts.PowerLaw(1, 2 / 3, 100))


def tdc(states: int = 32, features: int = 8) -> tts.TwoTimeScaleSGD:
    rows = np.random.default_rng(1).normal(size=(states, features)) / np.sqrt(features)
    problem = tts.PolicyEvaluation(_dense_mdp(states, 1), rows, discount=0.9)
    return tts.TwoTimeScaleSGD(problem, tts.PowerLaw(1, 1, 100), tts.PowerLaw(1, 2 / 3, 100))


def least_squares(states: int = 500, features: int = 10_000) -> tts.LSA:
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(states, features)) / np.sqrt(features)
    return tts.LSA(tts.LeastSquares(rows, rng.uniform(-1, 1, states)), 0.1)


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """Return the shortest of some timings."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
