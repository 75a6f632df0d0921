"""Random problems for `tuning.py`. They reuse a few shapes, so that little is compiled."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

import tts_jax as tts


def draw(seed: int) -> Iterator[tuple[str, Any]]:
    """Yield 64 named problems."""
    for family, (build, count) in enumerate(FAMILIES):
        for i in range(count):
            yield build(np.random.default_rng([seed, family, i]), i)


def _scale(rng: np.random.Generator, low: float, high: float, size: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def _lqr(rng: np.random.Generator, i: int) -> tuple[str, Any]:
    states, inputs = [(2, 1), (3, 2), (4, 2), (3, 2), (8, 4)][i % 5]
    kind = ["stable", "unstable", "badly scaled", "other units"][i % 4]
    radius = rng.uniform(1, 1.3) if kind == "unstable" else rng.uniform(0.5, 0.95)
    base = tts.catalog.random_lqr(states, inputs, radius=radius, seed=_seed(rng))
    spread = 100 if kind == "badly scaled" else 2
    Q, R = np.diag(_scale(rng, 1 / spread, spread, states)), np.diag(_scale(rng, 0.5, 2, inputs))
    noise, exploration = np.diag(_scale(rng, 0.5, 2, states)), _scale(rng, 0.5, 1.5)
    # New units for each state, for the inputs and for the cost.
    T, u, c = np.split(_scale(rng, 0.1, 10, states + 2), [states, states + 1])
    if kind != "other units":
        T, u, c = np.ones(states), np.ones(1), np.ones(1)
    problem = tts.LQR(
        T[:, None] * base.A / T,
        T[:, None] * base.B / u,
        c**2 * Q / np.outer(T, T),
        c**2 * R / u**2,
        noise * np.outer(T, T),
        exploration * u.item(),
        u * base.initial_gain / T,
    )
    return f"LQR {states}x{inputs}, {kind}", problem


def _garnet(rng: np.random.Generator, i: int) -> tts.FiniteMDP:
    return tts.catalog.garnet(*[(10, 4), (20, 3)][i % 2], seed=_seed(rng))


def _actor_critic(rng: np.random.Generator, i: int) -> tuple[str, Any]:
    mdp = _garnet(rng, i)
    if i % 3 == 2:
        return "MDP Garnet, average reward", tts.AverageRewardMDP(mdp)
    problem = tts.RegularizedMDP(mdp, rng.uniform(0.5, 0.95), _scale(rng, 0.1, 2))
    return "MDP Garnet, regularised", problem


def _gymnasium(rng: np.random.Generator, i: int) -> tuple[str, Any]:
    name, reward = [("FrozenLake-v1", 0.03), ("CliffWalking-v1", 1)][i % 2]
    options = {"success_rate": rng.uniform(0.4, 0.9)} if name == "FrozenLake-v1" else {}
    mdp = tts.FiniteMDP.from_gymnasium(gymnasium.make(name, **options))
    if i == 4:
        return f"MDP {name}, average reward", tts.AverageRewardMDP(mdp)
    problem = tts.RegularizedMDP(mdp, rng.uniform(0.8, 0.95), reward * _scale(rng, 0.3, 3))
    return f"MDP {name}, regularised", problem


def _evaluation(rng: np.random.Generator, method: str, scale: float) -> tts.PolicyEvaluation:
    features, target = scale * rng.normal(size=(10, 4)), rng.dirichlet(np.full(4, 3), 10)
    behavior = target if method == "td" else np.full(4, 0.25)
    discount = rng.uniform(0.5, 0.95)
    return tts.PolicyEvaluation(_garnet(rng, 0), features, discount, target, behavior, method)


def _gradient_td(rng: np.random.Generator, i: int) -> tuple[str, Any]:
    method, scale = ["gtd", "gtd2", "tdc"][i % 3], 10.0 ** (i % 5 - 2)
    return f"GTD {method}, features x{scale:g}", _evaluation(rng, method, scale)


def _linear(rng: np.random.Generator, i: int) -> tuple[str, Any]:
    size, scale = 4, _scale(rng, 0.01, 100)
    A = scale * (np.diag(_scale(rng, 0.3, 3, size)) + 0.1 * rng.normal(size=(size, size)))
    b = A @ rng.normal(size=size)
    if i % 4 == 0:
        return "linear Gaussian", tts.GaussianLinear(A, b, *scale * _scale(rng, 0.1, 3, 2))
    if i % 4 == 1:
        X = scale * rng.normal(size=(200, size)) * _scale(rng, 0.2, 5, size)
        y = X @ rng.normal(size=size) + scale * rng.normal(size=200)
        return "linear least squares", tts.LeastSquares(X, y)
    if i % 4 == 2:
        As, bs = (x + 0.3 * scale * rng.normal(size=(5, *x.shape)) for x in (A, b))
        stay = rng.uniform(0.3, 0.9)
        moves = stay * np.eye(5) + (1 - stay) / 5
        return "linear Markov", tts.FiniteLinear(As - As.mean(0) + A, bs, transitions=moves)
    return "linear TD(0)", _evaluation(rng, "td", scale)


FAMILIES = [(_lqr, 20), (_actor_critic, 12), (_gymnasium, 5), (_gradient_td, 15), (_linear, 12)]
