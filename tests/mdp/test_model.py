"""`FiniteMDP`: every form of input, the optimal values, and the refusals."""

import gymnasium
import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
import scipy.stats

import tts_jax as tts
from tests.mdp.models import awkward
from tts_jax.problems.alias import AliasTable

RNG = np.random.default_rng(0)
P = RNG.dirichlet(np.ones(4), (4, 3)) * (RNG.random((4, 3, 4)) < 0.6) + [0.1, 0, 0, 0]
P /= P.sum(axis=2, keepdims=True)
R = RNG.normal(size=P.shape)
MEAN_R = (P * R).sum(axis=2)
BY_ACTION = P.transpose(1, 0, 2), R.transpose(1, 0, 2)


def value_iteration(moves, rewards, discount):
    values = np.zeros(len(moves))
    for _ in range(2000):
        values = (rewards + discount * moves @ values).max(axis=1)
    return values


@pytest.mark.parametrize(
    "arguments",
    [
        (P, R),
        (P.tolist(), MEAN_R.tolist()),
        (P, MEAN_R.T),
        BY_ACTION,
        (BY_ACTION[0], MEAN_R),
        ([sp.csr_matrix(x) for x in BY_ACTION[0]], [sp.csr_array(x) for x in BY_ACTION[1]]),
        (np.array([sp.lil_matrix(x) for x in BY_ACTION[0]], object), BY_ACTION[1]),
        ([sp.csc_array(x) for x in P], sp.csr_array(MEAN_R)),
        (sp.coo_array(P), sp.coo_array(R)),
        (sp.csr_array(P.reshape(12, 4)), MEAN_R.ravel(), "state-action"),
        (sp.csr_array(BY_ACTION[0].reshape(12, 4)), MEAN_R.T.ravel(), "action-state"),
        (BY_ACTION[0].reshape(12, 4), BY_ACTION[1].reshape(12, 4), "action-state"),
    ],
)
def test_every_form_of_the_arrays_is_the_same_mdp(arguments):
    values = tts.FiniteMDP(*arguments).optimal_values(0.9)
    np.testing.assert_allclose(values, value_iteration(P, MEAN_R, 0.9), rtol=1e-13)


def test_rewards_by_state_and_a_chain_without_actions():
    rewards = np.arange(4.0)
    np.testing.assert_allclose(
        tts.FiniteMDP(P, rewards).optimal_values(0.9), value_iteration(P, rewards[:, None], 0.9)
    )
    np.testing.assert_allclose(
        tts.FiniteMDP(P[:, 0], R[:, 0]).optimal_values(0.9),
        np.linalg.solve(np.eye(4) - 0.9 * P[:, 0], MEAN_R[:, 0]),
    )


def test_the_layout_decides_a_square_array():
    moves = np.array([np.eye(2)[[a, a]] for a in range(2)])  # action a leads to state a
    for layout, values in {"action-state": [9, 10], "state-action": [0, 10]}.items():
        np.testing.assert_allclose(tts.FiniteMDP(moves, [0, 1], layout).optimal_values(0.9), values)


@pytest.mark.parametrize("rewards", [MEAN_R, R])
@pytest.mark.parametrize("row", [0, 0.7])
def test_the_row_of_an_unavailable_action_is_ignored(rewards, row):
    moves, rewards, mean = P.copy(), rewards.copy(), MEAN_R.copy()
    best = np.arange(4), MEAN_R.argmax(axis=1)
    moves[best], rewards[best], mean[best] = row, -np.inf, -np.inf
    mdp = tts.FiniteMDP(moves, rewards)
    np.testing.assert_array_equal(mdp.available, mean > -np.inf)
    np.testing.assert_allclose(mdp.optimal_values(0.9), value_iteration(P, mean, 0.9))


def test_float32_rows_are_renormalised():
    mdp = tts.FiniteMDP(jax.numpy.array([[0.9, 0.1], [0.3, 0.7]]), [1, 0], initial=0)
    assert mdp.optimal_value(0.9999) == pytest.approx(7500.62491, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "values", "gain", "reached"),
    [
        ("FrozenLake-v1", {}, (0.0688909049, 0.5420259320), 0.0179738562, 11),
        ("FrozenLake-v1", {"is_slippery": False}, (0.59049, 0.9509900499), 1 / 6, 11),
        ("CliffWalking-v1", {}, (-7.4581341717, -12.2478977001), -1, 37),
        ("Taxi-v4", {}, (-1.2633230990, 6.3274643149), 0.6067329763, 400),
    ],
)
def test_gymnasiums_optimal_values(name, options, values, gain, reached, recwarn):
    mdp = tts.FiniteMDP.from_gymnasium(gymnasium.make(name, **options))
    assert (mdp.optimal_value(0.9), mdp.optimal_value(0.99)) == pytest.approx(values, abs=1e-10)
    problem = tts.AverageRewardMDP(mdp)
    assert problem.optimal_value == pytest.approx(gain, abs=1e-10)
    assert any("idling" in str(w.message) for w in recwarn) == (name == "CliffWalking-v1")
    assert np.count_nonzero(problem.stationary_law(np.zeros(mdp.available.shape))) == reached


