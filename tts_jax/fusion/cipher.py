"""Threefry-2x32-20 (Salmon, Moraes, Dror and Shaw, 2011), on words of any kind.

`op(name, x, y)` does the arithmetic: "add", "xor", or "rotate" to the left. A state is the two
words of a block and the three of the key's schedule. `start` and five `rounds` encrypt it.
"""

from collections.abc import Callable, Sequence
from typing import Any

_ROTATIONS = ((17, 29, 16, 24), (13, 15, 26, 6))
_PARITY = 0x1BD11BDA

Operation = Callable[..., Any]


def start(op: Operation, key: Sequence[Any], counter: Sequence[Any]) -> list[Any]:
    block = [op("add", x, k) for x, k in zip(counter, key, strict=True)]
    return [*block, *key, op("xor", op("xor", *key), _PARITY)]


def rounds(op: Operation, state: Sequence[Any], number: Any, odd: bool) -> list[Any]:
    """Take a group of four rounds, counted from 1, and inject the key."""
    x0, x1, k2, k0, k1 = state
    for rotation in _ROTATIONS[odd]:
        x0 = op("add", x0, x1)
        x1 = op("xor", op("rotate", x1, rotation), x0)
    return [op("add", x0, k0), op("add", x1, op("add", k1, number)), k0, k1, k2]
