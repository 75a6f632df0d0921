"""Time sparse MDPs as they grow, beside the cost of a cache miss in tables of the same size."""

import time

import jax
import numba
import numpy as np
from workloads import seconds

import tts_jax as tts

SEEDS, STEPS = 32, 1_000_000


class Unmeasured(tts.RegularizedMDP):
    """Leave out the exact metrics, which solve a system as large as the MDP."""

    def metrics(self, theta, omega):
        return {"logit": theta[0, 0]}


@numba.njit
def _chase(links: np.ndarray, hops: int) -> int:
    at = 0
    for _ in range(hops):
        at = links[at]
    return at


def miss(size: int, hops: int = 3_000_000) -> float:
    """Return the nanoseconds of a load that waits for the last, at random within `size` bytes."""
    order = np.random.default_rng(0).permutation(size // 8)
    links = np.empty_like(order)
    links[order] = np.roll(order, 1)
    return seconds(lambda: _chase(links, hops), 3) / hops * 1e9


def measure(states: int) -> tuple[float, float, int]:
    """Return the seconds to build, the nanoseconds per step, and the bytes that steps reach."""
    start = time.perf_counter()
    problem = Unmeasured(tts.catalog.garnet(states, 4, 3), discount=0.9, temperature=0.1)
    built = time.perf_counter() - start
    sgd = tts.TwoTimeScaleSGD(problem, tts.PowerLaw(0.1, 1, 100), tts.PowerLaw(1, 2 / 3, 100))
    options = {"seeds": SEEDS, "record": [0], "backend": "fused", "progress": False}
    short, long = (
        seconds(lambda n=n: tts.run(sgd, steps=n, **options), 3) for n in (STEPS, 2 * STEPS)
    )
    size = sum(np.asarray(table).nbytes for table in jax.tree.leaves(problem))
    size += SEEDS * sum(x.nbytes for x in jax.tree.leaves(problem.init(jax.random.key(0))))
    return built, (long - short) / (STEPS * SEEDS) * 1e9, size


def compare() -> list[str]:
    """Print the table, and return the targets that were missed."""
    print("| States | Seconds to build | A step | Tables, MB | A miss |\n|---|---|---|---|---|")
    for states in (100, 3000, 100_000):
        built, step, size = measure(states)
        wait = miss(size)
        print(f"| {states:,} | {built:.1f} | {step:.0f} | {size / 1e6:.1f} | {wait:.0f} |")
    # A step reaches rows of theta and omega, and the tables of the outcome and of the restart.
    return ["100,000 states: a step costs over four misses"] * (step > 4 * wait)
