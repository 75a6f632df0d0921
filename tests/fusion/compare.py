"""Run a function as a kernel and under JAX, on seeded inputs full of special values."""

import zlib

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from tts_jax.fusion import Kernel

FLOATS = ["float32", "float64"]
SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
INTEGERS = SIGNED + UNSIGNED
NUMBERS = FLOATS + INTEGERS
LANES = 203  # not a multiple of any width


def rng_for(*names):
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def specials(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        edges = [0, 0.5, 1, 1.5, 2, 2.5, 127.5, 256, 2**31, 2**32, 2**63, 2**64, np.inf]
        edges = np.array([*edges, np.finfo(dtype).max], dtype)
        return np.concatenate([edges, -edges, np.array([np.nan], dtype)])
    info = np.iinfo(dtype)
    edges = [0, 1, 2, 3, info.bits - 1, info.bits, info.bits + 1, -1, -2, -info.bits]
    edges += [info.min, info.min + 1, info.max - 1, info.max]
    return np.array([n for n in edges if info.min <= n <= info.max], dtype)


def draw(rng, dtype, shape=(), special=0.15, lanes=LANES):
    dtype, shape = np.dtype(dtype), (lanes, *shape)
    if dtype.kind == "f":
        values = rng.normal(size=shape) * 10.0 ** rng.choice([-8, -1, 0, 0, 1, 2, 8], shape)
    elif dtype.kind == "b":
        values = rng.random(shape) < 0.5
    else:
        values = rng.integers(-(2**63), 2**63, shape) >> rng.integers(0, 64, shape)
    return np.where(
        rng.random(shape) < special, rng.choice(specials(dtype), shape), values.astype(dtype)
    )


def draw_operands(rng, *dtypes):
    """Every combination of special values, then random ones."""
    grids = np.meshgrid(*map(specials, dtypes))
    return [np.concatenate([g.ravel(), draw(rng, g.dtype, lanes=1000)]) for g in grids]


def small(rng, dtype, shape=()):
    """Small whole numbers and specials, whose sums and products are the same in any order."""
    values = rng.integers(-3, 4, (LANES, *shape)).astype(dtype)
    if np.dtype(dtype).kind == "f":
        odd = rng.choice(np.array([np.nan, np.inf, -np.inf], dtype), values.shape)
    else:
        odd = rng.choice(specials(dtype), values.shape)
    return np.where(rng.random(values.shape) < 0.04, odd, values)


def trace(function, *arrays):
    return jax.jit(lambda *a: function(*a)).trace(*(x[0] for x in arrays)).lojax.jaxpr


def primitives(jaxpr):
    names = set()
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        names.add(equation.primitive.name)
        for inner in jax.tree.leaves(list(equation.params.values())):
            if isinstance(inner, ClosedJaxpr | Jaxpr):
                names |= primitives(inner)
    return names


def fused(function, *arrays, varying=None, **options):
    """Run one call per lane. An input that does not vary is spread over rows instead."""
    varying = varying or [True] * len(arrays)
    kernel = Kernel(trace(function, *arrays), varying, **options)
    count = len(arrays[0])
    if not any(varying):
        return [x[:, 0] for x in kernel.bind((count, 1))(*(x[:, None] for x in arrays))]
    inputs = [x[None] if flag else x[None, :1] for x, flag in zip(arrays, varying, strict=True)]
    return [x[0] for x in kernel.bind((1, count))(*inputs)]


def reference(function, *arrays):
    """JAX's answer, one call at a time, so that no batching rule stands in between."""
    compiled = jax.jit(function)
    with jax.default_device(jax.devices("cpu")[0]):
        calls = [jax.tree.leaves(compiled(*inputs)) for inputs in zip(*arrays, strict=True)]
    return [np.stack(outputs) for outputs in zip(*calls, strict=True)]


def assert_same(actual, expected, ulps=0):
    for ours, theirs in zip(actual, map(np.asarray, expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
            continue
        info = np.finfo(ours.dtype)  # XLA flushes denormals
        np.testing.assert_allclose(ours, theirs, rtol=ulps * info.eps, atol=info.tiny)


def check(function, *arrays, ulps=0, **options):
    """Compare with JAX as vectors, as scalars, and with the first input alone shared."""
    expected = reference(function, *arrays)
    assert_same(fused(function, *arrays, width=8, **options), expected, ulps)
    assert_same(
        fused(function, *arrays, varying=[False] * len(arrays), width=1, **options), expected, ulps
    )
    if len(arrays) > 1:
        arrays = [np.broadcast_to(arrays[0][-1], arrays[0].shape), *arrays[1:]]
        varying = [False] + [True] * (len(arrays) - 1)
        mixed = fused(function, *arrays, varying=varying, width=4, **options)
        assert_same(mixed, reference(function, *arrays), ulps)
