"""What one run computes, as five traced programs. Both back ends batch these same five.

    start(numbers, seed)                        -> carry
    advance(numbers, seed, carry, span)         -> carry
    audit(numbers, carry)                       -> lost
    measure(numbers, carry)                     -> metrics
    finish(numbers, carry)                      -> iterates

`numbers` are the array leaves of the algorithm.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tts_jax._precision import is_key
from tts_jax.engine.groups import Group, from_plain, to_plain
from tts_jax.engine.jaxprs import numbers_in
from tts_jax.engine.options import check_key
from tts_jax.engine.single import in_float32
from tts_jax.engine.tracing import Program, afresh, stage, trace

# Every run is checked at the multiples of this, and at `options.log_steps`.
CHECK_EVERY = 64
# An array with more entries than this may be one that a step hardly touches, and those checks
# skip it. `audit` reads it at the first and last step, and at the `log_steps` past its size.
CHECKED_ENTRIES = 64
# A span must not cross a multiple of this: the high half of the step is folded in once.
EPOCH = 2**32


class Carry(NamedTuple):
    state: list[Array]  # the leaves of the algorithm's state
    lost: Array  # it has failed a check


@dataclass(frozen=True)
class Programs:
    start: Program
    advance: Program
    audit: Program
    measure: Program
    finish: Program
    metrics: tuple[str, ...]  # the outputs of `measure`
    available: tuple[str, ...]  # every metric that the algorithm offers
    unchecked: int  # the number of entries that only `audit` checks

    @property
    def state_size(self) -> int:
        return sum(x.size for x in self.start.jaxpr.out_avals)


_built_in: dict[Hashable, Programs] = {}


def programs_for(group: Group, metrics: tuple[str, ...] | None, dtype: str = "float64") -> Programs:
    """Trace a group. `dtype` is that of a step's arithmetic; the carry is float64 either way."""
    if not group.is_built_in():
        with afresh():
            return _trace_programs(group, metrics, dtype)
    if (key := (group.structure, metrics, dtype)) not in _built_in:
        _built_in[key] = _trace_programs(group, metrics, dtype)
    return _built_in[key]


def run_keys(seed: Array) -> tuple[Array, Array]:
    """Return a run's keys for `init` and for its loop, as `split(jax.random.key(seed))` does."""
    words = jnp.stack([seed >> 32, seed]).astype(jnp.uint32)
    init_key, loop_key = jax.random.split(jax.random.wrap_key_data(words, impl="threefry2x32"))
    return init_key, loop_key


