"""A sparse matrix, laid out for many products with vectors in XLA."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from tts_jax.problems.lanes import on_lanes

# Each layer is a term in the compiled code.
MAX_LAYERS = 32
# The runs that take a product side by side.
LANES = 8

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Layers(eqx.Module):
    """Layer n has the nth entry of each row. The rest of a long row is listed apart.

    XLA adds up layers several times faster than it scatters a list of entries.
    """

    columns: np.ndarray  # the layers, and then the rest
    values: np.ndarray
    labels: np.ndarray | None
    long_rows: np.ndarray  # the row of each of the rest
    shape: tuple[int, int] = eqx.field(static=True)

    def __init__(self, shape: Any, rows: Any, columns: Any, values: Any, labels: Any = None):
        """Take the entries, in any order. `labels` say which factor may scale each one."""
        self.shape, size = tuple(shape), shape[0]
        order, counts = np.argsort(rows, kind="stable"), np.bincount(rows, minlength=size)
        rows = rows[order].astype(np.int64)
        layer = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        depth = min(math.ceil(1.2 * len(rows) / size), counts.max(), MAX_LAYERS)
        rest = layer >= depth
        self.long_rows = padded(rows[rest].astype(np.int32))
        places = np.where(rest, depth * size + np.cumsum(rest) - 1, layer * size + rows)

        def laid_out(x: np.ndarray, dtype: Any) -> np.ndarray:
            result = np.zeros(depth * size + len(self.long_rows), dtype)
            result[places] = x[order]
            return result

        self.columns, self.values = laid_out(columns, np.int32), laid_out(values, float)
        self.labels = None if labels is None else laid_out(labels, np.int32)

    def times(self, factors: Array | None = None) -> Callable[[Array], Array]:
        """Return the product with columns, each entry scaled by the row of factors it names."""
        values = self.values[:, None] * (1 if factors is None else take(factors, self.labels))
        end = len(self.values) - len(self.long_rows)

        def product(vectors: Array) -> Array:
            def terms(part: slice) -> Array:
                return values[part] * take(vectors, self.columns[part])

            layers = (terms(slice(i, i + self.shape[0])) for i in range(0, end, self.shape[0]))
            total = sum(layers, jnp.zeros((self.shape[0], vectors.shape[1])))
            return add(total, self.long_rows, terms(slice(end, None)))

        return product

    def __matmul__(self, vector: Array) -> Array:
        return self.times()(vector[:, None])[:, 0]

    def entries(self, xp: Any = jnp) -> tuple[Any, Any, Any]:
        """Return the row, column and value of each entry, with some zeros."""
        layered = xp.arange(len(self.values) - len(self.long_rows)) % self.shape[0]
        return xp.append(layered, self.long_rows), self.columns, self.values

    def matrix(self) -> Any:
        """Return the matrix on the host, as a SciPy CSR array."""
        *places, values = self.entries(np)
        return scipy.sparse.csr_array((values, places), self.shape)


@eqx.filter_custom_jvp
def among_runs(matrix: Layers, vector: Array) -> Array:
    """Return `matrix @ vector`, several times faster under `vmap`. No fused kernel holds it."""
    return on_lanes(lambda matrix, vectors: matrix.times()(vectors), LANES, matrix, vector)


among_runs.def_jvp(lambda primals, tangents: eqx.filter_jvp(Layers.__matmul__, primals, tangents))


def take(array: Array, places: Any) -> Array:
    """Return `array[places]`, without checks of places that are known to be there."""
    return jnp.asarray(array).at[places].get(**_UNCHECKED)


def add(array: Array, places: Any, terms: Array) -> Array:
    return array.at[places].add(terms, **_UNCHECKED)


def padded(array: np.ndarray) -> np.ndarray:
    """Lengthen an array to a power of two, so that similar models share a compilation."""
    extra = len(array) and 2 ** (len(array) - 1).bit_length() - len(array)
    return np.concatenate([array, np.zeros((extra, *array.shape[1:]), array.dtype)])
