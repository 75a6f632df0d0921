"""A matrix that a step reads one row at a time: features, or a data set."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.typing import ArrayLike

from tts_jax._arguments import real_array, real_sparse
from tts_jax.problems.sparse import Sparse


class Rows(eqx.Module):
    """`rows[i]` is a vector for a dense matrix, and a `Sparse` for a SciPy sparse one.

    A sparse matrix is kept as in CSR, padded at the end so that every row can be read as a slice
    of the longest row's length. A sparse identity matrix keeps no arrays at all.
    """

    values: Any  # an array, or None for the identity
    columns: np.ndarray | None
    starts: np.ndarray | None
    shape: tuple[int, int] = eqx.field(static=True)
    longest: int = eqx.field(static=True)

    @classmethod
    def read(cls, name: str, matrix: Any) -> Self:
        """Check an argument. A vector is one column."""
        sparse = scipy.sparse.issparse(matrix)
        matrix = real_sparse(name, matrix) if sparse else real_array(name, matrix)
        if matrix.ndim not in (1, 2) or 0 in matrix.shape:
            raise ValueError(f"{name} has shape {matrix.shape}; it must be a matrix, not empty")
        matrix = matrix.reshape(matrix.shape[0], -1)
        if not sparse:
            return cls(matrix, None, None, matrix.shape, matrix.shape[1])
        matrix, shape = matrix.tocsr(), matrix.shape
        if shape[0] == shape[1] == matrix.nnz and (matrix.diagonal() == 1).all():
            return cls.identity(shape[0])
        longest = max(int(np.diff(matrix.indptr).max()), 1)
        values, columns = (np.pad(x, (0, longest)) for x in (matrix.data, matrix.indices))
        return cls(values, columns.astype(np.int32), matrix.indptr.astype(np.int32), shape, longest)

    @classmethod
    def identity(cls, size: int) -> Self:
        return cls(None, None, None, (size, size), 1)

    @property
    def is_identity(self) -> bool:
        return self.values is None

    @property
    def is_dense(self) -> bool:
        return self.values is not None and self.columns is None

    def __getitem__(self, row: ArrayLike) -> Any:
        if self.values is None:
            return Sparse(row, 1.0)
        if self.columns is None or self.starts is None:
            return jnp.asarray(self.values)[row]
        start, end = lax.dynamic_slice_in_dim(self.starts, row, 2)
        columns, values = (
            lax.dynamic_slice_in_dim(x, start, self.longest) for x in (self.columns, self.values)
        )
        return Sparse(columns, jnp.where(jnp.arange(self.longest) < end - start, values, 0))

    def __matmul__(self, vector: Array) -> Array:
        """Multiply the whole matrix by a vector, in JAX."""
        if self.values is None:
            return vector
        if self.is_dense:
            return jnp.asarray(self.values) @ vector
        rows, columns, values = self.entries()
        products = values * vector[columns]
        return jax.ops.segment_sum(products, rows, self.shape[0], indices_are_sorted=True)

    def entries(self) -> tuple[Any, Any, Any]:
        """Return the row, column and value of each entry of a sparse matrix, with some zeros."""
        rows: Any = np.arange(self.shape[0])
        if self.values is None or self.starts is None:
            return rows, rows, np.ones(len(rows))
        rows = jnp.repeat(rows, jnp.diff(self.starts), total_repeat_length=len(self.values))
        return rows, self.columns, self.values

    def matrix(self) -> Any:
        """Return the matrix on the host, as a NumPy array or a SciPy CSR array."""
        if self.values is None:
            return scipy.sparse.eye_array(self.shape[0], format="csr")
        if self.columns is None:
            return self.values
        parts = self.values[: -self.longest], self.columns[: -self.longest], self.starts
        return scipy.sparse.csr_array(parts, shape=self.shape, copy=True)
