"""Warnings that point at the user's line."""

import inspect
import traceback
import warnings


def warn(message: str, category: type[Warning]) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = [frame.f_globals.get("__name__", "").startswith("tts_jax.") for frame in frames]
    warnings.warn(message, category, stacklevel=ours.index(False) + 1)
