"""Time the exact theory in CPU seconds. Set OPENBLAS_NUM_THREADS=1 to measure one core."""

import math
import time

import numpy as np

import tts_jax as tts
from tts_jax import theory

STEPS = np.geomspace(1, 1e9, 60).round()


def finite(size: int, count: int = 20, markov: bool = False) -> tts.FiniteLinear:
    rng = np.random.default_rng(size)
    As = np.eye(size) + rng.normal(size=(count, size, size)) / np.sqrt(size)
    transitions = rng.dirichlet(np.ones(count), count) if markov else None
    return tts.FiniteLinear(As, rng.normal(size=(count, size)), transitions=transitions)


def gaussian(size: int, symmetric: bool) -> tts.GaussianLinear:
    twist = np.random.default_rng(size).normal(size=(size, size)) / np.sqrt(16 * size)
    A = np.eye(size) + twist + symmetric * twist.T
    return tts.GaussianLinear(A, np.ones(size), 1 / np.sqrt(size), 1)


def regression(size: int, count: int) -> tts.LeastSquares:
    data = np.random.default_rng(size).normal(size=(count, size + 1))
    return tts.LeastSquares(data[:, 1:], data[:, 0])


def td(size: int, states: int, method: str = "td", sampling: str = "iid") -> tts.PolicyEvaluation:
    features = np.random.default_rng(size).normal(size=(states, size)) / np.sqrt(size)
    mdp = tts.catalog.garnet(states, 4)
    return tts.PolicyEvaluation(mdp, features, 0.9, method=method, sampling=sampling)


# Title, problem, and the most seconds allowed for max_step_size and for exact_mse.
ROWS = [
    ("FiniteLinear, d = 10", lambda: finite(10), math.inf, 1),
    ("FiniteLinear, d = 37", lambda: finite(37)),
    ("FiniteLinear, d = 150", lambda: finite(150)),
    ("FiniteLinear, d = 10, 20 Markov states", lambda: finite(10, markov=True)),
    ("GaussianLinear, d = 120", lambda: gaussian(120, False)),
    ("GaussianLinear, d = 600, symmetric", lambda: gaussian(600, True)),
    ("LeastSquares, d = 30, 50,000 rows", lambda: regression(30, 50_000)),
    ("TD(0), 10 features, 50 states", lambda: td(10, 50), math.inf, 1),
    ("TD(0), 100 features, 500 states", lambda: td(100, 500), 10, math.inf),
    ("TD(0), 300 features, 1,000 states", lambda: td(300, 1000)),
    ("TDC, 20 features, 200 states", lambda: td(20, 200, "tdc")),
    ("TD(0), 8 features, 32 states, Markov", lambda: td(8, 32, sampling="markov")),
    ("TDC, 8 features, 32 states, Markov", lambda: td(8, 32, "tdc", "markov")),
    ("TD(0), 20 features, 100 states, Markov", lambda: td(20, 100, sampling="markov")),
]


def timed(function, *arguments):
    """Return the answer, or None if it is refused, the seconds taken, and a cell of the table."""
    start = time.process_time()
    try:
        answer = function(*arguments)
    except theory.TheoryError:
        answer = None
    taken = time.process_time() - start
    return answer, taken, f"{'refused in ' * (answer is None)}{taken:.2f}"


if __name__ == "__main__":
    print("CPU seconds; exact_mse is for 60 steps up to 1e9, at half the largest step size\n")
    print("| Problem | max_step_size | exact_mse |\n|---|---|---|")
    missed = []
    for title, build, *targets in ROWS:
        problem = build()
        threshold = timed(theory.max_step_size, problem)
        curve = timed(theory.exact_mse, tts.LSA(problem, (threshold[0] or 0.01) / 2), STEPS)
        print(f"| {title} | {threshold[2]} | {curve[2]} |", flush=True)
        for (answer, taken, _), target in zip((threshold, curve), targets, strict=False):
            if target < math.inf and (answer is None or taken > target):
                missed.append(f"{title}: over {target} s")
    print("\nTargets missed:", "; ".join(missed) or "none", "\n")
