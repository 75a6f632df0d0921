import control
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.signal

import tts_jax as tts
from tests.problems import CRITICS, paper_sgd
from tts_jax.problems.lqr import Critic

GAIN = np.array([[0.1, -0.2, 0.3], [0.2, 0.1, -0.1]])
INTEGRATOR = {"A": [[1.1, 1], [0, 1.1]], "B": [0, 1], "Q": 1, "R": 1, "initial_gain": [0.3, 1.2]}


def random_lqr(seed, critic="whitened", diagonal=False):
    rng = np.random.default_rng(seed)
    A, B = rng.normal(size=(3, 3)), rng.normal(size=(3, 2))
    Q, R, noise = (np.cov(rng.normal(size=(n, 8))) for n in (3, 2, 3))
    Q, R, noise = (np.diag(np.diag(M)) if diagonal else M for M in (Q, R, noise))
    A *= 0.7 / np.abs(np.linalg.eigvals(A)).max()
    return tts.LQR(A, B, Q, R, noise, exploration=0.7, critic=critic)


def test_reference_values_of_the_papers_system():
    lqr = tts.catalog.paper_lqr()
    optimum = [
        [0.2640840391, 0.0036990938, -0.0039294591],
        [0.0271722624, 0.0668793018, 0.0661360035],
    ]
    H = [[-0.3699123312, -0.4995406747, 0.7442881981], [0.1597592987, 0.0095678240, -0.1353483353]]
    slope = [
        [-2.4814072655, -1.3836089068, 2.2066112549],
        [0.9157033417, 0.0616035078, -0.4552319332],
    ]
    omega = lqr.exact_critic(GAIN)
    for ours, expected in [
        (lqr.optimal_value, 6.9578202411),
        (lqr.value(lqr.optimum), 6.9578202411),
        (lqr.value(np.zeros((2, 3))), 7.3761456672),
        (lqr.objective(GAIN.tolist()), 7.6635289307),
        (lqr.gap(np.zeros((2, 3))), 0.4183254260),
        (lqr.optimum, optimum),
        (lqr.gradient(GAIN, omega), H),
        (lqr.exact_gradient(GAIN), slope),
        (tts.catalog.paper_lqr(exploration=0.1).optimal_value, 3.8191289723),
        (tts.LQR(**INTEGRATOR).optimal_value, 15.3535104048),
    ]:
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-10)


@pytest.mark.usefixtures("x64")
def test_reference_temporal_difference():
    lqr = tts.catalog.paper_lqr()
    x = np.array([1, -1, 0.5, 0.2, -0.3]), np.array([0.4, 0, -0.6, 0.1, 0.5])
    G = lqr.residual(GAIN, lqr.exact_critic(GAIN), x)
    np.testing.assert_allclose(G.q_matrix, 7.5089135310 * np.outer(x[0], x[0]), atol=1e-10)