def _trace_programs(group: Group, wanted: tuple[str, ...] | None, dtype: str) -> Programs:
    numbers = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in group.arrays]
    seed, span = jax.ShapeDtypeStruct((), np.int64), jax.ShapeDtypeStruct((3,), np.int64)
    treedef: Any
    template, treedef = jax.tree.flatten(_state_shapes(group, numbers, seed))
    available: list[str] = []

    def pack(state: Any) -> list[Array]:
        return [
            _cast(x, like) for x, like in zip(treedef.flatten_up_to(state), template, strict=True)
        ]

    def unpack(leaves: list[Array]) -> Any:
        return treedef.unflatten(map(from_plain, leaves, template))

    def start(numbers: list[Array], seed: Array) -> Carry:
        state = group.assemble(numbers).init(run_keys(seed)[0])
        return Carry(pack(state), jnp.array(False))

    def move(numbers: list[Array], k: Array, key: Array, leaves: list[Array]) -> list[Array]:
        return pack(group.assemble(numbers).step(unpack(leaves), k, key))

    take_step = in_float32(move) if dtype == "float32" else move

    def advance(numbers: list[Array], seed: Array, carry: Carry, span: Array) -> Carry:
        """Take the steps from `begin` up to `end`, where `check_end` says if a check falls."""
        algorithm, (begin, end, check_end) = group.assemble(numbers), span
        epoch_key = jax.random.fold_in(run_keys(seed)[1], (begin >> 32).astype(jnp.uint32))

        def key_of(k: Array) -> Array:
            return jax.random.fold_in(epoch_key, k.astype(jnp.uint32))

        def step(k: Array, carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            # A key is made a step ahead, so that the draws need not wait for it.
            leaves, key = carry
            return take_step(numbers, k, key, leaves), key_of(k + 1)

        def stretch(i: Array, carry: Carry) -> Carry:
            low, high = jnp.maximum(begin, i * CHECK_EVERY), (i + 1) * CHECK_EVERY
            leaves, _ = lax.fori_loop(low, jnp.minimum(end, high), step, (carry.state, key_of(low)))
            state, due = unpack(leaves), (high <= end) | (check_end == 1)
            short = [x for x in leaves if x.size <= CHECKED_ENTRIES]
            sound = _is_finite(short, dtype) & jnp.all(jnp.asarray(algorithm.in_domain(state)))
            return Carry(leaves, carry.lost | (due & ~sound))

        first, last = lax.div(begin, CHECK_EVERY), lax.div(jnp.maximum(begin, end - 1), CHECK_EVERY)
        return lax.fori_loop(first, last + 1, stretch, carry)

    def audit(numbers: list[Array], carry: Carry) -> Array:
        return carry.lost | ~_is_finite(carry.state, dtype)

    def measure(numbers: list[Array], carry: Carry) -> list[Array]:
        state = unpack(carry.state)
        values = _checked(group.assemble(numbers).measure(state))
        available[:] = values
        chosen = [values[name] for name in wanted or values if name in values]
        lost = audit(numbers, carry)
        return [jnp.where(lost, jnp.inf, x) for x in chosen]

    def finish(numbers: list[Array], carry: Carry) -> Any:
        return jax.tree.map(to_plain, group.assemble(numbers).iterates(unpack(carry.state)))

    starting = trace(start, numbers, seed)
    carry = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), starting.outputs)
    measuring = trace(measure, numbers, carry)
    return Programs(
        start=starting,
        advance=trace(advance, numbers, seed, carry, span),
        audit=trace(audit, numbers, carry),
        measure=measuring,
        finish=trace(finish, numbers, carry),
        metrics=tuple(name for name in wanted or available if name in available),
        available=tuple(available),
        unchecked=sum(x.size for x in carry.state if x.size > CHECKED_ENTRIES),
    )


def _state_shapes(group: Group, numbers: Any, seed: Any) -> Any:
    """Return the state's shapes, with types that hold both its start and what a step makes."""

    def widest(first: Array, second: Array) -> Array:
        if is_key(first):
            return first
        dtype = jnp.result_type(first, second)
        return jnp.asarray(first, jnp.float64 if jnp.issubdtype(dtype, jnp.floating) else dtype)

    def settle(numbers: list[Array], seed: Array) -> Any:
        algorithm, key = group.assemble(numbers), run_keys(seed)[0]
        state = jax.tree.map(jnp.asarray, algorithm.init(key))
        following = algorithm.step(state, seed, key)
        return jax.tree.map(widest, state, following), following

    def numbers_again() -> list[bytes]:
        return numbers_in(stage(settle, numbers, seed).jaxpr)

    first = stage(settle, numbers, seed)
    if not group.is_built_in() and numbers_in(first.jaxpr) != numbers_again():
        raise ValueError(
            "the problem's code gives other numbers at each call, as np.random does; it is called "
            "only to be compiled, so every step would see one value. "
            "Draw from `key` with jax.random"
        )
    return first.out_info[0]


def _cast(x: Any, like: Any) -> Array:
    if is_key(like):
        return to_plain(x)
    if jnp.result_type(x, like.dtype) != like.dtype:
        raise TypeError(
            f"a part of the state starts as {like.dtype} and turns into {jnp.result_type(x)}; "
            "give it that type in init, such as 0.0 in place of 0"
        )
    return jnp.asarray(x).astype(like.dtype)


def _is_finite(state: Any, dtype: str) -> Array:
    """Tell whether a state is finite in a type, squares included, as metrics need them."""
    floats = [x for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return jnp.isfinite(jnp.asarray(sum(jnp.sum(jnp.abs(x) ** 2) for x in floats), dtype))


def _checked(metrics: Any) -> dict[str, Array]:
    if not isinstance(metrics, Mapping) or not metrics:
        raise TypeError(f"metrics returns {metrics!r:.60}; it must return a dict of named scalars")
    for name, value in metrics.items():
        check_key("metrics", name)
        if jnp.size(value) != 1 or jnp.iscomplexobj(value):
            raise ValueError(
                f"metrics[{name!r}] is {jax.typeof(value)}; it must be one real number"
            )
    return {name: jnp.asarray(value, jnp.float64).reshape(()) for name, value in metrics.items()}
