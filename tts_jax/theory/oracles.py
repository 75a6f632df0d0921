"""A two-time-scale problem as JAX functions of one flat point, (θ, ω).

The field F = (H, G) is read off the problem's own updates, as their derivative in the step size at
zero. So it includes any preconditioning, such as LQR's whitening, and it is dense.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

# A chunk of samples is this many steps of this many independent chains.
LENGTH, CHAINS = 32, 256
POWER_STEPS = 6


def start(problem: Any, key: Array) -> tuple[PyTree, PyTree, PyTree]:
    theta, omega, x = problem.init(key)
    return *jax.tree.map(lambda leaf: jnp.asarray(leaf, float), (theta, omega)), x


def begin(problem: Any, key: Array) -> tuple[Array, PyTree]:
    """Return each chain's first point, and a sample with the types that `sample` gives."""

    def one(keys: Array) -> tuple[Array, PyTree]:
        theta, omega, x = start(problem, keys[0])
        x = problem.sample(keys[1], jax.tree.map(jnp.asarray, x), theta)
        return _flat((theta, omega)), x

    return jax.vmap(one)(jax.random.split(key, (CHAINS, 2)))


def draw(problem: Any, point: Array, x: PyTree, key: Array, index: Array) -> tuple[PyTree, PyTree]:
    """Return the last samples of a chunk, and all of them, led by (step, chain)."""
    theta, _ = _split(problem, point)

    def step(x: PyTree, keys: Array) -> tuple[PyTree, PyTree]:
        x = jax.vmap(lambda key, x: problem.sample(key, x, theta))(keys, x)
        return x, x

    return lax.scan(step, x, jax.random.split(jax.random.fold_in(key, index), (LENGTH, CHAINS)))


def chain_means(problem: Any, points: Array, chunk: PyTree) -> Array:
    """Return the mean of F along each chain, at that chain's point."""

    def add(total: Array, x: PyTree) -> tuple[Array, None]:
        return total + jax.vmap(lambda point, x: _field(problem, point, x))(points, x), None

    return lax.scan(add, jnp.zeros_like(points), chunk, LENGTH)[0] / LENGTH


def sampled_slopes(problem: Any, point: Array, chunk: PyTree) -> Array:
    """Return the derivative of a chunk's mean of F in ω."""

    def mean(point: Array) -> Array:
        return chain_means(problem, jnp.broadcast_to(point, (CHAINS, len(point))), chunk).mean(0)

    directions = jnp.eye(len(point))[_slow_size(problem) :]
    return lax.map(lambda v: jax.jvp(mean, (point,), (v,))[1], directions).T


def critic_gains(problem: Any, point: Array, chunk: PyTree, key: Array) -> Array:
    """Return the spectral radius of ∂G/∂ω at some samples. It has the units of 1/β."""
    of_omega = jnp.arange(len(point)) >= _slow_size(problem)

    def radius(x: PyTree) -> Array:
        derivative = jax.linearize(lambda point: _field(problem, point, x), point)[1]
        return _power(lambda v: of_omega * derivative(of_omega * v), key, point)

    some, radii = (
        jax.tree.map(lambda x: x[:: LENGTH // 4], chunk),
        jax.vmap(radius, axis_size=CHAINS),
    )
    return lax.scan(lambda _, x: (None, radii(x)), None, some, 4)[1]


def sample_norms(problem: Any, point: Array, x: PyTree, key: Array) -> Array:
    """Return the norms of the derivatives of H and of G, at a sample of each chain."""
    of_omega = jnp.arange(len(point)) >= _slow_size(problem)

    def norm(x: PyTree, rows: Array) -> Array:
        derivative = jax.linearize(lambda point: rows * _field(problem, point, x), point)[1]
        transposed = jax.linear_transpose(derivative, point)
        return jnp.sqrt(_power(lambda v: transposed(derivative(v))[0], key, point))

    return lax.map(
        lambda rows: jax.vmap(norm, (0, None), axis_size=CHAINS)(x, rows),
        jnp.stack([~of_omega, of_omega]),
    )


def critic_point(problem: Any, point: Array) -> Array:
    """Return (θ, ω*(θ))."""
    theta, _ = _split(problem, point)
    return _flat((theta, problem.exact_critic(theta)))


def exact_point(problem: Any, point: Array) -> tuple[Array, Array]:
    """Return the same, and the mean of F there."""
    point = critic_point(problem, point)
    return point, _mean_field(problem, *_split(problem, point))


def exact_slopes(problem: Any, point: Array, in_theta: bool) -> Array:
    """Return the derivative of the mean of F, in θ or in ω."""
    # The other part stays apart, so that no derivative of zero is pushed through its solvers.
    fixed, moving = _split(problem, point), int(not in_theta)
    part, unflatten = ravel_pytree(fixed[moving])

    def field(part: Array) -> Array:
        return _mean_field(problem, *fixed[:moving], unflatten(part), *fixed[moving + 1 :])

    return jax.jacfwd(field)(part)


def metrics(problem: Any, points: Array) -> dict[str, Array]:
    # One at a time, since a large batch of factorisations can hang XLA's threads.
    return lax.map(lambda point: problem.metrics(*_split(problem, point)), points)


def objective(problem: Any, point: Array) -> tuple[Array, Array]:
    """Return f and ∇f."""
    value, gradient = jax.value_and_grad(problem.objective)(_split(problem, point)[0])
    return value, _flat(gradient)


def in_domain(problem: Any, point: Array) -> Array:
    return jnp.all(jnp.asarray(problem.in_domain(_split(problem, point)[0])))


def _field(problem: Any, point: Array, x: PyTree) -> Array:
    theta, omega = _split(problem, point)

    def moved(size: Array) -> Array:
        updates = problem.update_theta, problem.update_omega
        return _flat([update(theta, omega, x, size) for update in updates])

    return jax.jvp(moved, (jnp.zeros(()),), (-jnp.ones(()),))[1]


def _mean_field(problem: Any, *parts: PyTree) -> Array:
    of_omega = getattr(problem, "mean_critic_step", problem.mean_residual)
    return _flat((problem.mean_gradient(*parts), of_omega(*parts)))


def _power(apply: Callable[[Array], Array], key: Array, like: Array) -> Array:
    def step(vector: Array, _: None) -> tuple[Array, Array]:
        size = jnp.linalg.norm(vector := apply(vector))
        return vector / jnp.where(size > 0, size, 1), size

    sizes = lax.scan(step, jax.random.normal(key, like.shape), length=POWER_STEPS)[1]
    return jnp.sqrt(sizes[-1] * sizes[-2])  # over two steps, as a complex pair oscillates


def _flat(tree: PyTree) -> Array:
    return ravel_pytree(tree)[0]


def _split(problem: Any, point: Array) -> tuple[PyTree, PyTree]:
    return ravel_pytree(start(problem, jax.random.key(0))[:2])[1](point)


def _slow_size(problem: Any) -> int:
    return len(_flat(start(problem, jax.random.key(0))[0]))
