"""A case is a function with its inputs. Together the cases must use every rule."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from tests.fusion.compare import (
    FLOATS,
    INTEGERS,
    LANES,
    NUMBERS,
    SIGNED,
    draw,
    draw_operands,
    rng_for,
    small,
)

CASES = {}  # name -> a function that returns (function, arrays, tolerance in ulps)


def case(name, function, make_inputs, ulps=0):
    assert name not in CASES
    CASES[name] = lambda: (function, make_inputs(rng_for(name)), ulps)


def elementwise(name, functions, dtypes, arity, ulps=0):
    for dtype in dtypes:
        case(
            f"{name}-{dtype}",
            lambda *x: [f(*x) for f in functions],
            lambda rng, dtype=dtype: draw_operands(rng, *[dtype] * arity),
            ulps,
        )


def both_orders(x, y):
    return jnp.searchsorted(x[None], y, side="left"), jnp.searchsorted(x[None], y, side="right")


ORDER = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]
SHIFTS = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
ROUNDING = [partial(lax.round, rounding_method=method) for method in lax.RoundingMethod]

elementwise("arithmetic", [lax.add, lax.sub, lax.mul, lax.div, lax.rem], NUMBERS, 2)
elementwise("order", ORDER, [*NUMBERS, "bool"], 2)
elementwise("total-order", [both_orders], [*FLOATS, "int32"], 2)
elementwise("logic", [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor], [*INTEGERS, "bool"], 2)
elementwise("not", [lax.bitwise_not], [*INTEGERS, "bool"], 1)
elementwise("shifts", SHIFTS, INTEGERS, 2)
elementwise("bits", [lax.population_count, lax.clz], INTEGERS, 1)
elementwise("signs", [lax.neg, lax.sign, lax.square, lambda x: x**0, lambda x: x**1], NUMBERS, 1)
elementwise("abs", [lax.abs], FLOATS + SIGNED, 1)
elementwise("rounding", [lax.floor, lax.ceil, *ROUNDING, lax.is_finite, lax.sqrt], FLOATS, 1)
elementwise("clamp", [lax.clamp], ["float64", "int32", "uint8"], 3)
elementwise("powers", [lambda x: x**3, lambda x: x**6], NUMBERS, 1, ulps=2)
elementwise("inverse-powers", [lambda x: x**-1, lambda x: x**-3, lax.rsqrt], FLOATS, 1, ulps=3)
elementwise("pow", [lax.pow, lax.atan2], FLOATS, 2, ulps=2)
for name in (
    "exp",
    "log",
    "logistic",
    "tanh",
    "expm1",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
):
    elementwise(name, [getattr(lax, name)], FLOATS, 1, ulps=8)
# XLA's own errors set these tolerances; test_functions.py holds ours to the exact values.
for name in ("log1p", "sinh", "cosh", "erf_inv"):
    elementwise(name, [getattr(lax, name)], FLOATS, 1, ulps=256)
elementwise("log2", [jnp.log2], FLOATS, 1, ulps=8)
case(
    "smooth",
    lambda x: (jax.grad(jnp.tanh)(x[0]), jnp.polyval(x, x[0])),
    lambda rng: [rng.uniform(0.1, 1, (LANES, 3))],
    ulps=32,
)
case(
    "many-lane-by-lane",
    lambda x, n: (jnp.sin(x), jnp.arctan2(x, x[0]), x.astype("int32") // n, x.astype("uint8") % 3),
    lambda rng: [draw(rng, "float64", (20,)), draw(rng, "int32")],
    ulps=8,
)
elementwise("exp2", [lax.exp2], FLOATS, 1, ulps=512)
elementwise(
    "convert",
    [partial(lax.convert_element_type, new_dtype=new) for new in [*NUMBERS, "bool"]],
    [*NUMBERS, "bool"],
    1,
)
case("pow-integer", lax.pow, lambda rng: draw_operands(rng, "float64", "int32"), ulps=64)
case(
    "bitcast",
    lambda x, n: (x.view("int64"), x.view("uint64"), n.view("int32"), (n >> 1).view("float32") > 1),
    lambda rng: draw_operands(rng, "float64", "uint32"),
)
case(
    "select",
    lambda p, i, x, y: (lax.select(p, x, y), lax.select_n(i, x, y, -x), jnp.where(x > y, 1, x)),
    lambda rng: [
        draw(rng, bool),
        rng.integers(0, 3, LANES, "int32"),
        *(draw(rng, "float64", (3,)) for _ in "xy"),
    ],
)

SHAPES = {
    "reshape": lambda x: (x.reshape(4, 6), lax.reshape(x, (6, 4), (2, 0, 1)), x[:1, :1].squeeze()),
    "transpose": lambda x: (x.transpose(1, 2, 0), jnp.flip(x, (0, 2)), jnp.diagonal(x, 0, 1, 2)),
    "slice": lambda x: (x[1, ::2, 1:], lax.slice(x, (0, 0, 1), (2, 3, 4), (1, 2, 2)), x[:, :0]),
    "broadcast": lambda x: (lax.broadcast_in_dim(x[0, :1], (2, 3, 4), (0, 2)), x + x[0, 0]),
    "join": lambda x: (jnp.concatenate([x, x[:, :0], x[:, 1:]], 1), jnp.stack([x, -x], 2)),
    "part": lambda x: (jnp.split(x, [1, 3], 2), jnp.unstack(x, axis=1), list(x[0, 0])),
    "tile": lambda x: (jnp.tile(x, (2, 1, 2)), jnp.repeat(x, 2, 1), jnp.roll(x, 1, 2)),
    "pad": lambda x: lax.pad(x, x[0, 0, 0], [(1, 0, 1), (-1, 2, 0), (-2, -1, 2)]),
    "iota": lambda x: (jnp.triu(x[0]), jnp.eye(3) + jnp.arange(3), jnp.empty(3).at[:].set(1)),
    "identity": lambda x: (jnp.array(x), lax.stop_gradient(x), lax.optimization_barrier((x, -x))),
}
for name, function in SHAPES.items():
    case(name, function, lambda rng: [draw(rng, "float64", (2, 3, 4))])


def reductions(x):
    totals = [partial(f, dtype=x.dtype) for f in (jnp.sum, jnp.prod)] + [jnp.max, jnp.min]
    running = [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin]
    return (
        [f(x, axis) for f in totals for axis in (None, 1, (0, 2))],
        [f(x, axis) for f in (jnp.argmax, jnp.argmin) for axis in (None, 0, 2)],
        [f(x, axis, reverse) for f in running for axis, reverse in ((1, False), (2, True))],
        lax.cumsum(x[0, 0]),
    )


def products(x, y):
    return (
        x @ y,
        x[0, 0] @ y[0, :, 0],
        jnp.einsum("bij,bjk->kib", x, y),
        jnp.einsum("bij,bji->", x, y),
        lax.dot_general(x[0, 0], y[0], (((), ()), ((), ()))),
        lax.dot_general(x, y, (((1,), (2,)), ((2, 0), (1, 0)))),
    )


for dtype in [*FLOATS, "int32", "uint8"]:
    case(f"reductions-{dtype}", reductions, lambda rng, t=dtype: [small(rng, t, (2, 2, 3))])
for dtype in [*FLOATS, "int32", "bool"]:
    case(
        f"products-{dtype}",
        products,
        lambda rng, t=dtype: [small(rng, t, (2, 2, 3)), small(rng, t, (2, 3, 2))],
    )
case("mixed-product", jnp.matmul, lambda rng: [small(rng, "int32", (3,)), small(rng, "f8", (3,))])
case(
    "logical-reductions",
    lambda p, n: (p.all(0), p.any(1), p.argmax(), lax.reduce_xor(n, (0,)), lax.reduce_or(n, (0,))),
    lambda rng: [draw(rng, bool, (2, 3)), draw(rng, "int32", (3,))],
)


def indexed(dtype, index_dtype, rows):
    def make(rng):
        def index(*shape):
            near = rng.integers(-6, 7, (LANES, *shape)).astype(index_dtype)
            return np.where(rng.random(near.shape) < 0.8, near, draw(rng, index_dtype, shape, 0.5))

        return [small(rng, dtype, (rows, 3)), index(), index(), index(3)]

    return make


def reads(x, i, j, many):
    return (
        (x[i], x[:, j], x[i, j], x[many], x[many, many], x[many[:, None], many], x[1, many]),
        [x.at[many].get(mode=mode) for mode in ("clip", "fill")],
        x.at[i, many].get(mode="fill", fill_value=1),
        lax.dynamic_slice(x, (i, j), (2, 2)),
        jnp.take_along_axis(x, many[None], 0),
        jax.vmap(lambda column, k: lax.dynamic_slice(column, (k,), (2,)), (1, 0))(x, many),
        jnp.asarray(np.arange(5.0))[i],
    )


def writes(x, i, j, many):
    row = x[2]
    sums = () if x.dtype == bool else ("add", "subtract", "multiply")
    return (
        (
            x.at[i].set(row),
            x.at[:, j].set(x[:, 0]),
            x.at[i, j].set(x[0, 0]),
            x.at[1, 2].set(x[0, 0]),
        ),
        [getattr(x.at[many, j], how)(row) for how in (*sums, "min", "max")],
        x.at[many].min(x[1:4], mode="clip"),
        x.at[i, 1:].max(row[1:], mode="drop"),
        lax.dynamic_update_slice(x, x[2:4, 1:], (i, j)),
        jax.vmap(lambda column, k: column.at[k].set(column[0]), (1, 0))(x, many),
    )


# Four rows stay in registers, and six go to memory.
for *types, rows in [
    ("f8", "i8", 6),
    ("f4", "i4", 4),
    ("i8", "u4", 6),
    ("bool", "i1", 6),
    ("u1", "u8", 4),
]:
    case("reads-" + "-".join(types), reads, indexed(*types, rows))
    case("writes-" + "-".join(types), writes, indexed(*types, rows))


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


def collatz(n):
    def step(carry):
        n, count = carry
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return lax.while_loop(lambda c: (c[0] > 1) & (c[1] < 40), step, (n, 0))


def triangle(x, n):
    def outer(i, total):
        return lax.fori_loop(0, i, lambda j, t: t + x[j % 3], total)

    return lax.fori_loop(0, n, outer, 0.0)


def swaps(x, n):
    """The carry starts shared, and comes to vary only on the third pass."""
    return lax.fori_loop(0, 5, lambda _, c: (c[1], c[2], x[0]), (1.0, 2.0, 3.0))


def scans(x, n):
    def step(carry, item):
        return carry + item[0] * n, (carry, item[1] > 0, x)

    items = x, jnp.stack([x, -x], 1)
    return (
        [lax.scan(step, 1.0, items, reverse=reverse) for reverse in (False, True)],
        lax.scan(lambda c, _: (c + x, c), x, length=0),
        lax.map(lambda k: x[k] + n, jnp.arange(4)),
    )


CONTROL = {
    "cond": lambda x, n: lax.cond(x[0] > 0, lambda: (x, n), lambda: (-x, n + 1)),
    "switch": lambda x, n: lax.switch(n - 2, [jnp.sum, jnp.max, lambda x: 0.0], x),
    "while": lambda x, n: collatz(n),
    "nested-loops": triangle,
    "late-varying-carry": swaps,
    "scan": scans,
    "calls": lambda x, n: (jax.nn.relu(x), doubled(x), jax.checkpoint(jnp.abs)(x), jax.jit(abs)(n)),
    "platforms": lambda x, n: lax.platform_dependent(
        x, tpu=jnp.sort, cpu=jnp.abs, default=jnp.flip
    ),
    "markers": lambda x, n: (checkpoint_name(x, "x"), jax.device_put(n)),
    "grad-of-cond": lambda x, n: jax.grad(lambda y: lax.cond(n > 3, jnp.square, jnp.abs, y))(x[0]),
    "grad": lambda x, n: jax.grad(lambda x: jnp.sum(x * x[n]) + doubled(x)[0])(x),
}
for name, function in CONTROL.items():
    case(name, function, lambda rng: [small(rng, "float64", (3,)), rng.integers(-2, 12, LANES)])


def keys(words, n):
    key = jax.random.wrap_key_data(words)
    several = jax.random.split(key, (2, 2))
    derived = (
        several,
        jax.random.clone(key),
        several.reshape(4)[n],
        jax.vmap(jax.random.split)(several[0]),
        jax.random.fold_in(key, n),
        jax.random.key(n),
        jax.random.key(n.astype("int32")),
        lax.fori_loop(0, 3, lambda _, k: jax.random.split(k)[1], key),
    )
    bits = [jax.random.bits(key, (3,), f"uint{size}") for size in (8, 16, 32, 64)]
    return [jax.random.key_data(k) for k in derived], bits


def discrete_draws(words, n):
    key, weights = jax.random.wrap_key_data(words), jnp.array([0.2, 0.0, 0.5, 0.3])
    return (
        jax.random.uniform(key, (2,)),
        jax.random.bernoulli(key, 0.3),
        jax.random.rademacher(key, (2,)),
        jax.random.randint(key, (), -3, n),
        jax.random.categorical(key, jnp.log(weights)),
        jax.random.choice(key, 4, p=weights),
        jax.random.choice(key, jnp.array([-1.0, 1.0])),
    )


def continuous_draws(words, n):
    key = jax.random.wrap_key_data(words)
    return jax.random.normal(key, (3,)), jax.random.exponential(key)


for function, ulps in ((keys, 0), (discrete_draws, 0), (continuous_draws, 256)):
    case(
        function.__name__,
        function,
        lambda rng: [draw(rng, "uint32", (2,)), draw(rng, "int64")],
        ulps,
    )
