"""Move arithmetic down to its use, so that few values wait on the stack.

Rules emit one operation for a whole array and then the next, and LLVM mostly keeps that order.
Once an array outgrows the registers, each of its intermediate values is stored and loaded again.
"""

import collections
import re

_NAME = re.compile(r"%v\d+")
_MOVABLE = re.compile(r"(%v\d+) = (?:(fadd|fsub|fmul|fneg)|insertelement|shufflevector) .*double")


def sunk(text: str) -> str:
    """Within its block, delay each sum or product that has one use, and each broadcast."""
    mentions, lines = collections.Counter(_NAME.findall(text)), []
    waiting: dict[str, str] = {}

    def write(line: str) -> None:
        stack = [line]
        while stack:
            needed = next((name for name in _NAME.findall(stack[-1]) if name in waiting), None)
            if needed:
                stack.append(waiting.pop(needed))
            else:
                lines.append(stack.pop())

    for line in text.splitlines():
        if (found := _MOVABLE.match(line)) and not (found[2] and mentions[found[1]] > 2):
            waiting[found[1]] = line
            continue
        while waiting and line.startswith(("br ", "ret ")):
            write(waiting.pop(next(iter(waiting))))
        write(line)
    return "\n".join(lines)
