"""float64 inside, and the user's own JAX left as it was."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import tts_jax as tts
from tests.problems import BACKENDS, Clock, clock, paper_sgd, rotation_lsa

both_backends = pytest.mark.parametrize("backend", BACKENDS)


def pulled_to(target):
    class Pulled(Clock):
        def init(self, key):
            return jnp.zeros(jnp.shape(target), jnp.float32), 0, 0

        def gradient(self, theta, omega, x):
            return theta - target

        def metrics(self, theta, omega):
            return {"sum": theta.sum()}

    return clock(Pulled())


@both_backends
def test_the_users_settings_neither_change_nor_matter(backend):
    def study():
        before = dict(jax.config.values)
        result = tts.run(paper_sgd("plain", scale=900.0), steps=200, seeds=5, backend=backend)
        assert jax.config.values == before
        return result

    expected = study()
    assert expected.data["diverged"].any()
    assert jnp.ones(1).dtype == jnp.float32
    assert type(expected.final["theta"]) is np.ndarray
    assert expected.final["theta"].dtype == expected.data["gap"].dtype == np.float64
    with (
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
        jax.disable_jit(True),
    ):
        xr.testing.assert_identical(study().data, expected.data)


@both_backends
def test_an_algorithm_that_the_users_jit_has_seen_keeps_its_digits(backend):
    lsa = tts.LSA(tts.GaussianLinear(1, 1 + 1e-10), 1)
    own = jax.jit(lambda key: lsa.step(lsa.init(key), 0, key).theta)
    own(jax.random.key(0))
    assert tts.run(lsa, steps=1, seeds=1, backend=backend).final["theta"] == 1 + 1e-10
    assert (jnp.ones(1) + lsa.problem.b).dtype == jnp.float32


def test_exact_answers_keep_their_digits_too():
    lqr = tts.catalog.paper_lqr()
    own = jax.jit(lambda gain: lqr.value(gain))
    assert own(lqr.optimum).dtype == jnp.float32
    assert lqr.value(lqr.optimum) == pytest.approx(6.9578202411, abs=1e-10)


@both_backends
@pytest.mark.parametrize("value", [[0.1, 1 + 1e-10], 1 + 1e-10])
def test_a_closure_that_the_users_jit_has_seen_keeps_its_digits(backend, value):
    target = np.array(value)
    own = jax.jit(lambda x: x + target)
    own(1.0)
    theta = tts.run(pulled_to(target), steps=1, seeds=1, backend=backend).final["theta"]
    np.testing.assert_array_equal(theta[0], value)
    assert own(1.0).dtype == jnp.float32


@both_backends
def test_a_closure_still_works_for_the_user_afterwards(backend):
    target = np.array([0.1, 0.7])
    tts.run(pulled_to(target), steps=1, seeds=1, backend=backend)
    np.testing.assert_allclose(jnp.ones(2) + target, [1.1, 1.7], rtol=1e-6)


def test_a_constant_rounded_by_the_user_gets_a_warning():
    with pytest.warns(tts.PrecisionWarning, match="0.1"):
        tts.run(pulled_to(jnp.array([1, 0.1])), steps=1, seeds=1)
    exact = tts.run(pulled_to(jnp.array([1, 0.5])), steps=1, seeds=1)
    assert exact.final["theta"].tolist() == [[1, 0.5]]


def test_a_run_inside_a_transformation_is_refused():
    with pytest.raises(TypeError, match="traced by jit"):
        jax.jit(lambda size: tts.run(rotation_lsa(size), steps=1, seeds=1))(0.1)
    with pytest.raises(TypeError, match=r"matrix_noise is traced.*sweep"):
        jax.jit(lambda noise: rotation_lsa(noise=noise))(0.1)
