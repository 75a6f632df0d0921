"""Problems written as a user would write them, and the papers' settings."""

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import tts_jax as tts

BACKENDS = ["fused", "scan"]
CRITICS = ["plain", "implicit", "whitened"]


def paper_sgd(critic="implicit", scale=1.0, **options):
    return tts.TwoTimeScaleSGD(
        tts.catalog.paper_lqr(critic=critic, **options),
        alpha=tts.PowerLaw(scale, 1, offset=1000),
        beta=tts.PowerLaw(0.1, 2 / 3, offset=1000),
    )


def rotation_lsa(step_size=0.005, noise=2.0, vector_noise=0.0):
    problem = tts.GaussianLinear([[1, -10], [10, 1]], [-9, 11], noise, vector_noise)
    return tts.LSA(problem, step_size)


class Sharp(tts.TwoTimeScaleProblem):
    """The scalar problem on which the first paper's k^(-2/3) is attained."""

    def init(self, key):
        return 1.0, 0.0, jax.random.rademacher(key, (2,), float)

    def gradient(self, theta, omega, x):
        return theta + jnp.abs(omega - jnp.clip(theta, -1, 1)) + x[0]

    def residual(self, theta, omega, x):
        return omega - jnp.clip(theta, -1, 1) + x[1]

    def sample(self, key, x, theta):
        return jax.random.rademacher(key, (2,), float)

    def metrics(self, theta, omega):
        return {"error": theta**2}


class Clock(tts.TwoTimeScaleProblem):
    """With alpha = 1, θ counts the steps and ω is the last draw. A base for odd cases."""

    def init(self, key):
        return 0, 0, 0

    def gradient(self, theta, omega, x):
        return -1.0

    def residual(self, theta, omega, x):
        return omega - x

    def sample(self, key, x, theta):
        return jax.random.uniform(key)

    def metrics(self, theta, omega):
        return {"time": theta, "draw": omega}


def clock(problem=None):
    return tts.TwoTimeScaleSGD(Clock() if problem is None else problem, alpha=1, beta=1)


def result_from(curves, steps, diverged=None):
    """Wrap values over (seed, step) as a result."""
    diverged = np.zeros(len(curves), bool) if diverged is None else diverged
    variables = {"error": (("seed", "step"), curves), "diverged": ("seed", diverged)}
    data = xr.Dataset(variables, {"seed": np.arange(len(curves)), "step": steps})
    return tts.Result(data, {}, {}, {})


def assert_same(actual, expected):
    """Compare two results bit for bit."""
    xr.testing.assert_identical(actual.data, expected.data)
    np.testing.assert_equal(*(jax.tree.leaves_with_path(r._final) for r in (actual, expected)))
