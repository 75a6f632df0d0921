"""What the algorithms ask of a problem."""

import abc
import zlib
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree


class Problem(eqx.Module):
    """The part that every problem shares. A subclass may also set `optimum`, the solution θ*."""

    def in_domain(self, theta: PyTree) -> ArrayLike:
        """Tell whether θ is admissible. A run that is not is counted as lost."""
        return True

    def check(self) -> None:
        """Raise if a study should not start."""

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


class Sealed(eqx.Module):
    """A problem that solves for its answers when it is built, so its inputs must not change."""

    _inputs: eqx.AbstractClassVar[tuple[str, ...]]
    _checksum: np.ndarray = eqx.field(repr=False)

    def _seal(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)
        self._checksum = self._sum_inputs()

    def check(self) -> None:
        if self._checksum != self._sum_inputs():
            name = type(self).__name__
            raise ValueError(
                f"this {name} was changed after it was built, as by eqx.tree_at, so its exact "
                f"answers are stale; build a new {name}(...)"
            )

    def _sum_inputs(self) -> np.ndarray:
        arrays = (np.asarray(getattr(self, name), np.float64) for name in self._inputs)
        return np.array(zlib.crc32(b"".join(array.tobytes() for array in arrays)))


class TwoTimeScaleProblem(Problem):
    """Minimise f(θ), given a gradient oracle H that is right only once ω solves E[G] = 0.

    θ, ω and the sample x are any pytrees of arrays. Write the methods in ordinary JAX, for one run.
    Keep numbers in fields, as in any Equinox module: new values then compile nothing.

    >>> class Tracking(TwoTimeScaleProblem):
    ...     def init(self, key):
    ...         return 1.0, 0.0, jax.random.normal(key)
    ...     def gradient(self, theta, omega, x):
    ...         return omega
    ...     def residual(self, theta, omega, x):
    ...         return omega - theta + x
    ...     def sample(self, key, x, theta):
    ...         return jax.random.normal(key)
    ...     def metrics(self, theta, omega):
    ...         return {"error": theta**2}
    >>> float(Tracking().update_theta(1.0, 0.5, 0.0, alpha=0.5))
    0.75
    """

    @abc.abstractmethod
    def init(self, key: Array) -> tuple[PyTree, PyTree, PyTree]:
        """Return the first θ, ω and x."""

    @abc.abstractmethod
    def gradient(self, theta: PyTree, omega: PyTree, x: PyTree) -> PyTree:
        """Return H, shaped like θ."""

    @abc.abstractmethod
    def residual(self, theta: PyTree, omega: PyTree, x: PyTree) -> PyTree:
        """Return G, shaped like ω."""

    @abc.abstractmethod
    def sample(self, key: Array, x: PyTree, theta: PyTree) -> PyTree:
        """Draw the next sample of the Markov chain."""

    @abc.abstractmethod
    def metrics(self, theta: PyTree, omega: PyTree) -> dict[str, Array]:
        """Return the scalars to record, by name."""

    def update_theta(self, theta: PyTree, omega: PyTree, x: PyTree, alpha: ArrayLike) -> PyTree:
        """Return θ − αH."""
        gradient = shaped_like(theta, self.gradient(theta, omega, x), "gradient", "theta")
        return jax.tree.map(lambda value, slope: value - alpha * slope, theta, gradient)

    def update_omega(self, theta: PyTree, omega: PyTree, x: PyTree, beta: ArrayLike) -> PyTree:
        """Return ω − βG."""
        residual = shaped_like(omega, self.residual(theta, omega, x), "residual", "omega")
        return jax.tree.map(lambda value, slope: value - beta * slope, omega, residual)


class LinearProblem(Problem):
    """Solve Aθ = b from samples x = (A_t, b_t), in whatever form makes `direction` cheap.

    Set `optimum` to A⁻¹b, as a field or a property, or else override `metrics`.
    """

    @abc.abstractmethod
    def init_sample(self, key: Array) -> PyTree:
        """Return the sample that the first draw follows. No step uses it."""

    @abc.abstractmethod
    def next_sample(self, key: Array, x: PyTree) -> PyTree:
        """Draw the sample after x."""

    @abc.abstractmethod
    def direction(self, theta: Array, x: PyTree) -> Array:
        """Return b_t − A_t θ."""

    def metrics(self, theta: Array) -> dict[str, Array]:
        """Return the scalars to record, by name."""
        optimum = getattr(self, "optimum", None)
        if optimum is None:
            raise TypeError(f"{type(self).__name__} needs an `optimum` or its own `metrics`")
        return {"error": jnp.sum((theta - jnp.asarray(optimum)) ** 2)}


def shaped_like(template: PyTree, value: PyTree, method: str, name: str) -> PyTree:
    """Return what a user's method gave, unless it would broadcast into a wrong answer."""

    def layout(tree: PyTree) -> Any:
        return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

    if layout(value) != layout(template):
        raise ValueError(
            f"{method} returns shape {jax.tree.map(jnp.shape, value)}; "
            f"it must match {name}, {jax.tree.map(jnp.shape, template)}"
        )
    return value
