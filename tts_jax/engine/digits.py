"""Which values of a float64 step can do with float32.

Arithmetic on the state is narrowed, but for what would then go wrong:

- The way from a part of the state to its successor. In θ − αH that is the subtraction and the
  product with α, and in (1 − β)ω + βx all three operations. H and x are increments: rounding them
  is a small relative error in the change, however small the change is.
- All that goes into a decision: an index, an argmax, or a comparison with a draw or between two
  computed numbers. So discrete draws are those of float64.
- What does not depend on the state, such as schedules and the draws of `jax.random`.
- Code under `jax.named_scope("float64")`, and any primitive that is not listed here.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tts_jax._precision import FLOAT64_MARK
from tts_jax.engine.dataflow import Block, Value, needed
from tts_jax.engine.jaxprs import bodies, equations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These pass on an operand's entries as they are.
MOVES = _names(
    "broadcast_in_dim concatenate convert_element_type copy dynamic_slice gather pad reshape rev "
    "slice split squeeze stack stop_gradient tile transpose unstack neg abs"
)
CHOICES = _names("select_n cond max min clamp")
SUMS = _names("add add_any sub")
# Narrowing these would convert a whole table to change one row.
SCATTER_SUMS, WRITES = _names("scatter-add scatter-sub"), _names("scatter dynamic_update_slice")
PRODUCTS = _names("mul div")
COMPARISONS = _names("lt le gt ge eq ne lt_to le_to")
# The costly take float32 if they depend on the state, and the cheap if an operand has it already.
COSTLY = PRODUCTS | _names(
    "dot_general conv_general_dilated integer_pow square pow sqrt rsqrt cbrt exp exp2 expm1 log "
    "tanh logistic erf reduce_prod cumprod one_minus_square"
)
CHEAP = MOVES | CHOICES | SUMS | COMPARISONS
CHEAP |= _names("reduce_sum reduce_max reduce_min cumsum sign is_finite log1p")
# A small relative error in the operand of one of these can be a large one in the result.
SENSITIVE = _names("argmax argmin sort top_k floor ceil round rem sin cos tan erf_inv")

# How a value holds a part of the state: as a term of a sum, times a factor, or in any other way.
ADDED, SCALED, MIXED, ABSENT = range(4)


def is_float64(value: Any) -> bool:
    return getattr(value.aval, "dtype", None) == np.float64


def _kind(value: Any) -> str:
    return getattr(getattr(value.aval, "dtype", None), "kind", "?")


def narrowed(block: Block, successors: Mapping[Value, Value | None]) -> set[Value]:
    """Return the values to compute in float32.

    `successors` maps each input that is part of the state to the output that replaces it.
    """
    order, narrow = needed(block), set[Value]()
    flow = _Flow(order, successors)
    for value in order:
        if _can_narrow(value, flow, narrow):
            narrow.add(value)
    return narrow


def _can_narrow(value: Value, flow: "_Flow", narrow: set[Value]) -> bool:
    if value.name == "convert_element_type" and value.operands[0].aval.dtype == np.float32:
        return is_float64(value) and value.operands[0].constant is None
    if FLOAT64_MARK in value.scopes or flow.exact.intersection([value, *value.siblings]):
        return False
    if value.name == "scan":  # its body is then a step of its own
        return bool(flow.holds(value))
    if value.name == "cond" and value.equation is not None:  # it chooses by platform
        return False
    wide = [x for x in value.operands if is_float64(x) and x not in narrow]
    begun = any(is_float64(x) and x in narrow for x in value.operands)
    if wide and value in flow.terms and value.name in PRODUCTS | SUMS:
        return False
    if value.name in COSTLY:
        return begun or bool(flow.holds(value))
    return begun and value.name in CHEAP and all(ADDED not in flow.holds(x).values() for x in wide)


class _Flow:
    """How the state flows through a step, and what must be `exact` for that."""

    def __init__(self, order: Sequence[Value], successors: Mapping[Value, Value | None]):
        self.exact: set[Value] = set()
        self.terms: set[Value] = set()  # of exact sums: αH would underflow where H does not
        self._successors = successors
        self._holds = {part: {part: ADDED} for part in successors if is_float64(part)}
        self._seen: set[tuple[Value, Value | None]] = set()
        self._settled: set[Value] = set()  # sums such as θ − αH, which ask no more of H
        self._bare: set[Value] = set()  # sums with a term such as (I − αA)θ, which has no factor
        drawn: set[Value] = set()
        for value in order:
            self._holds[value] = self._passed_on(value)
            inherited = value.name in SUMS | MOVES and self._bare.intersection(value.operands)
            if inherited or value.name == "dot_general":
                self._bare.add(value)
            # JAX makes a uniform by reading random bits as a float.
            random = value.name == "bitcast_convert_type" or drawn.intersection(value.operands)
            if random and is_float64(value):
                drawn.add(value)

        pairs = [(new, old) for old, new in successors.items() if new and is_float64(new)]
        for new, old in sorted(pairs, key=lambda pair: self._how(*pair)):
            # A part that is made afresh may yet hand another on, as a delay does.
            others = [part for part, how in self.holds(new).items() if how < MIXED]
            for part in [old] if old in self.holds(new) else others:
                self._demand(new, part)
            if self._how(new, old) == ADDED:
                self._settled.update(x for x in self.exact if self._how(x, old) == ADDED)
        for value in order:
            draws = value.name in COMPARISONS and drawn.intersection(value.operands)
            if draws or _decides(value):
                self._demand(value, None)
            elif value.name == "sub":  # new − old
                loosest = MIXED if FLOAT64_MARK in value.scopes else SCALED
                for new, old in (value.operands, value.operands[::-1]):
                    if self._how(new, old) <= loosest:
                        self._demand(new, old)

    def holds(self, value: Value) -> dict[Value, int]:
        """Return the parts of the state that a float depends on, and the most direct way."""
        return self._holds.get(value, {})

    def _how(self, value: Value, part: Value | None) -> int:
        return ABSENT if part is None else self.holds(value).get(part, ABSENT)

    def _passed_on(self, value: Value) -> dict[Value, int]:
        plain = value.name in MOVES | CHOICES | SUMS | SCATTER_SUMS | WRITES
        least = ADDED if plain else SCALED if value.name in PRODUCTS else MIXED
        found: dict[Value, int] = {}
        for operand in value.operands if _kind(value) in "fc" else ():
            for part, how in self.holds(operand).items():
                found[part] = min(found.get(part, ABSENT), max(how, least))
        return found

    def _demand(self, value: Value, part: Value | None) -> None:
        """Make a value exact, and all that it rests on but the increments to `part`."""
        pending = [(value, part)]
        while pending:
            value, part = pending.pop()
            if (value, part) in self._seen or value in self._settled:
                continue
            self._seen.add((value, part))
            self.exact.add(value)
            if following := self._successors.get(value):
                pending.append((following, value))
            for x in filter(is_float64, value.operands):
                if self._is_increment(x, value, part):
                    self._add_term(x)
                else:
                    pending.append((x, part))

    def _is_increment(self, term: Value, total: Value, part: Value | None) -> bool:
        """Tell whether a sum takes the part from another of its terms than this one."""
        if term in self._bare and part in self.holds(term):
            return False
        return total.name in SUMS | SCATTER_SUMS and self._how(term, part) > self._how(total, part)

    def _add_term(self, value: Value) -> None:
        self.terms.add(value)
        for x in value.operands if value.name in MOVES else ():
            self._add_term(x)


def _decides(value: Value) -> bool:
    """Tell whether a value, or a loop that makes it, needs every digit of its operands."""
    if value.equation is None:
        return False
    if value.name in COMPARISONS:
        # One against a fixed number, such as the sign that a ReLU tests, can only move by rounding.
        return all(x.constant is None for x in value.operands)
    inner = (equation for body in bodies(value.equation) for equation in equations(body))
    return any(map(_is_sensitive, [value.equation, *inner]))


def _is_sensitive(equation: Any) -> bool:
    name = equation.primitive.name
    if not any(map(is_float64, equation.invars)):
        return False
    if name in ("convert_element_type", "bitcast_convert_type"):
        return _kind(equation.outvars[0]) in "iu"
    return name in SENSITIVE | COMPARISONS
