import numpy as np
import scipy.stats

import tts_jax as tts
from tests.linear_problems import sticky, three_states


def test_the_extrapolated_bias_is_the_exact_one():
    problem = three_states(markov=True)
    result = tts.run(tts.RichardsonRomberg(problem, 0.05, burn_in=500), steps=100_000, seeds=512)
    biases = result.final["average"] - problem.optimum
    errors = (biases.mean(0) - [-0.005513142801, 0.001862075256]) / scipy.stats.sem(biases)
    assert np.abs(errors).max() < 3


def test_the_bias_falls_as_the_square_of_the_step():
    def build(method, step_size):
        return method(sticky(stay=0.7), step_size, burn_in=1000)

    sizes = np.array([0.02, 0.04])
    axes = {"method": [tts.LSA, tts.RichardsonRomberg], "step_size": [1e-2, *sizes]}
    averages = tts.sweep(build, axes, steps=500_000, seeds=256).final["average"][..., 0]
    # The runs share their samples, so differences between step sizes have almost no noise.
    gaps = np.diff(averages.mean(-1))
    np.testing.assert_allclose(np.log2(gaps[:, 1] / gaps[:, 0]), [1, 2], atol=0.2)
