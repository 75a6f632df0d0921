"""The LLVM instruction for each scalar operation, by the kind of its last operand.

Kinds are NumPy's: f(loat), i(nt), u(nsigned), b(ool). In a template, {0} is the first operand
with its type, {1.name} is the second without, and {out} is the type of the result.

`contract` lets LLVM fuse a multiply with an add. No other fast-math flag is set: NaN must survive.
"""


def _binary(opcode: str) -> str:
    return opcode + " {0}, {1.name}"


def _call(intrinsic: str, operands: str = "{0}") -> str:
    return f"call {{out}} @llvm.{intrinsic}({operands})"


def _extreme(which: str, of_floats: str) -> dict[str, str]:
    names = {"f": of_floats, "i": "s" + which, "ub": "u" + which}
    return {kinds: _call(name, "{0}, {1}") for kinds, name in names.items()}


def _ordering(which: str) -> dict[str, str]:
    opcodes = {"f": "fcmp o", "i": "icmp s", "ub": "icmp u"}
    return {kinds: _binary(opcode + which) for kinds, opcode in opcodes.items()}


_LIBRARY = ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "exp2", "log2")

# Processors have no vector form of these, so LLVM repeats them for each lane, most as a call of
# the C library: right, but slow.
LANE_BY_LANE = {*_LIBRARY, "atan2", "pow", "quotient", "remainder"}
# A GPU has no C library. These are the names of the same functions of floats in CUDA's libdevice.
LIBDEVICE = {name: name for name in (*_LIBRARY, "atan2", "pow")} | {"remainder": "fmod"}

# Start to load an address into the caches, without waiting for it. No address can fault.
PREFETCH = "call void @llvm.prefetch({}, i32 0, i32 3, i32 1)"

COMPARISONS = {
    "eq": {"f": _binary("fcmp oeq"), "iub": _binary("icmp eq")},
    "ne": {"f": _binary("fcmp une"), "iub": _binary("icmp ne")},
    **{which: _ordering(which) for which in ("lt", "le", "gt", "ge")},
}

# These mean just what the JAX primitive of the same name means.
PRIMITIVES = {
    **COMPARISONS,
    "add": {"f": _binary("fadd contract"), "iu": _binary("add"), "b": _binary("or")},
    "sub": {"f": _binary("fsub contract"), "iu": _binary("sub")},
    "mul": {"f": _binary("fmul contract"), "iu": _binary("mul"), "b": _binary("and")},
    "neg": {"f": "fneg {0}", "iu": "sub {out} zeroinitializer, {0.name}"},
    "abs": {"f": _call("fabs"), "i": _call("abs", "{0}, i1 false")},
    "max": _extreme("max", of_floats="maximum"),
    "min": _extreme("min", of_floats="minimum"),
    **{name: {"iub": _binary(name)} for name in ("and", "or", "xor")},
    "population_count": {"iu": _call("ctpop")},
    "clz": {"iu": _call("ctlz", "{0}, i1 false")},
    **{name: {"f": _call(name)} for name in ("sqrt", "floor", "ceil")},
    **{name: {"f": _call(name)} for name in _LIBRARY},
    "atan2": {"f": _call("atan2", "{0}, {1}")},
}

# These are parts for the rules. Some are undefined on operands that the rules must exclude.
PARTS = {
    "select": {"fiub": "select {0}, {1}, {2}"},
    "divide": {"f": _binary("fdiv")},
    "quotient": {"i": _binary("sdiv"), "u": _binary("udiv")},
    "remainder": {"f": _binary("frem"), "i": _binary("srem"), "u": _binary("urem")},
    **{name: {"iu": _binary(name)} for name in ("shl", "lshr", "ashr")},
    "below": {"iu": _binary("icmp ult")},
    "rotate": {"u": _call("fshl", "{0}, {0}, {1}")},
    **{name: {"f": _call(name, "{0}, {1}")} for name in ("pow", "copysign")},
    **{name: {"f": _call(name)} for name in ("round", "roundeven")},
    "bitcast": {"fiu": "bitcast {0} to {out}"},
    "widen": {"f": "fpext {0} to {out}", "i": "sext {0} to {out}", "ub": "zext {0} to {out}"},
    "narrow": {"f": "fptrunc {0} to {out}", "iu": "trunc {0} to {out}"},
    "to_float": {"i": "sitofp {0} to {out}", "ub": "uitofp {0} to {out}"},
    "to_signed": {"f": "fptosi {0} to {out}"},
    "to_unsigned": {"f": "fptoui {0} to {out}"},
}

TEMPLATES = {
    (name, kind): template
    for name, by_kind in (PRIMITIVES | PARTS).items()
    for kinds, template in by_kind.items()
    for kind in kinds
}
