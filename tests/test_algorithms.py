import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tts_jax as tts
from tests.problems import BACKENDS, Clock, Sharp, paper_sgd, rotation_lsa


def own_loop(algorithm, seed, steps):
    """The loop and the keys that the manual describes."""
    init_key, loop_key = jax.random.split(jax.random.key(seed))

    def step(state, k):
        key = jax.random.fold_in(jax.random.fold_in(loop_key, 0), k)
        return algorithm.step(state, k, key), None

    return jax.lax.scan(step, algorithm.init(init_key), jnp.arange(steps))[0]


@pytest.mark.parametrize(
    ("sigma", "last", "average"),
    [
        (0, 9.542369142e-5, 1.996025276e-4),
        (2, 0.07621888071, 3.163166214e-4),
        (5, 0.3980219257, 1.014579972e-3),
        (10, 1.003311467, 4.389098149e-3),
        (20, 1.603250659, 2.397970269e-2),
    ],
)
def test_lsa_matches_the_exact_errors(sigma, last, average):
    lsa = rotation_lsa(step_size=1 / (101 + sigma**2), noise=sigma / np.sqrt(2))
    end = tts.run(lsa, steps=1000, seeds=40_000, record=[1000]).data.isel(step=0)
    for errors, exact in ((end["last_error"], last), (end["error"], average)):
        assert abs(errors.mean() - exact) < 3.5 * errors.std() / 200 + 1e-9 * exact


def test_both_noises_have_their_stated_size():
    problem = tts.GaussianLinear(np.eye(3), [1, 2, 2], matrix_noise=0.5, vector_noise=2)
    theta = tts.run(tts.LSA(problem, 1, initial=[1, 2, 2]), steps=1, seeds=50_000).final["theta"]
    np.testing.assert_allclose(theta.mean(0), [1, 2, 2], atol=0.05)
    np.testing.assert_allclose(np.cov(theta.T), (0.25 * 9 + 4) * np.eye(3), atol=0.15)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_average_includes_the_first_iterate(backend):
    lsa = tts.LSA(tts.GaussianLinear(1, 0), 0.1, initial=1)
    result = tts.run(lsa, steps=100, seeds=1, backend=backend)
    assert result.final["theta"].item() == pytest.approx(0.9**100, rel=1e-12)
    assert result.mean("error")[-1] == pytest.approx(0.0098024918, abs=1e-10)


def test_the_sharp_problem_has_slope_two_thirds():
    beta = tts.PowerLaw(8, 2 / 3, offset=23)
    sgd = tts.TwoTimeScaleSGD(Sharp(), alpha=tts.PowerLaw(4, 1, offset=23), beta=beta)
    result = tts.run(sgd, steps=10**6, seeds=256)
    assert result.backend == "fused"
    assert result.rate("error", window=(1e4, 1e6)).slope == pytest.approx(-2 / 3, abs=0.02)
    assert result.mean("error")[-1] == pytest.approx(3.030e-4, rel=0.06)


def test_omega_and_the_sample_see_the_new_theta():
    class Echo(Clock):
        def residual(self, theta, omega, x):
            return omega - (theta + 100 * x)

        def sample(self, key, x, theta):
            return theta

    sgd = tts.TwoTimeScaleSGD(Echo(), alpha=tts.PowerLaw(6, 1, offset=2), beta=1)
    assert own_loop(sgd, 0, 2)[:3] == (3 + 2, 5 + 100 * 3, 5)


@pytest.mark.parametrize("make", [paper_sgd, rotation_lsa])
def test_a_users_own_scan_gives_the_engines_run(make):
    narrow = own_loop(make(), 5, 200).theta
    with jax.enable_x64(True):
        wide = np.asarray(own_loop(make(), 5, 200).theta)
    assert (narrow.dtype, wide.dtype) == (np.float32, np.float64)
    engine = tts.run(make(), steps=200, seeds=[5]).final["theta"][0]
    np.testing.assert_allclose(engine, wide, rtol=1e-5)
    np.testing.assert_allclose(engine, narrow, atol=1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("make", [lambda x: paper_sgd(scale=x), lambda x: rotation_lsa(x / 200)])
def test_vmap_and_grad_apply_to_step_sizes(make):
    @jax.jit
    def loss(scale):
        algorithm = make(scale)
        return algorithm.measure(own_loop(algorithm, 0, 50))["error"]

    low, high = jax.vmap(loss)(jnp.array([1 - 1e-5, 1 + 1e-5]))
    assert float(jax.grad(loss)(1.0)) == pytest.approx(float(high - low) / 2e-5, rel=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("schedule", "exact"),
    [
        (tts.PowerLaw(2, 1), lambda k: 2 / (k + 1)),
        (lambda k: k * (k + 1) // 2, lambda k: k * (k + 1) // 2),
        (optax.exponential_decay(0.1, 1000, 0.5), lambda k: 0.1 * 0.5 ** (k / 1000)),
    ],
)
def test_schedules_get_a_float64_step(backend, schedule, exact):
    result = tts.run(tts.TwoTimeScaleSGD(Clock(), schedule, 1), steps=1e5, seeds=1, backend=backend)
    assert result.final["theta"].item() == pytest.approx(exact(np.arange(10**5)).sum(), rel=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_users_linear_problem_with_markov_noise(backend):
    class Switching(tts.LinearProblem):
        optimum = np.ones(1)

        def init_sample(self, key):
            return jax.random.randint(key, (), 0, 2)

        def next_sample(self, key, x):
            return jnp.where(jax.random.bernoulli(key, 0.9), x, 1 - x)

        def direction(self, theta, x):
            return 1 - jnp.array([0.2, 1.8])[x] * theta

    result = tts.run(tts.LSA(Switching(), 0.1), steps=20_000, seeds=128, backend=backend)
    assert result.final["average"].mean() == pytest.approx(1.2238, abs=0.008)  # the exact bias
