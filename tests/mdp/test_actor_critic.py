"""The two actor-critics: exact answers, the oracles' means, and the paper's misprints."""

import decimal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tts_jax as tts
from tests.gpu import run_on_gpu
from tests.mdp.models import TWO_STATE_LOGITS as LOGITS
from tests.mdp.models import awkward, flat, mean_fields, two_state, z_scores
from tests.problems import BACKENDS
from tts_jax.engine.tracing import afresh
from tts_jax.problems.mdp import dynamics, systems

FEATURES = np.random.default_rng(0).normal(size=(10, 3))
PROBLEMS = {
    "average": lambda: tts.AverageRewardMDP(tts.catalog.garnet()),
    "average, episodic": lambda: tts.AverageRewardMDP(awkward()),
    "average, features": lambda: tts.AverageRewardMDP(tts.catalog.garnet(), FEATURES),
    "average, redundant features": lambda: tts.AverageRewardMDP(
        tts.catalog.garnet(), np.c_[FEATURES, 2 * FEATURES[:, 0] + 3, FEATURES[:, 1]]
    ),
    "average, network": lambda: tts.AverageRewardMDP(
        awkward(), policy=eqx.nn.MLP(4, 3, 4, 1, jnp.tanh, key=jax.random.key(0))
    ),
    "regularised": lambda: tts.RegularizedMDP(tts.catalog.garnet(), 0.9, 1),
    "regularised, episodic": lambda: tts.RegularizedMDP(awkward(), 0.8, 0.3),
}


def random_point(problem):
    rng, start = np.random.default_rng(1), problem.init(jax.random.key(0))[:2]
    return jax.tree.map(lambda x: 0.5 * rng.normal(size=x.shape), start)


def test_the_two_state_average_reward():
    problem = tts.AverageRewardMDP(two_state())
    assert problem.value(LOGITS) == pytest.approx(0.4230254717, abs=1e-10)
    for ours, theirs in [
        (problem.stationary_law(LOGITS), [0.4604333022, 0.5395666978]),
        (problem.exact_critic(LOGITS).weights, [-0.1655911594, 0.1413053931]),
        (-problem.exact_gradient(LOGITS)[:, 0], [0.0308566633, -0.1814243227]),
    ]:
        np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_the_two_state_regularised_values():
    problem = tts.RegularizedMDP(two_state(), 0.9, 1)
    others = [tts.RegularizedMDP(two_state(), 0.9, t).optimal_value for t in (0.3, 0.1)]
    for ours, theirs in [
        ([problem.value(LOGITS), problem.optimal_value], [10.9042397698, 11.6164199120]),
        (problem.exact_critic(LOGITS), [10.7502807894, 11.0581987502]),
        (-problem.exact_gradient(LOGITS)[:, 0], [-0.2124512807, -1.2574434200]),
        (problem.optimal_policy[:, 0], [0.5509992819, 0.1863052606]),
        (others, [9.0800198138, 8.9131961525]),
    ]:
        np.testing.assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_oracles_have_the_exact_means(name, x64):
    problem = PROBLEMS[name]()
    theta, omega = random_point(problem)
    assert z_scores(problem, theta, omega, mean_fields(problem, theta, omega)).max() < 4

    critic, gradient = problem.exact_critic(theta), flat(jax.grad(problem.objective)(theta))
    h, g = map(flat, mean_fields(problem, theta, critic))
    np.testing.assert_allclose(g, 0, atol=1e-13)
    np.testing.assert_allclose(flat(problem.exact_gradient(theta)), gradient, atol=1e-13)
    assert np.allclose(h, gradient, atol=1e-13) == ("features" not in name)
    assert problem.metrics(theta, critic) == pytest.approx(
        {
            "gap": problem.optimal_value - problem.value(theta),
            "grad_norm_sq": gradient @ gradient,
            "critic_error": 0,
        }
    )


