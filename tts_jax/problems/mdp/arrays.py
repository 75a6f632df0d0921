"""Read an MDP from arrays of transitions and rewards, dense or sparse, in either axis order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from tts_jax._arguments import one_of, real_array, real_sparse
from tts_jax.problems.mdp.outcomes import Outcomes

LAYOUTS = ("state-action", "action-state")


class _Table(NamedTuple):
    """An array with its leading axes merged, as a NumPy array or a CSR array, and its own shape."""

    rows: Any
    shape: tuple[int, ...]


def read_arrays(transitions: Any, rewards: Any, layout: str | None) -> Outcomes:
    table = _read("transitions", transitions)
    layout = _layout(table.shape, layout)
    states = table.shape[-1]
    actions = table.rows.shape[0] // states
    by_state = layout == "state-action"
    # Entry [s, a] is the row of the table that holds that pair.
    rows = np.arange(states * actions).reshape(states, actions, order="C" if by_state else "F")

    entries = scipy.sparse.coo_array(table.rows)
    state, action = np.divmod(entries.row, actions if by_state else states)[
        :: 1 if by_state else -1
    ]
    paid = _read("rewards", rewards, allow_minus_inf=True)
    if paid.shape == table.shape:
        reward = np.asarray(paid.rows[entries.row, entries.col])
        # A row's reward is -inf if that of every outcome is, or if it has none and holds a -inf.
        finite = np.bincount(entries.row, reward > -np.inf, rows.size)
        available = ((finite > 0) | (np.ravel(paid.rows.sum(axis=1)) > -np.inf))[rows]
    else:
        by_pair = _rewards_by_pair(paid, rows, flat=len(table.shape) == 2)
        reward, available = by_pair[state, action], by_pair > -np.inf

    axes = "{state}, {action}" if by_state else "{action}, {state}"
    if len(table.shape) == 2:
        axes = "{pair}" if by_state else "{action} * " + f"{states}" + " + {state}"
    ended = np.zeros(len(state), bool)
    name = f"transitions[{axes}]"
    return Outcomes(state, action, entries.data, entries.col, reward, ended, available, name)


def _read(name: str, value: Any, allow_minus_inf: bool = False) -> _Table:
    listed = isinstance(value, Sequence) or getattr(value, "dtype", None) == np.dtype(object)
    if listed and any(map(scipy.sparse.issparse, value)):
        parts = [real_sparse(f"{name}[{i}]", x, allow_minus_inf) for i, x in enumerate(value)]
        if len(shapes := {part.shape for part in parts}) > 1:
            raise ValueError(f"{name} lists matrices of shapes {sorted(shapes)}; they must agree")
        return _Table(scipy.sparse.vstack(parts, "csr"), (len(parts), *parts[0].shape))
    sparse = scipy.sparse.issparse(value)
    array = (real_sparse if sparse else real_array)(name, value, allow_minus_inf)
    if 0 in array.shape:
        raise ValueError(f"{name} has shape {array.shape}; it must not be empty")
    rows: Any = array.reshape(-1, *array.shape[-1:])
    return _Table(rows.tocsr() if sparse else rows, array.shape)


def _layout(shape: tuple[int, ...], given: str | None) -> str:
    fits = []
    if len(shape) == 3:
        fits = [name for name, n in zip(LAYOUTS, shape, strict=False) if n == shape[-1]]
    elif len(shape) == 2 and shape[0] % shape[1] == 0:
        fits = list(LAYOUTS)
    if not fits:
        raise ValueError(
            f"transitions has shape {shape}; it must be (states, actions, states), (actions, "
            "states, states) or (states × actions, states), with the next state on the last axis"
        )
    if given is not None:
        if one_of("layout", given, LAYOUTS) not in fits:
            raise ValueError(f"layout is {given!r}, but transitions, {shape}, is {fits[0]!r}")
        return given
    if len(fits) > 1 and 1 < shape[-1] < np.prod(shape[:-1]):
        first, second = "transitions[s, a, s']", "transitions[a, s, s']"
        if len(shape) == 2:
            first, second = "row s * actions + a", "row a * states + s"
        raise ValueError(
            f"layout is needed, as transitions of shape {shape} can be read in two ways; pass "
            f"layout='state-action' for {first}, or layout='action-state' for {second}"
        )
    return fits[0]


def _rewards_by_pair(paid: _Table, rows: np.ndarray, flat: bool) -> np.ndarray:
    states, actions = rows.shape
    if paid.shape in [(), (states,), (states, 1), (states, actions), (actions, states)] or (
        flat and paid.shape == (rows.size,)
    ):
        array = paid.rows.toarray() if scipy.sparse.issparse(paid.rows) else paid.rows
        if paid.shape == (rows.size,):
            return array.ravel()[rows]
        array = array.T if len(array) != states else array
        return np.broadcast_to(array.reshape(len(array), -1), rows.shape)
    raise ValueError(
        f"rewards has shape {paid.shape}; with {states} states and {actions} actions it must be "
        f"({states},), ({states}, {actions}), or shaped like transitions"
    )
