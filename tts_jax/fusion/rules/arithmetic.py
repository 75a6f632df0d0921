"""Elementwise primitives that take one instruction or a few.

LLVM leaves division by zero and oversized shifts undefined. JAX defines them, and so do these.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from tts_jax.fusion.emitter import BOOL, Emitter, UnsupportedError, Value, Values, constant, each
from tts_jax.fusion.formulas import Formula, combine
from tts_jax.fusion.instructions import PRIMITIVES
from tts_jax.fusion.interpreter import loop_rule, rule
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.operands import Operand, as_formula, loaded, reusable, type_of

# A formula of more nested terms is stored, as Python limits the depth of recursion.
DEEPEST = 100
# This spares a step size of 1/k the C library, which is dear where few lanes share it. In line,
# the branch would part the step's instructions, and they would spill more.
_POWER = """
define internal double @power(double %x, double %y) noinline nounwind willreturn memory(none) {
%reciprocal = fcmp oeq double %y, -1.0
br i1 %reciprocal, label %divide, label %call
divide:
%quotient = fdiv double 1.0, %x
ret double %quotient
call:
%power = tail call double @llvm.pow(double %x, double %y)
ret double %power
}"""


def elementwise(*primitives: str) -> Callable[[Any], Any]:
    """Register a rule written for scalars."""

    def register(scalar: Callable[..., Value]) -> Callable[..., Value]:
        @rule(*primitives)
        @functools.wraps(scalar)
        def lower(emit: Emitter, *arrays: Values, **parameters: Any) -> Values:
            return each(functools.partial(scalar, emit, **parameters), *arrays)

        @loop_rule(*primitives)
        def delay(emit: Emitter, *arrays: Operand | Formula, **parameters: Any) -> Formula:
            return mapped(emit, functools.partial(scalar, **parameters), *arrays)

        return scalar

    return register


def mapped(emit: Emitter, scalar: Callable[..., Value], *arrays: Operand | Formula) -> Formula:
    """Return the formula for `scalar(emit, *elements)`. The arrays broadcast."""
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    formulas = [as_formula(emit, x) for x in arrays]
    # A trial gives the type, and any refusal while the primitive can still be named.
    trial = scalar(Emitter(sys.maxsize), *(Value("%x", x.dtype) for x in formulas))
    varying = any(x.varying for x in formulas)
    formulas = [
        reusable(emit, x) if x.shape != shape or x.varying != varying or x.depth > DEEPEST else x
        for x in formulas
    ]
    spread = [x.broadcast(shape, range(len(x.shape))) for x in formulas]
    return combine(scalar, trial.dtype, *spread)


def _instruction(name: str) -> Callable[..., Value]:
    return lambda emit, *operands: emit.op(name, *operands)


for _name in PRIMITIVES.keys() - {"mul"}:
    elementwise(_name)(_instruction(_name))
elementwise("add_any")(_instruction("add"))
elementwise("square")(lambda emit, x: emit.op("mul", x, x))
elementwise("one_minus_square")(
    lambda emit, x: emit.op("mul", emit.op("add", 1, x), emit.op("sub", 1, x))
)
elementwise("rsqrt")(lambda emit, x: emit.op("divide", 1, emit.op("sqrt", x)))
elementwise("not")(lambda emit, x: emit.op("xor", x, -1))
elementwise("is_finite")(lambda emit, x: emit.op("lt", emit.op("abs", x), np.inf))
elementwise("clamp")(lambda emit, low, x, high: emit.op("min", emit.op("max", low, x), high))


@elementwise("pow")
def _pow(emit: Emitter, x: Value, y: Value) -> Value:
    y = emit.convert(y, x.dtype)
    if emit.gpu or x.varying or y.varying or x.dtype != np.float64:
        return emit.op("pow", x, y)
    emit.helpers["@power"] = lambda _: _POWER
    return Value(emit.compute(f"call double @power({x}, {y})"), x.dtype)


@rule("convert_element_type", takes_memory=True)
def _convert(emit: Emitter, x: Operand, *, new_dtype: np.dtype) -> Operand:
    if isinstance(x, Memory) and x.dtype == new_dtype:
        return x
    return each(lambda value: emit.convert(value, new_dtype), loaded(x))


@loop_rule("convert_element_type")
def _convert_long(emit: Emitter, x: Operand | Formula, *, new_dtype: np.dtype) -> Operand | Formula:
    if type_of(x) == new_dtype:
        return x
    return mapped(emit, functools.partial(Emitter.convert, dtype=new_dtype), x)


@elementwise("mul")
def _mul(emit: Emitter, x: Value, y: Value, *, out_dtype: np.dtype | None = None) -> Value:
    return emit.op("mul", *(emit.convert(z, out_dtype or z.dtype) for z in (x, y)))


@elementwise("bitcast_convert_type")
def _bitcast(emit: Emitter, x: Value, *, new_dtype: np.dtype) -> Value:
    if x.dtype.itemsize != new_dtype.itemsize:
        raise UnsupportedError("types of different sizes")
    return emit.op("bitcast", x, dtype=new_dtype)


@elementwise("select_n")
def _select(emit: Emitter, which: Value, *cases: Value) -> Value:
    chosen = cases[0]
    for i, case in enumerate(cases[1:], start=1):
        reached = which if which.dtype == BOOL else emit.op("ge", which, i)
        chosen = emit.op("select", reached, case, chosen)
    return chosen


@elementwise("sign")
def _sign(emit: Emitter, x: Value) -> Value:
    # Zeros and NaN are their own sign.
    negative = emit.op("select", emit.op("lt", x, 0), -1, x)
    return emit.op("select", emit.op("gt", x, 0), 1, negative)


@elementwise("round")
def _round(emit: Emitter, x: Value, *, rounding_method: Any) -> Value:
    to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return emit.op("roundeven" if to_even else "round", x)


@elementwise("integer_pow")
def _integer_pow(emit: Emitter, x: Value, *, y: int) -> Value:
    power = constant(1, x.dtype)
    for bit in reversed(f"{abs(y):b}"):
        power = emit.op("mul", power, x) if bit == "1" else power
        x = emit.op("mul", x, x)
    return emit.op("divide", 1, power) if y < 0 else power


@elementwise("polynomial")
def _polynomial(emit: Emitter, x: Value, *coefficients: Value) -> Value:
    return functools.reduce(
        lambda total, c: emit.op("add", emit.op("mul", total, x), c), reversed(coefficients)
    )


@elementwise("div")
def _div(emit: Emitter, x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        return emit.op("divide", x, y)
    return emit.op("select", emit.op("eq", y, 0), -1, emit.op("quotient", x, _divisor(emit, x, y)))


@elementwise("rem")
def _rem(emit: Emitter, x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        return emit.op("remainder", x, y)
    return emit.op("select", emit.op("eq", y, 0), x, emit.op("remainder", x, _divisor(emit, x, y)))


def _divisor(emit: Emitter, x: Value, y: Value) -> Value:
    """Put 1 in place of a divisor that would trap."""
    traps = emit.op("eq", y, 0)
    if x.dtype.kind == "i":
        overflows = emit.op("and", emit.op("eq", x, np.iinfo(x.dtype).min), emit.op("eq", y, -1))
        traps = emit.op("or", traps, overflows)
    return emit.op("select", traps, 1, y)


def _shift(instruction: str, emit: Emitter, x: Value, count: Value) -> Value:
    bits = 8 * x.dtype.itemsize
    emptied = emit.op("ashr", x, bits - 1) if instruction == "ashr" else constant(0, x.dtype)
    in_range = emit.op("below", count, bits, dtype=BOOL)
    return emit.op("select", in_range, emit.op(instruction, x, count), emptied)


elementwise("shift_left")(lambda emit, x, count: _shift("shl", emit, x, count))
elementwise("shift_right_logical")(lambda emit, x, count: _shift("lshr", emit, x, count))
elementwise("shift_right_arithmetic")(lambda emit, x, count: _shift("ashr", emit, x, count))


def _rank(emit: Emitter, x: Value) -> Value:
    """Map a number to its place in the total order, -NaN < -inf < … < -0 < 0 < … < NaN."""
    if x.dtype.kind != "f":
        return x
    bits = emit.op("bitcast", x, dtype=f"i{x.dtype.itemsize}")
    flipped = emit.op("xor", bits, np.iinfo(bits.dtype).max)
    return emit.op("select", emit.op("lt", bits, 0), flipped, bits)


elementwise("lt_to")(lambda emit, x, y: emit.op("lt", _rank(emit, x), _rank(emit, y)))
elementwise("le_to")(lambda emit, x, y: emit.op("le", _rank(emit, x), _rank(emit, y)))