def test_the_critic_and_its_error_with_features(x64):
    exact, theta = PROBLEMS["average"](), random_point(PROBLEMS["average"]())[0]
    law, means = exact.stationary_law(theta), exact.mdp.means()
    policy, (gain, values) = exact.probabilities(theta), exact.exact_critic(theta)
    tested, reward = FEATURES.T * law, (policy * means.reward).sum(axis=1)
    weights = np.linalg.solve(
        tested @ (FEATURES - means.chain(policy) @ FEATURES), tested @ (reward - gain)
    )
    problem = PROBLEMS["average, features"]()
    np.testing.assert_allclose(problem.exact_critic(theta).weights, weights)
    error = np.sqrt(law @ (FEATURES @ weights - values) ** 2)
    assert problem.approximation_error(theta) == pytest.approx(error)

    complete = tts.AverageRewardMDP(exact.mdp, np.tri(10))
    assert complete.approximation_error(theta) < 1e-13
    shifted = gain, complete.exact_critic(theta).weights + np.eye(10)[0]
    assert complete.metrics(theta, shifted)["critic_error"] < 1e-24
    assert exact.metrics(theta, (gain + 2, values + 5))["critic_error"] == pytest.approx(4)


class MixedSigns(tts.AverageRewardMDP):
    def residual(self, theta, omega, x):
        right = super().residual(theta, omega, x)
        return right._replace(weights=-right.weights)


class AddedResidual(tts.RegularizedMDP):
    def residual(self, theta, omega, x):
        return -super().residual(theta, omega, x)


class Ascending(tts.RegularizedMDP):
    def gradient(self, theta, omega, x):
        return -super().gradient(theta, omega, x)


class ScalarResidual(tts.RegularizedMDP):
    def residual(self, theta, omega, x):
        return jnp.full(omega.shape, super().residual(theta, omega, x).values)


class RestartedTarget(tts.RegularizedMDP):
    def sample(self, key, x, theta):
        uniforms = jax.random.uniform(key, (6,))
        x, fresh = self._act(uniforms[:3], x.next_state, theta), self.mdp.draw_initial(uniforms[3:])
        return x._replace(next_state=jnp.where(uniforms[5] < self.discount, x.next_state, fresh))


class NeverRestarting(tts.RegularizedMDP):
    def sample(self, key, x, theta):
        return self._act(jax.random.uniform(key, (3,)), x.next_state, theta)


@pytest.mark.parametrize(
    "misprint",
    [AddedResidual, MixedSigns, Ascending, ScalarResidual, RestartedTarget, NeverRestarting],
)
def test_each_misprint_fails_the_test_of_the_means(misprint, x64):
    mdp = tts.FiniteMDP(two_state().means().moves, [[0.5, 0], [-0.2, 1]], "state-action", 0)
    problem = misprint(mdp) if misprint is MixedSigns else misprint(mdp, 0.6, 1)
    theta, omega = random_point(problem)
    omega = omega if misprint is MixedSigns else np.array([3.0, -2.0])
    assert z_scores(problem, theta, omega, mean_fields(problem, theta, omega)).max() > 8


@pytest.mark.parametrize("size", [1e-4, 1e-8, 0.02])
def test_the_regularised_gap_does_not_cancel(size):
    """In a bandit the gap is τ KL(π ‖ π*) / (1 − γ), which decimals give exactly."""
    problem = tts.RegularizedMDP(tts.FiniteMDP(np.ones((1, 2, 1)), [[0, 0]]), 0.5, 1)
    with decimal.localcontext(prec=60):
        p = 1 / (1 + decimal.Decimal(size).exp())
        exact = float(2 * (p * (2 * p).ln() + (1 - p) * (2 - 2 * p).ln()))
    assert problem.gap([[0, size]]) == pytest.approx(exact, rel=1e-7, abs=0)


def test_a_saturated_softmax_keeps_its_gap_and_its_law():
    moves = np.array([np.eye(2), np.eye(2)[::-1]])  # stay, or switch
    problem = tts.AverageRewardMDP(tts.FiniteMDP(moves, [[0, 0], [1, 0]], "action-state"))
    assert problem.gap([[0, 0], [40, 0]]) == pytest.approx(3 * np.exp(-40), rel=1e-9, abs=0)
    np.testing.assert_allclose(problem.stationary_law([[33, 0], [33, np.log(3)]]), [0.75, 0.25])
    for problem in (problem, tts.RegularizedMDP(problem.mdp, 0.9, 0.1)):  # noqa: B020
        omega = problem.init(jax.random.key(0))[1]
        assert np.isfinite(list(problem.metrics([[800, 0], [800, 0]], omega).values())).all()


