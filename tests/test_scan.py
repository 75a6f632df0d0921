"""What the scan back end does to keep XLA fast: its own draws, and tables updated in place."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

import tts_jax as tts
from tts_jax._precision import float64_scope
from tts_jax.engine import groups, products, programs, scan, threefry
from tts_jax.engine.jaxprs import equations
from tts_jax.engine.tracing import stage


def draws(seed, data, impl):
    key = jax.random.fold_in(jax.random.key(seed, impl=impl), data)
    keys = jax.random.split(key, (2, 3))
    bits = [jax.random.bits(keys[1, 2], (2, 1, 3), f"uint{n}") for n in (32, 64)]
    nested = lax.fori_loop(0, seed % 3, lambda i, key: jax.random.fold_in(key, i), key)
    return bits, jax.random.bits(key, (0,)), *map(jax.random.key_data, (keys, nested))


def on_a_grid(impl):
    return jax.vmap(jax.vmap(lambda *x: draws(*x, impl), (0, None)), (None, 0))


INPUTS = np.array([0, 7, 2**40 + 1, 11]), np.array([5, 2**32 - 1], np.uint32)


def test_rewritten_draws_are_those_of_jax():
    function = jax.jit(on_a_grid("threefry2x32"))
    with float64_scope():
        jaxpr = threefry.vectorised(stage(function, *INPUTS).jaxpr)
        actual, expected = jax.jit(jaxpr_as_fun(jaxpr))(*INPUTS), function(*INPUTS)
    for ours, theirs in zip(actual, jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    names = {equation.primitive.name for equation in equations(jaxpr)}
    assert not names & {"random_fold_in", "random_split", "random_bits"}


@pytest.mark.parametrize("length", [128, 135, 1001])
def test_a_folded_product_has_every_term_once(length):
    x, y = np.random.default_rng(0).integers(-9, 10, (2, length)).astype(float)
    with float64_scope():
        jaxpr = products.folded(
            stage(lambda x, y: lax.cond(x[0] < 10, jnp.dot, jnp.vdot, x, y), x, y).jaxpr
        )
        assert jaxpr_as_fun(jaxpr)(x, y) == [x @ y]
    assert "dot_general" not in {equation.primitive.name for equation in equations(jaxpr)}


@pytest.mark.parametrize(("settings", "seeds"), [(1, 7), (4, 2), (2, 10)])
def test_wide_runs_that_step_in_turns_end_as_they_do_fused(settings, seeds):
    rng = np.random.default_rng(0)
    problem = tts.LeastSquares(rng.normal(size=(6, 3001)) / 55, rng.normal(size=6))
    axes = {"step_size": np.linspace(0.1, 0.5, settings)}
    ours, theirs = (
        tts.sweep(partial(tts.LSA, problem), axes, steps=70, seeds=seeds, backend=backend)
        for backend in ("scan", "fused")
    )
    np.testing.assert_allclose(ours.data["error"], theirs.data["error"], rtol=1e-10)
    np.testing.assert_allclose(ours.final["theta"], theirs.final["theta"], atol=1e-14)


def test_other_kinds_of_key_are_left_alone():
    with float64_scope():
        jaxpr = stage(on_a_grid("rbg"), *INPUTS).jaxpr
        assert threefry.vectorised(jaxpr) is jaxpr


def actor_critic(mdp):
    problem = tts.RegularizedMDP(mdp, discount=0.9, temperature=0.1)
    return tts.NestedLoop(problem, 0.1, 0.1, warmup=5, clip=0.1, average=True)


def gradient_td(mdp):
    return tts.LSA(tts.PolicyEvaluation(mdp, None, 0.9, method="tdc"), 0.1)


@pytest.mark.parametrize("build", [actor_critic, gradient_td])
def test_a_step_copies_no_table(build):
    states, lanes = 300, 7
    setting = groups.flatten(build(tts.catalog.garnet(states, 3, 2)), None)
    with float64_scope():
        (group,) = groups.group_settings([setting], [0], floats=True)
        traced = programs.programs_for(group, None)
        inputs, carry = traced.advance.jaxpr.in_avals, len(traced.start.jaxpr.out_avals)
        donated = range(len(inputs) - 1 - carry, len(inputs) - 1)
        shapes = [
            jax.ShapeDtypeStruct(
                (1, lanes if donated.start - 1 <= i < donated.stop else 1, *x.shape), x.dtype
            )
            for i, x in enumerate(inputs)
        ]
        function = scan.Vmapped(traced.advance, donated, False)._function
        text = function.lower((1, lanes), True, *shapes).compile().as_text()
    tables = tuple(f"{lanes},{n}" for n in (states, 2 * states))
    lines = [line for line in text.splitlines() if any(table in line for table in tables)]
    assert any(" scatter(" in line for line in lines)
    assert not [line for line in lines if " copy(" in line]
