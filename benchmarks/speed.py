"""Time `tts.run` beside its peers on one core, then on two. Needs Linux, to pin the cores.

Usage: speed.py [SEED], where the seed draws the sizes that are marked with a star.
"""

import os
import random
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import geometric_mean
from typing import NamedTuple

NAMES = {
    "lsa": "LSA, d = {features}",
    "lqr": "LQR {states}x{actions}",
    "actor_critic": "Actor-critic {states}x{actions}",
    "tdc": "TDC, {states} states, {features} features",
    "least_squares": "Least squares, {states} rows, d = {features:,}",
}


class Row(NamedTuple):
    workload: str
    sizes: dict
    critic: str = ""  # of LQR, if not the peers' plain one
    drawn: bool = False
    seeds: int = 1024
    steps: int = 100_000

    def __str__(self) -> str:
        title = NAMES[self.workload].format(**self.sizes)
        return title + f", {self.critic}" * bool(self.critic) + " \\*" * self.drawn

    def algorithm(self):
        import workloads

        options = {"critic": self.critic} if self.critic else {}
        return getattr(workloads, self.workload)(**self.sizes, **options)


def narrow_rows(between) -> list[Row]:
    states = between(2, 8)
    return [
        Row("lsa", {"features": 2}),
        Row("lqr", {"states": 3, "actions": 2}),
        Row("actor_critic", {"states": 32, "actions": 4}),
        Row("tdc", {"states": 32, "features": 8}),
        Row("lqr", {"states": 3, "actions": 2}, "whitened"),
        Row("lsa", {"features": 8}, steps=20_000),
        Row("lqr", {"states": 8, "actions": 4}, steps=30_000),
        Row("lqr", {"states": 8, "actions": 4}, "whitened", steps=30_000),
        Row("actor_critic", {"states": 256, "actions": 8}, seeds=256),
        Row("tdc", {"states": 64, "features": 16}),
        Row("lsa", {"features": between(3, 7)}, drawn=True, steps=30_000),
        Row("lqr", {"states": states, "actions": between(1, min(states, 4))}, drawn=True),
        Row("actor_critic", {"states": between(3, 100), "actions": between(2, 8)}, drawn=True),
        Row("tdc", {"states": between(16, 100), "features": between(2, 15)}, drawn=True),
    ]


def wide_rows(between) -> list[Row]:
    drawn, few = {"drawn": True, "seeds": 64}, {"seeds": 64}
    return [
        Row("tdc", {"states": 256, "features": 64}, seeds=256),
        Row("tdc", {"states": 256, "features": 256}, **few),
        Row("tdc", {"states": 256, "features": 1024}, seeds=32),
        Row("lqr", {"states": 24, "actions": 8}, seeds=32),
        Row("lqr", {"states": 24, "actions": 8}, "whitened", seeds=32),
        Row("least_squares", {"states": 500, "features": 10_000}, seeds=16),
        Row("tdc", {"states": between(64, 300), "features": between(65, 500)}, **drawn),
        Row("lqr", {"states": between(12, 23), "actions": between(4, 8)}, **drawn),
        Row("least_squares", {"states": 500, "features": between(100, 1000)}, **drawn),
    ]


def ours(row: Row, backend: str = "fused") -> tuple[float, float]:
    """Return the warm nanoseconds per step of one run, and the first call's extra seconds."""
    import workloads

    import tts_jax as tts

    algorithm = row.algorithm()
    steps = row.steps if backend == "fused" else 10_000
    # The peers record nothing, and a short study would be mostly metrics.
    options = {"backend": backend, "record": None if backend == "fused" else [steps]}

    def study() -> None:
        result = tts.run(algorithm, steps=steps, seeds=row.seeds, progress=False, **options)
        assert not result.data["diverged"].any()

    cold, warm = workloads.seconds(study), workloads.seconds(study, repeats=2)
    return warm / (steps * row.seeds) * 1e9, cold - warm


