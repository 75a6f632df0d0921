"""Problems from the literature. Random ones depend on their `seed` alone."""

from tts_jax.catalog.control import paper_lqr, random_lqr
from tts_jax.catalog.counterexamples import (
    flat_curvature,
    noisy_rotation,
    sign_flip,
    slow_axis,
    slow_rotation,
)
from tts_jax.catalog.mdps import forest, garnet
from tts_jax.catalog.prediction import baird, boyan, random_walk
from tts_jax.catalog.rates import non_convex, polyak_lojasiewicz, strongly_convex

__all__ = [
    "baird",
    "boyan",
    "flat_curvature",
    "forest",
    "garnet",
    "noisy_rotation",
    "non_convex",
    "paper_lqr",
    "polyak_lojasiewicz",
    "random_lqr",
    "random_walk",
    "sign_flip",
    "slow_axis",
    "slow_rotation",
    "strongly_convex",
]