@pytest.mark.parametrize("build", [tts.AverageRewardMDP, lambda m: tts.RegularizedMDP(m, 0.9, 1)])
def test_the_solvers_for_large_mdps_agree_with_the_dense_ones(build, monkeypatch, x64):
    problem = build(tts.catalog.garnet(150, 3))
    theta, omega = random_point(problem)
    expected = problem.metrics(theta, omega), problem.exact_gradient(theta)
    monkeypatch.setattr(dynamics, "DENSE_STATES", 10)
    solved, solver = [], systems.iterative
    monkeypatch.setattr(systems, "iterative", lambda x: solved.append(x) or solver(x))
    with afresh():
        slope = jax.jit(jax.grad(problem.objective))(theta)
        found, value = (problem.metrics(theta, omega), slope), problem.value(theta)
    assert solved
    np.testing.assert_allclose(flat(found), flat(expected), rtol=1e-9, atol=1e-14)
    assert found[0]["gap"] == pytest.approx(problem.optimal_value - value)


@pytest.mark.filterwarnings("ignore:.*still in a transient")  # in the decade before the fit
def test_the_regularised_gap_falls_as_one_over_k():
    problem = PROBLEMS["regularised"]()
    sgd = tts.TwoTimeScaleSGD(problem, tts.PowerLaw(30, 1, 1500), tts.PowerLaw(10, 2 / 3, 1000))
    result = tts.run(sgd, steps=1_000_000, seeds=64)
    assert result.backend == "fused"
    assert result.rate("gap").slope == pytest.approx(-1, abs=0.12)
    assert result.mean("gap")[-1] < 2e-5


def test_the_average_reward_actor_critic_nears_the_optimum():
    sgd = tts.TwoTimeScaleSGD(PROBLEMS["average"](), tts.PowerLaw(3, 0.6), tts.PowerLaw(1, 0.4))
    result = tts.run(sgd, steps=1_000_000, seeds=32)
    assert result.mean("gap")[-1] < 0.05 * result.mean("gap")[0]
    assert -1.2 < np.log10(result.mean("grad_norm_sq").sel(step=[10**5, 10**6])).diff("step") < -0.4


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_back_ends_agree(name):
    sgd = tts.TwoTimeScaleSGD(PROBLEMS[name](), 0.02, 0.1)
    options = {"steps": 500, "seeds": 19, "record": [100, 500]}
    fused, scan = (tts.run(sgd, backend=backend, **options) for backend in BACKENDS)
    on_gpu = [run_on_gpu(sgd, **options)] if name in ("average, episodic", "regularised") else []
    for result in (fused, *on_gpu):
        np.testing.assert_allclose(flat(result.final), flat(scan.final), atol=1e-11)
        np.testing.assert_allclose(result.data["gap"], scan.data["gap"], rtol=1e-9)
    theta = jax.tree.map(lambda x: x[3], fused.final["theta"])
    assert sgd.problem.gap(theta) == pytest.approx(fused.data["gap"][3, -1].item())
    if "episodic" in name:
        assert not theta[~sgd.problem.mdp.available].any()


def test_a_policy_may_take_the_index_of_the_state():
    table = eqx.nn.Embedding(weight=jnp.zeros((10, 4)))
    finals = [
        flat(tts.run(tts.TwoTimeScaleSGD(problem, 0.1, 0.1), steps=200, seeds=2).final["theta"])
        for problem in (
            PROBLEMS["average"](),
            tts.AverageRewardMDP(tts.catalog.garnet(), None, table),
        )
    ]
    np.testing.assert_allclose(*finals, atol=1e-13)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tts.AverageRewardMDP(tts.FiniteMDP(np.eye(3), 0)), "mdp.* has 3 closed classes"),
        (lambda: tts.AverageRewardMDP(two_state(), FEATURES), "features has shape.* 2 rows"),
        (
            lambda: tts.AverageRewardMDP(
                two_state(), None, eqx.nn.Linear(2, 3, key=jax.random.key(0))
            ),
            r"policy must map 2 features.* to 2 logits.*\(3,\)",
        ),
        (lambda: tts.AverageRewardMDP(np.eye(2)), "mdp is ndarray"),
        (lambda: tts.RegularizedMDP(two_state(), 1, 1), "discount is 1; it must be below 1"),
        (lambda: tts.RegularizedMDP(two_state(), 0.9, 0), "temperature is 0"),
        (lambda: tts.RegularizedMDP(two_state(), 0.9, 1).value([0, 0]), "theta has shape"),
    ],
)
def test_bad_arguments_are_refused_by_name(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
