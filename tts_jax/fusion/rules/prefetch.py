"""The schedule's notice of a look-up to come. It changes no result."""

from collections.abc import Sequence
from typing import Any

from tts_jax.fusion.emitter import Emitter
from tts_jax.fusion.interpreter import rule
from tts_jax.fusion.looping import LoopingEmitter
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.operands import Operand, loaded
from tts_jax.fusion.rules.indexing import Window, corner_at, corners_of


@rule("prefetch", takes_memory=True)
def _prefetch(
    emit: Emitter,
    x: Operand,
    *indices: Operand,
    slice_sizes: Sequence[int],
    dimension_numbers: Any = None,
    **_: Any,
) -> list[Operand]:
    """Take the operands and the parameters of a `dynamic_slice` or a `gather`."""
    assert isinstance(emit, LoopingEmitter)
    if not isinstance(x, Memory):
        return []
    if dimension_numbers is None:
        corners = [corner_at(indices)]
    else:
        corners = list(corners_of(loaded(indices[0]), *dimension_numbers[2:]))
    windows = [Window(emit, x, corner, slice_sizes) for corner in corners]
    if emit.is_long(slice_sizes):
        for window in windows:
            emit.prefetch_row(window.view())
    else:
        for window in windows:
            window.prefetch()
        emit.note_prefetch(x.pointer)
    return []
