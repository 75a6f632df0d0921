"""The TD family, against published values and a plain NumPy implementation."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special

import tts_jax as tts
from tests.gpu import run_on_gpu
from tests.mdp.models import TWO_STATE_LOGITS, awkward, flat, mean_fields, two_state, z_scores
from tests.problems import BACKENDS
from tts_jax.catalog import baird, boyan, random_walk
from tts_jax.problems.sparse import dense_like

GRADIENT_METHODS = ["gtd", "gtd2", "tdc", "tdrc"]
METHODS = ["td", *GRADIENT_METHODS]
TARGET = np.array([[0.2, 0, 0.8], [0.1, 0.6, 0.3], [0.5, 0.5, 0], [1, 0, 0]])
BEHAVIOR = np.array([[0.5, 0, 0.5], [0.3, 0.3, 0.4], [0.3, 0.4, 0.3], [1, 0, 0]])
FEATURES = np.array([[1, 0], [0.5, -1], [0, 2], [3, 3.0]])


def off_policy(features=FEATURES, **options):
    return tts.PolicyEvaluation(awkward(), features, 0.8, TARGET, BEHAVIOR, **options)


def at_start(problem):
    return {name: np.sqrt(x) for name, x in problem.metrics(problem.initial).items()}


@pytest.mark.parametrize(
    ("problem", "optimum", "rmspbe", "rmsve"),
    [
        (random_walk(), np.array([-2, -1, 0, 1, 2]) / 3, 0.2357022604, 0.3849001795),
        (random_walk("inverted"), np.array([4, 2, 0, -2, -4]) / 3, 0.2357022604, 0.3849001795),
        (random_walk("dependent"), [-0.5322887255, 0, 0.5322887255], 1 / 6, 0.3849001795),
        (
            random_walk(right=0.6),
            np.array([-179, 145, 361, 505, 601]) / 665,
            0.240370085,
            0.5794419006,
        ),
        (
            random_walk("dependent", 0.6),
            [-0.1875463707, 0.3249825522, 0.7192029388],
            0.1715938357,
            0.5794419006,
        ),
        (
            random_walk("inverted", left_reward=0),
            np.array([11, 7, 3, -1, -5]) / 12,
            1 / 6,
            0.5357583756,
        ),
        (boyan(), [-24, -16, -8, 0], 2.9272515993, 15.0742407283),
        (baird(), np.zeros(8), 8.2214075959, 5.3184315626),
    ],
)
def test_the_classic_problems(problem, optimum, rmspbe, rmsve):
    np.testing.assert_allclose(problem.optimum, optimum, atol=1e-10)
    start = at_start(problem)
    assert (start["mspbe"], start["value_error"]) == pytest.approx((rmspbe, rmsve), abs=1e-10)


def test_the_two_state_means():
    target = scipy.special.softmax(TWO_STATE_LOGITS, axis=1)
    solution = (
        problem := tts.PolicyEvaluation(two_state(), [1, 2], 0.9, target, [0.5, 0.5])
    ).solution
    found = flat([solution.A.matrix(), solution.b, solution.C.matrix(), problem.optimum])
    np.testing.assert_allclose(found, [0.4198145018, 0.7070227849, 2.6363636364, 1.6841314007])


def test_td_lambda_reaches_its_own_fixed_point():
    problem = random_walk("dependent", 0.6, method="td", trace_decay=0.5)
    np.testing.assert_allclose(problem.optimum, [-0.1906656939, 0.3510885672, 0.7556952870])
    result = tts.run(tts.LSA(problem, 0.002, burn_in=50_000), steps=300_000, seeds=64)
    np.testing.assert_allclose(result.final["average"].mean(0), problem.optimum, atol=2e-3)


@pytest.mark.parametrize("method", GRADIENT_METHODS)
@pytest.mark.parametrize(
    "options", [{}, {"sampling": "iid"}, {"trace_decay": 0.6}, {"features": None}], ids=str
)
def test_the_oracles_have_the_exact_means(method, options, x64):
    problem = off_policy(method=method, **options)
    theta, omega = np.random.default_rng(0).normal(size=(2, len(problem.optimum)))
    assert z_scores(problem, theta, omega, mean_fields(problem, theta, omega)).max() < 4
    h, g = mean_fields(problem, theta, problem.exact_critic(theta))
    np.testing.assert_allclose(g, 0, atol=1e-13)
    if method != "tdrc":  # which descends no objective
        np.testing.assert_allclose(h, jax.grad(problem.objective)(theta), atol=1e-13)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("features", [FEATURES, scipy.sparse.csr_array(FEATURES), None], ids=type)
def test_the_direction_is_that_of_the_stacked_linear_system(method, features, x64):
    problem, eta = off_policy(features, method=method, ratio=3), 3
    table = np.eye(4) if features is None else FEATURES
    size = table.shape[1]
    for state, following, reward, rho in problem.experience.table:
        now, then = table[int(state)], 0.8 * table[int(following)] * (following >= 0)
        A, b = rho * np.outer(now, now - then), rho * reward * now
        C, G, one = np.outer(now, now), rho * np.outer(then, now), np.eye(size)
        matrix, vector = {
            "td": ([[A]], [b]),
            "gtd": ([[0 * A, -A.T], [eta * A, eta * one]], [0 * b, eta * b]),
            "gtd2": ([[0 * A, -A.T], [eta * A, eta * C]], [0 * b, eta * b]),
            "tdc": ([[A, G], [eta * A, eta * C]], [b, eta * b]),
            "tdrc": ([[A, G], [eta * A, eta * (C + one)]], [b, eta * b]),
        }[method]
        theta = np.cos(np.arange(len(vector) * size))
        x = tts.problems.experience.Transition(int(state), int(following), reward, rho)
        found = dense_like(theta, problem.direction(theta, x))
        np.testing.assert_allclose(found, np.hstack(vector) - np.block(matrix) @ theta, atol=1e-13)


@pytest.mark.parametrize(
    ("method", "power", "mean", "error"),
    [
        ("gtd2", -5, 0.0992, 8e-4),
        ("tdc", -4, 0.0793, 6e-4),
        ("td", -5, 0.0647, 7e-4),
        ("tdrc", -5, 0.0675, 7e-4),
    ],
)
def test_the_learning_curves_of_the_tdrc_authors(method, power, mean, error):
    lsa = tts.LSA(random_walk(right=0.6, method=method), 2.0**power)
    result = tts.run(lsa, steps=3000, seeds=1024, record=range(1, 3000, 100), metrics="last_mspbe")
    assert np.sqrt(result.data["last_mspbe"]).mean() == pytest.approx(mean, abs=3 * error)


@pytest.mark.parametrize(
    ("method", "exact"),
    [
        ("td", 1.271142682e-3),
        ("gtd", 8.461098275e-3),
        ("gtd2", 1.574418313e-3),
        ("tdc", 1.422531138e-3),
        ("tdrc", 1.124729229e-3),
    ],
)
def test_the_mean_mspbe_on_independent_transitions(method, exact):
    lsa = tts.LSA(random_walk("dependent", 0.6, method=method, sampling="iid"), 1 / 16)
    runs = tts.run(lsa, steps=1000, seeds=8192, record=[1000]).data["last_mspbe"].values
    assert runs.mean() == pytest.approx(exact, abs=3.5 * runs.std() / np.sqrt(runs.size))


def test_baird_diverges_under_td_and_not_under_tdc():
    options = {"steps": 1000, "seeds": 4096, "record": [0, 1000]}
    td = tts.run(tts.LSA(baird(method="td", sampling="iid"), 0.01), **options)
    mean_path = [*[114.4337161] * 6, 6.850030342, 335.0012091]
    np.testing.assert_allclose(td.final["theta"].mean(0), mean_path, rtol=0.03)
    tdc = tts.run(tts.LSA(baird(ratio=10, sampling="iid"), 0.005), **options)
    assert tdc.final["theta"].shape == (4096, 8)
    assert np.sqrt(baird().metrics(tdc.final["theta"].mean(0))["value_error"]) == pytest.approx(
        1.9354645367, rel=0.02
    )
    assert tdc.mean("last_mspbe")[-1] < 1e-3 * tdc.mean("last_mspbe")[0]
    # The MSPBE is convex, so its mean is at least its value on the mean path.
    floor = baird().metrics(mean_path)["mspbe"]
    assert td.mean("last_mspbe")[-1] > floor > 100 * td.mean("last_mspbe")[0]


def test_redundant_features_are_no_error():
    assert max(baird().metrics(22 / 13 * np.array([1, 1, 1, 1, 1, 1, 4, -2])).values()) < 1e-24
    assert baird().mdp.means().reward.max() == 0
    paid = tts.FiniteMDP(baird().mdp.means().moves, 1, "state-action")
    problem = tts.PolicyEvaluation(paid, baird().features.matrix(), 0.99, [0, 1], [6 / 7, 1 / 7])
    assert problem.optimum[0] == pytest.approx(23.08, abs=0.005)


def test_the_answers_do_not_depend_on_the_units_of_the_features():
    units, plain = np.array([1e-8, 1e6]), off_policy()
    scaled = off_policy(FEATURES * units)
    np.testing.assert_allclose(scaled.optimum * units, plain.optimum)
    assert at_start(scaled)["mspbe"] == pytest.approx(at_start(plain)["mspbe"])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_log_leads_to_the_lstd_solution(form):
    rng = np.random.default_rng(0)
    now, then = rng.normal(size=(2, 60, 3)) * (rng.random((2, 60, 3)) < 0.7)
    rewards, ratios, ended = rng.normal(size=60), rng.random(60) * 2, rng.random(60) < 0.2
    problem = tts.PolicyEvaluation.from_transitions(
        form(now), form(then), rewards, ratios, discount=0.9, terminated=ended, method="gtd2"
    )
    tested = now.T * ratios
    lstd = np.linalg.solve(tested @ (now - 0.9 * then * ~ended[:, None]), tested @ rewards)
    np.testing.assert_allclose(problem.optimum, lstd)
    result = tts.run(tts.LSA(problem, 0.02), steps=100_000, seeds=64)
    assert set(result.data) == {"error", "mspbe", "last_error", "last_mspbe", "diverged"}
    np.testing.assert_allclose(result.final["average"].mean(0), lstd, atol=3e-3)


@pytest.mark.filterwarnings("ignore:.*still in a transient")  # in the decade before the fit
def test_two_time_scale_tdc_converges_as_one_over_k():
    sgd = tts.TwoTimeScaleSGD(off_policy(), tts.PowerLaw(20, 1, 1000), tts.PowerLaw(2, 2 / 3, 1000))
    assert tts.run(sgd, steps=300_000, seeds=256).rate("error").slope == pytest.approx(-1, abs=0.15)


@pytest.mark.parametrize(
    "options", [{"method": "td"}, {"method": "tdc"}, {"trace_decay": 0.5}], ids=str
)
@pytest.mark.parametrize("sparse", [False, True])
def test_the_back_ends_agree_on_sparse_features(options, sparse):
    rng = np.random.default_rng(0)
    features = scipy.sparse.random_array((40, 30), density=0.1, rng=rng) if sparse else None
    lsa = tts.LSA(tts.PolicyEvaluation(tts.catalog.garnet(40), features, 0.9, **options), 0.05)
    fused, scan = (tts.run(lsa, steps=300, seeds=19, backend=backend) for backend in BACKENDS)
    tabular_tdc = options == {"method": "tdc"} and not sparse
    for result in (fused, *([run_on_gpu(lsa, steps=300, seeds=19)] if tabular_tdc else [])):
        np.testing.assert_allclose(flat(result.final), flat(scan.final), atol=1e-12)
        np.testing.assert_allclose(result.data["mspbe"], scan.data["mspbe"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: tts.PolicyEvaluation(two_state(), None, 0.9, [0.5, 0.5], [[1, 0], [0.5, 0.5]]),
            "target takes action 1 in state 0, which behavior never does",
        ),
        (lambda: tts.PolicyEvaluation(tts.FiniteMDP(np.eye(2), 0), None, 0.9), "2 closed classes"),
        (lambda: tts.PolicyEvaluation(two_state(), None, 1), "discount is 1, but.*no episode ends"),
        (lambda: tts.PolicyEvaluation(two_state(), None, 0.9, [0.5, 0.4]), "target sums to 0.9"),
        (lambda: tts.PolicyEvaluation(two_state(), None, 0.9, [0, 1]), "target may be an action"),
        (lambda: tts.PolicyEvaluation(awkward(), None, 0.9, [1, 0, 0, 0]), "1 in state 0.*unavail"),
        (lambda: off_policy(FEATURES[:3]), "features has shape"),
        (lambda: off_policy(0 * FEATURES), "features is zero"),
        (lambda: off_policy(scipy.sparse.eye_array(4, 10**6)), "1,000,000 columns"),
        (lambda: off_policy(method="gdt2"), "did you mean 'gtd2'"),
        (lambda: off_policy(trace_decay=0.5, sampling="iid"), "needs sampling='markov'"),
        (lambda: tts.TwoTimeScaleSGD(off_policy(method="td"), 1, 1), "run it with tts.LSA"),
        (lambda: tts.TwoTimeScaleSGD(off_policy(ratio=2), 1, 1), "scale beta instead"),
        (
            lambda: tts.PolicyEvaluation.from_transitions([1, 2], [1, 2], [0], discount=0.9),
            "rewards has shape",
        ),
    ],
)
def test_bad_arguments_are_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_log_in_data_frames_is_paired_by_label_or_refused():
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=["a", "b", "r"])
    now, then, rewards = rows[["a", "b"]][:-1], rows[["a", "b"]][1:], rows["r"][:-1]

    def optimum(*log):
        return tts.PolicyEvaluation.from_transitions(*log, discount=0.9).optimum

    arrays = (x.to_numpy() for x in (now, then, rewards))
    np.testing.assert_allclose(optimum(now, then, rewards), optimum(*arrays))
    with pytest.raises(ValueError, match="features and rewards have different indexes"):
        optimum(now, then, rewards.sort_values())
    with pytest.raises(ValueError, match="their columns in different orders"):
        optimum(now, then[["b", "a"]], rewards)


def test_td_without_a_fixed_point_and_an_unknown_action_are_refused():
    with pytest.raises(ValueError, match="method 'td' has no fixed point"):
        tts.PolicyEvaluation.from_transitions([1], [1], [1], discount=1, method="td")
    with pytest.raises(ValueError, match=r"target\[2\] is 3; the actions are 0 to 2"):
        tts.PolicyEvaluation(tts.catalog.garnet(4, 3), None, 0.9, target=[0, 1, 3, 0])


@pytest.mark.filterwarnings("ignore::tts_jax.ResultWarning")
def test_gtd_with_redundant_features_is_stable_up_to_its_threshold_and_no_further():
    problem = tts.PolicyEvaluation(tts.FiniteMDP([[1]], [1]), [[0.4, 0.6]], 0, method="gtd")
    limit = tts.theory.max_step_size(problem)
    runs = (tts.run(tts.LSA(problem, x * limit), steps=20_000, seeds=1) for x in (0.9, 1.1))
    assert [result.data["diverged"].item() for result in runs] == [False, True]
