"""The means h and g of a problem's oracles, on the host: exact for a built-in one, else sampled.

Use everything here inside `float64_scope`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from tts_jax._arguments import real_array
from tts_jax._precision import is_key, private_copy
from tts_jax.algorithms.base import Algorithm
from tts_jax.algorithms.two_time_scale import TwoTimeScaleSGD
from tts_jax.problems.base import TwoTimeScaleProblem
from tts_jax.theory import oracles
from tts_jax.theory.limits import TheoryError
from tts_jax.theory.oracles import CHAINS, LENGTH

# Each chain holds a dense copy of θ and ω, and a chunk holds all its samples.
MAX_UNKNOWNS, MAX_SAMPLE_ENTRIES = 2**16, 2**12
# A batch of samples is this many times their correlation time, and at most this many chunks.
BATCH_TIMES, MAX_BATCH_CHUNKS = 12, 128
WATCHED_ENTRIES = 16

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

_compiled = functools.cache(eqx.filter_jit)


def _compiled_afresh(function: Callable[..., Any]) -> Callable[..., Any]:
    """JAX's caches would not notice a change in a global that the user's code reads."""
    return eqx.filter_jit(lambda *arguments: function(*arguments))


class MeanFields:
    """A problem, with its functions from `oracles` compiled on first use.

    `effort` is the number of chunks of samples behind a sampled derivative. `compiler` is the
    `jit` for a problem that holds the user's code.
    """

    def __init__(
        self,
        problem: TwoTimeScaleProblem,
        seed: int = 0,
        effort: int = 4,
        compiler: Compiler = _compiled_afresh,
    ):
        problem.check()
        sgd = private(TwoTimeScaleSGD(problem, 0, 0))
        self.problem: Any = sgd.problem
        # A subclass may have changed the oracles, and not the exact answers that it inherits.
        built_in = type(problem).__module__.startswith("tts_jax.")
        self.exact = built_in and hasattr(problem, "exact_critic")
        self.effort, self.rng = effort, np.random.default_rng(seed)
        self._compile: Compiler = _compiled if self.exact else functools.cache(compiler)
        self.key, key = jax.random.split(jax.random.key(seed, impl="threefry2x32"))
        shapes: Any = _compiled(describe) if self.exact else describe
        (theta, self.omega_shapes, x, *_), self.metric_names = shapes(sgd, key)
        self.slow, self.fast, entries = (
            sum(leaf.size for leaf in jax.tree.leaves(tree))
            for tree in (theta, self.omega_shapes, x)
        )
        require("the state (θ, ω)", self.slow + self.fast, MAX_UNKNOWNS)
        require("a sample x", entries, MAX_SAMPLE_ENTRIES)
        starts, self.x = self.call(oracles.begin, key)
        self.starts = np.asarray(starts)
        self.start = self.starts[0]
        if not (np.isfinite(self.start).all() and self.allows(self.start)):
            raise ValueError("the problem's init returns a θ or ω that is not finite or in_domain")
        # The user's own property may need concrete arrays.
        known = getattr(problem, "optimum", getattr(problem, "minimiser", None))
        self.optimum = None if known is None else self._as_point(known)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._compile(function)(self.problem, *arguments)

    def allows(self, point: np.ndarray) -> bool:
        unbounded = type(self.problem).in_domain is TwoTimeScaleProblem.in_domain
        return unbounded or bool(self.call(oracles.in_domain, point))

    def objective(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return f and ∇f, or inf and zero outside the domain."""
        if not hasattr(self.problem, "objective"):
            raise TheoryError("the problem has no `objective`")
        point = self.with_theta(self.start, theta)
        try:
            value, gradient = self.call(oracles.objective, point)
        except (jax.errors.JAXTypeError, ValueError) as error:
            raise TheoryError(f"JAX cannot differentiate the objective: {error!s:.200}") from error
        usable = np.isfinite(value) and np.isfinite(gradient).all() and self.allows(point)
        return (float(value), np.asarray(gradient)) if usable else (np.inf, np.zeros(self.slow))

    def with_theta(self, point: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return np.concatenate([theta, point[self.slow :]])

    def _as_point(self, optimum: PyTree) -> np.ndarray:
        theta = real_array("optimum", np.hstack([*map(np.ravel, jax.tree.leaves(optimum))]))
        if len(theta) != self.slow:
            raise ValueError(f"optimum has {len(theta)} entries; it must have θ's {self.slow}")
        return self.with_theta(self.start, theta)


class Chains:
    """Independent chains in the steady state of a fixed θ. Every pass sees the same samples.

    `memory` is the longest integrated autocorrelation time among the entries of x and their
    squares; it is 1 for independent samples. If `mixed` is false it is only a lower bound.
    """

    def __init__(self, fields: MeanFields, point: np.ndarray):
        self.fields, self.point, self.x, self._used = fields, point, fields.x, 0
        self.batch = 1  # chunks
        while True:
            total: Any = 0
            for chunk in self.chunks(self.batch):
                total += _moments(chunk) / self.batch
            self.x, self._used = jax.tree.map(lambda x: x[-1], chunk), self._used + self.batch
            means, squares = total
            variances = squares.mean(0) - means.mean(0) ** 2
            varies = variances > 1e-12 * squares.mean(0)
            shares = means.var(0)[varies] / variances[varies]
            self.memory = max(1.0, self.batch * LENGTH * shares.max(initial=0))
            self.mixed = self.batch * LENGTH >= BATCH_TIMES * self.memory
            if self.mixed or self.batch == MAX_BATCH_CHUNKS:
                break
            self.batch *= 2

    def critic_step_limit(self) -> float:
        """Return 2E[μ]/E[μ²], for the spectral radius μ of a sample's ∂G/∂ω.

        For a scalar ω and independent samples, that is the largest β stable in mean square.
        """
        (chunk,), fields = self.chunks(1), self.fields
        gains = np.asarray(fields.call(oracles.critic_gains, self.point, chunk, fields.key))
        if not np.isfinite(gains).all():
            raise TheoryError("the derivative of the problem's residual in ω is not finite")
        return float(2 * gains.mean() / np.mean(gains**2)) if gains.any() else np.inf

    def chunks(self, count: int, at: np.ndarray | None = None) -> Iterator[PyTree]:
        """Yield samples. At another point they use the same draws, after a batch to settle."""
        x, fields, skipped = self.x, self.fields, 0 if at is None else min(self.batch, 8)
        for i in range(-skipped, count):
            index = np.array(self._used + skipped + i, np.uint32)
            point = self.point if at is None else at
            x, chunk = fields.call(oracles.draw, point, x, fields.key, index)
            if i >= 0:
                yield chunk

    def means(self, points: np.ndarray, chunks: Any) -> np.ndarray:
        """Return each chain's mean of (H, G) over some chunks, at one point or at its own."""
        spread = jnp.asarray(np.broadcast_to(points, (CHAINS, len(self.point))))
        total, count = np.zeros(spread.shape), 0
        for chunk in chunks:
            total += np.asarray(self.fields.call(oracles.chain_means, spread, chunk))
            count += 1
        if not np.isfinite(total).all():
            raise TheoryError("the problem's gradient or residual is not finite on its samples")
        return total / count

    def long_run_covariance(self, point: np.ndarray, count: int) -> np.ndarray:
        """Return the limit of n Cov(mean of n samples of (H, G)), by batch means."""
        size = 2 * self.batch
        batches = max(count // size, 2)
        chunks = self.chunks(size * batches)
        means = [self.means(point, itertools.islice(chunks, size)) for _ in range(batches)]
        return size * LENGTH * np.atleast_2d(np.cov(np.vstack(means), rowvar=False))


def require(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise TheoryError(f"{name} has {size:,} entries, and the limit for this is {limit:,}")


def private(tree: PyTree) -> PyTree:
    """Copy every array to the device, with floats as float64."""
    return jax.tree.map(lambda x: jnp.asarray(private_copy(x)) if eqx.is_array(x) else x, tree)


def describe(algorithm: Algorithm, key: Any) -> tuple[PyTree, list[str]]:
    """Check one step. Return the shapes of the state, and the metrics' names in their order."""
    names: list[str] = []

    def once(key: Any) -> PyTree:
        state = algorithm.step(algorithm.init(key), 0, key)
        names.extend(algorithm.measure(state))
        return state

    return jax.eval_shape(once, key), names


def _moments(chunk: PyTree) -> np.ndarray:
    """Return each chain's mean, and mean square, of some entries of x and of their squares."""
    leaves = [np.asarray(x, float) for x in jax.tree.leaves(chunk) if not is_key(x)]
    rows = [np.zeros((LENGTH, CHAINS, 1)), *(x.reshape(LENGTH, CHAINS, -1) for x in leaves)]
    entries = np.concatenate([x[..., :: 1 + x.shape[-1] // WATCHED_ENTRIES] for x in rows], -1)
    with np.errstate(all="ignore"):
        first, second, fourth = (x.mean(0) for x in (entries, entries**2, (entries**2) ** 2))
    if not np.isfinite(fourth).all():
        raise TheoryError("the problem's samples are not finite at a fixed θ; check its `sample`")
    return np.stack([np.hstack([first, second]), np.hstack([second, fourth])])
