"""LLVM functions that move a short row between each lane's own address and vector registers.

A gather instruction fetches one number for each lane, and is slow. These load each lane's whole
row at once, and then transpose the rows in registers. A row's length is a power of two.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tts_jax.fusion import native
from tts_jax.fusion.instructions import PREFETCH


class _Vector(NamedTuple):
    name: str
    length: int


def load_rows(name: str, element: str, length: int, width: int) -> str:
    """Define `name(base, offsets)`, whose i-th result is `base[offsets[lane] + i]` in each lane."""
    body = _Body(element)
    groups = []
    for lanes in _groups(element, width):
        parts = [
            _Vector(body.assign(f"load <{length} x {element}>, ptr {address}, align 1"), length)
            for address in body.addresses(lanes)
        ]
        parts = [body.join(parts)]
        while len(parts) < length:
            size = parts[0].length
            parts = [body.shuffle(range(odd, size, 2), x) for odd in (0, 1) for x in parts]
        groups.append(parts)
    parts = list(map(body.join, zip(*groups, strict=True)))
    result, kind = "poison", f"[{length} x <{width} x {element}>]"
    for i, column in enumerate(parts):
        result = body.assign(f"insertvalue {kind} {result}, {body.typed(column)}, {i}")
    return body.define(f"{kind} {name}(ptr %base, ptr %offsets)", f"ret {kind} {result}")


def store_rows(name: str, element: str, length: int, width: int) -> str:
    """Define `name(base, offsets, columns…)`, the reverse of `load_rows`."""
    body = _Body(element)
    whole = [_Vector(f"%column{i}", width) for i in range(length)]
    for lanes in _groups(element, width):
        parts = [body.shuffle(lanes, column) for column in whole]
        while half := len(parts) // 2:
            size = parts[0].length
            woven = [i + side for i in range(size) for side in (0, size)]
            parts = [body.shuffle(woven, parts[i], parts[half + i]) for i in range(half)]
        for i, address in enumerate(body.addresses(lanes)):
            row = body.shuffle(range(i * length, (i + 1) * length), parts[0])
            body.lines.append(f"store {body.typed(row)}, ptr {address}, align 1")
    columns = ", ".join(map(body.typed, whole))
    return body.define(f"void {name}(ptr %base, ptr %offsets, {columns})", "ret void")


def prefetch_rows(name: str, element: str, length: int, width: int) -> str:
    """Define `name(base, offsets)`, which prefetches the start of each lane's row."""
    body = _Body(element)
    for address in body.addresses(range(width)):
        body.lines.append(PREFETCH.format(f"ptr {address}"))
    return body.define(f"void {name}(ptr %base, ptr %offsets)", "ret void")


def _groups(element: str, width: int) -> list[range]:
    """Cut the lanes into registers. Transposed all at once, they would spill at every stage."""
    size = min(width, native.doubles_per_register() * (1 if element in ("double", "i64") else 2))
    return [range(i, i + size) for i in range(0, width, size)]


class _Body:
    def __init__(self, element: str):
        self.lines: list[str] = []
        self._element, self._names = element, itertools.count()

    def assign(self, instruction: str) -> str:
        self.lines.append(f"{(name := f'%x{next(self._names)}')} = {instruction}")
        return name

    def typed(self, x: _Vector) -> str:
        return f"<{x.length} x {self._element}> {x.name}"

    def addresses(self, lanes: range) -> Iterable[str]:
        for lane in lanes:
            # Reloading an offset is cheaper than extracting it, so LLVM must not see through.
            slot = self.assign(f"getelementptr i64, ptr %offsets, i64 {lane}")
            offset = self.assign(f"load volatile i64, ptr {slot}")
            yield self.assign(f"getelementptr {self._element}, ptr %base, i64 {offset}")

    def shuffle(self, picks: Iterable[int], x: _Vector, y: _Vector | None = None) -> _Vector:
        mask, y = [f"i32 {i}" for i in picks], y or _Vector("poison", x.length)
        operands = f"{self.typed(x)}, {self.typed(y)}, <{len(mask)} x i32> <{', '.join(mask)}>"
        return _Vector(self.assign(f"shufflevector {operands}"), len(mask))

    def join(self, parts: Sequence[_Vector]) -> _Vector:
        while len(parts) > 1:
            picks = range(2 * parts[0].length)
            parts = [self.shuffle(picks, *parts[i : i + 2]) for i in range(0, len(parts), 2)]
        return parts[0]

    def define(self, signature: str, last: str) -> str:
        return "\n".join([f"define internal {signature} #0 {{", *self.lines, last, "}"])
