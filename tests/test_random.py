import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import tts_jax as tts
from tests.problems import BACKENDS
from tts_jax.random import _box_muller


@pytest.fixture(scope="module")
def draws():
    return np.asarray(tts.random.normal(jax.random.key(1), (2**23,)), float)


def test_moments(draws):
    for power in range(1, 7):
        mean, second = stats.norm.moment(power), stats.norm.moment(2 * power)
        assert abs(np.mean(draws**power) - mean) < 4 * np.sqrt((second - mean**2) / draws.size)


def test_distribution(draws):
    counts, _ = np.histogram(stats.norm.cdf(draws), 1000, (0, 1))
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("threshold", [2, 3, 4, 4.5])
def test_tails(draws, sign, threshold):
    beyond = int(np.sum(sign * draws > threshold))
    assert stats.binomtest(beyond, draws.size, stats.norm.sf(threshold)).pvalue > 1e-3


def test_the_two_draws_of_a_block_are_independent(draws):
    cells = (stats.norm.cdf(draws.reshape(-1, 2)) * 32).astype(int) @ [32, 1]
    assert stats.chisquare(np.bincount(cells)).pvalue > 1e-3


def test_box_muller_matches_its_formula_out_to_the_extreme_bits():
    bits = np.random.default_rng(0).integers(0, 2**32, (2, 100_000), np.uint32)
    edges = np.array([0, 1, 2**31 - 1, 2**31, 2**32 - 1], np.uint32)
    radius_bits, angle_bits = np.hstack([bits, np.reshape(np.meshgrid(edges, edges), (2, -1))])
    uniform = (radius_bits.astype("f4") + np.float32(0.5)).astype(float) / 2**32
    radius = np.sqrt(-2 * np.log(uniform)) * np.where(angle_bits % 2, -1, 1)
    angle = angle_bits.view(np.int32) * np.pi / 2**32
    pair = np.array(_box_muller(radius_bits, angle_bits))
    np.testing.assert_allclose(pair, radius * [np.cos(angle), np.sin(angle)], atol=2e-6)
    assert pair.max() == pytest.approx(6.76, abs=0.005)


def test_draws_do_not_depend_on_x64():
    narrow = tts.random.normal(jax.random.key(3), (3, 3))
    with jax.enable_x64(True):
        wide = tts.random.normal(jax.random.key(3), (3, 3))
        assert (narrow.dtype, wide.dtype) == (jnp.float32, jnp.float64)
        np.testing.assert_array_equal(narrow, wide)
    assert tts.random.normal(jax.random.PRNGKey(3), (0, 2)).shape == (0, 2)


def noise_of_runs(backend, steps, seeds):
    """With A = I and a step of 1, θ is the last noise vector, and last_error its squared norm."""

    class Signed(tts.GaussianLinear):
        def metrics(self, theta):
            return {"x": theta[0], "y": theta[1]}

    lsa = tts.LSA(Signed(np.eye(2), [0, 0], vector_noise=1), step_size=1)
    data = tts.run(lsa, steps=steps, seeds=seeds, record=range(1, steps + 1), backend=backend).data
    return np.stack([data["last_x"], data["last_y"]])


def test_draws_are_uncorrelated_across_seeds_steps_and_entries():
    noise = noise_of_runs("fused", steps=512, seeds=2048)
    pairs = [(noise[0], noise[1])]
    for lag in (1, 2, 64):
        pairs += [(noise[:, lag:], noise[:, :-lag]), (noise[..., lag:], noise[..., :-lag])]
    pairs += [(noise[:, 1:, :-1], noise[:, :-1, 1:]), (noise[:, 1:, 1:], noise[:, :-1, :-1])]
    for x, y in pairs:
        assert abs(np.mean(x * y)) < 4 / np.sqrt(x.size)
        assert abs(np.mean((x**2 - 1) * (y**2 - 1))) < 8 / np.sqrt(x.size)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_stream_is_the_one_that_its_version_names(backend):
    """Published seeds depend on these numbers. Changing them needs a new STREAM_VERSION."""
    assert tts.random.STREAM_VERSION == 1
    expected = [-0.1101149, -0.3935617, -0.5141427, -0.2917609]
    np.testing.assert_allclose(noise_of_runs(backend, 2, [7]).ravel(), expected, atol=1e-6)
