"""Time `tts.run` beside its peers on one core, then on two. Needs Linux, to pin the cores."""

import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

SEEDS = 1024
# Title, workload, sizes, other options, steps, and the least speed-ups over JAX, Numba and C.
ROWS = [
    ("LSA, d = 2", "lsa", {"features": 2}, {}, 100_000, (8, 3, 1.5)),
    ("LQR 3x2, plain", "lqr", {"states": 3, "actions": 2}, {}, 100_000, (8, 3, 1.5)),
    ("Actor-critic 32x4", "actor_critic", {"states": 32, "actions": 4}, {}, 100_000, (8, 2, 1.3)),
    ("The same, 1e6 steps", "actor_critic", {"states": 32, "actions": 4}, {}, 10**6, (8, 2, 1.3)),
    ("TDC, 8 features", "tdc", {"states": 32, "features": 8}, {}, 100_000, (8, 2, 1.3)),
    ("LQR 3x2, whitened", "lqr", {"states": 3, "actions": 2}, {"critic": "whitened"}, 100_000, ()),
    ("LSA, d = 5", "lsa", {"features": 5}, {}, 30_000, ()),
    ("LSA, d = 13", "lsa", {"features": 13}, {}, 10_000, ()),
    ("LQR 2x1, plain", "lqr", {"states": 2, "actions": 1}, {}, 100_000, ()),
    ("LQR 8x4, plain", "lqr", {"states": 8, "actions": 4}, {}, 30_000, ()),
    ("LQR 13x5, plain", "lqr", {"states": 13, "actions": 5}, {}, 20_000, ()),
    ("Actor-critic 7x3", "actor_critic", {"states": 7, "actions": 3}, {}, 100_000, ()),
    ("TDC, 3 features", "tdc", {"states": 11, "features": 3}, {}, 100_000, ()),
    ("TDC, 64 features", "tdc", {"states": 256, "features": 64}, {}, 20_000, ()),
]


def ours(workload: str, options: dict, steps: int, backend: str = "fused") -> float:
    """Return the warm nanoseconds per step of one run, with the default metrics and record."""
    import workloads

    import tts_jax as tts

    algorithm = getattr(workloads, workload)(**options)

    def study() -> None:
        result = tts.run(algorithm, steps=steps, seeds=SEEDS, backend=backend, progress=False)
        assert not result.data["diverged"].any()

    return workloads.seconds(study, repeats=4 if steps < 10**6 else 1) / (steps * SEEDS) * 1e9


def in_a_sweep(workload: str, options: dict, steps: int) -> float:
    """Return the same for 64 step sizes x 16 seeds, whose settings share their draws."""
    import numpy as np
    import workloads

    import tts_jax as tts

    base = getattr(workloads, workload)(**options)

    def build(scale: float) -> tts.Algorithm:
        if isinstance(base, tts.LSA):
            return tts.LSA(base.problem, scale * base.step_size)
        alpha = tts.PowerLaw(scale * base.alpha.scale, base.alpha.exponent, base.alpha.offset)
        return tts.TwoTimeScaleSGD(base.problem, alpha, base.beta)

    def study() -> None:
        axes = {"scale": np.geomspace(0.1, 1, 64)}
        tts.sweep(build, axes, steps=steps, seeds=SEEDS // 64, backend="fused", progress=False)

    return workloads.seconds(study, repeats=3) / (steps * SEEDS) * 1e9


def compare() -> list[str]:
    """Print the table, and return the targets that were missed."""
    import large_mdp
    import own_problems
    import peers

    missed = []
    print("| Workload | fused | in a sweep | scan | plain JAX | Numba | C |\n" + "|---" * 7 + "|")
    for title, workload, sizes, options, steps, targets in ROWS:
        fused = ours(workload, sizes | options, steps)
        scan = ours(workload, sizes | options, min(steps, 100_000) // 20, "scan")
        swept = in_a_sweep(workload, sizes | options, steps) if steps < 10**6 else None
        cells = [title, f"{fused:.1f}", f"{swept:.1f}" if swept else "", f"{scan:.0f}"]
        for i, peer in enumerate((peers.plain_jax, peers.numba_loop, peers.c_loop)):
            if peer is peers.c_loop and not shutil.which("cc"):
                cells.append("no compiler")
                continue
            theirs = peer(workload, **sizes)
            cells.append(f"{theirs:.1f} ({theirs / fused:.1f}x)")
            if targets and theirs / fused < targets[i]:
                missed.append(f"{title}: under {targets[i]}x {peer.__name__}")
        print("|", " | ".join(cells), "|", flush=True)
    for table in (own_problems, large_mdp):
        print()
        missed += table.compare()
    return missed


def on_cores(count: int, function, *arguments):
    """Call a function in a new process, pinned before it loads any library that counts cores."""
    cores = sorted(os.sched_getaffinity(0))[:count]
    with ProcessPoolExecutor(1, get_context("spawn"), os.sched_setaffinity, (0, cores)) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    print("Nanoseconds per step of one run on one core, and the speed-up of fused\n", flush=True)
    missed = on_cores(1, compare)
    print()
    for title, workload, sizes, _, steps, _ in ROWS[:2] if len(os.sched_getaffinity(0)) > 1 else []:
        one, two = (on_cores(count, ours, workload, sizes, steps) for count in (1, 2))
        print(f"{title}: two cores give {one / two:.2f}x one", flush=True)
        if one / two < 1.7:
            missed.append(f"{title}: under 1.7x on two cores")
    print("Targets missed:", "; ".join(missed) or "none", "\n")
