"""The emitter of a kernel that loops over long arrays where others unroll them.

Work on such arrays is queued. When a scalar needs its result, one loop takes the runs of the tile
in turn, and does all that is queued for each. Nests that can share their loops do.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tts_jax.fusion.emitter import (
    BOOL,
    INDEX,
    WIDTH,
    Emitter,
    Value,
    llvm_type,
    stored_type,
)
from tts_jax.fusion.formulas import Access, Formula
from tts_jax.fusion.nests import Nest, Output
from tts_jax.fusion.vectors import NestWriter

# A longer row would push the state out of the first cache, and the processor streams it anyway.
PREFETCHED_BYTES = 12 * 2**10
# An instruction of a nest takes longer than others, as short loops wait on their own sums.
NEST_COST = 1.5


class LoopingEmitter(Emitter):
    def __init__(self, limit: int, longest_unrolled: int):
        super().__init__(limit)
        self._longest_unrolled = longest_unrolled
        self._queue: list[Nest] = []
        self._rows: list[Formula] = []
        self._coming: set[str] = set()
        self._reserved: set[str] = set()
        self._read: set[str | None] = set()
        self._written: set[str | None] = set()
        self.matrix_bytes = 0  # of the largest shared array that each run multiplies by

    def is_long(self, shape: Sequence[int]) -> bool:
        return math.prod(shape) > self._longest_unrolled

    def reserve(self, kind: str) -> str:
        self._reserved.add(pointer := super().reserve(kind))
        return pointer

    def reworks_arguments(self) -> bool:
        """Tell whether nests both read and write some array that is not on the stack."""
        return bool(self._read & self._written - self._reserved)

    def submit(self, nest: Nest) -> None:
        """Queue a nest. One that all runs share is done once, before the others."""
        self._read.update(x.pointer for x in nest.reads)
        self._written.update(x.pointer for x in nest.writes)
        if nest.varying and any(nest.reduced) and len(nest.shape) > 1:
            self.matrix_bytes = max(self.matrix_bytes, nest.shared_bytes)
        if not nest.varying:
            for place in nest.writes:
                self.touch(place.pointer, writing=True)
        for earlier in reversed(self._queue):
            if _can_join(earlier, nest):
                earlier.outputs += nest.outputs
                earlier.reduced = max(earlier.reduced, nest.reduced)
                return
            if _overlap(nest.reads, earlier.writes) or _overlap(
                nest.writes, earlier.reads + earlier.writes
            ):
                break
        self._queue.append(nest)

    def prefetch_row(self, view: Formula) -> None:
        """Prefetch each run's row of a table during the next pass, if that is as long as a row."""
        row = view.reshaped((view.size,))
        fits = view.size * view.dtype.itemsize <= PREFETCHED_BYTES
        if fits and row and row.varying and row.inputs[0].strides == (1,):
            self._rows.append(row)

    def note_prefetch(self, pointer: str) -> None:
        """Let the next pass run before scalar code reads this memory."""
        self._coming.add(pointer)

    def touch(self, pointer: str | None, writing: bool) -> None:
        queued = (x for nest in self._queue for x in nest.writes + nest.reads * writing)
        if pointer in self._coming or any(x.pointer == pointer for x in queued):
            self.flush()

    def flush(self) -> None:
        nests, self._queue = self._queue, []
        rows, self._rows, self._coming = self._rows, [], set()
        for shape, nest in {nest.shape: nest for nest in nests if nest.varying}.items():
            nest.prefetched = [row.inputs[0] for row in rows if row.shape == shape]
        active, self.active = self.active, None
        for nest in nests:
            if not nest.varying:
                NestWriter(self, nest, {}).write()
                self._forget()
        if varying := [nest for nest in nests if nest.varying]:
            self._for_each_run(varying, active)
        self.active = active

    def _for_each_run(self, nests: list[Nest], active: Value | None) -> None:
        needed = [
            x.start for nest in nests for x in (*nest.reads, *nest.writes, *nest.prefetched)
        ] + [active]
        spills = {
            x: self.spill(self.convert(x, stored_type(x.dtype)))
            for x in dict.fromkeys(needed)
            if x is not None and x.varying
        }

        def own(x: Value, lane: Value) -> Value:
            kind = llvm_type(dtype := stored_type(x.dtype), False)
            address = self.assign(f"getelementptr {kind}, ptr {spills[x]}, {lane}")
            return self.convert(Value(self.assign(f"load {kind}, ptr {address}"), dtype), x.dtype)

        work, done = self.new_name(), self.new_name()
        with (
            self.costing(lambda once, _: (0, NEST_COST * once)),
            self.counting(Value(WIDTH, INDEX)) as lane,
        ):
            mine = {x: own(x, lane) for x in spills}
            self.branch_if_any(mine[active] if active else Value("1", BOOL), work, done)
            self.start_block(work)
            for nest in nests:
                NestWriter(self, nest, mine).write()
            self.jump(done)
            self.start_block(done)

    # Queued work belongs to the block that queued it, and to the lanes that were active.

    def jump(self, label: str) -> None:
        self.flush()
        super().jump(label)

    def branch_if_any(self, condition: Value, then: str, otherwise: str) -> None:
        self.flush()
        super().branch_if_any(condition, then, otherwise)

    @contextlib.contextmanager
    def only(self, condition: Value) -> Iterator[None]:
        changes = condition.varying and condition != self.active
        if changes:
            self.flush()
        with super().only(condition):
            yield
            if changes:
                self.flush()

    def bookmark(self) -> tuple[Any, ...]:
        self.flush()
        return super().bookmark()

    def rewind(self, bookmark: tuple[Any, ...]) -> None:
        super().rewind(bookmark)
        self._queue.clear()
        self._rows.clear()


def submit(emit: Emitter, outputs: Sequence[Output], reduced: Sequence[int] = ()) -> None:
    """Queue formulas of one shape, to be stored or else reduced along some axes."""
    assert isinstance(emit, LoopingEmitter)
    emit.submit(Nest.planned(outputs, reduced))


def _overlap(these: list[Access], those: list[Access]) -> bool:
    return not {x.pointer for x in these}.isdisjoint(x.pointer for x in those)


def _can_join(first: Nest, second: Nest) -> bool:
    """Tell whether the second nest may run within the loops of the first."""
    alike = first.reduced == second.reduced or not (any(first.reduced) and any(second.reduced))
    if not alike or (first.shape, first.varying) != (second.shape, second.varying):
        return False
    if _overlap(second.reads + second.writes, first.writes):
        return False
    # It may overwrite an element that the first has just read.
    return all(
        x == out.place and not out.operation
        for out in second.outputs
        for x in first.reads
        if x.pointer == out.place.pointer
    )