def test_one_move_may_pay_two_rewards():
    mdp = tts.FiniteMDP.from_gymnasium("CliffWalkingSlippery-v1")
    assert mdp.optimal_value(0.99) == pytest.approx(-46.35, abs=0.005)
    with pytest.warns(UserWarning, match="idling"):
        tts.AverageRewardMDP(mdp)
    uniform = tts.PolicyEvaluation(mdp, None, 0.99)
    assert mdp.initial @ uniform.optimum == pytest.approx(-1072.236, abs=0.001)


@pytest.mark.parametrize(
    "build", [tts.AverageRewardMDP, lambda m: tts.PolicyEvaluation(m, None, 0.9)]
)
def test_an_end_that_is_not_listed_as_one_is_refused(build):
    corridor = [[0.5, 0.5, 0], [0.5, 0, 0.5], [0, 0, 1]], [0, 1, 0]
    with pytest.raises(ValueError, match=r"ends up in state 2 for good.*terminal=\[2\]"):
        build(tts.FiniteMDP(*corridor, initial=0))
    build(tts.FiniteMDP(*corridor, initial=0, terminal=[2]))


def test_the_logarithm_of_the_soft_optimum_is_optimal():
    problem = tts.RegularizedMDP(tts.FiniteMDP(np.ones((1, 2, 1)), [[0, -100]]), 0.9, 0.1)
    with np.errstate(divide="ignore"):
        logits = np.log(problem.optimal_policy)
    assert np.isinf(logits).any()
    assert (problem.gap(logits), problem.value(logits)) == pytest.approx((0, problem.optimal_value))


def test_the_forest():
    np.testing.assert_allclose(tts.catalog.forest().optimal_values(0.9), [26.244, 29.484, 33.484])
    assert tts.AverageRewardMDP(tts.catalog.forest()).optimal_value == pytest.approx(3.24)


@pytest.mark.parametrize("branching", [1, 2])
def test_the_optimal_gain_is_that_of_the_linear_program(branching):
    """With so few outcomes, greedy policies are periodic and split the chain."""
    for seed in range(30):
        mdp = tts.catalog.garnet(12, 3, branching, seed)
        problem, means = tts.AverageRewardMDP(mdp), mdp.means()
        recurrent = np.repeat(problem.stationary_law(np.zeros((12, 3))) > 0, 3)
        balance = np.vstack([means.moves.T - np.repeat(np.eye(12), 3, axis=1), np.ones(36)])
        program = scipy.optimize.linprog(
            -means.reward.ravel()[recurrent], A_eq=balance[:, recurrent], b_eq=np.eye(13)[-1]
        )
        assert problem.optimal_value == pytest.approx(-program.fun, abs=1e-10)
        logits = np.random.default_rng(seed).normal(size=(12, 3))
        assert problem.gap(logits) == pytest.approx(-program.fun - problem.value(logits), abs=1e-10)


def test_a_long_corridor_is_solved_exactly():
    size = 5000
    left, right = sp.eye_array(size, k=-1, format="lil"), sp.eye_array(size, k=1, format="lil")
    left[0, 0] = 1
    mdp = tts.FiniteMDP([left, right], -1, initial=0, terminal=size - 1)
    assert mdp.optimal_value(0.9999) == pytest.approx(-(1 - 0.9999 ** (size - 1)) / 1e-4, rel=1e-10)


