"""Exact answers for linear SA, and bounds and predictions for two time scales, in float64."""

from tts_jax.theory.bounds import mse_bound, mse_lower_bound
from tts_jax.theory.contraction import (
    admissibility,
    contraction_limit,
    hurwitz_transform,
    rho_d,
    rho_s,
)
from tts_jax.theory.curves import exact_mse
from tts_jax.theory.finite_time import FiniteTimeBound
from tts_jax.theory.limits import TheoryError, UnstableError
from tts_jax.theory.prediction import predicted_curve
from tts_jax.theory.stability import max_step_size
from tts_jax.theory.stationary import (
    asymptotic_covariance,
    bias,
    first_order_bias,
    stationary_covariance,
)
from tts_jax.theory.two_time_scale import two_time_scale_covariance

__all__ = [
    "FiniteTimeBound",
    "TheoryError",
    "UnstableError",
    "admissibility",
    "asymptotic_covariance",
    "bias",
    "contraction_limit",
    "exact_mse",
    "first_order_bias",
    "hurwitz_transform",
    "max_step_size",
    "mse_bound",
    "mse_lower_bound",
    "predicted_curve",
    "rho_d",
    "rho_s",
    "stationary_covariance",
    "two_time_scale_covariance",
]
