"""A bi-level problem: choose the ridge penalty e^θ that does best on held-out data.

    minimise validation(y*(θ)),    where y*(θ) minimises training(y) + e^θ ‖y‖²/2.

The gradient in θ needs y*, and the solution v of (∇²_y inner) v = ∇_y validation. The fast
variable ω = (y, v) tracks both, from one training row and one validation row at each step.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize_scalar

import tts_jax as tts


def loss(y, row):
    return (row[:-1] @ y - row[-1]) ** 2 / 2


def inner(theta, y, row):
    return loss(y, row) + jnp.exp(theta) * (y @ y) / 2


class Ridge(tts.TwoTimeScaleProblem):
    training: np.ndarray  # rows of features, with the target last
    validation: np.ndarray
    optimum: float

    def init(self, key):
        y = jnp.zeros(self.training.shape[1] - 1)
        return 0.0, (y, y), self.sample(key, None, None)

    def sample(self, key, x, theta):
        first, second = jax.random.split(key)
        return jax.random.choice(first, self.training), jax.random.choice(second, self.validation)

    def gradient(self, theta, omega, x):
        y, v = omega
        return -jax.grad(lambda theta: jax.grad(inner, 1)(theta, y, x[0]) @ v)(theta)

    def residual(self, theta, omega, x):
        y, v = omega
        slope, curved = jax.jvp(lambda y: jax.grad(inner, 1)(theta, y, x[0]), (y,), (v,))
        return slope, curved - jax.grad(loss)(y, x[1])

    def metrics(self, theta, omega):
        return {"error": (theta - self.optimum) ** 2}


def main() -> tts.Result:
    rng = np.random.default_rng(0)
    features = rng.normal(size=(212, 4))
    rows = np.c_[features, features @ [0.5, -0.5, 0.5, 0] + rng.normal(size=212)]
    training, validation = rows[:12], rows[12:]

    def exact_objective(theta):
        X, target = training[:, :-1], training[:, -1]
        y = np.linalg.solve(X.T @ X + len(X) * np.exp(theta) * np.eye(4), X.T @ target)
        return np.mean([loss(y, row) for row in validation])

    best = minimize_scalar(exact_objective, bounds=(-5, 5)).x
    alpha, beta = tts.PowerLaw(100, 1, offset=10_000), tts.PowerLaw(2, 2 / 3, offset=3000)
    sgd = tts.TwoTimeScaleSGD(Ridge(training, validation, best), alpha, beta)
    result = tts.run(sgd, steps=1_000_000, seeds=128)
    print(f"log penalty: {result.final['theta'].mean():.3f} learnt, {best:.3f} exact")
    print("rate of the error:", result.rate("error"))
    return result


if __name__ == "__main__":
    main()
