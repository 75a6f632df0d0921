"""Scalar values, and the text of the LLVM function that computes them."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tts_jax.fusion import native
from tts_jax.fusion.instructions import COMPARISONS, LANE_BY_LANE, LIBDEVICE, TEMPLATES

# The number of lanes depends on the size of the function, so it is filled in last.
WIDTH = "$WIDTH"
# Past this many lane-by-lane instructions, more are called, as they are slow to compile in line.
MAX_INLINE = 32
# What a call of the C library takes, and a division of integers, in instructions.
LIBRARY_COST, DIVISION_COST = 300, 10

BOOL, INDEX = np.dtype(bool), np.dtype(np.int64)
TYPES = {
    BOOL: "i1",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    **{np.dtype(f"{kind}{size}"): f"i{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
}

Values = np.ndarray  # of `Value` objects


class UnsupportedError(NotImplementedError):
    """The fused back end cannot compile something. The message names it."""


class TooLargeError(UnsupportedError):
    """The function has passed its limit of instructions."""


@dataclass(frozen=True, slots=True)
class Value:
    """One scalar of the traced function, as an LLVM register or literal.

    A varying value is a vector with one entry per lane. Any other value is the same in every
    lane, so it is computed once, as a plain scalar.
    """

    name: str
    dtype: np.dtype
    varying: bool = False

    def __str__(self) -> str:
        return f"{llvm_type(self.dtype, self.varying)} {self.name}"


def llvm_type(dtype: np.dtype, varying: bool) -> str:
    if dtype not in TYPES:
        raise UnsupportedError(f"numbers of type {dtype}")
    return f"<{WIDTH} x {TYPES[dtype]}>" if varying else TYPES[dtype]


def stored_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype == BOOL else dtype


def constant(number: Any, dtype: DTypeLike) -> Value:
    exact = np.asarray(number).astype(dtype)
    if exact.dtype.kind == "f":  # LLVM spells every float as the bits of a double
        return Value(f"0x{int(exact.astype(np.float64).view(np.uint64)):016X}", exact.dtype)
    return Value(str(int(exact)), exact.dtype)


def each(function: Callable[..., Value], *arrays: Any) -> Values:
    """Apply a function of scalars to every element of the arrays, which broadcast."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


