"""Bounds on E‖θ̂_t − θ*‖² for i.i.d. data. `contraction` defines U, ρ_d and ρ_s.

With n = t + 1, z₀ = U⁻¹e₀, q² = 1 − αρ_d, σ² = E‖U⁻¹ζ‖² and c = ‖E[B_tᵀU⁻¹ζ_t]‖:

    tight   ‖U‖² (1 + q)² / (α²ρ_dρ_s) · (‖z₀‖²/n² + α²(σ² + 2c‖z₀‖)/n)
    paper   (1 + 4/(αρ_d)) 2 cond(U)² / (αρ_s) · (‖e₀‖²/n² + 2α²(σ_A²‖θ*‖² + σ_b²)/n)
    lower   (β_n² ‖e₀‖² + α²σ_b² Σ_{s<n} β_s²) / (α²ρ_dρ_s n²),    β_s = 1 − (1 − αρ_s/2)^s

The first follows from E⟨z_i, z_j⟩ ≤ q^(j−i) E‖z_i‖² and from summing

    E‖z_i‖² ≤ (1 − αρ_s) E‖z_{i−1}‖² + α²(σ² + 2c‖z₀‖)

The others are Theorems 1 and 2 of Lakshminarayanan and Szepesvári, with the constants of their
revised draft. Those of the first draft source do not hold.
"""

from typing import Any

import numpy as np
import xarray as xr

from tts_jax._arguments import one_of
from tts_jax.algorithms.lsa import LSA
from tts_jax.problems.gaussian_linear import GaussianLinear
from tts_jax.theory.arguments import Recursion, Setting, run_of, steps_of
from tts_jax.theory.contraction import Coordinates, mean_square_transform
from tts_jax.theory.curves import exact_mse
from tts_jax.theory.limits import MAX_SECONDS, TheoryError
from tts_jax.theory.stability import require_stable


def mse_bound(
    algorithm: Any,
    steps: Any,
    *,
    kind: str = "tight",
    transform: Any = None,
    max_seconds: float = MAX_SECONDS,
) -> xr.DataArray:
    """Return an upper bound on the mean `error` of `LSA`'s average, over `step`.

    `kind` is `"tight"`, or `"paper"` for Theorem 1. `transform` is U, as for `rho_d`. By default
    it is the identity if that gives ρ_s > 0, else Lemma 1's U, else one made for this step size,
    so that every stable step size has a bound.

    >>> import tts_jax as tts
    >>> lsa = tts.LSA(tts.GaussianLinear(A=1, b=0), step_size=0.1, initial=1)
    >>> mse_bound(lsa, [100]).values.round(6), mse_bound(lsa, [100], kind="paper").values.round(6)
    (array([0.009803]), array([0.022756]))
    """
    steps, kind = steps_of(steps), one_of("kind", kind, ["tight", "paper"])
    setting, run = _independent_run(algorithm, max_seconds, burn_in=kind == "tight")
    coordinates = _contracting(setting, transform)
    with np.errstate(all="ignore"):
        values = (_tight if kind == "tight" else _theorem_1)(setting, run, coordinates, steps)
    unmoved = np.sum(run.metrics["error"][:, 0] ** 2)
    return xr.DataArray(values + unmoved, {"step": steps}, ["step"], "error_bound")


def mse_lower_bound(algorithm: Any, steps: Any) -> xr.DataArray:
    """Return Theorem 2's lower bound on the mean `error` of `LSA`'s average, over `step`.

    The theorem is about one instance, `tts.catalog.slow_axis`. It extends to any constant
    symmetric A_t, with e₀ and the noise taken along the eigenvector of the least eigenvalue.

    >>> import tts_jax as tts
    >>> lsa = tts.LSA(tts.GaussianLinear(A=1, b=0), step_size=0.1, initial=1)
    >>> mse_lower_bound(lsa, [100]).values.round(6)
    array([0.002715])
    """
    steps = steps_of(steps)
    setting, run = _independent_run(algorithm, MAX_SECONDS, burn_in=False)
    law, step_size = setting.model.marginal, setting.step_size
    squares = np.trace(law.adjoint(np.eye(law.size))[1:, 1:])  # E‖A_t‖², over all entries
    # tr(A²) equals that only if A_t is constant and symmetric.
    if np.sum(law.A * law.A.T) < (1 - 1e-13) * squares:
        raise TheoryError(
            "Theorem 2 needs a constant, symmetric A_t, as in tts.catalog.slow_axis(); for this "
            "problem use exact_mse"
        )
    require_stable(setting)
    values, vectors = np.linalg.eigh(law.A)
    if step_size > (limit := 2 / (values[0] + values[-1])) * (1 + 1e-12):
        raise TheoryError(
            f"step_size is {step_size:g}; Theorem 2 needs at most 2 / (λ_min + λ_max) = {limit:.6g}"
        )
    axis = np.append(0, vectors[:, 0])
    noise = np.sqrt(max(law.adjoint(np.outer(axis, axis))[0, 0], 0))
    # The bound is a quarter of the exact error of a scalar problem with A = ρ/2.
    rho = values[0] * (2 - step_size * values[0])
    scalar = LSA(GaussianLinear(rho / 2, 0, 0, noise), step_size, initial=axis @ run.start)
    return (exact_mse(scalar, steps)["error"] / 4).rename("error_lower_bound")


