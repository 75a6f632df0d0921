"""Theorems 1 to 3 against their formulas, written out again with a search over every step."""

import math

import numpy as np
import pytest

import tts_jax as tts
from tts_jax.theory import FiniteTimeBound, TheoryError

# The burn-in is within reach of a plain search only if λ is far larger than L allows.
L, RATE, B, C, RESIDUAL, RADIUS = 0.5, 4000.0, 1.2, 1.5, 0.9, 2.0
CONSTANTS = {
    "lipschitz": L,
    "monotonicity": RATE,
    "bound": B,
    "mixing": C,
    "residual": RESIDUAL,
    "radius": RADIUS,
}
D = 1.4
C1 = 18 * D**2 + 20 * L * D * B
C2 = (4 * D**2 + 1) * (4 * C1 + 32 * D**2) + 2 * L**2 * B**2 / RATE + 2 * L**2 * B**2


def by_search(alpha, beta, a, b):
    """Return 𝒦, c_τ and τ_k."""
    k = np.arange(2_000_000)
    tau = np.maximum(np.floor(C * np.log((k + 1) ** a / alpha)), 1)
    limit = min(
        1, 1 / (6 * L * B), RATE / (22 * C1 + 32 * D**2), RATE / 2 / C2, RATE**3 / (32 * L**2 * C2)
    )
    fails = (k < tau) | (beta / np.maximum(k - tau + 1, 1) ** b * tau**2 > limit)
    assert not fails[-1_000_000:].any()
    return k[fails].max() + 1, ((k - tau + 1) / (k + 1))[k > tau].min(), tau


def test_theorem_1():
    alpha, beta, k = 0.5, 3, 1_500_000
    K, c, _ = by_search(alpha, beta, 1, 2 / 3)
    first = (K + 1) / (k + 1) * (7 + 4 * L**2 * alpha / (RATE**2 * beta) * 1e9)
    inner = (6 * C2 + 2 * B**2 + 8 * L**2 * C2 / RATE**2 * (2 * RADIUS**2 + 1)) * alpha * beta / c
    inner += 16 * L**4 * B**2 * alpha**3 / (RATE**3 * beta**2)
    second = C**2 * math.log((k + 1) / alpha) ** 2 / (3 * (k + 1) ** (2 / 3)) * inner
    theorem = FiniteTimeBound("strongly convex", alpha, beta, **CONSTANTS)
    before, at, later = theorem([K - 1, K, k], error=7, critic_error=1e9).values
    assert theorem.burn_in == K
    assert np.isnan(before)
    assert at > later == pytest.approx(first + second, rel=1e-12)


def test_theorem_2():
    alpha, beta, k = 1, 4, 1_500_000
    K, c, _ = by_search(alpha, beta, 1, 2 / 3)
    C3 = 150 * L**2 * B**3 * alpha**2 / c + 48 * L**4 * B**2 * alpha**3 / (RATE**2 * beta**2)
    C3 += 48 * L**2 * C2 / RATE * (RADIUS**2 + B**2 * alpha**2 + 1) * alpha * beta / c
    expected = (K + 1) / (k + 1) * (7 + 2 * L**2 * alpha / (RATE * beta) * 1e5)
    expected += 2 * C**2 * C3 * math.log(k + 1) ** 4 / (3 * (k + 1) ** (2 / 3))
    theorem = FiniteTimeBound("PL", alpha, beta, **CONSTANTS)
    assert theorem.burn_in == K
    assert theorem(k, error=7, critic_error=1e5).item() == pytest.approx(expected, rel=1e-12)


def test_theorem_3():
    alpha, beta, k = 0.1, 0.15, 1_500_000
    K, c, tau = by_search(alpha, beta, 3 / 5, 2 / 5)
    factor = 25 * L**2 * B**3 * alpha**2 / (2 * c) + 2 * L**4 * B**2 * alpha**3 / (RATE * beta**2)
    factor += L**2 * alpha * beta * C2 / (c * RATE)
    expected = 4 * 7 / alpha + 4 * L**2 * 1e5 / (beta * RATE)
    expected += factor * 8 * tau[k] ** 2 * math.log(k + 1) / (5 * math.log(2) * c)
    theorem = FiniteTimeBound("non-convex", alpha, beta, **CONSTANTS)
    assert theorem.burn_in == K
    value = theorem(k, error=7, critic_error=1e5).item()
    assert value == pytest.approx(expected / (k + 1) ** 0.4, rel=1e-12)


def test_theorem_1_has_the_order_of_the_sharp_problem_and_lies_above_it():
    theorem = FiniteTimeBound("strongly convex", 4, 8, lipschitz=2, monotonicity=1, bound=1)
    steps = theorem.burn_in * np.array([1e20, 1e40])
    attained = (4 / (4 - 1 / 3)) ** 2 * 8 / np.pi * steps ** (-2 / 3)
    ratios = theorem(steps, error=1, critic_error=1).values / attained
    assert ratios.min() > 1
    assert ratios[1] / ratios[0] == pytest.approx(np.divide(*np.log(steps[::-1] / 4)) ** 2)


@pytest.mark.parametrize(
    ("arguments", "changes", "error", "message"),
    [
        (("strongly convex", 3.9, 8), {}, TheoryError, "alpha is 3.9.*at least 4"),
        (("strongly convex", 4, 7), {}, TheoryError, "beta is 7.*at least 8"),
        (("PL", 0.9, 8), {"monotonicity": 9}, TheoryError, "alpha is 0.9.*at least 1"),
        (("PL", 2, 7), {}, TheoryError, "beta is 7.*at least 8"),
        (("non-convex", 2, 1), {}, TheoryError, "beta is 1.*at least 2"),
        (("convex", 4, 8), {}, ValueError, "structure"),
        (("PL", 2, 8), {"bound": 0.5}, ValueError, "bound is 0.5"),
        (("PL", 2, 8), {"lipschitz": -1}, ValueError, "lipschitz is -1"),
        (("PL", 2, 8), {"mixing": 1e9}, ValueError, "mixing is 1e"),
    ],
)
def test_the_conditions_are_enforced(arguments, changes, error, message):
    with pytest.raises(error, match=message):
        tts.theory.FiniteTimeBound(
            *arguments, **{"lipschitz": 1, "monotonicity": 1, "bound": 1} | changes
        )