def in_a_sweep(row: Row) -> float:
    """Return the same for 64 step sizes x 16 seeds, whose settings share their draws."""
    import numpy as np
    import workloads

    import tts_jax as tts

    base = row.algorithm()

    def build(scale: float) -> tts.Algorithm:
        if isinstance(base, tts.LSA):
            return tts.LSA(base.problem, scale * base.step_size)
        alpha = tts.PowerLaw(scale * base.alpha.scale, base.alpha.exponent, base.alpha.offset)
        return tts.TwoTimeScaleSGD(base.problem, alpha, base.beta)

    def study() -> None:
        axes = {"scale": np.geomspace(0.1, 1, 64)}
        tts.sweep(build, axes, steps=row.steps, seeds=16, backend="fused", progress=False)

    return workloads.seconds(study, repeats=3) / (row.steps * 1024) * 1e9


def table(rows: list[Row], wide: bool) -> list[str]:
    """Print a table, and return the targets that were missed."""
    import peers

    missed, over_c, over_jax = [], [], []
    last = "Compilation, s" if wide else "In a sweep"
    print(f"| Workload | fused | C | plain JAX | scan | {last} |\n" + "|---" * 6 + "|")
    for row in rows:
        (fused, compiling), (scan, _) = ours(row), ours(row, "scan")
        plain = peers.plain_jax(row.workload, **row.sizes, runs=row.seeds)
        c = peers.c_loop(row.workload, **row.sizes)
        over_c.append(c / fused)
        over_jax.append(plain / fused)
        cells = [str(row), f"{fused:.1f}", f"{c:.1f} ({c / fused:.1f}x)"]
        cells += [f"{plain:.0f} ({plain / fused:.1f}x)", f"{scan:.0f}", ""]
        least = 1 / 1.5 if wide else 1.3
        missed += [f"{row}: under {least:.2g}x C"] * (c / fused < least)
        missed += [f"{row}: scan is slower than plain JAX"] * (scan > plain and not row.critic)
        if wide:
            cells[-1] = f"{compiling:.1f}"
            missed += [f"{row}: over 3 s to compile"] * (compiling > 3)
        elif row.workload in ("lsa", "tdc"):
            swept = in_a_sweep(row)
            cells[-1] = f"{swept:.1f} ({c / swept:.1f}x C)"
            missed += [f"{row}: under 4x C in a sweep"] * (c / swept < 4)
        print("|", " | ".join(cells), "|", flush=True)
    c, plain, kind = geometric_mean(over_c), geometric_mean(over_jax), "Wide" if wide else "Narrow"
    print(f"\nGeometric means: {c:.2f}x C, and {plain:.1f}x plain JAX.\n")
    missed += [f"{kind} states: under {2 - wide}x C in the mean"] * (c < 2 - wide)
    return missed + ["Narrow states: under 10x plain JAX in the mean"] * (plain < 10 and not wide)


def compare(seed: int) -> list[str]:
    import large_mdp
    import own_problems
    import peers

    between = random.Random(seed).randint
    narrow, wide = narrow_rows(between), wide_rows(between)
    missed = table(narrow, wide=False)
    for row in narrow[:4]:
        print(f"{row}: Numba takes {peers.numba_loop(row.workload, **row.sizes):.1f}")
    print()
    missed += table(wide, wide=True) + own_problems.compare()
    print()
    return missed + large_mdp.compare()


def on_cores(count: int, function, *arguments):
    """Call a function in a new process, pinned before it loads any library that counts cores."""
    cores = sorted(os.sched_getaffinity(0))[:count]
    with ProcessPoolExecutor(1, get_context("spawn"), os.sched_setaffinity, (0, cores)) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    if not shutil.which("cc"):
        sys.exit("speed.py needs a C compiler, as cc")
    seed = int(sys.argv[1]) if sys.argv[1:] else random.randrange(10**6)
    print(f"Nanoseconds per step of one run on one core, and fused's lead. Seed {seed}.\n")
    missed = on_cores(1, compare, seed)
    print()
    for row in narrow_rows(random.randint)[:2] if len(os.sched_getaffinity(0)) > 1 else []:
        (one, _), (two, _) = (on_cores(count, ours, row) for count in (1, 2))
        print(f"{row}: two cores give {one / two:.2f}x one", flush=True)
        missed += [f"{row}: under 1.7x on two cores"] * (one / two < 1.7)
    print("Targets missed:", "; ".join(missed) or "none", "\n")