def _independent_run(
    algorithm: Any, max_seconds: float, burn_in: bool
) -> tuple[Setting, Recursion]:
    setting, run = run_of(algorithm, max_seconds)
    if run.law.states > 1:
        raise TheoryError("the bounds assume i.i.d. samples, and these are Markov; use exact_mse")
    if len(setting.copies) > 1:
        raise TheoryError(f"the bounds are for LSA, not {type(algorithm).__name__}; use exact_mse")
    if run.burn_in and not burn_in:
        raise TheoryError("the paper's theorems have no burn_in; mse_bound's default kind does")
    if run.step_size == 0:
        raise TheoryError("step_size is 0; the bounds need a positive one")
    return setting, run


def _contracting(setting: Setting, transform: Any) -> Coordinates:
    model, step_size = setting.model, setting.step_size
    for choice in ["identity", "lyapunov"] if transform is None else [transform]:
        coordinates = Coordinates(model, choice)
        if step_size < coordinates.step_limit() and coordinates.rho_s(step_size) > 0:
            return coordinates
    if transform is None:
        require_stable(setting)
        coordinates = Coordinates(model, mean_square_transform(model, step_size))
    if (rho := coordinates.rho_s(step_size)) <= 0:
        raise TheoryError(
            f"ρ_s is {rho:.3g} at step_size {step_size:g}, and the bounds need it positive; use "
            f"{'a smaller step' if transform is None else 'the default transform'}"
        )
    return coordinates


def _tight(
    setting: Setting, run: Recursion, coordinates: Coordinates, steps: np.ndarray
) -> np.ndarray:
    step_size = run.step_size
    mean, square = (step_size * rho(step_size) for rho in (coordinates.rho_d, coordinates.rho_s))
    distance = np.linalg.norm(coordinates.inverse @ run.start[1:])
    noise = step_size**2 * (coordinates.noise + 2 * coordinates.correlation * distance)
    # The average starts from the bound on E‖z‖² at the end of the burn-in.
    skipped = np.minimum(steps, run.burn_in)
    decay = np.where(skipped > 0, skipped * np.log1p(-min(square, 1)), 0)
    first = np.exp(decay) * distance**2 - np.expm1(decay) * noise / square
    terms = steps - skipped + 1.0
    factor = np.linalg.norm(setting.readout @ coordinates.matrix, 2) * (1 + max(1 - mean, 0) ** 0.5)
    return factor**2 * (first / terms**2 + noise / terms) / mean / square


def _theorem_1(
    setting: Setting, run: Recursion, coordinates: Coordinates, steps: np.ndarray
) -> np.ndarray:
    law, step_size, terms = setting.model.marginal, run.step_size, steps + 1.0
    run.budget.require("E‖A_t − A‖²", 10 * law.size * law.cost(1))
    optimum = setting.readout.T @ setting.model.optimum
    # Ã_t (1, −θ*) is −b_t.
    origin = np.append(1, -optimum)
    vector_variance = origin @ law.adjoint(np.eye(law.size)) @ origin
    vector_variance = max(vector_variance - np.sum((law.A @ optimum) ** 2), 0)
    noise = 2 * step_size**2 * (law.matrix_variance() * optimum @ optimum + vector_variance)
    factor = (1 + 4 / (step_size * coordinates.rho_d(step_size))) * 2
    factor *= np.linalg.cond(coordinates.matrix) ** 2 / (step_size * coordinates.rho_s(step_size))
    return factor * (np.sum(run.start[1:] ** 2) / terms**2 + noise / terms)
