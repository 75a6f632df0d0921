"""What the algorithms ask of a problem."""

import abc
import dataclasses
import zlib
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from tts_jax._arguments import is_traced
from tts_jax._contents import digest, freeze
from tts_jax.problems.sparse import is_sparse, moved


class Cost(NamedTuple):
    """Rough nanoseconds for one run, worked out from sizes so that all machines agree."""

    metrics: float = 0
    step: float = 1


class Problem(eqx.Module):
    """The part that every problem shares. A subclass may also set `optimum`, the solution θ*."""

    def in_domain(self, theta: PyTree) -> ArrayLike:
        """Tell whether θ is admissible. A run that is not is counted as lost."""
        return True

    def check(self) -> None:
        """Raise if a study should not start."""

    def cost(self) -> Cost:
        """Return the nanoseconds of `metrics` and of a step. They may thin the default record."""
        return Cost()

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


class Sealed(eqx.Module):
    """A problem that solves for its answers when it is built, so its inputs must not change."""

    _inputs: eqx.AbstractClassVar[tuple[str, ...]]
    _checksum: np.ndarray = eqx.field(repr=False)

    def _seal(self) -> None:
        for value in jax.tree.leaves(list(vars(self).values())):
            if isinstance(value, np.ndarray):
                freeze(value)
        self._checksum = _sum_inputs(self)

    def check(self) -> None:
        if self._checksum != _sum_inputs(self):
            name = type(self).__name__
            raise ValueError(
                f"this {name} was changed after it was built, as by eqx.tree_at, so its exact "
                f"answers are stale; build a new {name}(...)"
            )

    def is_derived(self, field: dataclasses.Field[Any]) -> bool:
        """Tell whether a built-in field was solved for, so that other machines may round it."""
        return not field.repr or field.name == "optimum"


def _sum_inputs(problem: Sealed) -> np.ndarray:
    leaves = jax.tree.leaves([getattr(problem, name) for name in problem._inputs])
    return np.array(zlib.crc32(b"".join(map(digest, leaves))))


class TwoTimeScaleProblem(Problem):
    """Minimise f(θ), given a gradient oracle H that is right only once ω solves E[G] = 0.

    θ, ω and the sample x are any pytrees of arrays. Write the methods in ordinary JAX, for one run.
    Keep numbers in fields, as in any Equinox module: new values then compile nothing. Any array
    of H or G may be a `Sparse`.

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
        return moved(theta, jnp.negative(alpha), gradient)

    def update_omega(self, theta: PyTree, omega: PyTree, x: PyTree, beta: ArrayLike) -> PyTree:
        """Return ω − βG."""
        residual = shaped_like(omega, self.residual(theta, omega, x), "residual", "omega")
        return moved(omega, jnp.negative(beta), residual)

    def check_two_time_scale(self) -> None:
        """Raise if this instance has no H and G."""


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
    def direction(self, theta: Array, x: PyTree) -> Any:
        """Return b_t − A_t θ, as an array or a `Sparse`."""

    def default_start(self) -> ArrayLike | None:
        """Return the θ₀ for an algorithm that is given none, or None for zero."""
        return None

    def extend(self, theta: Array) -> Array:
        """Return the vector that `direction` moves: θ, then any auxiliary variables' start."""
        return theta

    def restrict(self, extended: Array) -> Array:
        """Undo `extend`. Metrics and results see this part alone."""
        return extended

    def nearest_optimum(self, theta: Array) -> Any:
        """Return the solution nearest to θ, where there are many, or None if none is known."""
        return getattr(self, "optimum", None)

    def metrics(self, theta: Array) -> dict[str, Array]:
        """Return the scalars to record, by name."""
        optimum = getattr(self, "optimum", None)
        if optimum is None:
            raise TypeError(f"{type(self).__name__} needs an `optimum` or its own `metrics`")
        return {"error": jnp.sum((theta - jnp.asarray(optimum)) ** 2)}


def shaped_like(template: PyTree, value: PyTree, method: str, name: str) -> PyTree:
    """Return what a user's method gave, unless it would broadcast into a wrong answer."""

    def shape(leaf: Any) -> Any:
        return ("Sparse", jnp.shape(leaf.values)) if is_sparse(leaf) else jnp.shape(leaf)

    structure: Any
    leaves, structure = jax.tree.flatten(value, is_sparse)
    parts, expected = jax.tree.flatten(template, is_sparse)
    if structure != expected or not all(
        is_sparse(leaf) or shape(leaf) == shape(part)
        for leaf, part in zip(leaves, parts, strict=True)
    ):
        raise ValueError(
            f"{method} returns shape {jax.tree.map(shape, value, is_leaf=is_sparse)}; "
            f"it must match {name}, {jax.tree.map(shape, template, is_leaf=is_sparse)}"
        )
    for leaf, part in zip(leaves, parts, strict=True):
        if is_sparse(leaf) and not is_sparse(part):
            _check_sparse(leaf, jnp.shape(part), method, name)
    return value


def _check_sparse(sparse: Any, shape: tuple[int, ...], method: str, name: str) -> None:
    axes = sparse.index if isinstance(sparse.index, tuple) else (sparse.index,)
    whole = all(eqx.is_array_like(i) and jnp.result_type(i).kind in "iu" for i in axes)
    if not whole or not 0 < len(axes) <= len(shape):
        raise TypeError(
            f"{method} returns a Sparse with the index {sparse.index!r:.100}; it must be an "
            f"integer or an array of them, or a tuple of these for the axes of {name}, {shape}"
        )
    for index, length in zip(axes, shape, strict=False):
        if not is_traced(index) and not np.all((-length <= index) & (index < length)):
            raise ValueError(f"{method} returns a Sparse at {index}, outside {name}, {shape}")
    wanted = jnp.broadcast_shapes(*map(jnp.shape, axes)) + shape[len(axes) :]
    if jnp.shape(sparse.values) != wanted:
        raise ValueError(
            f"{method} returns a Sparse whose values have shape {jnp.shape(sparse.values)}; "
            f"they must match {name}[index], {wanted}"
        )
