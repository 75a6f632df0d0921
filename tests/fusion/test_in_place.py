"""Arrays too large for registers: updates in place, and the copies that must still be made."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.fusion.compare import assert_same, fused, reference, rng_for, trace
from tts_jax.fusion import Kernel, TooLargeError

pytestmark = pytest.mark.usefixtures("x64")


def bump(x, i):
    return x.at[i].add(x[i + 1] + 1)


def read_after_update(x, i, n):
    new = bump(x, i)
    return new, new[i] - x[i], x[n]


def branches(x, i, n):
    def keep(x):
        return x, x[i, 0]

    def twice(x):
        return bump(bump(x, i), n), x[n, 1]

    return lax.switch(n % 3, [lambda x: (bump(x, n), x[i, 2]), keep, twice], x)


def loop_in_branch(x, i, n):
    """A lane that skips the branch never sees its write, and must not hold up the loop."""

    def count(x):
        x = x.at[i % 5, 0].set(1)
        return x, lax.while_loop(lambda t: t < 3, lambda t: t + x[i % 5, 0], 0.0)

    return lax.cond(n > 2, count, lambda x: (x, 0.0), x.at[i % 5, 0].set(0))


def scratch_in_branch(x, i, n):
    return lax.cond(n > 2, lambda: bump(x, i)[i], lambda: bump(x, n)[i])


def halves(x, i, n):
    flat = x.reshape(-1)
    return flat.at[i].add(flat[:20][n] * flat[20:][i]).reshape(x.shape), x[1:4:2, 1:3]


# These need no copy of x, however large it is.
UPDATES = {
    "rows": lambda x, i, n: bump(bump(x, i), n),
    "repeated indices": lambda x, i, n: x.at[jnp.array([i, n, i]), 1:].multiply(x[n, 1:]),
    "a window": lambda x, i, n: lax.dynamic_update_slice(x, x[2:4, 1:4], (i, n)),
    "a read after the update": read_after_update,
    "views": halves,
    "a loop": lambda x, i, n: lax.fori_loop(0, 4, lambda k, x: bump(x, i + k), x),
    "a loop of each lane's own length": lambda x, i, n: lax.fori_loop(
        0, n, lambda k, x: lax.fori_loop(0, 2, lambda j, x: bump(x, j + k), x), x
    ),
    "a branch": lambda x, i, n: lax.cond(n > 2, lambda: bump(x, i), lambda: x),
    "branches": branches,
    "a loop in a branch": loop_in_branch,
    "a call": lambda x, i, n: jax.jit(lambda x, y: x.at[i].set(y[n]))(x, x),
}
COPIES = {
    "both kept": lambda x, i, n: (bump(x, i), x, bump(x, n)),
    "another shape": lambda x, i, n: bump(x, i).reshape(-1),
    "a view kept": lambda x, i, n: (x[1:], bump(x, i)),
    "the old read through the new": lambda x, i, n: (y := bump(x, i), x[y[i, 0].astype(int)]),
    "the start read in the loop": lambda x, i, n: lax.fori_loop(
        0, n, lambda k, y: y.at[i].add(x[i]), x
    ),
    "an update of a loop's constant": lambda x, i, n: lax.fori_loop(
        0, 3, lambda k, total: total + bump(x, i)[i], x[0]
    ),
    "a scan over itself": lambda x, i, n: lax.scan(lambda y, row: (y.at[i].add(row), row), x, x),
    "a scan that stacks it": lambda x, i, n: lax.scan(lambda *_: (0, bump(x, i)), 0, length=3),
    "a scan that carries a part": lambda x, i, n: lax.scan(
        lambda _, half: (bump(half, i), None), jnp.zeros((4, 5)), x.reshape(2, 4, 5)
    ),
    "a scan over each row": lambda x, i, n: lax.scan(
        lambda total, row: lax.scan(lambda t, y: (t + y, t), total, row), 0.0, x
    ),
    "a swap": lambda x, i, n: lax.fori_loop(0, n, lambda k, c: (bump(c[1], i), c[0]), (x, -x)),
    "the old carried beside the new": lambda x, i, n: lax.fori_loop(
        0, n, lambda k, c: (bump(c[0], i), c[0]), (x, x)
    ),
    "two from one branch": lambda x, i, n: lax.cond(
        n > 2, lambda: (bump(x, i), x), lambda: (x, bump(x, n))
    ),
    "a dense branch": lambda x, i, n: lax.cond(n > 2, lambda: 2 * x, lambda: bump(x, i)),
    "scratch in a branch": scratch_in_branch,
    "an update in the condition": lambda x, i, n: lax.while_loop(
        lambda c: (bump(c[0], i)[i, 0] < 50) & (c[1] < n),
        lambda c: (bump(c[0], n), c[1] + 1),
        (x, 0),
    ),
}


def operands(name, dtype="float64", shape=(8, 5), lanes=37):
    rng = rng_for(name)
    x = rng.integers(-3, 4, (lanes, *shape)).astype(dtype)
    return x, rng.integers(-10, 10, lanes), rng.integers(0, 6, lanes)


def donating(function, x, *others, width=8, **options):
    kernel = Kernel(trace(function, x, *others), [True] * 3, 5000, width, donated=[0], **options)
    return [y[0] for y in kernel.bind((1, len(x)))(*(y[None] for y in (x, *others)))]


@pytest.mark.parametrize("longest", [None, 2, 8])
@pytest.mark.parametrize("name", UPDATES | COPIES)
def test_updates_agree_with_jax(name, longest):
    function, (x, i, n) = (UPDATES | COPIES)[name], operands(name)
    expected, original = reference(function, x, i, n), x.copy()
    assert_same(fused(function, x, i, n, width=4, longest_unrolled=longest), expected)
    np.testing.assert_array_equal(x, original)
    assert_same(donating(function, x, i, n, longest_unrolled=longest), expected)


@pytest.mark.parametrize("name", UPDATES)
def test_the_work_does_not_grow_with_the_array(name):
    x, i, n = operands(name, shape=(20_000, 5), lanes=3)
    expected = reference(UPDATES[name], x, i, n)
    results = donating(UPDATES[name], x, i, n)
    assert_same(results, expected)
    assert np.shares_memory(results[0], x)


def test_a_large_copy_is_refused_and_not_made_at_every_step():
    with pytest.raises(TooLargeError):
        donating(COPIES["both kept"], *operands("copy", shape=(20_000, 5), lanes=1))


@pytest.mark.parametrize(
    ("dtype", "columns", "width"),
    [("f8", 15, 1), ("f4", 11, 2), ("i4", 8, 16), ("u1", 7, 64), ("bool", 3, 4)],
)
def test_rows_of_any_length_and_type(dtype, columns, width):
    def swap(x, i, n):
        return x.at[i].set(x[n]).at[n].set(x[i])

    x, i, n = operands(dtype, dtype, (9, columns))
    expected = reference(swap, x, i, n)
    assert_same(donating(swap, x, i, n, width=width), expected)


def test_an_input_that_is_shared_or_read_only_is_copied_first():
    x, i, n = operands("shared")
    kernel = Kernel(trace(UPDATES["rows"], x, i, n), [True] * 3, donated=[0])
    expected, original = reference(UPDATES["rows"], x, i, n)[0], x.copy()
    for row in kernel.bind((2, len(x)))(x[None], i[None], n[None])[0]:
        np.testing.assert_array_equal(row, expected)
    x.setflags(write=False)
    np.testing.assert_array_equal(
        kernel.bind((1, len(x)))(x[None], i[None], n[None])[0][0], expected
    )
    np.testing.assert_array_equal(x, original)
