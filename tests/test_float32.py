"""`dtype="float32"`: what is narrowed, and what must not suffer from it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import tts_jax as tts
from tests.problems import BACKENDS, Clock, rotation_lsa
from tts_jax._precision import float64_scope
from tts_jax.engine.jaxprs import equations
from tts_jax.engine.single import in_float32

both_backends = pytest.mark.parametrize("backend", BACKENDS)


def in_both(algorithm, **options):
    return [tts.run(algorithm, dtype=dtype, **options) for dtype in ("float64", "float32")]


def one_step(step, *arguments):
    """Return the next state in float64 and in float32, for each row of the arguments."""
    with float64_scope():
        both = jax.jit(jax.vmap(lambda *args: (step(*args), in_float32(step)(*args))))
        return jax.tree.map(np.asarray, both(*arguments))


class Recursion(tts.Algorithm):
    """A state that is a dict of arrays, and a function of it and the step."""

    start: dict
    following: object = eqx.field(static=True)

    def init(self, key):
        return self.start

    def step(self, state, k, key):
        return self.following(state, k)

    def measure(self, state):
        return {"size": sum(jnp.sum(x**2) for x in state.values())}

    def iterates(self, state):
        return state


# The same study, up to rounding.


def actor_critic():
    problem = tts.RegularizedMDP(tts.catalog.garnet(4, 2, 2), discount=0.9, temperature=0.1)
    return tts.TwoTimeScaleSGD(problem, 0.01, 0.1, average=True)


def chain():
    As, bs = [[[0.2, 0.1], [0, 1]], [[1.8, 0], [0.3, 1]]], [[1, 0.3], [1, 0.7]]
    return tts.FiniteLinear(As, bs, transitions=[[0.9, 0.1], [0.1, 0.9]])


STUDIES = {
    "lqr": lambda: tts.TwoTimeScaleSGD(tts.LQR(A=0.5, B=1, Q=1, R=1), 1e-3, 1e-2),
    "lsa": lambda: rotation_lsa(vector_noise=1),
    "actor-critic": actor_critic,
    "halving": lambda: tts.HalvingLSA(chain(), 1.0),
    "batch means": lambda: tts.BatchMeans(tts.RichardsonRomberg(chain(), 0.2), 0.9, 3),
    "traces": lambda: tts.LSA(tts.catalog.random_walk(trace_decay=0.5), 0.05),
    "adam": lambda: tts.NestedLoop(
        tts.catalog.strongly_convex(), 0.01, 0.1, 2, optimizer=optax.adam(1.0)
    ),
}


@pytest.mark.parametrize("name", STUDIES)
def test_a_seed_takes_the_path_that_it_takes_in_float64(name):
    metric = "gap" if name == "actor-critic" else "error"
    wide, narrow = in_both(STUDIES[name](), steps=1000, seeds=16, metrics=metric, backend="fused")
    assert (wide.settings["dtype"], narrow.settings["dtype"]) == ("float64", "float32")
    assert narrow.final["theta"].dtype == np.float64
    assert 1e-11 < np.abs(narrow.final["theta"] - wide.final["theta"]).max() < 1e-5
    np.testing.assert_allclose(narrow.data[metric], wide.data[metric], rtol=1e-3, atol=1e-9)


def test_the_back_ends_agree():
    lsa, options = tts.LSA(chain(), 0.1), {"steps": 200, "seeds": 4, "dtype": "float32"}
    fused, scan = (tts.run(lsa, backend=backend, **options).final for backend in BACKENDS)
    for name in ("theta", "average"):
        np.testing.assert_allclose(scan[name], fused[name], rtol=0, atol=1e-6)


def test_matrix_products_and_functions_of_the_state_are_float32():
    def loss(weights, inputs):
        hidden = jax.nn.relu(jax.checkpoint(jnp.tanh)(inputs @ weights))
        return lax.cond(hidden[0] > 0, lambda: jnp.exp(hidden @ weights), lambda: hidden).sum()

    def step(state):
        weights, inputs = state
        inputs = lax.fori_loop(0, 2, lambda _, y: y + 0.1 * (y @ weights), inputs)
        weights -= 0.01 * jax.grad(loss)(weights, inputs)
        return [weights, jax.nn.one_hot(jnp.argmax(weights[0]), 3)]  # a decision on the new ones

    rng = np.random.default_rng(0)
    state = [rng.normal(size=(8, 3, 3)) / 2, rng.normal(size=(8, 3))]
    with float64_scope():
        jaxpr = jax.make_jaxpr(in_float32(step))([x[0] for x in state])
    costly = [e for e in equations(jaxpr) if e.primitive.name in ("dot_general", "tanh", "exp")]
    assert len(costly) > 6
    assert {str(e.outvars[0].aval.dtype) for e in costly} == {"float32"}
    (wide, _), (narrow, _) = one_step(step, state)
    np.testing.assert_allclose(narrow, wide, rtol=0, atol=1e-7)


def test_solvers_and_marked_code_keep_float64():
    def step(state):
        matrix, x, *_ = state
        root = lax.while_loop(lambda y: jnp.abs(y * y - x) > 1e-14, lambda y: (y + x / y) / 2, x)
        with jax.named_scope("float64"):
            slope = (jax.jit(jnp.exp)(x + 1e-7) - jnp.exp(x)) / 1e-7
        return [matrix, x, root, jnp.linalg.solve(matrix, jnp.ones(2))[0], slope]

    matrix, x = np.array([[[1, 1], [1 + 1e-9, 1 - 1e-9]]]), np.array([2.0])
    *_, root, solution, slope = one_step(step, [matrix, x, x, x, x])[1]
    np.testing.assert_allclose(root, np.sqrt(2), rtol=1e-14)
    np.testing.assert_allclose([solution, slope], [[0.5], [np.exp(2)]], rtol=1e-6)


def test_a_large_table_is_still_updated_in_place():
    """A kernel that copied or converted the table would be too large to compile."""

    def following(state, k):
        table, row = state["table"], k % 7
        new = table.at[row].add(0.5 * jnp.tanh(1 - table[row]))
        return {"table": lax.cond(k > 0, lambda: new, lambda: new.at[0].set(0.0))}

    walk = Recursion({"table": np.zeros((100_000, 3))}, following)
    result = tts.run(walk, steps=8, seeds=1, backend="fused", dtype="float32")
    expected = np.where(np.arange(100_000) < 7, 0.5 * np.tanh(1), 0)
    np.testing.assert_allclose(result.final["table"][0, :, 0], expected, rtol=1e-6)


# Small steps.

RATE, LATE = 1e-9, 1e9
# Each moves from 1 towards 1.3 at the rate of 1e-9 a step, to first order.
UPDATES = {
    "increment": lambda w, x, k: w - RATE * (w - x),
    "running mean": lambda w, x, k: w + (x - w) / (k + LATE),
    "weighted mean": lambda w, x, k: ((k + LATE) * w + x) / (k + LATE + 1),
    "mixture": lambda w, x, k: (1 - RATE) * w + RATE * x,
    "mixture at a rate from the state": lambda w, x, k: (
        (w + RATE * x * x / 1.3) / (1 + RATE * x / 1.3)
    ),
    "matrix": lambda w, x, k: (jnp.eye(2) - RATE * jnp.diag(x / 1.3)) @ w + RATE * x,
    "matrix and a multiple": lambda w, x, k: (
        (0.7 * jnp.eye(2) - RATE * jnp.diag(x / 1.3)) @ w + RATE * x + 0.3 * w
    ),
    "exponential": lambda w, x, k: w * jnp.exp(RATE * (x - w)),
    "projection": lambda w, x, k: (y := w + RATE * (x - w)) / jnp.maximum(1, jnp.sqrt(y @ y) / 9),
    "difference": lambda w, x, k: w + 0.5 * ((1 - 2 * RATE) * w + 2 * RATE * x - w),
    "entries": lambda w, x, k: w.at[k % 2].set((1 - 2 * RATE) * w[k % 2] + 2 * RATE * x[0]),
    "branch": lambda w, x, k: lax.cond(k % 2, lambda: w + 2 * RATE * (x - w), lambda: w),
    "loop": lambda w, x, k: lax.fori_loop(0, 2, lambda _, y: y + RATE / 2 * (x - y), w),
    "loop in the direction": lambda w, x, k: (
        w + RATE * lax.fori_loop(0, 2, lambda _, y: y - w / 2, x)
    ),
}


def all_updates(state, k):
    x = state["x"]
    new = {name: update(state[name], x, k) for name, update in UPDATES.items()}
    delayed = (1 - 2 * RATE) * state["earlier"] + 2 * RATE * x
    return new | {"delayed": delayed, "earlier": state["delayed"], "x": x}


@both_backends
def test_small_steps_add_up_however_they_are_written(backend):
    names = [*UPDATES, "delayed"]
    start = dict.fromkeys([*names, "earlier"], np.ones(2)) | {"x": np.full(2, 1.3)}
    options = {"steps": 1000, "seeds": 1, "backend": backend, "dtype": "float32"}
    final = tts.run(Recursion(start, all_updates), **options).final
    assert np.float32(1) + np.float32(RATE) * np.float32(0.3) == 1  # plain float32 never moves
    for name in names:
        np.testing.assert_allclose(final[name] - 1, 1000 * RATE * 0.3, rtol=1e-5, err_msg=name)


def test_a_small_constant_step_goes_all_the_way():
    alpha, steps, naive = 1e-4, 120_000, np.float32(0)
    for _ in range(steps):
        naive += np.float32(alpha) * (np.float32(1.3) - naive)
    lsa = tts.LSA(tts.GaussianLinear(A=1, b=1.3), alpha)
    final = tts.run(lsa, steps=steps, seeds=1, dtype="float32").final
    left = 1.3 * (1 - alpha) ** steps
    assert 1.3 - naive > 50 * left
    np.testing.assert_allclose(1.3 - final["theta"], left, rtol=0.02)
    mean = 1.3 - (1.3 - left * (1 - alpha)) / (alpha * (steps + 1))
    np.testing.assert_allclose(final["average"], mean, rtol=1e-7)


def test_a_long_average_is_that_of_float64():
    lsa = tts.LSA(tts.GaussianLinear(A=1, b=1.3, vector_noise=1), 0.1)
    wide, narrow = in_both(lsa, steps=1_000_000, seeds=8, record=[1_000_000])
    np.testing.assert_allclose(narrow.final["average"], wide.final["average"], rtol=0, atol=1e-7)


def test_a_step_below_the_range_of_float32_is_taken():
    lsa = tts.LSA(tts.GaussianLinear(A=1, b=1e-20), 1e-50)
    final = tts.run(lsa, steps=10, seeds=1, dtype="float32").final
    np.testing.assert_allclose(final["theta"], 1e-69, rtol=1e-6)


def test_a_clipped_update_keeps_a_tiny_change_and_a_huge_gradient():
    class Own(Clock):
        def init(self, key):
            return 0.0, jnp.ones(2), 0.0

        def gradient(self, theta, omega, x):
            return -1e25 * omega[0]

        def update_omega(self, theta, omega, x, beta):
            return (1 - beta) * jnp.eye(2) @ omega

        def metrics(self, theta, omega):
            return {"theta": theta}

    sgd = tts.TwoTimeScaleSGD(Own(), 1.0, RATE, clip=0.5)
    final = tts.run(sgd, steps=100, seeds=1, metrics="theta", dtype="float32").final
    np.testing.assert_allclose(final["theta"], 50, rtol=1e-6)
    np.testing.assert_allclose(1 - final["omega"], 100 * RATE, rtol=1e-5)


def test_counters_and_schedules_are_exact_late_in_a_run():
    k = np.array([2**24 + 1, 2**31 + 1, 2**40 + 1])

    def step(k, state):
        theta, clock, *_ = state
        alpha = tts.PowerLaw(2, 0.6)(k) * (k * (k + 1.0) / 2 - k * (k - 1.0) / 2 > 0)
        return [theta + alpha * (1 - theta), clock + 1, clock * 3 % 2, jnp.sin(0.1 * clock)]

    theta, clock, parity, wave = one_step(step, k, [np.zeros(3), *[1.0 * k] * 3])[1]
    np.testing.assert_allclose(theta, 2 * (k + 1.0) ** -0.6, rtol=1e-14)
    np.testing.assert_array_equal([clock, parity], [k + 1, k % 2])
    np.testing.assert_allclose(wave, np.sin(0.1 * k), atol=1e-12)


# Draws.


def test_discrete_draws_tell_chances_apart_that_float32_cannot():
    """The first outcome's chance is set to within 1e-12 of the uniform that will decide it."""

    def step(key, state):
        logit, stored, *_ = state
        u = jax.random.uniform(key)
        ways = [
            lambda p: ~jax.random.bernoulli(key, p),
            lambda p: jnp.searchsorted(jnp.stack([p, 1]), u, side="right"),
            lambda p: jnp.argmax(jnp.stack([p, 1]) > stored),
            lambda p: u / p >= 1,
            lambda p: (stored / p).astype(int) > 0,
            lambda p: lax.fori_loop(0, 1, lambda _, x: x + (stored >= p), 0.0),
            lambda p: jax.random.categorical(key, jnp.stack([0, 1e15 * (stored - p)])),
        ]
        outcomes = [draw(jax.nn.sigmoid(logit)) for draw in ways]
        return [logit, stored, jnp.array(outcomes, float)]

    with float64_scope():
        keys = jax.random.split(jax.random.key(0), 64)
        u = np.asarray(jax.vmap(jax.random.uniform)(keys))
    second = np.arange(64) % 2
    p = u + np.where(second, -1e-12, 1e-12)
    outcomes = one_step(step, keys, [np.log(p / (1 - p)), u, np.zeros((64, 7))])[1][2]
    np.testing.assert_array_equal(outcomes, np.tile(second[:, None], 7))