class Emitter:
    """Collects the lines of one function.

    For a GPU the function is one thread's, and so one lane's: no value varies.
    """

    def __init__(self, limit: int, gpu: bool = False):
        self._limit, self.gpu = limit, gpu
        self.lines: list[str] = []
        self.stack: list[str] = []  # the `alloca` lines, which go first
        self.helpers: dict[str, Callable[[int], str]] = {}  # other functions' text, given the width
        self.active: Value | None = None  # the lanes that this code is for, unless it is for all
        self.lane_by_lane_count = self._names = 0
        # The instructions that it may be expected to execute, and the stack that long arrays
        # take. Each has a part that lanes share, and a part for every lane.
        self.work, self.long_bytes = np.zeros(2), np.zeros(2)
        self._per_lane = 1 if gpu else 1 / native.doubles_per_register()
        self._forget()

    def _forget(self) -> None:
        self._computed: dict[str, str] = {}  # in the current block: instruction -> register
        self.contents: dict[str, dict[Any, Value]] = defaultdict(dict)  # and what memory holds

    def is_long(self, shape: Sequence[int]) -> bool:
        """Tell whether such an array is looped over, not unrolled. See `LoopingEmitter`."""
        return False

    def touch(self, pointer: str | None, writing: bool) -> None:
        """Announce that scalar code is about to use some memory."""

    def op(self, name: str, *operands: Value | float, dtype: DTypeLike | None = None) -> Value:
        """Emit an operation from the table. Plain numbers take the type of the last value."""
        like = [x for x in operands if isinstance(x, Value)][-1].dtype
        values = [x if isinstance(x, Value) else constant(x, like) for x in operands]
        if (name, like.kind) not in TEMPLATES:
            raise UnsupportedError(f"numbers of type {like}")
        if any(x.dtype != like for x in values[name == "select" :]):
            raise UnsupportedError("operands of different types")
        out = np.dtype(dtype or (BOOL if name in COMPARISONS else like))
        varying = any(x.varying for x in values)
        if varying:
            values = [self.spread(x) for x in values]
        template, result = TEMPLATES[name, like.kind], llvm_type(out, varying)
        if self.gpu and like.kind == "f" and name in LIBDEVICE:
            function = f"{result} @__nv_{LIBDEVICE[name]}{'f' * (like.itemsize == 4)}"
            self.helpers[function] = lambda _: (
                f"declare {function}({', '.join([result] * len(values))})"
            )
            template = f"call {function}({', '.join(map(str, values))})"
        if not (varying and name in LANE_BY_LANE):
            return Value(self.compute(template.format(*values, out=result)), out, varying)
        helper = f"@{name}.{like}.{out}.{WIDTH}"
        inputs = [Value(f"%x{i}", x.dtype, True) for i, x in enumerate(values)]
        text = (
            f"define internal {result} {helper}({', '.join(map(str, inputs))}) #0 {{\n"
            f"%y = {template.format(*inputs, out=result)}\nret {result} %y\n}}"
        )
        cost = LIBRARY_COST if like.kind == "f" else DIVISION_COST
        call = self.lane_by_lane(result, helper, lambda _: text, values, cost)
        return Value(self.compute(call), out, varying)

    def lane_by_lane(
        self,
        result: str,
        name: str,
        define: Callable[[int], str],
        arguments: Sequence[object],
        cost: float,
    ) -> str:
        """Return a call of a function whose length grows by `cost` for each lane."""
        self.work[1] += cost
        self.helpers[name] = define
        self.lane_by_lane_count += 1
        how = "alwaysinline" if self.lane_by_lane_count <= MAX_INLINE else "noinline"
        return f"call {result} {name}({', '.join(map(str, arguments))}) {how}"

    def select(self, where: Value, new: Any, old: Any) -> Values:
        return each(functools.partial(self.op, "select", where), new, old)

    def convert(self, x: Value, dtype: DTypeLike) -> Value:
        """Convert as XLA does: integers wrap; floats saturate to integers, and NaN gives 0."""
        old, new = x.dtype, np.dtype(dtype)
        if old == new:
            return x
        if new.kind == "b":
            return self.op("ne", x, 0)
        if old.kind == "f" != new.kind:
            info = np.iinfo(new.name)
            if new.itemsize < old.itemsize:  # the limits are exact as floats, which clamp faster
                x = self.op("select", self.op("eq", x, x), x, 0)
                x = self.op("select", self.op("lt", x, info.max), x, info.max)
                x = self.op("select", self.op("gt", x, info.min), x, info.min)
                return self.op("to_signed" if new.kind == "i" else "to_unsigned", x, dtype=new)
            whole = self.op("to_signed" if new.kind == "i" else "to_unsigned", x, dtype=new)
            whole = self.op("select", self.op("lt", x, float(info.max + 1)), whole, info.max)
            whole = self.op("select", self.op("gt", x, float(info.min)), whole, info.min)
            return self.op("select", self.op("eq", x, x), whole, 0)
        if new.kind == "f" != old.kind:
            name = "to_float"
        elif old.kind == "b" or old.itemsize < new.itemsize:
            name = "widen"
        else:
            name = "narrow" if old.itemsize > new.itemsize else "bitcast"
        return self.op(name, x, dtype=new)

    def spread(self, x: Value) -> Value:
        """Give every lane its own copy of a value."""
        if x.varying or self.gpu:
            return x
        if not x.name.startswith("%"):
            return Value(f"splat ({x})", x.dtype, True)
        vector, zeros = llvm_type(x.dtype, True), f"<{WIDTH} x i32> zeroinitializer"
        first = self.compute(f"insertelement {vector} poison, {x}, i32 0")
        copies = self.compute(f"shufflevector {vector} {first}, {vector} poison, {zeros}")
        return Value(copies, x.dtype, True)

    def first_lane(self, x: Value) -> Value:
        return Value(self.compute(f"extractelement {x}, i32 0"), x.dtype) if x.varying else x

    def opaque(self, x: Value) -> Value:
        """Hide from LLVM where a 32-bit scalar comes from. It costs nothing."""
        if x.varying:
            return x
        return Value(self.compute(f'call i32 asm "", "=r,0"({x}) nounwind memory(none)'), x.dtype)

    def lane_numbers(self) -> Value:
        return Value(self.compute(f"call {llvm_type(INDEX, True)} @llvm.stepvector()"), INDEX, True)

    def reserve(self, kind: str) -> str:
        """Return a pointer to room on the stack."""
        self.stack.append(f"%{(name := self.new_name())} = alloca {kind}")
        return "%" + name

    def spill(self, x: Value) -> str:
        """Return a pointer to the lanes of a value."""
        if (key := f"spill {x}") not in self._computed:
            self._computed[key] = self.reserve(llvm_type(x.dtype, True))
            self.write(f"store {x}, ptr {self._computed[key]}")
        return self._computed[key]

    def compute(self, instruction: str) -> str:
        """Emit a pure instruction, unless this block has it already. Return its register."""
        if instruction not in self._computed:
            self._computed[instruction] = self.assign(instruction)
        return self._computed[instruction]

    def assign(self, instruction: str) -> str:
        register = "%" + self.new_name()
        self.write(f"{register} = {instruction}")
        return register

    def write(self, line: str) -> None:
        self.lines.append(line)
        vector = WIDTH in line
        self.work[int(vector)] += self._per_lane if vector else 1
        self.check_size(len(self.lines))

    def check_size(self, count: int) -> None:
        if count > self._limit:
            raise TooLargeError(f"arrays too large to unroll in {self._limit:,} instructions")

    def new_name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def jump(self, label: str) -> None:
        self.write(f"br label %{label}")

    def branch_if_any(self, condition: Value, then: str, otherwise: str) -> None:
        """Go to `then` if the condition holds in some lane."""
        flag = condition.name
        if condition.varying:
            flag = self.compute(f"call i1 @llvm.vector.reduce.or({condition})")
        self.write(f"br i1 {flag}, label %{then}, label %{otherwise}")

    def narrowed(self, condition: Value) -> Value:
        """Make a condition that varies false in the lanes that are not active."""
        if self.active is None or not condition.varying:
            return condition
        return self.op("and", condition, self.active)

    @contextlib.contextmanager
    def only(self, condition: Value) -> Iterator[None]:
        """Emit code for the lanes in which a narrowed condition holds."""
        outer, self.active = self.active, condition if condition.varying else self.active
        yield
        self.active = outer

    @contextlib.contextmanager
    def costing(self, change: Callable[[float, float], tuple[float, float]]) -> Iterator[None]:
        """Revise the `work` of the code emitted meanwhile, as for the body of a loop."""
        before = self.work.copy()
        yield
        self.work = before + change(*(self.work - before))

    @contextlib.contextmanager
    def counting(self, count: int | Value) -> Iterator[Value]:
        """Emit a loop that runs at least once, and carries nothing but its counter."""
        if count == 1:
            yield constant(0, INDEX)
            return
        counter, again, done = self.reserve("i64"), self.new_name(), self.new_name()
        self.write(f"store i64 0, ptr {counter}")
        self.jump(again)
        self.start_block(again)
        times = count if isinstance(count, int) else 1
        with self.costing(lambda once, per_lane: (times * once, times * per_lane)):
            yield (i := Value(self.assign(f"load i64, ptr {counter}"), INDEX))
        self.write(f"store {(following := self.op('add', i, 1))}, ptr {counter}")
        self.branch_if_any(self.op("ne", following, count), again, done)
        self.start_block(done)

    @contextlib.contextmanager
    def with_lanes(self, width: int) -> Iterator[None]:
        """Emit code whose vectors have a width of their own."""
        begins, helpers, self.helpers = (len(self.lines), len(self.stack)), self.helpers, {}
        self._forget()

        def cost(_: float, per_lane: float) -> tuple[float, float]:
            """Scalars are addresses, and free. A long formula waits on itself."""
            lines = per_lane / self._per_lane
            return lines * max(width * self._per_lane, 1) * (2 if lines > 50 else 0.7), 0

        with self.costing(cost):
            yield
        self._forget()
        for lines, begin in zip((self.lines, self.stack), begins, strict=True):
            lines[begin:] = [line.replace(WIDTH, str(width)) for line in lines[begin:]]
        for name, define in self.helpers.items():
            text = define(width).replace(WIDTH, str(width))
            helpers[name.replace(WIDTH, str(width))] = lambda _, text=text: text  # type: ignore[misc]
        self.helpers = helpers

    def start_block(self, label: str) -> None:
        self.write(f"{label}:")
        self._forget()

    def text(self, module: str, width: int, **fields: str) -> str:
        """Fill in a template that has places for the `body` and the `helpers`."""
        body = "\n".join(self.stack + self.lines)
        named = {name.replace(WIDTH, str(width)): define for name, define in self.helpers.items()}
        helpers = "\n".join(define(width) for define in named.values())
        return module.format(body=body, helpers=helpers, **fields).replace(WIDTH, str(width))

    def vector_count(self, element: str = "") -> int:
        """Return how many of the lines work on all lanes, of any type or of one."""
        return sum(f"<{WIDTH} x {element}" in line for line in self.lines)

    def is_used(self, register: str) -> bool:
        """Tell whether any line names a register, besides the one that computes it."""
        return len(re.findall(rf"{register}\b", "\n".join(self.lines))) > 1

    def bookmark(self) -> tuple[Any, ...]:
        totals = self.lane_by_lane_count, self.work.copy(), self.long_bytes.copy()
        return len(self.lines), len(self.stack), *totals

    def rewind(self, bookmark: tuple[Any, ...]) -> None:
        """Forget everything emitted since the bookmark."""
        lines, stack, self.lane_by_lane_count, self.work, self.long_bytes = bookmark
        del self.lines[lines:], self.stack[stack:]
        self._forget()