def test_draws_follow_the_outcomes(x64):
    mdp, uniforms = awkward(), jax.random.uniform(jax.random.key(0), (20_000, 2))
    draws = np.stack(jax.vmap(lambda u: mdp.draw(u, 0, 0))(uniforms), axis=1)
    outcomes, counts = np.unique(draws, axis=0, return_counts=True)
    assert outcomes.tolist() == [[0, 3, 1], [1, -2, 0], [1, 1, 0]]
    assert scipy.stats.chisquare(counts, [4000, 6000, 10_000]).pvalue > 0.01


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((changed(P, (3, 1), [0.5, 0.4, 0, 0]), R), r"transitions\[3, 1\] sums to 0.9, not 1"),
        ((changed(BY_ACTION[0], (1, 3), 0), 0), r"transitions\[1, 3\] sums to 0,.*unavailable"),
        ((changed(P, (0, 2), [1, 1, -1e-17, -1]), R), r"transitions\[0, 2\] holds -1e-17"),
        ((changed(P, (0, 2, 1), np.nan), R), r"transitions\[0, 2, 1\] is nan"),
        ((np.full((2, 2, 2), 0.5), 0), "layout is needed.*'state-action'.*'action-state'"),
        ((sp.csr_array(P.reshape(12, 4)), MEAN_R), "layout is needed.*row s"),
        ((P, R, "action-state"), "layout is 'action-state', but"),
        ((P, R, "sas"), "layout: 'sas' is unknown"),
        ((P.transpose(0, 2, 1), 0), "next state on the last axis"),
        ((P, np.ones(3)), r"rewards has shape \(3,\)"),
        ((P, changed(MEAN_R, 2, -np.inf)), "state 2 has no available action"),
        ((P, changed(MEAN_R, 2, np.inf)), r"rewards\[2, 0\] is inf"),
        ((np.full((2, 2), 0.5), [[0, -np.inf], [0, 0]]), "-inf for only some outcomes"),
        ((P, R, None, [0.5, 0.2, 0, 0]), "initial sums to 0.7"),
        ((P, R, None, 4), "initial is 4"),
        (([sp.eye_array(2), sp.eye_array(3)], 0), "matrices of shapes"),
    ],
)
def test_bad_arrays_are_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        tts.FiniteMDP(*arguments)


def test_an_environment_that_its_table_does_not_describe_is_refused():
    with pytest.raises(ValueError, match="fickle_passenger"):
        tts.FiniteMDP.from_gymnasium(gymnasium.make("Taxi-v4", fickle_passenger=True))
    with pytest.raises(ValueError, match="wrapped in TransformReward"):
        tts.FiniteMDP.from_gymnasium(
            gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), abs)
        )
    with pytest.raises(TypeError, match="BlackjackEnv, which has no table"):
        tts.FiniteMDP.from_gymnasium("Blackjack-v1")
    with pytest.raises(ValueError, match=r"a next state in outcomes\[0\]\[0\] is 1"):
        tts.FiniteMDP.from_outcomes([[[(1, 1, 0, False)]]])


@pytest.mark.parametrize(("initial", "branching"), [(None, 1), (2, 3), (None, "ragged")])
def test_the_short_draws_are_those_of_the_alias_table(initial, branching, x64):
    rng = np.random.default_rng(0)
    moves = tts.catalog.garnet(4, 2, 2 if branching == "ragged" else branching).means().moves
    rewards, ends = (rng.random((8, 4)), [1]) if branching == "ragged" else (rng.random(4), [])
    mdp = tts.FiniteMDP(moves, rewards, "state-action", initial, terminal=ends)
    table, first = AliasTable(mdp.outcomes[:, 0], mdp.starts), AliasTable(mdp.initial)

    def draws(u, pair):
        ours = *mdp.draw(u, pair // 2, pair % 2), mdp.draw_initial(u)
        return ours, table.draw(u, pair), first.draw(u)

    ours, outcome, state = jax.jit(jax.vmap(draws))(rng.random((400, 2)), np.arange(400) % 8)
    np.testing.assert_array_equal(np.transpose(ours), np.c_[mdp.outcomes[outcome, 1:], state])


def two_wells(size):
    """Return a walk that drifts to both ends, with a second action that pays 0.1 less, and J*."""
    up = np.where(np.arange(size) < size // 2, 0.1, 0.7)
    P = np.diag(up[:-1], 1) + np.diag(0.8 - up[1:], -1)
    P += np.diag(1 - P.sum(1))
    law, reward = np.cumprod([1, *up[:-1] / (0.8 - up[1:])]), np.arange(size) / size
    mdp = tts.FiniteMDP(np.stack([P, P], 1), np.stack([reward, reward - 0.1], 1), "state-action")
    return mdp, law @ reward / law.sum()


@pytest.mark.parametrize("size", [12, 20, 22])
def test_a_slow_chain_keeps_six_digits_of_its_average_reward(size):
    mdp, best = two_wells(size)
    problem = tts.AverageRewardMDP(mdp)
    assert problem.optimal_value == pytest.approx(best, abs=1e-6)
    assert problem.gap(np.zeros((size, 2))) == pytest.approx(0.05, abs=1e-6)


@pytest.mark.parametrize("size", [30, 34, 40, 80])
def test_a_chain_that_nearly_splits_is_refused(size):
    with pytest.raises(ValueError, match="mdp nearly splits"):
        tts.AverageRewardMDP(two_wells(size)[0])
