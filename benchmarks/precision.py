"""What `dtype="float32"` gains on a CPU, and how much float64 it leaves in a step."""

import time
from collections import Counter

import jax
import numpy as np
import workloads

import tts_jax as tts
from tts_jax._precision import float64_scope
from tts_jax.engine import dataflow, digits
from tts_jax.engine.single import in_float32

SEEDS = 512


class Dense(tts.LinearProblem):
    """A step that does many operations for each entry of the state, as no built-in one does."""

    matrix: np.ndarray
    optimum: np.ndarray

    def init_sample(self, key):
        return tts.random.normal(key)

    def next_sample(self, key, x):
        return tts.random.normal(key)

    def direction(self, theta, x):
        return x - self.matrix @ theta


def dense(size: int) -> tts.LSA:
    noise = np.random.default_rng(0).normal(size=(size, size))
    return tts.LSA(Dense(np.eye(size) + noise / size, np.zeros(size)), 0.01)


# Title, algorithm, and the steps to time on the fused back end. Scan takes a twentieth of them.
ROWS = [
    ("LSA, d = 2", lambda: workloads.lsa(2), 60_000),
    ("LSA, d = 13", lambda: workloads.lsa(13), 4_000),
    ("LQR 3x2", lambda: workloads.lqr(3, 2), 30_000),
    ("LQR 13x5", lambda: workloads.lqr(13, 5), 4_000),
    ("Actor-critic 32x4", lambda: workloads.actor_critic(32, 4), 20_000),
    ("TDC, 8 features", lambda: workloads.tdc(32, 8), 30_000),
    ("TDC, 64 features", lambda: workloads.tdc(256, 64), 6_000),
    ("A fixed 64x64 matrix", lambda: dense(64), 4_000),
]


def nanoseconds(algorithm: tts.Algorithm, steps: int, **options: str) -> float:
    """Return the least CPU time per step of one run, over some warm studies."""
    times = []
    for _ in range(4):
        start = time.process_time()
        tts.run(algorithm, steps=steps, seeds=SEEDS, record=[steps], progress=False, **options)
        times.append(time.process_time() - start)
    return min(times) / (steps * SEEDS) * 1e9


def operations(algorithm: tts.Algorithm, dtype: str) -> Counter[str]:
    """Count a step's float operations by type. A multiply-add in a matrix product is one."""
    with float64_scope():
        leaves, structure = jax.tree.flatten(algorithm.init(key := jax.random.key(0)))

        def step(k, key, leaves):
            return jax.tree.leaves(algorithm.step(structure.unflatten(leaves), k, key))

        step = in_float32(step) if dtype == "float32" else step
        closed = jax.jit(step).trace(np.int64(0), key, leaves).lojax.jaxpr
    counts, seen = Counter(), set()
    for value in dataflow.needed(dataflow.read(closed, list(map(dataflow.Value, closed.in_avals)))):
        types = {str(x.aval.dtype) for x in (value, *value.operands)} & {"float32", "float64"}
        size = max(x.aval.size for x in (value, *value.operands))
        if value.name == "convert_element_type" and len(types) == 2:
            source = value.operands[0]  # compilers convert a value once, and a constant never
            counts["conversions"] += size * (source not in seen and source.constant is None)
            seen.add(source)
        elif value.name == "dot_general":
            (axes, _), _ = value.equation.params["dimension_numbers"]
            length = np.prod([value.operands[0].aval.shape[i] for i in axes], dtype=int)
            counts[types.pop()] += value.aval.size * length
        elif value.name in digits.SCATTER_SUMS:
            counts[types.pop()] += value.operands[2].aval.size
        elif types and value.name not in digits.MOVES | digits.WRITES | {"cond", "select_n"}:
            counts[types.pop()] += size
    return counts


def main() -> None:
    print("| Workload | fused, ns | scan, ns | float64 operations | float32 | conversions |")
    print("|---|---|---|---|---|---|")
    for title, build, steps in ROWS:
        algorithm, cells, dtypes = build(), [title], ("float64", "float32")
        for backend, length in (("fused", steps), ("scan", steps // 20)):
            wide, narrow = (
                nanoseconds(algorithm, length, backend=backend, dtype=x) for x in dtypes
            )
            cells.append(f"{wide:.1f} → {narrow:.1f} ({wide / narrow:.2f}x)")
        before, after = (operations(algorithm, dtype) for dtype in dtypes)
        cells += [f"{before[x]} → {after[x]}" for x in (*dtypes, "conversions")]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
