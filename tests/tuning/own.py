"""The paper's applications as a user would write them, with a switch for each of its misprints.

The switches are arrays, so that all forms of a problem share their compilations.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import tts_jax as tts
from tests.mdp.models import TWO_STATE_MOVES, TWO_STATE_REWARDS

DISCOUNT, START = 0.8, np.array([0.9, 0.1])


def switch(default):
    return eqx.field(default=default, converter=lambda x: np.array(x, float))


class ScalarLQR(tts.TwoTimeScaleProblem):
    """x' = x/2 + u + w, at the cost x² + u². It does not know its optimum."""

    sign: float = switch(1)  # E1: −1
    ahead: float = switch(1)  # E5: 0
    natural_gradient = True

    def init(self, key):
        return 0.0, {"cost": 0.0, "matrix": jnp.eye(2)}, (jnp.zeros(2), jnp.zeros(2))

    def sample(self, key, x, theta):
        z, (w, exploring) = x[1], jax.random.normal(key, (2,))
        state = z[0] / 2 + z[1] + w
        return z, jnp.stack([state, exploring - theta * state])

    def gradient(self, theta, omega, x):
        return omega["matrix"][1, 1] * theta - omega["matrix"][1, 0]

    def residual(self, theta, omega, x):
        (z, then), matrix = x, omega["matrix"]
        delta = z @ z - omega["cost"] + self.ahead * then @ matrix @ then - z @ matrix @ z
        return {
            "cost": self.sign * (omega["cost"] - z @ z),
            "matrix": -self.sign * delta * jnp.outer(z, z),
        }

    def objective(self, theta):
        return 2 * (1 + theta**2) / (1 - (0.5 - theta) ** 2) + 1

    def in_domain(self, theta):
        return jnp.abs(0.5 - theta) < 1

    def metrics(self, theta, omega):
        return {"gap": self.objective(theta) - 3.2655644370746373}


def act(key, state, theta):
    first, second = jax.random.uniform(key, (2,))
    action = 1 * (first > jax.nn.softmax(theta[state])[0])
    return state, action, 1 * (second > jnp.asarray(TWO_STATE_MOVES)[state, action, 0])


def score(theta, x):
    return jax.grad(lambda theta: jax.nn.log_softmax(theta[x[0]])[x[1]])(theta)


class Regularized(tts.TwoTimeScaleProblem):
    """At temperature 1."""

    sign: float = switch(1)  # E3: −1
    spread: float = switch(0)  # E3: 1, which adds G to every entry
    restarted_target: float = switch(0)  # E4: 1
    goes_on: float = switch(DISCOUNT)  # E4: 1, which never restarts

    def init(self, key):
        return jnp.zeros((2, 2)), jnp.zeros(2), (0, 0, 0, 0)

    def sample(self, key, x, theta):
        first, second = jax.random.split(key)
        state, action, landed = act(first, x[3], theta)
        stays, fresh = jax.random.uniform(second, (2,))
        following = jnp.where(stays < self.goes_on, landed, 1 * (fresh > START[0]))
        return state, action, jnp.where(self.restarted_target, following, landed), following

    def delta(self, theta, omega, x):
        reward = (TWO_STATE_REWARDS - jax.nn.log_softmax(theta))[x[0], x[1]]
        return reward + DISCOUNT * omega[x[2]] - omega[x[0]]

    def gradient(self, theta, omega, x):
        return -self.sign * self.delta(theta, omega, x) * score(theta, x) / (1 - DISCOUNT)

    def residual(self, theta, omega, x):
        return -self.delta(theta, omega, x) * jnp.maximum(jnp.arange(2) == x[0], self.spread)

    def objective(self, theta):
        policy = jax.nn.softmax(theta)
        rewards = jnp.sum(policy * (TWO_STATE_REWARDS - jnp.log(policy)), axis=1)
        (a, b), (c, d) = jnp.eye(2) - DISCOUNT * jnp.einsum("sa,sat->st", policy, TWO_STATE_MOVES)
        return -START @ jnp.array([[d, -b], [-c, a]]) @ rewards / (a * d - b * c)

    def metrics(self, theta, omega):
        return {"loss": self.objective(theta)}


class AverageReward(tts.TwoTimeScaleProblem):
    sign: float = switch(1)  # E2: −1
    structure = "non-convex"

    def init(self, key):
        return jnp.zeros((2, 2)), {"gain": 0.0, "values": jnp.zeros(2)}, (0, 0, 0)

    def sample(self, key, x, theta):
        return act(key, x[2], theta)

    def delta(self, omega, x):
        reward, values = jnp.asarray(TWO_STATE_REWARDS)[x[0], x[1]], omega["values"]
        return reward, reward - omega["gain"] + values[x[2]] - values[x[0]]

    def gradient(self, theta, omega, x):
        return -self.delta(omega, x)[1] * score(theta, x)

    def residual(self, theta, omega, x):
        reward, delta = self.delta(omega, x)
        return {"gain": omega["gain"] - reward, "values": tts.Sparse(x[0], -self.sign * delta)}

    def objective(self, theta):
        policy = jax.nn.softmax(theta)
        moves = jnp.einsum("sa,sat->st", policy, TWO_STATE_MOVES)
        law = jnp.stack([moves[1, 0], moves[0, 1]])
        return -law @ jnp.sum(policy * TWO_STATE_REWARDS, axis=1) / law.sum()

    def metrics(self, theta, omega):
        return {"loss": self.objective(theta)}


class Coupled(tts.TwoTimeScaleProblem):
    """H = c(ω − 3 + ξ) and G = u(ω − θ + ζ), so S = c and θ* = 3. It gives neither f nor θ*.

    ξ has the variance 1 and the autocorrelation `memory`, and ζ is white.
    """

    curvature: float = switch(1)
    unit: float = switch(1)
    memory: float = switch(0)

    def init(self, key):
        return 0.0, 0.0, jnp.zeros(2)

    def sample(self, key, x, theta):
        kept = jnp.stack([self.memory, 0])
        return kept * x + jnp.sqrt(1 - kept**2) * tts.random.normal(key, (2,))

    def gradient(self, theta, omega, x):
        return self.curvature * (omega - 3 + x[0])

    def residual(self, theta, omega, x):
        return self.unit * (omega - theta + x[1])

    def metrics(self, theta, omega):
        return {"lag": (omega - theta) ** 2, "error": (theta - 3) ** 2}


class Logistic(Coupled):
    """G has the stable root ω = θ, and an unstable one at 0, which is nearer to the start."""

    optimum = 3.0

    def init(self, key):
        return 2.0, 0.1, jnp.zeros(2)

    def residual(self, theta, omega, x):
        return omega * (omega - theta + x[1])


class PlainSGD(Coupled):
    """It has no critic."""

    def init(self, key):
        return 0.0, (), jnp.zeros(2)

    def gradient(self, theta, omega, x):
        return theta - 3 + x[0]

    def residual(self, theta, omega, x):
        return ()

    def metrics(self, theta, omega):
        return {"error": (theta - 3) ** 2}


class Mean(tts.LinearProblem):
    """A_t is `gain` times 0 or 2, so the threshold is 1/gain."""

    gain: float = switch(1)
    optimum = np.ones(1)

    def init_sample(self, key):
        return jnp.zeros(2)

    def next_sample(self, key, x):
        return jax.random.rademacher(key, (2,), float)

    def direction(self, theta, x):
        return self.gain * ((1 + x[0]) * (1 - theta) + x[1])
