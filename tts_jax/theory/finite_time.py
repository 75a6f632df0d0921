"""Theorems 1 to 3 of Zeng, Doan and Romberg, for α_k = α₀/(k + 1)^a and β_k = β₀/(k + 1)^b.

The mixing time is τ_k = ⌊C log(1/α_k)⌋, and at least 1. With

    D = max(L + max ‖G(0, 0, x)‖, B)        C₁ = 18D² + 20LDB
    C₂ = (4D² + 1)(4C₁ + 32D²) + 2L²B²/λ + 2L²B²

the bounds hold from the burn-in 𝒦, the step from which on

    β_{k−τ_k} τ_k² ≤ min(1, 1/(6LB), λ/(22C₁ + 32D²), λ/(2C₂), λ³/(32L²C₂)).

c_τ is the least (k − τ_k + 1)/(k + 1) over k > τ_k.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import xarray as xr

from tts_jax._arguments import magnitude, one_of, real_array
from tts_jax.theory.limits import TheoryError

# The exponents (a, b) of the paper's Table 1, by the structure of the objective.
EXPONENTS = {"strongly convex": (1.0, 2 / 3), "PL": (1.0, 2 / 3), "non-convex": (3 / 5, 2 / 5)}
MAX_MIXING = 1e5
LAST_STEP = 1e300


@dataclasses.dataclass(frozen=True)
class FiniteTimeBound:
    """The theorem for one `structure`: "strongly convex" (1), "PL" (2) or "non-convex" (3).

    They bound E‖θ_k − θ*‖², E[f(θ_k) − f*] and the least E‖∇f(θ_t)‖² up to k. Step sizes that
    fail the theorem's conditions raise `TheoryError`.

    Args:
        alpha, beta: α₀ and β₀.
        lipschitz: L, for H, G, ∇f, ω* and the kernel.
        monotonicity: λ, for G and for the strong convexity or PL inequality of f.
        bound: B ≥ 1, for ‖ω*‖ and ‖H‖.
        mixing: C.
        residual: the largest ‖G(0, 0, x)‖.
        radius: ‖θ*‖ in Theorem 1, and ‖θ₀‖ in Theorem 2.

    >>> theorem = FiniteTimeBound("strongly convex", 4, 8, lipschitz=1, monotonicity=1, bound=1)
    >>> print(f"{theorem.burn_in:.2g} {theorem(1e15, error=1, critic_error=1).item():.2g}")
    2.3e+12 0.03
    """

    structure: str
    alpha: float
    beta: float
    _: dataclasses.KW_ONLY
    lipschitz: float
    monotonicity: float
    bound: float
    mixing: float = 1.0
    residual: float = 0.0
    radius: float = 0.0

    def __post_init__(self) -> None:
        one_of("structure", self.structure, EXPONENTS)
        for name, value in list(vars(self).items())[1:]:
            number = magnitude(name, value, allow_zero=name in ("residual", "radius"))
            object.__setattr__(self, name, float(number))
        if self.bound < 1:
            raise ValueError(f"bound is {self.bound:g}; the theorems take B ≥ 1, so pass 1")
        if self.mixing > MAX_MIXING:
            raise ValueError(f"mixing is {self.mixing:g}; it must be at most {MAX_MIXING:g}")
        least, ratio = {
            "strongly convex": (4 / self.monotonicity, 2),
            "PL": (max(1, 2 / self.monotonicity), 4),
            "non-convex": (0, 1),
        }[self.structure]
        for name, floor in {"alpha": least, "beta": ratio * self.alpha}.items():
            if getattr(self, name) < floor * (1 - 1e-12):
                raise TheoryError(
                    f"{name} is {getattr(self, name):g}; the {self.structure} theorem needs at "
                    f"least {floor:g}"
                )

    @property
    def burn_in(self) -> float:
        """𝒦. It is a float, as it can be far beyond any integer type."""
        L, B, rate = self.lipschitz, self.bound, self.monotonicity
        D, C1, C2 = self._constants()
        limits = 1 / (6 * L * B), rate / (22 * C1 + 32 * D**2), rate / (2 * C2)
        limit, b = min(1, *limits, rate**3 / (32 * L**2 * C2)), EXPONENTS[self.structure][1]
        # τ never falls, so the steps that pass with the τ of a later one pass with their own.
        step = LAST_STEP
        while True:
            tau = self._mixing_time(max(step - 1, 0))
            with np.errstate(all="ignore"):
                first = np.ceil((self.beta * tau**2 / limit) ** (1 / b) + tau - 1)
            if not first < step:
                return math.inf if step == LAST_STEP else float(step)
            step = first

    def __call__(self, steps: Any, *, error: float, critic_error: float) -> xr.DataArray:
        """Return the bound over `step`. It is NaN before the burn-in.

        `error` is E‖θ − θ*‖² in Theorem 1 and E[f(θ) − f*] in the others, and `critic_error` is
        E‖ω − ω*(θ)‖². Both are taken at the burn-in.
        """
        steps = np.atleast_1d(real_array("steps", steps))
        if steps.ndim > 1 or (steps < 0).any():
            raise ValueError("steps must be a flat list of step numbers, none of them negative")
        errors = magnitude("error", error), magnitude("critic_error", critic_error)
        theorems = self._strongly_convex, self._polyak_lojasiewicz, self._non_convex
        theorem = dict(zip(EXPONENTS, theorems, strict=True))[self.structure]
        values = np.full(len(steps), np.nan)
        if (covered := steps >= self.burn_in).any():
            values[covered] = theorem(steps[covered] + 1, *errors)
        return xr.DataArray(
            values, {"step": steps}, ["step"], "bound", {"long_name": "upper bound"}
        )

    def _strongly_convex(self, n: np.ndarray, error: Any, critic_error: Any) -> np.ndarray:
        L, B, rate, alpha, beta, C2, share = self._symbols()
        start = error + 4 * L**2 * alpha / (rate**2 * beta) * critic_error
        noise = 6 * C2 + 2 * B**2 + 8 * L**2 * C2 / rate**2 * (2 * self.radius**2 + 1)
        factor = noise * alpha * beta / share + 16 * L**4 * B**2 * alpha**3 / (rate**3 * beta**2)
        logs = (self.mixing * np.log(n / alpha)) ** 2
        return (self.burn_in + 1) / n * start + factor * logs / (3 * n ** (2 / 3))

    def _polyak_lojasiewicz(self, n: np.ndarray, error: Any, critic_error: Any) -> np.ndarray:
        L, B, rate, alpha, beta, C2, share = self._symbols()
        start = error + 2 * L**2 * alpha / (rate * beta) * critic_error
        reach = self.radius**2 + B**2 * alpha**2 + 1
        C3 = (150 * L**2 * B**3 * alpha**2 + 48 * L**2 * C2 / rate * reach * alpha * beta) / share
        C3 += 48 * L**4 * B**2 * alpha**3 / (rate * beta) ** 2
        logs = self.mixing**2 * np.log(n) ** 4
        return (self.burn_in + 1) / n * start + 2 * C3 * logs / (3 * n ** (2 / 3))

    def _non_convex(self, n: np.ndarray, error: Any, critic_error: Any) -> np.ndarray:
        L, B, rate, alpha, beta, C2, share = self._symbols()
        start = 4 * error / alpha + 4 * L**2 * critic_error / (beta * rate)
        factor = (12.5 * L**2 * B**3 * alpha**2 + L**2 * alpha * beta * C2 / rate) / share
        factor += 2 * L**4 * B**2 * alpha**3 / (rate * beta**2)
        logs = 8 * self._mixing_time(n - 1) ** 2 * np.log2(n) / (5 * share)
        return (start + factor * logs) / n ** (2 / 5)

    def _symbols(self) -> tuple[float, ...]:
        """Return L, B, λ, α₀, β₀, C₂ and c_τ."""
        # τ_k/(k + 1) peaks soon after k first passes τ_k.
        steps = np.arange(4 * self._mixing_time(1e3 * MAX_MIXING) + 16)
        taus = self._mixing_time(steps)
        share = 1 - np.max(taus / (steps + 1), where=steps > taus, initial=0)
        given = self.lipschitz, self.bound, self.monotonicity, self.alpha, self.beta
        return *given, self._constants()[2], share

    def _constants(self) -> tuple[float, float, float]:
        L, B = self.lipschitz, self.bound
        D = max(L + self.residual, B)
        C1 = 18 * D**2 + 20 * L * D * B
        drift = 2 * (L * B) ** 2 * (1 / self.monotonicity + 1)
        return D, C1, (4 * D**2 + 1) * (4 * C1 + 32 * D**2) + drift

    def _mixing_time(self, steps: Any) -> Any:
        logs = EXPONENTS[self.structure][0] * np.log1p(steps) - math.log(self.alpha)
        return np.maximum(np.floor(self.mixing * logs), 1)
