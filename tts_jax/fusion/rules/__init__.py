"""The rules, one file per family of primitives. Importing a file registers its rules."""

from tts_jax.fusion.rules import (
    arithmetic,
    control,
    functions,
    indexing,
    keys,
    long_arrays,
    prefetch,
    reductions,
    shapes,
)

__all__ = [
    "arithmetic",
    "control",
    "functions",
    "indexing",
    "keys",
    "long_arrays",
    "prefetch",
    "reductions",
    "shapes",
]
