"""How many lanes a kernel takes, and at what cost. The thresholds are measured."""

from tts_jax.fusion import native
from tts_jax.fusion.emitter import Emitter

MAX_WIDTH = 64
LANE_COST = 80  # what a lane-by-lane call adds to a function's size, in instructions
# With more instructions on doubles, the values of over 8 lanes would outgrow the first cache.
CROWDED = 7_500
# The long arrays of a tile must leave room in that cache for the rows that it reads, unless
# fewer lanes would repeat much shared work.
TILE_BYTES = 20 * 2**10
MOST_BYTES = 2**26  # of idle lanes; the stack takes a quarter of that


def choose_width(emit: Emitter, padded_bytes: int, seldom: bool) -> int:
    """Choose the lanes. An idle one gets `padded_bytes` of its own.

    A short function needs several registers per value to hide latency. So does a long one, if
    most of its work is shared by all lanes. One that is `seldom` called would not repay the time
    that they take to compile.
    """
    size, vectors = len(emit.lines) + LANE_COST * emit.lane_by_lane_count, emit.vector_count()
    registers = 8 if size < 2_000 else 4 if size < 4_000 else 2
    if 2 * vectors < len(emit.lines) and vectors < 8_000:
        registers = max(registers, 8 if 3 * vectors < len(emit.lines) else 4)
    width = (1 if seldom else registers) * native.doubles_per_register()
    if emit.vector_count("double") > CROWDED:
        width = min(width, 8)
    (shared, own), size = emit.work, emit.long_bytes[1]
    least = (
        2 if len(emit.lines) > 3_000 else 1
    )  # in many short nests, a run waits on its own stores
    while width > least and width * size > TILE_BYTES and 8 * shared < width * own:
        width //= 2
    while width > 1 and width * max(padded_bytes, 4 * size) > MOST_BYTES:
        width //= 2
    return width


def tile_cost(emit: Emitter, width: int) -> float:
    """Estimate the time of a tile, in instructions, for comparing kernels.

    A long function is up to three times slower than its count, as far as it works on doubles:
    those are its state, which spills.
    """
    doubles = min(2 * emit.vector_count("double") / max(emit.vector_count(), 1), 1)
    spills = min(max(len(emit.lines) / 2_000 - 1, 0), 2)
    return float(emit.work @ (1, width)) * (1 + spills * doubles)
