"""What a user would run instead of tts_jax, in float64: nanoseconds per step of one run.

The workloads are "lsa" (features), "lqr" (states, actions), "actor_critic" (states, actions),
"tdc" (states, features) and "least_squares" (states, for its rows, and features).
None records a metric.
"""

import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

RUNS, STEPS = 2048, 500
FAST = (np.arange(STEPS) + 100.0) ** (-2 / 3)
SLOW = 1 / (np.arange(STEPS) + 100.0)


def _nanoseconds(work: Callable[[], object], runs: int = RUNS) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return min(times) / (runs * STEPS) * 1e9


def _tables(workload: str, states: int, actions: int, features: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    if workload == "lsa":
        matrix = np.eye(features) + 0.1 * rng.normal(size=(features, features))
        return matrix, matrix.sum(1)
    if workload == "lqr":
        drift = 0.5 * np.eye(states) + 0.01 * rng.normal(size=(states, states))
        return (np.hstack([drift, 0.2 * rng.normal(size=(states, actions))]),)
    if workload == "least_squares":
        return rng.normal(size=(states, features)) / np.sqrt(features), rng.uniform(-1, 1, states)
    return (
        rng.dirichlet(np.full(states, 0.3), (states, actions)),
        rng.uniform(-1, 1, (states, actions)),
        rng.normal(size=(states, features)) / np.sqrt(features),
    )


def c_loop(workload: str, states: int = 2, actions: int = 2, features: int = 2) -> float:
    """Time loop.c, compiled for these sizes and this processor."""
    sizes = {"NX": 2, "NU": 2, "S": 2, "NA": 2, "D": 2, "DL": 2} | {
        "lsa": {"DL": features},
        "lqr": {"NX": states, "NU": actions},
        "actor_critic": {"S": states, "NA": actions},
        "tdc": {"S": states, "D": features},
        "least_squares": {"S": states, "D": features},
    }[workload]
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/loop"
        flags = ["-O3", "-march=native", "-ffast-math", *(f"-D{k}={v}" for k, v in sizes.items())]
        source = Path(__file__).with_name("loop.c")
        subprocess.run(["cc", *flags, source, "-o", program, "-lm"], check=True)
        return float(subprocess.check_output([program, workload]).split()[0])


def plain_jax(
    workload: str, states: int = 2, actions: int = 2, features: int = 2, runs: int = RUNS
) -> float:
    """Time jit(vmap(scan)) with jax.random, as the JAX tutorials write it."""
    with jax.enable_x64(True):
        tables = [jnp.array(t) for t in _tables(workload, states, actions, features)]

        def lsa(state, key, alpha, beta):
            (theta, total), (matrix, vector) = state, tables
            theta += 0.005 * (vector - (matrix + 2 * jax.random.normal(key, matrix.shape)) @ theta)
            return theta, total + theta

        def lqr(state, key, alpha, beta):
            gain, q, average, z = state
            noise = 0.5 * jax.random.normal(key, z.shape)
            x = tables[0] @ z + noise[:states]
            y = jnp.concatenate([x, noise[states:] - gain @ x])
            delta = z @ z - average + y @ q @ y - z @ q @ z
            gain -= 0.01 * alpha * (q[states:, states:] @ gain - q[states:, :states])
            beta *= 0.001
            return gain, q + beta * delta * jnp.outer(z, z), average + beta * (z @ z - average), y

        def actor_critic(state, key, alpha, beta):
            (logits, value, s), (kernel, reward, _) = state, tables
            act, move, restart = jax.random.split(key, 3)
            log_pi = jax.nn.log_softmax(logits[s])
            a = jax.random.categorical(act, log_pi)
            t = jax.random.choice(move, states, p=kernel[s, a])
            delta = reward[s, a] - 0.1 * log_pi[a] + 0.9 * value[t] - value[s]
            score = jax.nn.one_hot(a, actions) - jnp.exp(log_pi)
            u = jax.random.uniform(restart)
            following = jnp.where(u < 0.1, (u * 10 * states).astype(int), t)
            return logits.at[s].add(alpha * delta * score), value.at[s].add(beta * delta), following

        def tdc(state, key, alpha, beta):
            (theta, w, s), (kernel, reward, phi) = state, tables
            t = jax.random.choice(key, states, p=kernel[s, 0])
            delta, guess = reward[s, 0] + (0.9 * phi[t] - phi[s]) @ theta, phi[s] @ w
            theta += alpha * (delta * phi[s] - 0.9 * guess * phi[t])
            return theta, w + beta * (delta - guess) * phi[s], t

        def least_squares(state, key, alpha, beta):
            (theta, total), (rows, targets) = state, tables
            i = jax.random.randint(key, (), 0, states)
            theta += 0.1 * (targets[i] - rows[i] @ theta) * rows[i]
            return theta, total + theta

        zeros, width = jnp.zeros, states + actions
        step, start = {
            "lsa": lambda: (lsa, (zeros(features), zeros(features))),
            "lqr": lambda: (lqr, (zeros((actions, states)), jnp.eye(width), 0.0, zeros(width))),
            "actor_critic": lambda: (actor_critic, (zeros((states, actions)), zeros(states), 0)),
            "least_squares": lambda: (least_squares, (zeros(features), zeros(features))),
            "tdc": lambda: (tdc, (zeros(features), zeros(features), 0)),
        }[workload]()

        def one_run(key):
            inputs = jax.random.split(key, STEPS), jnp.array(SLOW), jnp.array(FAST)
            return jax.lax.scan(lambda state, x: (step(state, *x), None), start, inputs)[0]

        all_runs, keys = jax.jit(jax.vmap(one_run)), jax.random.split(jax.random.key(0), runs)
        return _nanoseconds(lambda: all_runs(keys), runs)


def numba_loop(workload: str, states: int = 2, actions: int = 2, features: int = 2) -> float:
    """Time an allocation-free Numba loop that draws from a NumPy generator."""
    import numba  # the other peers run without it

    width = states + actions

    def lsa(rng, matrix, vector):
        out, change = np.zeros((RUNS, 2, features)), np.zeros(features)
        for run in range(RUNS):
            theta, total = out[run, 0], out[run, 1]
            for _ in range(STEPS):
                for i in range(features):
                    value = vector[i]
                    for j in range(features):
                        value -= (matrix[i, j] + 2 * rng.standard_normal()) * theta[j]
                    change[i] = value
                for i in range(features):
                    theta[i] += 0.005 * change[i]
                    total[i] += theta[i]
        return out

    def lqr(rng, dynamics):
        out, change = np.zeros((RUNS, actions, states)), np.zeros((actions, states))
        for run in range(RUNS):
            gain, q, average, z, y = out[run], np.eye(width), 0.0, np.zeros(width), np.zeros(width)
            for k in range(STEPS):
                for i in range(states):
                    value = 0.5 * rng.standard_normal()
                    for j in range(width):
                        value += dynamics[i, j] * z[j]
                    y[i] = value
                for i in range(actions):
                    value = 0.5 * rng.standard_normal()
                    for j in range(states):
                        value -= gain[i, j] * y[j]
                        entry = -q[states + i, j]
                        for m in range(actions):
                            entry += q[states + i, states + m] * gain[m, j]
                        change[i, j] = entry
                    y[states + i] = value
                cost, delta, beta = 0.0, -average, 0.001 * FAST[k]
                for i in range(width):
                    cost += z[i] * z[i]
                    for j in range(width):
                        delta += q[i, j] * (y[i] * y[j] - z[i] * z[j])
                for i in range(actions):
                    for j in range(states):
                        gain[i, j] -= 0.01 * SLOW[k] * change[i, j]
                for i in range(width):
                    for j in range(width):
                        q[i, j] += beta * (delta + cost) * z[i] * z[j]
                average += beta * (cost - average)
                for i in range(width):
                    z[i] = y[i]
        return out

    def actor_critic(rng, cumulative, reward, phi):
        out, weight = np.zeros((RUNS, states, actions)), np.zeros(actions)
        for run in range(RUNS):
            logits, value, s = out[run], np.zeros(states), 0
            for k in range(STEPS):
                top, total = logits[s, 0], 0.0
                for b in range(actions):
                    top = max(top, logits[s, b])
                for b in range(actions):
                    weight[b] = np.exp(logits[s, b] - top)
                    total += weight[b]
                u, a = rng.random() * total - weight[0], 0
                while u > 0 and a < actions - 1:
                    a += 1
                    u -= weight[a]
                t = min(np.searchsorted(cumulative[s, a], rng.random()), states - 1)
                delta = reward[s, a] - 0.1 * np.log(weight[a] / total) + 0.9 * value[t] - value[s]
                for b in range(actions):
                    logits[s, b] += SLOW[k] * delta * ((b == a) - weight[b] / total)
                value[s] += FAST[k] * delta
                u = rng.random()
                s = int(u * 10 * states) if u < 0.1 else t
        return out

    def tdc(rng, cumulative, reward, phi):
        out = np.zeros((RUNS, features))
        for run in range(RUNS):
            theta, w, s = out[run], np.zeros(features), 0
            for k in range(STEPS):
                t = min(np.searchsorted(cumulative[s, 0], rng.random()), states - 1)
                delta, guess = reward[s, 0], 0.0
                for j in range(features):
                    delta += (0.9 * phi[t, j] - phi[s, j]) * theta[j]
                    guess += phi[s, j] * w[j]
                for j in range(features):
                    theta[j] += SLOW[k] * (delta * phi[s, j] - 0.9 * guess * phi[t, j])
                    w[j] += FAST[k] * (delta - guess) * phi[s, j]
                s = t
        return out

    tables = list(_tables(workload, states, actions, features))
    if workload in ("actor_critic", "tdc"):
        tables[0] = tables[0].cumsum(-1)
    loop = {"lsa": lsa, "lqr": lqr, "actor_critic": actor_critic, "tdc": tdc}[workload]
    compiled, rng = numba.njit(fastmath=True)(loop), np.random.default_rng(0)
    return _nanoseconds(lambda: compiled(rng, *tables))
