"""The theory of TD methods, against matrices that are read off the algorithm's own step."""

import jax
import numpy as np
import pytest
import scipy.sparse

import tts_jax as tts
from tests.theory.cases import assert_curves, brute_force, radius, squared_norms
from tts_jax import theory
from tts_jax.problems.experience import Transition

pytestmark = pytest.mark.usefixtures("x64")
METHODS = ["td", "gtd", "gtd2", "tdc", "tdrc"]
STEPS = [0, 1, 2, 5, 6, 40]


def samples(problem):
    """Return A_j and b_j from `direction`, the chain of the samples, and the law of the first."""
    table, weights = problem.experience.table, problem.experience.weights
    (states, next_states), size = (
        table[:, :2].T.astype(np.int32),
        len(problem.extend(problem.initial)),
    )

    @jax.jit
    def directions(problem, points, *columns):
        def one(point, *x):
            return 0 * point + problem.direction(point, Transition(*x))

        return jax.vmap(lambda *x: jax.vmap(lambda point: one(point, *x))(points))(*columns)

    points = np.eye(size + 1, size, -1)
    values = np.array(directions(problem, points, states, next_states, *table[:, 2:].T))
    As, bs = (values[:, :1] - values[:, 1:]).mT, values[:, 0]
    if problem.sampling == "iid":
        return As, bs, np.tile(weights, (len(table), 1)), weights
    first = problem.mdp.initial[states] * weights
    moves = np.where(next_states[:, None] < 0, first, (next_states[:, None] == states) * weights)
    return As, bs, moves, first


def assert_exact(problem, initial, step_size=0.1, burn_in=0):
    exact = theory.exact_mse(tts.LSA(problem, step_size, initial=initial, burn_in=burn_in), STEPS)
    chain, start = samples(problem), np.array(problem.extend(np.array(initial, float)))
    moments = brute_force(*chain, step_size, start, STEPS[-1], burn_in)
    assert len(exact) == 6 * len(problem.solution.errors)
    for name, error in problem.solution.errors.items():
        root = scipy.sparse.csr_array(error.root.matrix()).toarray()
        F = np.pad(root, [(0, 1), (0, len(start) - len(initial))])
        target = np.append(root @ error.centre, np.sqrt(error.floor))
        assert_curves(exact, name, squared_norms(moments, F, target))
    return chain


@pytest.mark.parametrize("sampling", ["iid", "markov"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_off_policy_and_over_episodes(method, sampling):
    problem = tts.catalog.random_walk(
        "dependent", 0.6, method=method, sampling=sampling, ratio=0.5, discount=0.9
    )
    As, _, moves, _ = assert_exact(problem, [1, -2, 0.5], burn_in=5)
    limit = theory.max_step_size(problem)
    assert radius(As, moves, 0.9 * limit) < radius(As, moves, limit) == pytest.approx(1, 1e-10)


@pytest.mark.parametrize("method", ["td", "tdc"])
def test_redundant_features(method):
    assert_exact(tts.catalog.baird(method=method), [1, 1, 1, 1, 1, 1, 10, 1], 0.01)


@pytest.mark.parametrize(("method", "features"), [("td", None), ("gtd2", scipy.sparse.eye(5, 4))])
def test_states_that_are_left_for_good_or_never_reached(method, features):
    moves = [[0.5, 0.5, 0, 0, 0], [0, 0, 0.7, 0.3, 0], [0, 0, 0.2, 0.8, 0], [0, 0, 0.6, 0.4, 0]]
    mdp = tts.FiniteMDP([*moves, [1, 0, 0, 0, 0]], [1, -2, 3, 0, 5], initial=0)
    problem = tts.PolicyEvaluation(mdp, features, 0.8, method=method)
    assert_exact(problem, np.arange(len(problem.optimum)))
    core = tts.FiniteMDP([[0.2, 0.8], [0.6, 0.4]], [3, 0])
    steady = tts.PolicyEvaluation(core, None, 0.8, method=method)
    assert theory.max_step_size(problem) == pytest.approx(theory.max_step_size(steady), 1e-10)
    whole, kept = (theory.asymptotic_covariance(p, 0.1) for p in (problem, steady))
    np.testing.assert_allclose(whole[2:4, 2:4], kept)


@pytest.mark.parametrize("method", ["td", "tdrc"])
def test_a_log_that_leads_to_a_state_which_it_never_leaves_from(method):
    states, ratios = np.eye(4), [1, 0.5, 2, 0, 1]
    problem = tts.PolicyEvaluation.from_transitions(
        states[[0, 1, 1, 2, 2]],
        states[[1, 0, 2, 0, 3]],
        [1, 0, -1, 2, 3],
        ratios,
        discount=0.9,
        terminated=[0, 1, 0, 0, 0],
        method=method,
    )
    As, _, moves, _ = assert_exact(problem, [1, 2, 3, 4])
    if method == "td":
        assert radius(As[:, :3, :3], moves, theory.max_step_size(problem)) == pytest.approx(1)
        lsa = tts.LSA(problem, 0.1, initial=[1, 2, 3, 4])
        moments = brute_force(*samples(problem), 0.1, [1, 2, 3, 4], 3000)[-1, :5, :5]
        spread = (moments - np.outer(moments[0], moments[0]))[1:, 1:]
        np.testing.assert_allclose(theory.stationary_covariance(lsa), spread, atol=1e-10)
    else:
        with pytest.raises(theory.UnstableError, match="singular"):
            theory.max_step_size(problem)


@pytest.mark.parametrize("method", METHODS)
def test_the_bounds_stay_above(method):
    problem = tts.catalog.random_walk("inverted", 0.6, method=method, sampling="iid")
    lsa, steps = tts.LSA(problem, theory.max_step_size(problem) / 4), 10 ** np.arange(10)
    exact = theory.exact_mse(lsa, steps)["error"]
    assert (exact <= theory.mse_bound(lsa, steps)).all()
    assert (exact <= theory.mse_bound(lsa, steps, kind="paper")).all()


def test_the_two_time_scales_of_a_gradient_method():
    problem = tts.catalog.random_walk("dependent", 0.6, sampling="iid")
    As, bs, _, law = samples(problem)
    noise = bs - As @ np.append(problem.optimum, np.zeros(3))
    wanted = theory.two_time_scale_covariance(np.tensordot(law, As, 1), noise.T * law @ noise, 3)
    np.testing.assert_allclose(theory.two_time_scale_covariance(problem), wanted, atol=1e-13)
