"""Which parts of a run's state are the same in all the lanes of a kernel.

With settings in the lanes, they have one seed. If samples depend on none of the numbers that a
sweep varies, as under TD with many step sizes, then one draw and one look-up serve every lane.
With seeds in the lanes, they still share counters, such as that of an optimiser.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from tts_jax.engine.programs import Programs
from tts_jax.fusion import CALLS


def varying_carry(programs: Programs, numbers: Sequence[bool], seed: bool) -> list[bool]:
    """Tell for each part of the carry whether it can ever differ, given which inputs do."""
    start, advance = programs.start, programs.advance
    carry = _varying(start.jaxpr, [False] * len(start.constants) + [*numbers, seed])
    fixed = [False] * len(advance.constants) + [*numbers, seed]
    return _settled(advance.jaxpr, fixed, carry, [False])


def _settled(body: Any, before: list[bool], carry: list[bool], after: list[bool]) -> list[bool]:
    """Follow a function that is applied to its own outputs any number of times."""
    while True:
        grown = list(map(bool.__or__, carry, _varying(body, before + carry + after)))
        if grown == carry:
            return carry
        carry = grown


def _varying(closed: Any, inputs: list[bool]) -> list[bool]:
    """Tell for each output of a jaxpr whether it may depend on the marked inputs."""
    jaxpr = getattr(closed, "jaxpr", closed)
    marked = {x for x, flag in zip(jaxpr.invars, inputs, strict=True) if flag}

    def flags(atoms: Sequence[Any]) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in marked for atom in atoms]

    for equation in jaxpr.eqns:
        operands, name, params = flags(equation.invars), equation.primitive.name, equation.params
        results = [any(operands)] * len(equation.outvars)
        if any(operands) and name in CALLS:
            results = _varying(params[CALLS[name]], operands)
        elif any(operands) and name == "while":
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = _settled(params["body_jaxpr"], operands[first:second], operands[second:], [])
            if not _varying(params["cond_jaxpr"], operands[:first] + carry)[0]:
                results = carry
        marked.update(x for x, flag in zip(equation.outvars, results, strict=True) if flag)
    return flags(jaxpr.outvars)
