"""Each method of evaluating a policy, against Gaussian elimination in 100 digits."""

import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.special import softmax

import tts_jax as tts
from tts_jax.problems.mdp import systems
from tts_jax.problems.mdp.dynamics import Discounted, LongRun

SIZE = 72


def ring(episodic):
    """Step left or right. The chain is periodic, and mixes slowly."""
    moves = np.array([np.roll(np.eye(SIZE), step, axis=1) for step in (-1, 1)])
    rewards = np.random.default_rng(0).random((SIZE, 2))
    return tts.FiniteMDP(moves, rewards, "action-state", 9, terminal=[40] * episodic)


def dense(between=1.0, within=1.0, episodic=False):
    """Two halves, with these weights on the moves between them and within them."""
    rng, half = np.random.default_rng(0), np.arange(SIZE) < SIZE // 2
    moves = rng.random((SIZE, 2, SIZE)) * np.where(half[:, None, None] == half, within, between)
    moves /= moves.sum(axis=2, keepdims=True)
    outcomes = [
        [[(p, t, t % 3, episodic and t == a) for t, p in enumerate(row)] for a, row in enumerate(x)]
        for x in moves
    ]
    return tts.FiniteMDP.from_outcomes(outcomes, 3)


# A model, its method, and how much it magnifies rounding in the long run.
MODELS = {
    "ring": (lambda: ring(False), "elimination", 1),
    "ring, episodic": (lambda: ring(True), "elimination", 1),
    "garnet": (lambda: tts.catalog.garnet(SIZE, 2, 3), "sparse sweeps", 1),
    "dense": (dense, "dense sweeps", 1),
    "dense, periodic": (lambda: dense(within=0), "dense sweeps", 1),
    "dense, nearly split": (lambda: dense(between=1e-5), "dense sweeps", 1e4),
    "dense, episodic": (lambda: dense(episodic=True), "dense sweeps", 1),
}


def solved(matrix, right):
    rows = np.column_stack([matrix, right])
    for k in range(len(rows)):
        below = k + 1 + np.flatnonzero(rows[k + 1 :, k])
        rows[below, k:] -= np.outer(rows[below, k] / rows[k, k], rows[k, k:])
    x = rows[:, -1]
    for k in reversed(range(len(rows))):
        x[k] = (x[k] - rows[k, k + 1 : -1] @ x[k + 1 :]) / rows[k, k]
    return x


def exactly(means, policy, reward, discount):
    """Return the values and the visits. The long run is a discount of 1 − 1e-50, with restarts."""
    precise = np.vectorize(decimal.Decimal, [object])
    with decimal.localcontext(prec=100):
        P, initial, reward = map(precise, (means.chain(policy).toarray(), means.initial, reward))
        ending = precise((policy * means.ending).sum(axis=1, keepdims=True))
        P = (P + ending * initial * (discount == 1)) / (P.sum(axis=1, keepdims=True) + ending)
        kept = decimal.Decimal(discount) - decimal.Decimal("1e-50")
        system = np.eye(len(P), dtype=int) - kept * P
        values, visits = solved(system, reward), solved(system.T, initial)
        if discount == 1:
            values, visits = values - visits @ values / visits.sum(), visits / visits.sum()
    return values.astype(float), visits.astype(float)


@jax.jit
def evaluate(dynamics, policies, reward, discount):
    return jax.vmap(lambda policy: dynamics.evaluate(policy, reward, discount))(policies)


def method(dynamics):
    if dynamics._plan is not None:
        return "elimination"
    return dynamics._sweeps and ("sparse sweeps" if dynamics._products else "dense sweeps")


@pytest.mark.filterwarnings("ignore:in this mdp, idling")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("discounts", [[0.9, 0.999], [1]], ids=["discounted", "long run"])
def test_values_and_visits_keep_their_digits(name, discounts, monkeypatch, x64):
    build, expected_method, magnified = MODELS[name]
    if name == "garnet":  # small enough to eliminate
        monkeypatch.setattr("tts_jax.problems.mdp.dynamics.MAX_OPERATIONS", 0)
    mdp, rng = build(), np.random.default_rng(1)
    means = mdp.means()
    if long_run := discounts == [1]:
        means = means.within(tts.AverageRewardMDP(mdp)._states)
    dynamics = (LongRun if long_run else Discounted)(means)
    assert method(dynamics) == expected_method
    scales = np.array([0.5, np.nan, 1 if long_run and "ring" in name else 12])
    policies = softmax(scales[:, None, None] * rng.normal(size=means.reward.shape), axis=2)
    reward = rng.random(len(means.reward))
    for discount in discounts:
        values, visits = np.array(evaluate(dynamics, policies, reward, float(discount)))
        assert np.isnan(values[1] @ visits[1])
        for i in (0, 2):
            true_values, true_visits = exactly(means, policies[i], reward, discount)
            found = values[i] - long_run * visits[i] @ values[i]
            # Where sweeps give up on the long run, LU holds a rare state to the others' rounding.
            floor = 1e-15 if long_run and (name, i) == ("garnet", 2) else 1e-40
            np.testing.assert_allclose(visits[i], true_visits, 1e-12 * magnified, floor)
            # The leak of 1e-14 a step moves the long run's values by that times the mixing time.
            tolerance = (1e-9 if long_run else 1e-12) * magnified
            np.testing.assert_allclose(found, true_values, 0, tolerance * np.abs(found).max())


