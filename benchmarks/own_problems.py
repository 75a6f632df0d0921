"""Time problems as users write them, with `jax.random`, against their own plain `vmap(scan)`."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
from workloads import seconds

import tts_jax as tts

SEEDS = 1024
RNG = np.random.default_rng(0)


class Quadratic(tts.TwoTimeScaleProblem):
    """Gaussian noise, and `jax.grad` inside both oracles."""

    def init(self, key):
        return jnp.ones(3), jnp.zeros(3), jnp.zeros((2, 3))

    def sample(self, key, x, theta):
        return jax.random.normal(key, (2, 3))

    def gradient(self, theta, omega, x):
        return jax.grad(lambda t: jnp.sum(jnp.tanh(t - x[0]) * omega + t**2))(theta)

    def residual(self, theta, omega, x):
        return jax.grad(lambda w: jnp.sum((w - theta - x[1]) ** 2) / 2)(omega)

    def metrics(self, theta, omega):
        return {"size": theta @ theta}


class Tabular(tts.TwoTimeScaleProblem):
    """Discrete draws, softmax, and updates of one row."""

    moves: np.ndarray
    rewards: np.ndarray

    def init(self, key):
        return jnp.zeros(self.rewards.shape), jnp.zeros(len(self.rewards)), (0, 0, 0)

    def sample(self, key, x, theta):
        act, move, restart, fresh = jax.random.split(key, 4)
        states = len(self.rewards)
        s = jnp.where(
            jax.random.bernoulli(restart, 0.1), jax.random.randint(fresh, (), 0, states), x[2]
        )
        a = jax.random.categorical(act, theta[s])
        return s, a, jax.random.choice(move, states, p=jnp.asarray(self.moves)[s, a])

    def _error(self, omega, s, a, t):
        return jnp.asarray(self.rewards)[s, a] + 0.9 * omega[t] - omega[s]

    def gradient(self, theta, omega, x):
        score = jax.grad(lambda row: jax.nn.log_softmax(row)[x[1]])(theta[x[0]])
        return tts.Sparse(x[0], -self._error(omega, *x) * score)

    def residual(self, theta, omega, x):
        return tts.Sparse(x[0], -self._error(omega, *x))

    def metrics(self, theta, omega):
        return {"value": omega.mean()}


class Switching(tts.TwoTimeScaleProblem):
    """Branches and an inner loop."""

    def init(self, key):
        return jnp.ones(2), jnp.zeros(2), (0, jnp.zeros(2))

    def sample(self, key, x, theta):
        regime, noise = jax.random.split(key)
        return jax.random.randint(regime, (), 0, 3), jax.random.uniform(noise, (2,)) - 0.5

    def gradient(self, theta, omega, x):
        return jax.lax.switch(x[0], [jnp.tanh, lambda w: w, jnp.flip], omega) + theta + x[1]

    def residual(self, theta, omega, x):
        return omega - jax.lax.fori_loop(0, 4, lambda _, y: 0.5 * (y + theta), x[1])

    def metrics(self, theta, omega):
        return {"size": theta @ theta}


def tabular(states: int, actions: int) -> Tabular:
    return Tabular(RNG.dirichlet(np.ones(states), (states, actions)), RNG.random((states, actions)))


def plain(algorithm: tts.Algorithm, steps: int) -> float:
    def one_run(key):
        def step(state, inputs):
            return algorithm.step(state, *inputs), None

        inputs = jnp.arange(steps), jax.random.split(key, steps)
        return jax.lax.scan(step, algorithm.init(key), inputs)[0]

    with jax.enable_x64(True):
        runs, keys = jax.jit(jax.vmap(one_run)), jax.random.split(jax.random.key(0), SEEDS)
        return seconds(lambda: jax.block_until_ready(runs(keys)), 4) / (steps * SEEDS) * 1e9


def ours(algorithm: tts.Algorithm, steps: int, backend: str) -> float:
    def study() -> None:
        tts.run(algorithm, steps=steps, seeds=SEEDS, backend=backend, progress=False)

    return seconds(study, 4) / (steps * SEEDS) * 1e9


def compare() -> list[str]:
    """Print the table, and return the targets that were missed."""
    missed, ratios = [], []
    print("| A user's problem | fused | scan | its own plain JAX |\n|---|---|---|---|")
    for title, problem in {
        "Gaussian noise and `jax.grad`": Quadratic(),
        "`switch` and an inner loop": Switching(),
        "Tabular actor-critic 5x3": tabular(5, 3),
        "Tabular actor-critic 40x6": tabular(40, 6),
    }.items():
        steps = tts.PowerLaw(1, 1, 100), tts.PowerLaw(1, 2 / 3, 100)
        algorithm = tts.TwoTimeScaleSGD(problem, *steps)
        fused, scan = ours(algorithm, 20_000, "fused"), ours(algorithm, 2000, "scan")
        theirs = plain(algorithm, 1000)
        ratios.append(theirs / fused)
        cells = title, f"{fused:.1f}", f"{scan:.0f}", f"{theirs:.0f} ({ratios[-1]:.1f}x)"
        print("|", " | ".join(cells), "|", flush=True)
        missed += [f"{title}: under 3x plain JAX"] * (ratios[-1] < 3)
        missed += [f"{title}: scan is slower than plain JAX"] * (scan > theirs)
    mean = statistics.geometric_mean(ratios)
    print(f"\nThe geometric mean of those speed-ups is {mean:.1f}.")
    return missed + ["Users' problems: under 5x plain JAX in the mean"] * (mean < 5)
