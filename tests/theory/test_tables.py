"""Reference values that were computed, and checked by simulation, apart from this library."""

import numpy as np
import pytest

import tts_jax as tts
from tests.theory.cases import IID, MARKOV, assert_digits
from tts_jax import theory

STEPS = [1, 10, 100, 1000, 10**6]


def upper(matrix):
    return matrix[np.triu_indices(len(matrix))]


def test_three_samples_drawn_independently():
    lsa = tts.LSA(IID, 0.1, initial=[1, -1])
    curve = theory.exact_mse(lsa, STEPS)
    assert_digits(
        curve["last_error"], "3.833967303 0.950422436 0.1201778492 0.1201944356 0.1201944356"
    )
    assert_digits(
        curve["error"], "4.145271308 2.155626459 0.0850605515 0.003009815163 2.387366174e-6"
    )
    assert_digits(theory.max_step_size(IID), "0.9877254318")
    assert_digits(np.trace(theory.stationary_covariance(lsa)), "0.1201944356")
    assert_digits(np.trace(theory.asymptotic_covariance(IID)), "2.303047327")
    assert_digits(
        upper(theory.asymptotic_covariance(lsa)), "1.784799559 -0.8060594075 0.6019422934"
    )
    assert not theory.bias(lsa).any()
    assert not theory.first_order_bias(IID).any()
    assert_digits([theory.rho_d(lsa), theory.rho_s(IID, 0.1)], "1.454526065 1.405509909")
    assert_digits(theory.contraction_limit(IID), "0.5762864013")
    assert_digits(theory.mse_bound(lsa, 100), "0.1882913922")


def test_three_samples_in_a_chain():
    lsa = tts.LSA(MARKOV, 0.1, initial=[1, -1])
    curve = theory.exact_mse(lsa, STEPS)
    assert_digits(
        curve["last_error"], "3.833967303 1.047554874 0.4097373865 0.4097522720 0.4097522720"
    )
    assert_digits(
        curve["error"], "4.145271308 2.180146504 0.1518759379 0.01499101906 0.003559421325"
    )
    assert_digits(theory.max_step_size(MARKOV), "0.7938314454")
    assert_digits(np.trace(theory.asymptotic_covariance(MARKOV)), "9.028827962")
    assert_digits(upper(theory.asymptotic_covariance(lsa)), "6.964446110 -2.639423700 1.893415494")
    assert_digits(theory.bias(lsa), "0.008433248839 -0.05896815227")
    assert_digits(theory.first_order_bias(MARKOV), "-0.0317905553 -0.5375564784")
    spread = np.trace(theory.stationary_covariance(lsa))
    assert_digits(spread + np.sum(theory.bias(lsa) ** 2), "0.4097522720")


@pytest.mark.parametrize(
    ("sigma", "printed"),
    [
        (0, "0.01980198020 9.542369142e-5 1.996025276e-4"),
        (2, "0.01904761905 0.07621888071 3.163166214e-4"),
        (5, "0.01587301587 0.3980219257 1.014579972e-3"),
        (10, "0.009950248756 1.003311467 4.389098149e-3"),
        (20, "0.003992015968 1.603250659 2.397970269e-2"),
    ],
)
def test_the_tuner_problem(sigma, printed):
    problem = tts.GaussianLinear([[1, -10], [10, 1]], [-9, 11], matrix_noise=sigma / np.sqrt(2))
    step = theory.max_step_size(problem) / 2
    curve = theory.exact_mse(tts.LSA(problem, step), 1000)
    assert_digits([2 * step, curve["last_error"].item(), curve["error"].item()], printed)
    trace = 2 * sigma**2 / 101 * (1 + step * sigma**2 / (2 - step * (101 + sigma**2)))
    assert np.trace(theory.asymptotic_covariance(problem, step)) == pytest.approx(trace, 1e-12)


@pytest.mark.parametrize(
    ("beta_bar", "printed"),
    [
        (1, "1.2179487179 -0.5512820513 0.6217948718"),
        (0, "0.7205882353 -0.2941176471 0.4264705882"),
    ],
)
def test_two_time_scales(beta_bar, printed):
    A = [[3, 1, 1, 0], [0, 3, 0.5, 1], [1, 0, 2, 1], [-1, 1, 0, 1]]
    limits = theory.two_time_scale_covariance(A, np.eye(4) + 0.5, slow=2, beta_bar=beta_bar)
    np.testing.assert_allclose(12 * limits.fast, [[5, -1], [-1, 9]], rtol=1e-13)
    np.testing.assert_allclose(24 * limits.cross, [[-6, 14], [7, -5]], rtol=1e-13)
    assert_digits(upper(limits.slow), printed)


@pytest.mark.parametrize(
    ("features", "right", "printed"),
    [
        ("tabular", 0.5, "0.2357022604 0.3849001795 1.200000000"),
        ("inverted", 0.5, "0.2357022604 0.3849001795 1.646627942"),
        ("dependent", 0.5, "0.1666666667 0.3849001795 1.579889238"),
        ("tabular", 0.6, "0.2403700850 0.5794419006 1.184198944"),
        ("inverted", 0.6, "0.2403700850 0.5794419006 1.496177192"),
        ("dependent", 0.6, "0.1715938357 0.5794419006 1.485909591"),
        ("boyan", None, "2.9272515993 15.0742407283 2.516884677"),
    ],
)
def test_td_on_the_classic_chains(features, right, printed):
    options = {"method": "td", "sampling": "iid"}
    walk = right and tts.catalog.random_walk(features, right, **options)
    problem = walk or tts.catalog.boyan(**options)
    start = theory.exact_mse(tts.LSA(problem, 0.1), 0)[["mspbe", "value_error"]].to_dataarray()
    assert_digits([*np.sqrt(start.values[:, 0]), theory.max_step_size(problem)], printed)


@pytest.mark.parametrize(
    ("method", "printed"),
    [
        ("td", "1.485909591 1.271142682e-3"),
        ("gtd", "0.742729619 8.461098275e-3"),
        ("gtd2", "0.831006421 1.574418313e-3"),
        ("tdc", "1.021966764 1.422531138e-3"),
        ("tdrc", "0.980203919 1.124729229e-3"),
    ],
)
def test_five_methods_on_the_off_policy_walk(method, printed):
    problem = tts.catalog.random_walk("dependent", 0.6, method=method, sampling="iid")
    curve = theory.exact_mse(tts.LSA(problem, 1 / 16), 1000)
    assert_digits([theory.max_step_size(problem), curve["last_mspbe"].item()], printed)


def test_bairds_example():
    with pytest.raises(theory.UnstableError, match=r"the eigenvalue -0\.2393"):
        theory.max_step_size(tts.catalog.baird(method="td", sampling="iid"))
    curve = theory.exact_mse(tts.LSA(tts.catalog.baird(sampling="iid", ratio=10), 0.005), [0, 1000])
    assert_digits(np.sqrt(curve["last_mspbe_bias"]), "8.2214075959 0.0073785598")
    assert_digits(np.sqrt(curve["last_value_error_bias"]), "5.3184315626 1.9354645367")
    problem = tts.catalog.baird(method="td", sampling="iid")
    values = problem.features.matrix() @ [*6 * [114.4337161], 6.850030342, 335.0012091]
    curve = theory.exact_mse(tts.LSA(problem, 0.01), 1000)
    assert curve["last_value_error_bias"] == pytest.approx(np.mean(values**2), 1e-9)


def test_richardson_romberg_in_a_chain():
    assert_digits(
        theory.bias(tts.RichardsonRomberg(MARKOV, 0.05)), "-0.005513142801 0.001862075256"
    )
