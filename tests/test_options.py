"""Algorithm 1's warm-up, clipping, averaging and optimisers, the nested loop, and sparse steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tts_jax as tts
from tests.problems import BACKENDS, Clock
from tests.test_lqr import INTEGRATOR


class Table(tts.TwoTimeScaleProblem):
    """Each step moves two rows of θ, which may be the same one, and one entry of ω."""

    sparse: bool = True
    rows: int = 7

    def init(self, key):
        return jnp.ones((self.rows, 3)), jnp.zeros(self.rows), self.sample(key, None, None)

    def sample(self, key, x, theta):
        uniforms = jax.random.uniform(key, (3,))
        return (uniforms[:2] * self.rows).astype(int) - 2, uniforms[2]

    def gradient(self, theta, omega, x):
        H = tts.Sparse(x[0], theta[x[0]] * jnp.arange(3) - omega[x[0], None])
        return H if self.sparse else jnp.zeros_like(theta).at[H.index].add(H.values)

    def residual(self, theta, omega, x):
        G = tts.Sparse(x[0][0], omega[x[0][0]] - 5 * x[1] - theta[x[0][1], 1])
        return G if self.sparse else jnp.zeros_like(omega).at[G.index].add(G.values)

    def metrics(self, theta, omega):
        return {"corner": theta[0, 0]}


def path(algorithm, steps):
    """Return the states after 0, 1, … steps of a user's own loop."""

    def step(state, k):
        return algorithm.step(state, k, jax.random.fold_in(jax.random.key(1), k)), state

    return jax.lax.scan(step, algorithm.init(jax.random.key(0)), jnp.arange(steps + 1))[1]


def assert_same_finals(first, second):
    for name, values in first.final.items():
        np.testing.assert_allclose(values, second.final[name], atol=1e-12)


@pytest.mark.parametrize(
    "options", [{}, {"warmup": 5, "clip": 0.2, "average": True}, {"optimizer": optax.adam(1.0)}]
)
def test_a_sparse_step_is_the_dense_one(options):
    sparse, dense = (tts.NestedLoop(Table(s), 0.2, 0.3, 2, **options) for s in (True, False))
    expected = tts.run(dense, steps=100, seeds=5, backend="scan")
    assert_same_finals(expected, tts.run(sparse, steps=100, seeds=5, backend="fused"))