@pytest.mark.parametrize(
    ("A", "Q", "P"),
    [
        ([[0, 1], [0, 0]], [[1, 2], [2, 4]], [[1, 2], [2, 2 + np.sqrt(5)]]),
        ([[0, 1e4], [0, 0]], np.eye(2), np.diag([1, 1 + 1e8])),
    ],
)
def test_darex_benchmarks(A, Q, P):
    lqr = tts.LQR(A, [0, 1], Q, 1)
    assert lqr.optimal_value == pytest.approx(np.trace(P) + P[1][1] + 1, rel=1e-9)
    assert lqr.value(lqr.optimum) == pytest.approx(lqr.optimal_value, rel=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_value_and_stability_against_scipy(seed):
    lqr, rng, stable = random_lqr(seed), np.random.default_rng(seed), []
    for gain in lqr.optimum + 0.8 * rng.normal(size=(60, 2, 3)):
        L = lqr.A - lqr.B @ gain
        stable.append(np.abs(np.linalg.eigvals(L)).max() < 1)
        P = scipy.linalg.solve_discrete_lyapunov(L.T, lqr.Q + gain.T @ lqr.R @ gain)
        cost = np.trace(P @ (lqr.noise_cov + 0.49 * lqr.B @ lqr.B.T)) + 0.49 * np.trace(lqr.R)
        assert lqr.in_domain(gain) == stable[-1]
        assert lqr.value(gain) == pytest.approx(cost if stable[-1] else np.inf, rel=1e-10)
        assert lqr.gap(gain) == pytest.approx(lqr.value(gain) - lqr.optimal_value, rel=1e-8)
    assert 0 < np.mean(stable) < 1


def test_the_edge_of_stability():
    lqr = tts.LQR(np.zeros((2, 2)), np.eye(2), 1, 1)
    for loop in ([1.5, 0.9], [1.01, 0], [1, 0], [-1, 0], [1 + 1e-12, 0], [np.nan, 0], [1e200, 0]):
        assert lqr.value(-np.diag(loop)) == lqr.gap(-np.diag(loop)) == np.inf
    for pole in (0.999, 1 - 1e-9):
        exact = 2 * (1 + pole**2) / (1 - pole**2) + 2 + 2
        assert lqr.value(-np.diag([pole, 0])) == pytest.approx(exact, rel=1e-6)
    assert np.isfinite(lqr.value([[0.9, 1e6], [0, 0.9]]))  # a large norm is not instability


def test_the_gap_is_free_of_cancellation():
    lqr, direction = tts.LQR(**INTEGRATOR), np.array([[1.0, -2.0]])
    curvatures = [lqr.gap(lqr.optimum + e * direction) / e**2 for e in (1e-6, 1e-8, 1e-10)]
    np.testing.assert_allclose(curvatures, curvatures[0], rtol=1e-4)
    assert lqr.gap(lqr.optimum) == 0


@pytest.mark.usefixtures("x64")
def test_autodiff_of_the_value():
    lqr = random_lqr(0)
    gain = lqr.optimum + 0.05
    np.testing.assert_allclose(jax.grad(lqr.value)(gain), lqr.exact_gradient(gain), rtol=1e-10)
    hessian = jax.jit(jax.hessian(lqr.value))(gain)
    np.testing.assert_allclose(hessian, jax.jit(jax.jacfwd(lqr.exact_gradient))(gain), rtol=1e-8)


class AddedResidual(tts.LQR):
    """The sign of G in the paper's section 3.2."""

    def residual(self, theta, omega, x):
        return jax.tree.map(jnp.negative, super().residual(theta, omega, x))


class NoNextValue(tts.LQR):
    """The paper's equation (76)."""

    def residual(self, theta, omega, x):
        return super().residual(theta, omega, (x[0], 0 * x[1]))


def sampled_means(lqr, gain):
    """Return the mean of H, and the largest z-score of G at the exact critic and a wrong one."""
    exact = lqr.exact_critic(gain)
    tilt = np.cov(np.random.default_rng(0).normal(size=(5, 6)))
    wrong = Critic(exact.average_cost + 1, exact.q_matrix + tilt, exact.whitener + tilt / 5)

    def oracles(key):
        first, *others = jax.random.split(key, 41)
        start = lqr.init(first)[2]
        x, _ = jax.lax.scan(lambda x, k: (lqr.sample(k, x, gain), None), start, jnp.stack(others))
        return (
            lqr.residual(gain, exact, x),
            lqr.residual(gain, wrong, x),
            lqr.gradient(gain, exact, x),
        )

    *sampled, H = jax.jit(jax.vmap(oracles))(jax.random.split(jax.random.key(0), 100_000))
    return H.mean(0), max(
        np.abs((G.mean(0) - g) / (G.std(0) / np.sqrt(len(G)))).max()
        for omega, samples in zip((exact, wrong), sampled, strict=True)
        for G, g in zip(jax.device_get(samples), lqr.mean_residual(gain, omega), strict=True)
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("misprint", [AddedResidual, NoNextValue])
def test_each_misprint_fails_the_test_of_the_means(misprint):
    paper = tts.catalog.paper_lqr()
    assert sampled_means(misprint(paper.A, paper.B, 1, 1), GAIN / 3)[1] > 8


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "lqr",
    [tts.catalog.paper_lqr(), random_lqr(1), random_lqr(1, diagonal=True)],
    ids=["paper", "random", "diagonal"],
)
def test_sampled_oracles_match_the_mean_fields(lqr):
    gain = GAIN / 3
    exact, (h, score) = lqr.exact_critic(gain), sampled_means(lqr, gain)
    assert score < 4
    assert max(np.abs(g).max() for g in lqr.mean_residual(gain, exact)) < 1e-10
    noise = lqr.noise_cov + lqr.exploration**2 * lqr.B @ lqr.B.T
    covariance = scipy.linalg.solve_discrete_lyapunov(lqr.A - lqr.B @ gain, noise)
    np.testing.assert_allclose(2 * h @ covariance, jax.grad(lqr.value)(gain), rtol=1e-8)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("critic", CRITICS)
def test_each_critic_takes_its_documented_step(critic):
    lqr, beta = random_lqr(2, critic), 0.3
    gain, omega, x = lqr.init(jax.random.key(0))
    z, G, new = (
        np.asarray(x[0]),
        lqr.residual(gain, omega, x),
        lqr.update_omega(gain, omega, x, beta),
    )
    W = omega.whitener if critic == "whitened" else np.eye(5)
    damping = critic != "plain"
    step = beta / (1 + damping * beta * (z @ W @ z) ** 2)
    np.testing.assert_allclose(new.q_matrix, omega.q_matrix - step * W @ G.q_matrix @ W, atol=1e-12)
    assert new.average_cost == pytest.approx(-beta / (1 + damping * beta) * G.average_cost)
    if critic == "whitened":
        np.testing.assert_allclose(W, lqr.exact_critic(gain).whitener, atol=1e-10)
        covariance = (np.linalg.inv(W) + beta * np.outer(z, z)) / (1 + beta)
        np.testing.assert_allclose(new.whitener, np.linalg.inv(covariance), atol=1e-10)


def test_the_whitener_does_not_drift():
    lqr = tts.catalog.paper_lqr()
    sgd = tts.TwoTimeScaleSGD(lqr, alpha=0, beta=tts.PowerLaw(1, 0.5))  # the steps sum to 2000
    whiteners = tts.run(sgd, steps=10**6, seeds=32).final["omega"].whitener
    np.testing.assert_allclose(
        whiteners.mean(0), lqr.exact_critic(lqr.initial_gain).whitener, atol=0.03
    )


def test_the_whitened_critic_does_not_depend_on_units():
    results = [
        tts.run(paper_sgd("whitened", noise_cov=unit**2, exploration=unit), steps=5000, seeds=8)
        for unit in (1, 0.1)
    ]
    np.testing.assert_allclose(results[0].data["error"], results[1].data["error"], rtol=1e-8)


def test_the_actor_critic_reaches_its_predicted_constant():
    result = tts.run(paper_sgd("implicit"), steps=10**6, seeds=1024)
    assert result.backend == "fused"
    assert not result.data["diverged"].any()
    # The asymptotic constant is 51.8; an independent simulation at this horizon gave 54.7 ± 1.4.
    assert 10**6 * result.mean("gap")[-1] == pytest.approx(52, rel=0.12)
    lqr, gain = tts.catalog.paper_lqr(critic="implicit"), result.final["theta"][0]
    omega, exact = jax.tree.map(lambda x: x[0], result.final["omega"]), lqr.exact_critic(gain)
    end = result.data.isel(seed=0, step=-1)
    assert end["gap"] == pytest.approx(lqr.value(gain) - lqr.optimal_value, rel=1e-8)
    assert end["error"] == pytest.approx(np.sum((gain - lqr.optimum) ** 2))
    misfit = sum(np.sum((a - b) ** 2) for a, b in zip(omega, exact[:2], strict=True))
    assert end["critic_error"] == pytest.approx(misfit)


@pytest.mark.parametrize(
    ("critic", "beta", "lost"),
    [("plain", 1, 1009), ("plain", 0.3, 73), ("implicit", 4, 283), ("implicit", 1, 0)],
)
def test_runs_are_lost_as_often_as_in_an_independent_simulation(critic, beta, lost):
    """That one, in C, counted the runs of 1024 that left the stable set from random gains."""

    def build(gain):
        lqr = tts.catalog.paper_lqr(critic=critic, initial_gain=gain)
        return tts.TwoTimeScaleSGD(lqr, tts.PowerLaw(1, 1, 1000), tts.PowerLaw(beta, 2 / 3, 1000))

    lqr, gains = tts.catalog.paper_lqr(), 0.3 * np.random.default_rng(0).normal(size=(300, 2, 3))
    gains = [gain for gain in gains if np.linalg.norm(lqr.A - lqr.B @ gain, 2) < 0.95]
    share = tts.sweep(build, {"gain": gains}, steps=2000, seeds=64).data["diverged"].mean().item()
    assert 1024 * share == pytest.approx(lost, abs=1 + 4 * np.sqrt(lost * (1 - lost / 1024)))


def test_state_space_systems():
    lqr = random_lqr(0)
    matrices = lqr.A, lqr.B, np.eye(3), np.zeros((3, 2))
    gain = control.dlqr(lqr.A, lqr.B, lqr.Q, lqr.R)[0]
    for system in (
        control.ss(*matrices, 0.1),
        control.ss(*matrices, True),
        scipy.signal.dlti(*matrices),
    ):
        np.testing.assert_allclose(tts.LQR(system, lqr.Q, lqr.R).optimum, gain, atol=1e-10)
        np.testing.assert_allclose(tts.LQR(system, Q=lqr.Q, R=lqr.R).optimum, gain, atol=1e-10)
    for system in (control.ss(*matrices), control.ss(*matrices, None), scipy.signal.lti(*matrices)):
        with pytest.raises(ValueError, match=r"continuous-time.*c2d"):
            tts.LQR(system, lqr.Q, lqr.R)
    with pytest.raises(TypeError, match="TransferFunction"):
        tts.LQR(control.tf([1], [1, 0.5], 1), 1, 1)
