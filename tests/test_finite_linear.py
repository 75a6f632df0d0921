import equinox as eqx
import numpy as np
import pytest
import scipy.sparse

import tts_jax as tts
from tests.linear_problems import (
    AS,
    BS,
    LAW,
    TRANSITIONS,
    iterates,
    samples_of,
    standard_scores,
    three_states,
)
from tests.problems import BACKENDS
from tts_jax.problems.finite_linear import FiniteLinear

# The exact errors of the last iterate and the average at steps 1, 10, 100 and 1000.
EXACT = {
    False: (
        [3.833967303, 0.950422436, 0.1201778492, 0.1201944356],
        [4.145271308, 2.155626459, 0.0850605515, 0.003009815163],
    ),
    True: (
        [3.833967303, 1.047554874, 0.4097373865, 0.4097522720],
        [4.145271308, 2.180146504, 0.1518759379, 0.01499101906],
    ),
}


@pytest.mark.parametrize("markov", [False, True])
def test_the_mean_error_is_the_exact_one(markov):
    problem = three_states(markov)
    np.testing.assert_allclose(problem.probabilities, LAW, rtol=1e-14)
    np.testing.assert_allclose(problem.optimum, [-0.1930693069, 0.7475247525], rtol=1e-9)
    lsa = tts.LSA(problem, 0.1, initial=[1, -1])
    result = tts.run(lsa, steps=1000, seeds=8000, record=[1, 10, 100, 1000])
    assert result.backend == "fused"
    for metric, exact in zip(["last_error", "error"], EXACT[markov], strict=True):
        assert standard_scores(result, metric, exact).max() < 3.5


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_markov_run_matches_a_plain_loop(backend):
    problem = three_states(markov=True)
    result = tts.run(tts.LSA(problem, 0.1), steps=200, seeds=[5], backend=backend)
    drawn = samples_of(problem, 5, 200)
    path = iterates(AS[drawn], BS[drawn], 0.1, [0, 0])
    np.testing.assert_allclose(result.final["theta"][0], path[-1], rtol=1e-11)
    np.testing.assert_allclose(result.final["average"][0], path.mean(0), rtol=1e-11)


def test_a_periodic_chain_alternates_and_never_visits_a_transient_state():
    moves = scipy.sparse.csr_array([[0.5, 0.5, 0], [0, 0, 1], [0, 1, 0]])
    problem = FiniteLinear([100, 1, 3], [0, 1, 1], transitions=moves)
    assert problem.optimum == pytest.approx([0.5])
    assert {tuple(samples_of(problem, seed, 4)) for seed in range(6)} == {
        (1, 2, 1, 2),
        (2, 1, 2, 1),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"As": AS[0]}, r"As has shape \(2, 2\); it must be \(n, d, d\)"),
        ({"As": []}, r"As has shape \(0,\)"),
        ({"bs": BS.T}, r"bs has shape \(2, 3\); it must be \(3, 2\)"),
        ({"probabilities": [0.5, 0.5]}, r"probabilities has shape \(2,\)"),
        ({"probabilities": [0.5, 0.3, 0.1]}, "probabilities sums to 0.9"),
        ({"probabilities": [1.5, -0.5, 0]}, r"probabilities\[1\] is -0.5"),
        ({"transitions": TRANSITIONS.T}, r"transitions\[0\] sums to 1.2"),
        ({"transitions": np.eye(2)}, r"transitions has shape \(2, 2\)"),
        ({"transitions": np.eye(3)}, "transitions has 3 closed classes"),
        ({"transitions": TRANSITIONS, "probabilities": LAW}, "both given"),
        ({"As": np.ones((3, 2, 2))}, r"singular \(rank 1 of 2\)"),
        ({"As": [0.1, 0.2, -0.3], "bs": [1, 1, 1]}, r"singular \(rank 0 of 1\)"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        FiniteLinear(**{"As": AS, "bs": BS} | arguments)


def test_an_edited_problem_is_refused():
    edited = eqx.tree_at(lambda p: p.transitions, three_states(True), np.full((3, 3), 1 / 3))
    with pytest.raises(ValueError, match="changed after it was built"):
        tts.run(tts.LSA(edited, 0.1), steps=1, seeds=1)
