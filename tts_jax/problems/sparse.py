"""An array that is zero but for a few entries, so that a step need not touch the others."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree


class Sparse(eqx.Module):
    """`zeros.at[index].add(values)`, which an oracle may return in place of an array.

    `index` is an integer, an array of integers, or a tuple of these for the leading axes, and
    `values` has the shape of `array[index]`. Repeated indices add up. As in JAX, a negative index
    counts from the end, and one past the end is dropped.

    It can be scaled, negated and added to any array. A sparse vector takes `@`.

    >>> (2 * Sparse(1, jnp.array([3.0, 4.0]))).to_dense((2, 2)).tolist()
    [[0.0, 0.0], [6.0, 8.0]]
    """

    index: Any
    values: ArrayLike

    __array_ufunc__ = None  # so that NumPy leaves `number * sparse` to this class

    def to_dense(self, shape: tuple[int, ...]) -> Array:
        """Return the array of this shape that it stands for."""
        return self + jnp.zeros(shape, jnp.result_type(self.values, float))

    def __mul__(self, number: ArrayLike) -> "Sparse":
        return Sparse(self.index, jnp.multiply(number, self.values))

    def __neg__(self) -> "Sparse":
        return Sparse(self.index, jnp.negative(self.values))

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Sparse):
            return jnp.asarray(other).at[self.index].add(self.values)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), self._listed(), other._listed())

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: ArrayLike) -> Array:
        return -self + other

    def __matmul__(self, vector: ArrayLike) -> Array:
        return jnp.sum(jnp.asarray(vector)[self.index] * self.values)

    def _listed(self) -> "Sparse":
        """Return the same array, with its entries along one axis."""
        axes = self.index if isinstance(self.index, tuple) else (self.index,)
        index = tuple(jnp.broadcast_arrays(*axes))
        values = jnp.reshape(self.values, (index[0].size, *jnp.shape(self.values)[index[0].ndim :]))
        index = tuple(x.ravel() for x in index)
        return Sparse(index if len(index) > 1 else index[0], values)

    __rmul__, __radd__, __rmatmul__ = __mul__, __add__, __matmul__


def is_sparse(value: Any) -> bool:
    return isinstance(value, Sparse)


def moved(tree: PyTree, size: ArrayLike, direction: PyTree) -> PyTree:
    """Return tree + size · direction."""
    return jax.tree.map(lambda value, slope: value + size * slope, tree, direction)


def dense_like(tree: PyTree, direction: PyTree) -> PyTree:
    """Return a direction with each `Sparse` written out in the shape of its part of the tree."""
    return jax.tree.map(
        lambda value, slope: slope.to_dense(jnp.shape(value)) if is_sparse(slope) else slope,
        tree,
        direction,
    )


def squared_norm(tree: PyTree, direction: PyTree) -> Array:
    """Return the squared length of a direction for a tree, without writing it out."""

    def of_part(value: Array, slope: Any) -> Array:
        if not is_sparse(slope):
            return jnp.sum(jnp.square(slope))
        axes = slope.index if isinstance(slope.index, tuple) else (slope.index,)
        same = jnp.array(True)
        for index, length in zip(jnp.broadcast_arrays(*axes), value.shape, strict=False):
            index = jnp.where(index < 0, index + length, index).ravel()
            same &= (index[:, None] == index) & (index < length)
        rows = jnp.reshape(slope.values, (len(same), -1))
        return jnp.sum(jnp.where(same, rows @ rows.T, 0))

    return sum(jax.tree.leaves(jax.tree.map(of_part, tree, direction)), jnp.zeros(()))
