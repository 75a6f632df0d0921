"""Long arrays, which a kernel loops over: every length, shared memory, and the size of the code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

import tts_jax as tts
from tests.fusion.compare import assert_same, fused, reference, rng_for, trace
from tts_jax.fusion import Kernel, TooLargeError, fastest_kernel, native, stages

pytestmark = pytest.mark.usefixtures("x64")


def whole(name, *shapes, lanes=5):
    """Small whole numbers, whose sums are the same in any order."""
    rng = rng_for(name)
    return [rng.integers(-3, 4, (lanes, *shape)).astype(float) for shape in shapes]


def check(function, *arrays, ulps=0):
    options = {"longest_unrolled": 4}
    assert_same(fused(function, *arrays, **options), reference(function, *arrays), ulps)
    arrays = [np.broadcast_to(arrays[0][0], arrays[0].shape), *arrays[1:]]
    mixed = fused(function, *arrays, varying=[False] + [True] * len(arrays[1:]), width=2, **options)
    assert_same(mixed, reference(function, *arrays), ulps)


def algebra(A, x):
    sums = x @ x, x.sum(), (-abs(x) - 1).max(), (x + 5).min(), (x > -4).all(), (x > 3).any()
    return sums, A @ x, x[:3] @ A, A.T @ A[:, :2], A.sum(0), (A * x).T, x[::-2] + 1


@pytest.mark.parametrize(
    ("length", "register"), [(5, 8), (23, 8), (32, 8), (77, 8), (37, 4), (11, 2)]
)
def test_any_length_on_any_size_of_register(length, register, monkeypatch):
    monkeypatch.setattr(native, "doubles_per_register", lambda: register)
    check(algebra, *whole(length, (3, length), (length,)))


def stepping(step):
    """Repeat a step, as often in every lane and as often as each lane likes."""

    def function(A, x, y):
        counts = 3, abs(x[0]).astype(int)
        return [lax.fori_loop(0, n, lambda _, c: step(*c), (A, x, y)) for n in counts]

    return function


STEPS = {
    "an average": lambda A, x, y: (A, (new := x + A[0] @ x), y + 2 * (new - x)),
    "a swap": lambda A, x, y: (A, y, x),
    "a shift": lambda A, x, y: (A, y, x + y),
    "one result twice": lambda A, x, y: (A, x + y, x + y),
    "a transpose": lambda A, x, y: (A + A.T, x, y),
    "a reversal": lambda A, x, y: (A, x[::-1] + y, jnp.roll(y, 2)),
    "a square": lambda A, x, y: (A @ A % 3, x @ A % 5, y),
    "each needs the other's old value": lambda A, x, y: (
        A + jnp.outer(x, y) % 2,
        A[1] + x,
        A[:, 2],
    ),
    "the old value after a sum": lambda A, x, y: (A, (new := x + 1), y + (new @ y) % 3 * x),
    "a row of itself": lambda A, x, y: (A - A[y[0].astype(int)], x, y + 1),
    "a row updated": lambda A, x, y: (A.at[y[0].astype(int)].add(A[2] + x), A[1], y + 1),
    "a branch": lambda A, x, y: (A, *lax.cond(x @ y > 0, lambda: (x - y, y), lambda: (x, x + y))),
    "a branch that swaps": lambda A, x, y: (
        A,
        *lax.cond(x[1] > 0, lambda: (y, x), lambda: (x, -y)),
    ),
    "an inner scan": lambda A, x, y: (lax.scan(lambda c, r: (c + r, c), x, A)[1] % 7, y, x),
    "a long chain": lambda A, x, y: (
        A,
        lax.fori_loop(0, 300, lambda _, z: 1 - z, x, unroll=True),
        y,
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_overwrites_only_what_it_has_finished_with(name):
    check(stepping(STEPS[name]), *whole(name, (9, 9), (9,), (9,)))


def test_an_update_waits_for_a_sum_that_reads_in_another_order():
    """The array takes several passes of a loop, so a write can come before a read."""
    check(
        stepping(lambda total, x, y: (total + x[::-1] @ y, x + 1, y)),
        *whole("order", (), (77,), (77,)),
    )


def test_what_a_loop_never_changes_is_computed_before_it():
    def loop(A, x, within):
        def matrix():
            return (A @ A.T)[::-1] % 3 + A.sum()

        made = matrix()
        step = matrix if within else lambda: made
        return lax.fori_loop(0, 3, lambda _, c: (step() @ c[0] % 5, step()[0]), (x, x))

    arrays = whole("steady", (40, 40), (40,))
    check(lambda *x: loop(*x, True), *arrays)
    inside, outside = (
        Kernel(trace(lambda *x, at=at: loop(*x, at), *arrays), [True, True], longest_unrolled=8)
        for at in (True, False)
    )
    assert inside.cost < 1.5 * outside.cost


def walk(table, links, x, start):
    """Follow links through a table, whose rows move x. One index is drawn a pass ahead."""

    def step(k, carry):
        x, at, total = carry
        drawn = (3 * k + start.astype(int)) % 11 - 2  # at times outside the table
        for row in table[drawn], table.at[jnp.stack([at, -at])].get(mode="clip").sum(0):
            x = (x + (row @ x) % 3 * row) % 5
        return x, links[links[at, 0].astype(int), 1].astype(int), total + drawn

    counts = 0, 4, abs(x[0]).astype(int)
    return [lax.fori_loop(0, n, step, (x, 1, 0)) for n in counts]


def test_prefetching_changes_no_result(monkeypatch):
    arrays = whole("walk", (7, 37), (7, 2), (37,), ())

    def prefetches():
        kernel = Kernel(trace(walk, *arrays), [False, False, True, True], longest_unrolled=4)
        return kernel._text.count("llvm.prefetch"), kernel._text.count("@prefetch_rows")

    assert prefetches() == (0, 0)
    monkeypatch.setattr(stages, "DISTANT_BYTES", 0)
    assert all(prefetches())
    check(walk, *arrays)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i1"])
def test_rows_of_an_odd_length_are_read_from_an_aligned_copy(dtype):
    def read(table, i):
        i = i.astype(int)
        return table[i % 2, i], lax.dynamic_slice(table, (1, i, i), (1, 2, 9)), table[1, i, i]

    tables, indices = (x.astype(dtype) for x in whole("aligned", (2, 5, 13), ()))
    kernel = Kernel(trace(read, tables, indices), [False, True], longest_unrolled=4)
    assert kernel._aligned == {0: 64 if dtype == "i1" else 16}
    by_row = tables[:, None], indices[:, None]
    for outputs in kernel.bind((5, 1))(*by_row), kernel.bind((5, 1), by_row[0])(by_row[1]):
        assert_same([x[:, 0] for x in outputs], reference(read, tables, indices))


@pytest.mark.parametrize("use", [jnp.argmax, jnp.cumsum, lambda row: row[2], lambda row: row[:3]])
def test_an_aligned_row_may_be_read_by_scalar_code_alone(use):
    check(lambda table, i: use(table[i.astype(int)]), *whole("scalar", (5, 13), ()))


def test_a_row_found_from_floats_does_not_depend_on_where_chunks_begin():
    class Wandering(tts.LinearProblem):
        rows: np.ndarray
        scales: np.ndarray

        def init_sample(self, key):
            return 0.5

        def next_sample(self, key, x):
            return self.scales[0] * jax.random.normal(key) + self.scales[1] * jnp.sin(x)

        def direction(self, theta, x):
            row = jnp.asarray(self.rows)[(200 * x).astype(int)]
            return (x - row @ theta) * row

        def metrics(self, theta):
            return {"sum": theta.sum()}

    problem = Wandering(rng_for("wander").normal(size=(2000, 50)) / 7, np.array([0.3, 3.0]))
    lsa = tts.LSA(problem, 0.1, initial=np.zeros(50))
    ends = [tts.run(lsa, steps=300, seeds=16, record=x).final["theta"] for x in ([300], range(301))]
    np.testing.assert_array_equal(*ends)


def test_draws_and_functions_of_any_length():
    def draws(x, key):
        key = jax.random.key(key.astype(int))
        uniform = jax.random.uniform(key, x.shape, minval=np.nextafter(-1, 0))
        return uniform, jax.random.randint(key, x.shape, 0, 9), jnp.exp(x), jnp.sin(x), jnp.tanh(x)

    x, seeds = whole("draws", (7, 301), ())
    check(draws, x, seeds, ulps=8)
    uniform = reference(draws, x, seeds)[0]  # XLA's own erf_inv is coarse in the tails
    assert_same(fused(lax.erf_inv, uniform, longest_unrolled=4), [special.erfinv(uniform)], 32)


def test_the_code_does_not_grow_with_the_arrays():
    def size(length):
        jaxpr = trace(algebra, *whole("size", (3, length), (length,), lanes=1))
        return fastest_kernel(jaxpr, [True, True], 10_000).size

    assert size(32 * 1000 + 3) == size(32 * 100 + 3)


def test_arrays_that_would_overflow_the_stack_are_refused():
    jaxpr = trace(lambda x: (y := x * jnp.arange(10**7)) * y[::-1].sum() + y, np.ones(1))
    with pytest.raises(TooLargeError, match="32 MB"):
        Kernel(jaxpr, [True], longest_unrolled=8)


def wide_algorithms():
    rng, slow, fast = rng_for("wide"), tts.PowerLaw(0.01, 1, 100), tts.PowerLaw(0.01, 2 / 3, 100)
    mdp, features = tts.catalog.garnet(30, 2, 3), rng.normal(size=(30, 45)) / 7
    return {
        "lqr": lambda x: tts.NestedLoop(tts.catalog.random_lqr(19, 6), slow, 0.01 * x, 2, clip=1),
        "tdc": lambda x: tts.TwoTimeScaleSGD(
            tts.PolicyEvaluation(mdp, features, 0.9, trace_decay=0.5), 0.01 * x, fast, average=True
        ),
        "gtd2": lambda x: tts.LSA(tts.PolicyEvaluation(mdp, features, 0.9, method="gtd2"), 0.1 * x),
        "noise": lambda x: tts.LSA(tts.GaussianLinear(np.eye(21), np.ones(21), 0.1, 1), 0.1 * x),
    }


@pytest.mark.parametrize(
    ("name", "settings"), [("lqr", 1), ("tdc", 1), ("gtd2", 33), ("noise", 33)]
)
def test_wide_problems_agree_with_scan(name, settings):
    axes = {"x": np.linspace(0.5, 1, settings)}
    ours, theirs = (
        tts.sweep(wide_algorithms()[name], axes, steps=150, seeds=3, record=[150], backend=backend)
        for backend in ("fused", "scan")
    )
    for metric in ours.data:
        np.testing.assert_allclose(ours.data[metric], theirs.data[metric], rtol=1e-9)
    np.testing.assert_allclose(ours.final["theta"], theirs.final["theta"], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("size", "backend"), [(300, "fused"), (400, "scan")])
def test_a_matrix_that_outgrows_the_cache_is_left_to_xla(size, backend):
    class Halving(tts.LinearProblem):
        A: np.ndarray

        def init_sample(self, key):
            return jax.random.bernoulli(key) * 0.0

        def next_sample(self, key, x):
            return x

        def direction(self, theta, x):
            return x - self.A @ theta

        def metrics(self, theta):
            return {"sum": theta.sum()}

    result = tts.run(tts.LSA(Halving(np.eye(size)), 0.5, initial=np.ones(size)), steps=3, seeds=2)
    assert result.backend == backend
    np.testing.assert_array_equal(result.final["theta"], 1 / 8)