def test_an_index_in_a_float_table_survives_even_when_it_is_kept_for_the_next_step():
    def step(table, state):
        weight, kept, _ = state
        chosen = jnp.where(weight > 0, table[1], jnp.tanh(weight))
        return [weight, chosen, kept.astype(int)]

    table = np.array([[0.0, 2**24 + 1]])
    _, kept, index = one_step(step, table, [np.ones(1), table[:, 1], np.zeros(1, int)])[1]
    assert kept == index == 2**24 + 1


def test_the_tails_of_continuous_draws_are_kept():
    def step(key, state):
        far = jax.random.truncated_normal(key, state[0], 9.0)
        return [state[0], jax.random.normal(key), far, state[0] * jax.random.exponential(key)]

    with float64_scope():
        keys = jax.random.split(jax.random.key(0), 64)
    wide, narrow = one_step(step, keys, [np.full(64, 6.0)] * 4)
    np.testing.assert_array_equal(narrow[1], wide[1])
    np.testing.assert_allclose(narrow[2:], wide[2:], rtol=2e-7)


# Lost runs and metrics.


def test_a_state_whose_square_overflows_is_lost():
    lsa = tts.LSA(tts.GaussianLinear(A=1, b=0), 3.0, initial=1)  # θ is (−2)^k
    result = tts.run(lsa, steps=80, seeds=1, record=[40, 80], dtype="float32")
    assert result.data["diverged"].all()
    np.testing.assert_array_equal(result.data["last_error"], [[4.0**40, np.inf]])


def test_metrics_see_a_distance_that_float32_cannot():
    problem = tts.GaussianLinear(A=1, b=1.3)
    lsa = tts.LSA(problem, 1e-30, initial=1.3 + 1e-10)
    result = tts.run(lsa, steps=1, seeds=1, dtype="float32")
    np.testing.assert_allclose(result.data["error"], 1e-20, rtol=1e-5)
