"""A jaxpr as a graph, with its calls written out, so that each use of a function has its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal

from tts_jax.fusion import CALLS


@dataclass(eq=False)
class Value:
    """An input, a `constant`, or a result of the primitive `name`.

    The operands of a result of "cond" are what each branch gives for it.
    """

    aval: Any
    constant: Any = None
    name: str = ""
    operands: Sequence["Value"] = ()
    scopes: frozenset[str] = frozenset()  # the names of the `jax.named_scope`s around it
    equation: Any = None
    siblings: Sequence["Value"] = ()  # all that its equation computes in one type


@dataclass
class Statement:
    equation: JaxprEqn
    operands: list[Value]  # for a "cond", its index alone
    results: list[Value]
    branches: list["Block"] = field(default_factory=list)


class Block(NamedTuple):
    statements: list[Statement]
    outputs: list[Value]


def read(closed: Any, inputs: Sequence[Value], outer: frozenset[str] = frozenset()) -> Block:
    """Return the statements that compute a jaxpr from these inputs."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, x in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        known[variable] = Value(variable.aval, x)

    def value(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, Literal) else known[atom]

    statements = []
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        operands = [value(atom) for atom in equation.invars]
        scopes = outer.union(scope.name for scope in equation.source_info.name_stack.stack)
        if name in CALLS:
            inner, results = read(params[CALLS[name]], operands, scopes)
            statements += inner
        else:
            results = [
                Value(x.aval, None, name, operands, scopes, equation) for x in equation.outvars
            ]
            statements.append(statement := Statement(equation, operands, results))
            if name == "cond" and params.get("branches_platforms") is None:
                statement.operands = operands[:1]
                statement.branches = [read(x, operands[1:], scopes) for x in params["branches"]]
                for i, result in enumerate(results):
                    result.equation = None
                    result.operands = [operands[0], *(x.outputs[i] for x in statement.branches)]
            else:
                for result in results:
                    result.siblings = results
        known.update(zip(equation.outvars, results, strict=True))
    return Block(statements, [value(atom) for atom in jaxpr.outvars])


def results(block: Block) -> Iterator[Value]:
    """Yield every computed value, after its operands."""
    for statement in block.statements:
        for branch in statement.branches:
            yield from results(branch)
        yield from statement.results


def needed(block: Block) -> list[Value]:
    """Return the computed values that an output depends on, each after its operands."""
    live, order = set(block.outputs), list(results(block))
    for value in reversed(order):
        if value in live:
            live.update(value.operands)
    return [value for value in order if value in live]
