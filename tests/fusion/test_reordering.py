"""The passes that reorder products and instructions."""

import jax.numpy as jnp
import pytest
from jax import lax

from tests.fusion.compare import trace
from tests.fusion.test_loops import check, whole
from tts_jax.fusion.factors import numbers_first
from tts_jax.fusion.schedule import flatten
from tts_jax.fusion.sinking import sunk

pytestmark = pytest.mark.usefixtures("x64")

# Each with the products that it should take for an entry.
STEPS = {
    "one term": (lambda s, a, u, v: s * (u * a), 1),
    "two terms": (lambda s, a, u, v: -(a * u - (s + 1) * v) * s, 2),
    "a bare term": (lambda s, a, u, v: s * (a * u + v), 2),
    "a number added": (lambda s, a, u, v: s * (a * u + a * s), 2),
    "a term used twice": (lambda s, a, u, v: s * (term := a * u) + term * v, 3),
    "a product of arrays": (lambda s, a, u, v: s * (u * v), 2),
    "float32": (lambda *x: (y := [z.astype("f4") for z in x])[0] * (y[1] * y[2]), 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_numbers_are_multiplied_first_where_that_saves_products(name):
    step, count = STEPS[name]
    arrays = whole(name, (), (), (9,), (9,))
    equations = numbers_first(flatten(trace(lambda *x: x[3] + step(*x), *arrays))).equations
    assert sum(e.primitive is lax.mul_p and e.outvars[0].aval.ndim for e in equations) == count

    def loop(s, a, u, v):
        return lax.fori_loop(0, 3, lambda i, x: x + step(s + i, a, u, jnp.flip(x)), v)

    check(loop, *arrays)


def test_an_infinite_factor_still_gives_a_sign():
    def loop(a, u, v):
        return lax.fori_loop(0, 2, lambda _, x: x + jnp.clip(jnp.inf * (a * u - 7 * v), -1, 1), v)

    a, u, v = whole("sign", (), (9,), (9,))
    check(loop, a, u, v + 0.25)


def test_an_instruction_sinks_to_its_use_but_stays_in_its_block():
    first, second = (f"%v{i} = fmul double %a, %b" for i in (1, 2))
    shared, later = "%v3 = fadd double %a, %b", "%v4 = fneg double %v3"
    uses = [f"store double %v{i}, ptr %p" for i in (1, 2, 3, 4)]
    given = [first, second, shared, later, *uses[:3], "br label %v5", "v5:", uses[3], "ret void"]
    expected = [shared, first, uses[0], second, uses[1], uses[2], later, *given[-4:]]
    assert sunk("\n".join(given)).splitlines() == expected