def test_a_rare_state_keeps_its_share_of_a_tiny_gap():
    """One step in e²⁰ goes up a ladder of 12 rungs, and only at the top do the actions differ."""
    size, chance = 12, np.exp(-20)
    moves = chance * np.eye(size, k=1)
    moves[:, 0] += 1 - moves.sum(axis=1)
    rewards = np.zeros((size, 2))
    rewards[-1, 0] = 1
    mdp = tts.FiniteMDP([moves, moves], rewards, "action-state", 0)
    visits = (0.999 * chance) ** (size - 1) * (1 - 0.999 * chance) / (1 - 0.999)
    lost = np.log(np.cosh(0.5))  # KL(uniform ‖ π*)
    gap = tts.RegularizedMDP(mdp, 0.999, 1).gap(np.log(softmax(0 * rewards, axis=1)))
    assert gap == pytest.approx(visits * lost, rel=1e-11, abs=0)


def test_relative_values_survive_a_state_that_is_all_but_never_visited(x64):
    means = tts.catalog.forest(30).means()
    policy, reward = softmax(np.tile([-3.0, 0], (30, 1)), axis=1), np.cos(np.arange(30))
    values, law = np.array(evaluate(LongRun(means), policy[None], reward, 1.0))[:, 0]
    true_values, true_law = exactly(means, policy, reward, 1)
    assert law[-1] < 1e-38
    np.testing.assert_allclose(law, true_law, rtol=1e-13)
    np.testing.assert_allclose(values - law @ values, true_values, atol=1e-12)


def test_a_law_stays_exact_when_the_policy_all_but_splits_the_chain(x64):
    means, rng = ring(False).means(), np.random.default_rng(2)
    policies = softmax(6 * rng.normal(size=(3, SIZE, 2)), axis=2)
    values, law = np.array(evaluate(LongRun(means), policies, np.arange(SIZE) / SIZE, 1.0))[:, 0]
    # A state's share is the weight of the spanning trees that lead to it.
    left, right = policies[0].T
    trees = [
        np.append(1, np.cumprod(np.roll(left, -s - 1)[:-1]))
        @ np.append(1, np.cumprod(np.roll(right, -s)[:0:-1]))[::-1]
        for s in range(SIZE)
    ]
    assert law.min() < 1e-15
    np.testing.assert_allclose(law, trees / np.sum(trees), rtol=1e-12)
    assert np.isfinite(values).all()


def test_a_factorisation_runs_only_where_sweeps_give_up(monkeypatch, x64):
    calls, factorised = [], systems.factorised

    def counted(matrix):
        jax.debug.callback(calls.append, matrix[0, 0])
        return factorised(matrix)

    monkeypatch.setattr(systems, "factorised", counted)
    # Two models inside a batch of three policies. Only the second is periodic.
    models = jax.tree.map(
        lambda *x: jnp.stack(x), *(Discounted(x.means()) for x in (dense(), dense(within=0)))
    )

    def over_models(policy):
        return jax.vmap(lambda x: x.evaluate(policy, np.arange(SIZE) / 9, 0.9999))(models)

    jax.block_until_ready(jax.jit(jax.vmap(over_models))(np.full((3, SIZE, 2), 0.5)))
    jax.effects_barrier()
    assert len(calls) == 3


def test_a_batch_of_models_and_of_runs_gives_what_each_gives_alone(x64):
    means = [tts.catalog.garnet(5, 2, 2, seed).means() for seed in range(2)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *map(Discounted, means))
    policies = np.random.default_rng(0).dirichlet([1, 1], (3, 35, 5))
    reward = np.arange(5.0)
    over_discounts = jax.vmap(evaluate, (None, 0, None, 0))
    over_models = jax.vmap(over_discounts, (0, None, None, None))
    found = np.array(over_models(stacked, policies, reward, np.array([0, 0.5, 0.99])))
    for model, row, run, discount in [(0, 0, 3, 0), (0, 2, 34, 0.99), (1, 1, 32, 0.5)]:
        expected = exactly(means[model], policies[row, run], reward, discount)
        np.testing.assert_allclose(found[:, model, row, run], expected, 1e-13, 1e-40)


def test_a_state_with_many_predecessors_costs_no_more_than_its_moves():
    mdp = tts.catalog.garnet(3000, 2, 4)
    to_hub = scipy.sparse.csr_array((np.ones(6000), (range(6000), [0] * 6000)), (6000, 3000))
    means = mdp.means()._replace(moves=(mdp.means().moves + to_hub) / 2)
    dynamics = Discounted(means)
    assert method(dynamics) == "sparse sweeps"
    assert all(len(x.values) < 2 * means.moves.nnz for x in dynamics._products)
