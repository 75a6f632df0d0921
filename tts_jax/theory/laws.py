"""The law of the samples, as the few linear maps that the moments of the error need.

With e = θ − θ* and ζ_t = b_t − A_t θ*, the vector x = (1, e) has no additive noise:

    x_t = (I − α Ã_t) x_{t−1}        Ã_t = [[0, 0], [−ζ_t, A_t]]

So E[x] and E[xxᵀ] need only u ↦ E[Ã u] and X ↦ E[Ã X Ãᵀ]. Their arguments have a leading axis
for the states of the chain that drives the samples (see `chain`). I.i.d. data have one state.
"""

import abc
import functools
from collections.abc import Iterator

import numpy as np

from tts_jax.theory.limits import BATCH_ENTRIES, seconds


def augmented(matrices: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return Ã from A and ζ. Leading axes are kept."""
    columns = np.concatenate([-noise[..., None], matrices], axis=-1)
    return np.concatenate([np.zeros_like(columns[..., :1, :]), columns], axis=-2)


class Law(abc.ABC):
    """The law of Ã_t. The defaults are those of i.i.d. data."""

    generator = np.zeros((1, 1))
    start = np.ones(1)
    noiseless = False

    def __init__(self, A: np.ndarray):
        self.A, self.size = A, len(A) + 1
        # E ζ is zero by the definition of θ*. Computing it would leave a bias of rounding error.
        self.mean = augmented(A, np.zeros(len(A)))

    @property
    def states(self) -> int:
        return len(self.start)

    @property
    def footprint(self) -> int:
        """The entries that `sandwich` holds at once for each X."""
        return self.size**2

    def drift(self, u: np.ndarray) -> np.ndarray:
        """Return E[Ã u] for each vector u along the last axis."""
        return (u.reshape(-1, self.size) @ self.mean.T).reshape(u.shape)

    @abc.abstractmethod
    def sandwich(self, X: np.ndarray) -> np.ndarray:
        """Return E[Ã X Ãᵀ] for each matrix X, symmetric or not, along the last two axes."""

    @abc.abstractmethod
    def cost(self, count: int) -> float:
        """Return the seconds that `sandwich` takes for a batch of this many."""


class Independent(Law):
    """I.i.d. samples, with the further moments that the bounds need."""

    @abc.abstractmethod
    def adjoint(self, X: np.ndarray) -> np.ndarray:
        """Return E[Ãᵀ X Ã] for one matrix."""

    @abc.abstractmethod
    def matrix_variance(self) -> float:
        """Return σ_A², an upper bound on E‖A_t − A‖² in the spectral norm."""


class Gaussian(Independent):
    """Entries of A_t and b_t with independent noise, so E[Ã X Ãᵀ] = Ā X Āᵀ + tr(N X) I."""

    def __init__(
        self, A: np.ndarray, optimum: np.ndarray, matrix_noise: float, vector_noise: float
    ):
        super().__init__(A)
        self.matrix_noise, self.noiseless = matrix_noise, not (matrix_noise or vector_noise)
        self.identity = np.diag(np.arange(self.size) > 0).astype(float)
        self.noise_form = matrix_noise**2 * self.identity
        self.noise_form[0, 1:] = self.noise_form[1:, 0] = matrix_noise**2 * optimum
        self.noise_form[0, 0] = matrix_noise**2 * optimum @ optimum + vector_noise**2

    def sandwich(self, X: np.ndarray) -> np.ndarray:
        variance = np.tensordot(X, self.noise_form)[..., None, None]
        return self.mean @ X @ self.mean.T + variance * self.identity

    def adjoint(self, X: np.ndarray) -> np.ndarray:
        return self.mean.T @ X @ self.mean + np.trace(X[1:, 1:]) * self.noise_form

    def matrix_variance(self) -> float:
        # For standard normal entries E‖Z‖ ≤ 2√d and Var‖Z‖ ≤ 1; and ‖Z‖ ≤ ‖Z‖_F.
        return self.matrix_noise**2 * min(len(self.A) ** 2, 4 * len(self.A) + 1)

    def cost(self, count: int) -> float:
        return count * seconds(4 * self.size**3, 3 * self.size**2)


class Finite(Independent):
    """Finitely many samples, drawn with the given probabilities."""

    def __init__(self, A: np.ndarray, probabilities: np.ndarray, flops: float):
        super().__init__(A)
        self.probabilities, self.flops = probabilities, flops
        self.noiseless = len(probabilities) == 1

    @abc.abstractmethod
    def matrices(self, samples: slice) -> np.ndarray:
        """Return Ã for some of the samples."""

    @abc.abstractmethod
    def _sandwich_one(self, X: np.ndarray) -> np.ndarray: ...

    def sandwich(self, X: np.ndarray) -> np.ndarray:
        batch = X.reshape(-1, self.size, self.size)
        if self._tabulates(len(batch)):
            return (batch.reshape(len(batch), -1) @ self._kronecker).reshape(X.shape)
        return np.reshape([self._sandwich_one(matrix) for matrix in batch], X.shape)

    def cost(self, count: int) -> float:
        samples = len(self.probabilities)
        if self._tabulates(count):
            return seconds(2 * (samples + count) * self.size**4, 4 * samples * self.size**2)
        return count * seconds(self.flops, 2 * self.flops / self.size, calls=5)

    def matrix_variance(self) -> float:
        return sum(
            float(weights @ np.linalg.norm(matrices[:, 1:, 1:] - self.A, 2, axis=(1, 2)) ** 2)
            for weights, matrices in self._batches()
        )

    def _tabulates(self, count: int) -> bool:
        """Tell whether a batch is large enough to pay for forming E[Ã ⊗ Ã]."""
        return count > self.size

    @functools.cached_property
    def _kronecker(self) -> np.ndarray:
        moments = np.zeros((self.size**2, self.size**2))
        for weights, matrices in self._batches():
            rows = np.sqrt(weights)[:, None] * matrices.reshape(len(weights), -1)
            moments += rows.T @ rows
        return moments.reshape(4 * [self.size]).transpose(1, 3, 0, 2).reshape(moments.shape)

    def _batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        length = 4 * BATCH_ENTRIES // self.size**2 + 1
        for first in range(0, len(self.probabilities), length):
            samples = slice(first, first + length)
            yield self.probabilities[samples], self.matrices(samples)


class Dense(Finite):
    """Samples given as a stack of matrices Ã."""

    def __init__(self, stack: np.ndarray, probabilities: np.ndarray):
        A = np.tensordot(probabilities, stack, 1)[1:, 1:]
        super().__init__(A, probabilities, flops=4 * stack.size * stack.shape[1])
        self.stack = stack
        # As (row, sample, column), either product of a sandwich is a single one of two matrices.
        self._roots = (np.sqrt(probabilities)[:, None, None] * stack).transpose(1, 0, 2).copy()

    def matrices(self, samples: slice) -> np.ndarray:
        return self.stack[samples]

    def _sandwich_one(self, X: np.ndarray) -> np.ndarray:
        tall, wide = self._roots.reshape(-1, self.size), self._roots.reshape(self.size, -1)
        return (tall @ X).reshape(wide.shape) @ wide.T

    def adjoint(self, X: np.ndarray) -> np.ndarray:
        tall, wide = self._roots.reshape(-1, self.size), self._roots.reshape(self.size, -1)
        return tall.T @ (X @ wide).reshape(tall.shape)


class LowRank(Finite):
    """Samples Ã = shared + Σ_r left[r] right[r]ᵀ, with factors of shape (sample, rank, size).

    A sandwich costs O(d²) a sample, where a dense one costs O(d³).
    """

    def __init__(
        self, left: np.ndarray, right: np.ndarray, shared: np.ndarray, probabilities: np.ndarray
    ):
        self.left, self.right, self.shared = left, right, shared
        self._varying = _sum_outer(probabilities[:, None, None] * left, right)
        flops = 4 * (left.size + 2 * len(shared) ** 2) * len(shared)
        super().__init__((shared + self._varying)[1:, 1:], probabilities, flops)

    def matrices(self, samples: slice) -> np.ndarray:
        return self.shared + self.left[samples].mT @ self.right[samples]

    def _sandwich_one(self, X: np.ndarray) -> np.ndarray:
        return self._expand(X, self.left, self.right, self.shared, self._varying)

    def adjoint(self, X: np.ndarray) -> np.ndarray:
        return self._expand(X, self.right, self.left, self.shared.T, self._varying.T)

    def _expand(
        self,
        X: np.ndarray,
        left: np.ndarray,
        right: np.ndarray,
        shared: np.ndarray,
        varying: np.ndarray,
    ) -> np.ndarray:
        inner = (right.reshape(-1, self.size) @ X).reshape(right.shape) @ right.mT
        weighted = np.einsum("j,jrs,jra->jsa", self.probabilities, inner, left, optimize=True)
        total = _sum_outer(weighted, left)
        if shared.any():
            total += shared @ X @ (shared + varying).T + varying @ X @ shared.T
        return total


class Stacked(Law):
    """Copies of one recursion that see the same samples, with step sizes `scales` · α.

    The state is x = (1, e₁, e₂, …).
    """

    def __init__(self, base: Law, scales: tuple[float, ...]):
        super().__init__(np.kron(np.diag(scales), base.A))
        self.base, self.generator, self.start = base, base.generator, base.start
        self.noiseless = base.noiseless
        blocks = 1 + np.arange(len(self.A)).reshape(len(scales), -1)
        self._copies = [
            (scale, np.append(0, block)) for scale, block in zip(scales, blocks, strict=True)
        ]

    @property
    def footprint(self) -> int:
        return len(self._copies) ** 2 * self.base.footprint

    def drift(self, u: np.ndarray) -> np.ndarray:
        total = np.zeros_like(u)
        for scale, index in self._copies:
            total[..., index] = scale * self.base.drift(u[..., index])
        return total

    def sandwich(self, X: np.ndarray) -> np.ndarray:
        total = np.zeros_like(X)
        for row_scale, rows in self._copies:
            for scale, columns in self._copies:
                block = np.s_[..., rows[:, None], columns]
                total[block] = row_scale * scale * self.base.sandwich(X[block])
        return total

    def cost(self, count: int) -> float:
        return len(self._copies) ** 2 * self.base.cost(count)


def _sum_outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left.reshape(-1, left.shape[-1]).T @ right.reshape(-1, right.shape[-1])
