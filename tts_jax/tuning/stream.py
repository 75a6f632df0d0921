"""One path of a problem's samples, read in chunks: as the matrices A_t, or through a probe."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from tts_jax.algorithms import probe
from tts_jax.algorithms.lsa import LSA
from tts_jax.engine.groups import flatten, group_settings
from tts_jax.engine.programs import run_keys
from tts_jax.problems.base import LinearProblem
from tts_jax.tuning.compilation import compiled

CHUNK = 256

Reader = Callable[[LinearProblem, PyTree, PyTree], tuple[PyTree, PyTree]]


class Replay(LinearProblem):
    """Recorded matrices, in their order, and then again from the first."""

    As: np.ndarray

    def init_sample(self, key: Array) -> Array:
        return jnp.asarray(-1)

    def next_sample(self, key: Array, x: Array) -> Array:
        return (x + 1) % len(self.As)

    def direction(self, theta: Array, x: Array) -> Array:
        return -jnp.asarray(self.As)[x] @ theta


class Stream:
    """The samples that an `LSA` would see. Use it inside `float64_scope`."""

    def __init__(self, lsa: LSA, seed: int):
        (self._group,) = group_settings([flatten(lsa, None)], [0], floats=False)
        self._numbers = jax.device_put([x[0] for x in self._group.arrays])
        self._readers: dict[Reader, Callable[..., Any]] = {}
        init_key, self._key = run_keys(jnp.asarray(seed))
        start = self._group.assemble(self._numbers).init(init_key)
        self.shape, self.count, self._x = start.theta.shape, 0, start.x

    def matrices(self, count: int) -> np.ndarray:
        """Return the next A_t, at least `count` of them."""
        return self._read(_matrix, np.zeros(self.shape), count)[1]

    def push(self, vector: Any, step_size: float, count: int) -> tuple[Any, np.ndarray, np.ndarray]:
        """Take steps with a probe u. Return it, and g − 1 and ‖A_t u‖² for each sample."""
        (vector, _), records = self._read(_push, (vector, np.float64(step_size)), count)
        return vector, records[:, 0], records[:, 1]

    def _read(self, reader: Reader, carry: PyTree, count: int) -> tuple[PyTree, np.ndarray]:
        def chunk(numbers: list[Array], key: Array, first: Array, x: PyTree, carry: PyTree) -> Any:
            lsa: Any = self._group.assemble(numbers)

            def step(state: PyTree, k: Array) -> tuple[PyTree, PyTree]:
                x = lsa.draw(jax.random.fold_in(key, k), state[0])
                carry, record = reader(lsa.problem, x, state[1])
                return (x, carry), record

            return lax.scan(step, (x, carry), first + jnp.arange(CHUNK))

        records, read = [], self._readers.setdefault(reader, compiled(chunk))
        for _ in range(0, count, CHUNK):
            arguments = self._numbers, self._key, np.int64(self.count), self._x, carry
            (self._x, carry), record = read(*arguments)
            records.append(record)
            self.count += CHUNK
        if not np.isfinite(values := np.concatenate(records)).all():
            raise ValueError("source gives an A_t that is not finite; check its `direction`")
        return carry, values


def _matrix(problem: LinearProblem, x: PyTree, zero: Array) -> tuple[Array, Array]:
    basis = jnp.eye(zero.size).reshape(-1, *zero.shape)
    columns = jax.vmap(functools.partial(probe.times_matrix, problem, x))(basis)
    return zero, columns.reshape(zero.size, -1).T


def _push(problem: LinearProblem, x: PyTree, carry: PyTree) -> tuple[PyTree, Array]:
    vector, step_size = carry
    image = probe.times_matrix(problem, x, vector)
    record = jnp.stack([probe.excess_growth(vector, image, step_size), jnp.sum(image**2)])
    return (probe.pushed(vector, image, step_size), step_size), record
