"""A compositional problem: the portfolio θ that best trades mean return against its variance.

    minimise −E[r·θ] + risk · E[(r·θ − E[r·θ])²]

One expectation lies inside the other, so no single sample gives an unbiased gradient. The fast
variable ω tracks the inner one.
"""

import jax
import jax.numpy as jnp
import numpy as np

import tts_jax as tts


class MeanVariance(tts.TwoTimeScaleProblem):
    mean: np.ndarray
    root: np.ndarray  # the returns have the covariance root @ root.T
    risk: float

    def init(self, key):
        return jnp.zeros(len(self.mean)), 0.0, self.sample(key, None, None)

    def sample(self, key, x, theta):
        return self.mean + self.root @ jax.random.normal(key, self.mean.shape)

    def gradient(self, theta, omega, x):
        return -x + 2 * self.risk * (x @ theta - omega) * x

    def residual(self, theta, omega, x):
        return omega - x @ theta

    def metrics(self, theta, omega):
        return {"error": jnp.sum((theta - self.optimum) ** 2)}

    @property
    def optimum(self):
        return jnp.linalg.solve(self.root @ self.root.T, self.mean) / (2 * self.risk)


def main() -> tts.Result:
    root = np.array([[1, 0, 0], [0.3, 0.8, 0], [-0.2, 0.4, 1.2]])
    problem = MeanVariance(np.array([0.5, 0.3, 0.8]), root, risk=1.0)
    alpha, beta = tts.PowerLaw(2, 1, offset=100), tts.PowerLaw(2, 2 / 3, offset=100)
    result = tts.run(tts.TwoTimeScaleSGD(problem, alpha, beta), steps=100_000, seeds=256)
    print("portfolio:", result.final["theta"].mean(axis=0).round(3))
    print("rate of the error:", result.rate("error"))
    return result


if __name__ == "__main__":
    main()
