"""The inlined functions against NumPy and SciPy, over their whole range."""

import numpy as np
import pytest
from jax import lax
from scipy import special

from tests.fusion.compare import fused, rng_for

rng = rng_for("functions")
TINY = rng.choice([-1, 1], 20_000) * 10 ** rng.uniform(-300, 0, 20_000)
WIDE = np.concatenate([TINY, rng.uniform(-3, 3, 50_000), rng.uniform(-708, 709.78, 50_000)])
POSITIVE = np.concatenate([10 ** rng.uniform(-323, 308, 50_000), rng.uniform(0.5, 2, 50_000)])
NEAR_ONE = rng.choice([-1, 1], 50_000) * (1 - 10 ** rng.uniform(-16, 0, 50_000))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("function", "exact", "x", "ulps"),
    [
        (lax.exp, np.exp, WIDE, 2),
        (lax.expm1, np.expm1, WIDE, 3),
        (lax.tanh, np.tanh, WIDE, 4),
        (lax.logistic, special.expit, WIDE, 4),
        (lax.log, np.log, POSITIVE, 2),
        (lax.log1p, np.log1p, np.concatenate([TINY, POSITIVE, NEAR_ONE]), 3),
        (lax.erf_inv, special.erfinv, np.concatenate([TINY, NEAR_ONE]), 64),
    ],
)
def test_accuracy(function, exact, x, ulps):
    (values,) = fused(function, x)
    np.testing.assert_allclose(values, exact(x), rtol=ulps * np.finfo(float).eps, atol=1e-320)