def test_a_table_far_too_large_to_unroll_fuses_with_every_option():
    sgd = tts.TwoTimeScaleSGD(Table(rows=100_000), 0.2, 0.3, warmup=5, clip=0.2, average=True)
    assert_same_finals(
        *(tts.run(sgd, steps=200, seeds=3, record=[200], backend=b) for b in BACKENDS)
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_run_is_lost_through_one_entry_of_a_large_table(backend):
    class Poisoned(Clock):
        def init(self, key):
            return 0.0, jnp.zeros(1000), 0.0

        def residual(self, theta, omega, x):
            return tts.Sparse(999, jnp.where(theta == 30, jnp.nan, 0))

        def metrics(self, theta, omega):
            return {"time": theta}

    sgd = tts.TwoTimeScaleSGD(Poisoned(), 1, 1)
    result = tts.run(sgd, steps=50, seeds=2, record=[29, 30], backend=backend)
    assert result.data["time"].values.tolist() == [[29, np.inf]] * 2
    assert result.data["diverged"].all()


def test_the_warm_up_and_the_nested_loop_count_samples():
    assert path(tts.TwoTimeScaleSGD(Clock(), 1, 1, warmup=3), 5).theta.tolist() == [
        0,
        0,
        0,
        0,
        1,
        2,
    ]
    states = path(tts.NestedLoop(Clock(), lambda k: k, 1, critic_steps=3, warmup=3), 9)
    assert states.theta.tolist() == [0] * 6 + [5] * 3 + [5 + 8]
    assert len(set(states.omega[1:].tolist())) == 9


def test_the_average_is_that_of_the_iterates_since_the_warm_up(x64):
    sgd = tts.TwoTimeScaleSGD(Table(), 0.2, 0.3, warmup=4, average=True)
    states = path(sgd, 30)
    last = jax.tree.map(lambda x: x[-1], states)
    np.testing.assert_allclose(sgd.iterates(last)["average"], states.theta[4:].mean(0))
    assert jax.tree.map(float, sgd.measure(last)) == pytest.approx(
        {"corner": float(states.theta[4:, 0, 0].mean()), "last_corner": float(last.theta[0, 0])}
    )


def test_clipping_shortens_long_steps_and_no_others(x64):
    free, clipped = (tts.TwoTimeScaleSGD(Table(), 0.1, 0.1, clip=c) for c in (None, 0.25))
    states = path(clipped, 60)
    unclipped = jax.vmap(lambda state: free.step(state, 0, jax.random.key(0)))(states)
    wanted = (unclipped.theta - states.theta)[:-1].reshape(60, -1)
    lengths = np.linalg.norm(wanted, axis=1, keepdims=True)
    assert lengths.min() < 0.25 < lengths.max()
    taken = np.diff(states.theta, axis=0).reshape(60, -1)
    np.testing.assert_allclose(taken, wanted * np.minimum(1, 0.25 / lengths), atol=1e-14)
    assert np.abs(np.diff(states.omega, axis=0)).max() == pytest.approx(0.25)


def test_the_optimiser_moves_theta_as_in_optax(x64):
    schedule = optax.exponential_decay(0.1, 10, 0.5)
    states = path(tts.TwoTimeScaleSGD(Table(False), schedule, 0.3, optimizer=optax.adam(1.0)), 12)
    adam, theta = optax.adam(schedule), states.theta[0]
    memory = adam.init(theta)
    for k in range(12):
        omega, x = jax.tree.map(lambda leaf, k=k: leaf[k], (states.omega, states.x))
        update, memory = adam.update(Table(False).gradient(theta, omega, x), memory)
        theta = optax.apply_updates(theta, update)
    np.testing.assert_allclose(states.theta[-1], theta, rtol=1e-6)  # optax's own k is a float32


def test_the_safeguards_keep_the_runs_that_an_independent_simulation_kept():
    def lost(lqr, beta, offset, **options):
        steps = tts.PowerLaw(1, 1, offset), tts.PowerLaw(beta, 2 / 3, offset)
        sgd = tts.TwoTimeScaleSGD(lqr, *steps, **options)
        return tts.run(sgd, steps=10_000, seeds=256, metrics="error").data["diverged"].mean()

    plain = tts.catalog.paper_lqr(critic="plain")
    assert (lost(plain, 1, 1, clip=1e300), lost(plain, 1, 1, clip=1)) == (1, 0)
    unstable = tts.LQR(**INTEGRATOR, critic="implicit")
    assert (lost(unstable, 0.1, 1000, warmup=1), lost(unstable, 0.1, 1000, warmup=5000)) == (1, 0)


@pytest.mark.parametrize(
    ("H", "message"),
    [
        (lambda i: jnp.zeros(3), r"gradient returns shape \(3,\); it must match theta, \(7, 3\)"),
        (lambda i: tts.Sparse(i, 1.0), r"gradient .* must match theta\[index\], \(3,\)"),
        (lambda i: tts.Sparse(i / 2, jnp.zeros(3)), "gradient .* must be an integer"),
        (lambda i: tts.Sparse(7, jnp.zeros(3)), "gradient returns a Sparse at 7, outside theta"),
    ],
)
def test_an_oracle_of_the_wrong_shape_is_refused_by_name(H, message):
    class Wrong(Table):
        def gradient(self, theta, omega, x):
            return H(x[0][0])

    for options in ({}, {"clip": 1}, {"optimizer": optax.sgd(1.0)}):
        with pytest.raises((TypeError, ValueError), match=message):
            tts.run(tts.TwoTimeScaleSGD(Wrong(), 0.1, 0.1, **options), steps=1, seeds=1)


def test_an_optimiser_that_searches_along_a_line_is_refused():
    with pytest.raises(TypeError, match=r"^optimizer needs more than a gradient.*optax\.adam"):
        tts.run(tts.TwoTimeScaleSGD(Table(), 0.1, 0.1, optimizer=optax.lbfgs()), steps=1, seeds=1)


@pytest.mark.parametrize(
    "options",
    [
        {"warmup": -1},
        {"clip": 0},
        {"average": "yes"},
        {"optimizer": optax.adam},
        {"critic_steps": 0},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} is"):
        tts.NestedLoop(Table(), 0.1, 0.1, **options)
