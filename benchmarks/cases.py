"""Every problem and algorithm, at sizes that a seed draws, so that nothing is tuned to them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax

import tts_jax as tts


class Case(NamedTuple):
    """`problem` draws one, and names its size. `algorithm` takes it, and a factor for its steps."""

    problem: Callable[[np.random.Generator], tuple[str, Callable[[], Any]]]
    algorithm: Callable[[Any, float], tts.Algorithm]
    seeds: int
    steps: int


def lqr(rng, states=(2, 8), **options):
    n = int(rng.integers(*states, endpoint=True))
    m = int(rng.integers(1, max(n // 2, 1), endpoint=True))
    A, B = 0.5 * np.eye(n) + 0.01 * rng.normal(size=(n, n)), 0.2 * rng.normal(size=(n, m))
    return f"{n}x{m}", lambda: tts.LQR(A, B, Q=1, R=1, **options)


def on_a_garnet(problem, rng, states=(4, 16), **options):
    n, m = rng.integers(*states, endpoint=True), rng.integers(2, 6)
    return f"{n}x{m}", lambda: problem(tts.catalog.garnet(n, m, min(n, 4)), **options)


regularized = functools.partial(on_a_garnet, tts.RegularizedMDP, discount=0.9, temperature=0.1)
average_reward = functools.partial(on_a_garnet, tts.AverageRewardMDP)


def evaluation(rng, features=(2, 16), tabular=False, **options):
    d = rng.integers(*features, endpoint=True)
    n = d if tabular else d + rng.integers(d) + 2
    rows = None if tabular else rng.normal(size=(n, d)) / np.sqrt(d)
    return f"d = {d}", lambda: tts.PolicyEvaluation(tts.catalog.garnet(n), rows, 0.9, **options)


def gaussian(rng):
    d = rng.integers(1, 9)
    A = np.eye(d) + 0.1 * rng.normal(size=(d, d))
    return f"d = {d}", lambda: tts.GaussianLinear(A, A.sum(1), matrix_noise=1, vector_noise=1)


def finite(rng):
    d, n = rng.integers(1, 9), rng.integers(2, 30)
    As, bs = np.eye(d) + 0.3 * rng.normal(size=(n, d, d)), rng.normal(size=(n, d))
    chain = rng.dirichlet(np.ones(n), n)
    return f"d = {d}, {n} states", lambda: tts.FiniteLinear(As, bs, transitions=chain)


def least_squares(rng, rows=(100, 5000), columns=(2, 16)):
    n, d = rng.integers(*rows), rng.integers(*columns, endpoint=True)
    X, y = rng.normal(size=(n, d)) / np.sqrt(d), rng.normal(size=n)
    return f"{n}x{d}", lambda: tts.LeastSquares(X, y)


def two_scales(alpha, beta, method=tts.TwoTimeScaleSGD, **options):
    fast = tts.PowerLaw(beta, 2 / 3, 1000)
    return lambda problem, x: method(problem, tts.PowerLaw(alpha * x, 1, 1000), fast, **options)


def linear(method=tts.LSA, step_size=0.02, **options):
    return lambda problem, x: method(problem, step_size * x, **options)


def decaying(problem, x):
    return tts.LSA(problem, tts.PowerLaw(x, 0.6, 100), burn_in=1000)


def with_intervals(problem, x):
    return tts.BatchMeans(tts.LSA(problem, 0.02 * x))


td = functools.partial(evaluation, method="td")
# The metrics of these have a target.
PROBLEMS = {
    title: Case(problem, algorithm, 1024, 10**5)
    for title, problem, algorithm in [
        ("LQR", lqr, two_scales(0.1, 0.1)),
        ("Regularised MDP", regularized, two_scales(1, 3)),
        ("Average-reward MDP", average_reward, two_scales(1, 3)),
        ("TDC", evaluation, two_scales(10, 3)),
        ("TD(0)", td, linear()),
        ("Gaussian LSA", gaussian, linear()),
        ("Markov LSA", finite, linear()),
        ("Least squares", least_squares, linear()),
    ]
}
ALGORITHMS = {
    title: Case(problem, algorithm, 1024, 20_000)
    for title, problem, algorithm in [
        (
            "`warmup`, `clip`, `average`: MDP",
            regularized,
            two_scales(1, 3, warmup=100, clip=1, average=True),
        ),
        (
            "Adam: implicit LQR",
            functools.partial(lqr, critic="implicit"),
            two_scales(0.01, 0.01, optimizer=optax.adam(1.0)),
        ),
        (
            "`NestedLoop`: GTD2",
            functools.partial(evaluation, method="gtd2"),
            two_scales(10, 3, tts.NestedLoop),
        ),
        ("Schedule, `burn_in`: TD(λ)", functools.partial(td, trace_decay=0.5), decaying),
        ("`HalvingLSA`: least squares", least_squares, linear(tts.HalvingLSA, 4)),
        ('`test="norm"`: Markov', finite, linear(tts.HalvingLSA, 0.1, test="norm")),
        ("`RichardsonRomberg`: Markov", finite, linear(tts.RichardsonRomberg)),
        ("`BatchMeans`: TD(0)", td, with_intervals),
    ]
}
WIDE = {
    title: Case(functools.partial(problem, **sizes), algorithm, 128, 10**4)
    for title, problem, sizes, algorithm in [
        ("Wide LQR", lqr, {"states": (12, 24)}, two_scales(0.01, 0.1)),
        ("Wide MDP", regularized, {"states": (100, 500)}, two_scales(1, 3)),
        ("Wide TDC", evaluation, {"features": (64, 1024)}, two_scales(10, 3)),
        ("Tabular TD(0)", td, {"features": (1000, 5000), "tabular": True}, linear()),
        (
            "Wide least squares",
            least_squares,
            {"rows": (50, 200), "columns": (1000, 10**4)},
            linear(),
        ),
    ]
}
CASES = PROBLEMS | ALGORITHMS | WIDE


def drawn(title: str, seed: int) -> tuple[str, Callable[[], Any]]:
    """Return a case's size, and the function that builds its problem."""
    return CASES[title].problem(np.random.default_rng([seed, list(CASES).index(title)]))


# Study files call these two.


def problem(title: str, seed: int) -> Any:
    return drawn(title, seed)[1]()


def algorithm(problem: Any, title: str) -> tts.Algorithm:
    return CASES[title].algorithm(problem, 1.0)
