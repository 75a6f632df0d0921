"""Every rule against JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.fusion.cases import CASES
from tests.fusion.compare import check, draw, fused, primitives, reference, rng_for, specials, trace
from tts_jax.fusion import Kernel, TooLargeError, UnsupportedError
from tts_jax.fusion.interpreter import LOOP_RULES, RULES

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("name", CASES)
def test_rule_agrees_with_jax(name):
    function, arrays, ulps = CASES[name]()
    check(function, *arrays, ulps=ulps)
    if any(x.ndim > 1 for x in arrays):
        check(function, *arrays, ulps=ulps, longest_unrolled=1)


def test_every_rule_has_a_case():
    used = set()
    for make in CASES.values():
        function, arrays, _ = make()
        used |= primitives(trace(function, *arrays))
    # Only the newer JAX makes these primitives.
    absent = {
        name
        for name in ("empty", "unstack", "log2", "one_minus_square", "polynomial")
        if jax.__version_info__ < (0, 11)
    }
    assert RULES.keys() - used - {"prefetch"} <= absent  # which the compiler inserts
    assert LOOP_RULES.keys() <= RULES.keys()


@pytest.mark.parametrize(
    "function", [lax.neg, lax.sign, lax.abs, lax.sqrt, jnp.rint, lax.expm1, lax.log1p, lax.tanh]
)
def test_the_sign_of_zero_is_kept(function):
    zeros = np.array([0.0, -0.0])
    (ours,), (theirs,) = fused(function, zeros), reference(function, zeros)
    np.testing.assert_array_equal(np.signbit(ours), np.signbit(theirs))


def test_nan_survives_algebra_that_fast_math_would_remove():
    check(lambda x: (x - x, x * 0, x / x, x != x), specials("float64"))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (jnp.sort, "`sort`"),
        (lambda x: jnp.dot(x, x, preferred_element_type=int), "narrower than float64"),
        (lambda x: jnp.dot(x, x, precision="F32_F32_F32"), "precision="),
        (lambda x: jax.random.key_data(lax.empty((2,), jax.random.key(0).dtype)), "`empty`"),
        (
            lambda x: jax.random.key_data(
                jnp.take(jax.random.split(jax.random.key(0)), x.astype(int))
            ),
            "`gather`",
        ),
        (lambda x: jnp.linalg.inv(jnp.diag(x)), "`lu`"),
        (lambda x: x.astype(jnp.bfloat16), "bfloat16"),
        (lambda x: (x * 1j).real, "complex128"),
        (lambda x: jax.random.bits(jax.random.key(0, impl="rbg")), "key<rbg>"),
        (lambda x: x.at[0].apply(jnp.sin), "`scatter`"),
        (lambda x: x.view("int32"), "`bitcast_convert_type`"),
        (lambda x: x[:0].sum(), "`reduce_sum` with an empty array"),
        (lambda x: jax.debug.print("{}", x), "debug"),
        (jax.vmap(lambda x: lax.while_loop(lambda x: x < 1, lambda x: x + 1, x)), "`while`"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, cause):
    with pytest.raises(UnsupportedError, match=cause):
        Kernel(trace(function, np.ones((1, 3))), [True])


def test_an_unknown_parameter_is_refused():
    jaxpr = trace(jnp.exp, np.ones(1))
    jaxpr.eqns[0].params["base"] = 10
    with pytest.raises(
        UnsupportedError, match=r"`exp` with arguments that its rule does not cover.*'base'"
    ):
        Kernel(jaxpr, [True])


def test_an_operation_that_nothing_uses_need_not_be_supported():
    check(lambda x: (jnp.sort(x), x + 1)[1], draw(rng_for("dead"), "float64", (3,)))


def test_a_huge_array_is_refused_before_it_is_unrolled():
    with pytest.raises(TooLargeError, match="`iota`"):
        Kernel(trace(lambda x: x * jnp.arange(10**10).sum(), np.ones(1)), [True])
