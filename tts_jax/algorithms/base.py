"""What the engine asks of an algorithm."""

import abc

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree


class Algorithm(eqx.Module):
    """A recursion, as pure functions of one run's state.

    They work in your own `lax.scan`, in your precision, and under `vmap` and `grad`.
    """

    @abc.abstractmethod
    def init(self, key: Array) -> PyTree:
        """Return the state before the first step."""

    @abc.abstractmethod
    def step(self, state: PyTree, k: ArrayLike, key: Array) -> PyTree:
        """Take step k, counted from 0."""

    @abc.abstractmethod
    def measure(self, state: PyTree) -> dict[str, Array]:
        """Return the scalars to record, by name."""

    @abc.abstractmethod
    def iterates(self, state: PyTree) -> dict[str, PyTree]:
        """Return the parts of the state that `Result.final` keeps, by name."""

    def in_domain(self, state: PyTree) -> ArrayLike:
        """Tell whether a finite state is admissible."""
        return True

    def check(self, steps: np.ndarray) -> None:
        """Raise if a study should not start. `steps` is a sample of the steps that it will take."""

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)
