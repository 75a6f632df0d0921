"""The default record, and the notices, where metrics are dear."""

import logging

import jax
import numpy as np
import pytest
import xarray as xr

import tts_jax as tts
from tts_jax.engine import costs, ledger, workers
from tts_jax.engine.options import log_steps
from tts_jax.problems.base import Cost


class Dear(tts.GaussianLinear):
    def cost(self):
        return Cost(metrics=1e9, step=1e5)


def dear():
    return tts.LSA(Dear(A=1, b=1, vector_noise=1), 0.5)


def record_of(problem, steps):
    return costs.default_record(steps, [costs.cost_of(tts.TwoTimeScaleSGD(problem, 1, 1))])


@pytest.mark.parametrize(
    "build",
    [
        tts.AverageRewardMDP,
        lambda mdp: tts.RegularizedMDP(mdp, 0.9, 1),
        lambda mdp: tts.PolicyEvaluation(mdp, None, 0.9),
    ],
)
def test_only_a_large_mdp_has_a_thin_record_and_a_longer_one_begins_with_it(build):
    small, large = (build(tts.catalog.garnet(states, 4, 9)) for states in (16, 600))
    assert record_of(small, 10**5).tolist() == log_steps(10**5).tolist()
    longest = record_of(large, 10**9)
    assert len(record_of(large, 10**5)) < 20
    assert longest[-10:].tolist() == log_steps(10**9)[-10:].tolist()
    for steps in (1, 10, 777, 31_623, 105_000):
        assert record_of(large, steps).tolist() == [*longest[longest < steps], steps]


def test_a_thin_record_gives_a_rate_and_extends(tmp_path):
    options = {"seeds": 4, "checkpoint": tmp_path / "study.ckpt"}
    tts.run(dear(), steps=700, **options)
    longer = tts.run(dear(), steps=3000, **options)
    assert longer.data.step.values.tolist() == [0, 10, 100, 316, 1000, 3000]
    xr.testing.assert_equal(longer.data, tts.run(dear(), steps=3000, seeds=4).data)
    with pytest.warns(
        tts.CostWarning, match="256 runs at 8 steps .* 34 minutes.*record=.*metrics="
    ):
        rate = tts.run(dear(), steps=10_500, seeds=256).rate("error")
    assert rate.window == (3162, 10_500)
    assert rate.slope == pytest.approx(-1, abs=0.2)
    assert len(tts.run(dear(), steps=9, seeds=4, record=np.arange(10)).data.step) == 10


def test_progress_tells_the_time_of_the_metrics(monkeypatch, capsys, caplog):
    measured = ledger.Ledger.measured
    monkeypatch.setattr(ledger.Ledger, "measured", lambda *x: measured(*x[:2], seconds=300))
    monkeypatch.setattr(workers, "LOG_SECONDS", (0, 0))
    options = {"steps": 100, "seeds": 1, "record": [0, 50, 100]}
    tts.run(dear(), progress=True, **options)
    with caplog.at_level(logging.INFO, "tts_jax"):
        tts.run(dear(), **options)
    for text in (capsys.readouterr().err, caplog.text):
        assert "about 15 core-min; see record= and metrics=" in text


def test_large_sparse_td_errors_and_their_derivatives(x64):
    mdp, thetas = tts.catalog.garnet(400, 1, 5), np.random.default_rng(0).normal(size=(11, 400))
    problem, means = tts.PolicyEvaluation(mdp, None, 0.9), mdp.means()
    law, change = problem.solution.C.matrix().diagonal(), np.eye(400) - 0.9 * means.moves
    errors = thetas @ change.T - means.reward.T
    found = jax.jit(jax.vmap(problem.objective))(thetas)
    np.testing.assert_allclose(found, errors**2 @ law / 2)
    slope = jax.jit(jax.grad(problem.objective))(thetas[0])
    np.testing.assert_allclose(slope, (law * errors[0]) @ change, atol=1e-15)
