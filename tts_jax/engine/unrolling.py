"""The time loop of `advance`, rewritten to take several steps in each pass.

On an accelerator, XLA stops after every pass of a loop of unknown length to read its condition
back to the host. JAX unrolls only loops of known length.
"""

from collections.abc import Callable
from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from tts_jax._precision import float64_scope
from tts_jax.engine.jaxprs import equations
from tts_jax.engine.tracing import as_call

MOST_STEPS = 8
# A long step gains little, and would be slow to compile several times over.
MOST_EQUATIONS = 6000


def unrolled(advance: ClosedJaxpr) -> ClosedJaxpr:
    """Unroll the time loop, which is the first loop within the first loop."""

    def stretches(loop: JaxprEqn) -> JaxprEqn:
        body = _with_first_loop(loop.params["body_jaxpr"], _unroll)
        return loop.replace(params=loop.params | {"body_jaxpr": body})

    with float64_scope():
        return _with_first_loop(advance, stretches)


def _with_first_loop(closed: ClosedJaxpr, change: Callable[[JaxprEqn], JaxprEqn]) -> ClosedJaxpr:
    first = next(e for e in closed.eqns if e.primitive is lax.while_p)
    changed = [change(e) if e is first else e for e in closed.eqns]
    return ClosedJaxpr(closed.jaxpr.replace(eqns=changed), closed.consts)


def _unroll(loop: JaxprEqn) -> JaxprEqn:
    """Return an equation that does what a `fori_loop` does. Its carry starts with the counter."""
    condition, body = loop.params["cond_jaxpr"], loop.params["body_jaxpr"]
    split, fixed = loop.params["cond_nconsts"], loop.params["body_nconsts"]
    count = min(MOST_STEPS, MOST_EQUATIONS // len(list(equations(body))))
    if count < 2 or loop.effects or not _counts(condition.jaxpr, split):
        return loop

    def both_loops(*operands: Any) -> Any:
        def running(carry: Any, ahead: int = 0) -> Any:
            return jaxpr_as_fun(condition)(*operands[:split], carry[0] + ahead, *carry[1:])[0]

        def step(carry: Any) -> Any:
            # Were neighbours fused, a step's rounding would depend on where its chunk began.
            following = jaxpr_as_fun(body)(*operands[split : split + fixed], *carry)
            return lax.optimization_barrier(following)

        def steps(carry: Any) -> Any:
            return lax.fori_loop(0, count, lambda _, carry: step(carry), carry, unroll=True)

        carry = lax.while_loop(lambda c: running(c, count - 1), steps, [*operands[split + fixed :]])
        return lax.while_loop(running, step, carry)

    return as_call(loop, both_loops)


def _counts(condition: Any, split: int) -> bool:
    """Tell whether a loop's condition is `carry[0] < carry[1]`."""
    tests = [(equation.primitive, list(equation.invars)) for equation in condition.eqns]
    return tests == [(lax.lt_p, list(condition.invars[split : split + 2]))]
