"""Read an MDP from lists of outcomes, as Gymnasium's tabular environments keep them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tts_jax._arguments import real_array, whole_number
from tts_jax._extras import import_extra
from tts_jax.problems.mdp.outcomes import Outcomes

# The wrappers that `gymnasium.make` adds, and others that change neither moves nor rewards.
_HARMLESS = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Autoreset", "HumanRendering"}
_HARMLESS |= {"RecordEpisodeStatistics", "RecordVideo", "RenderCollection"}


def read_table(table: Any) -> Outcomes:
    """Read `table[state][action]`, a list of (probability, next state, reward, terminated)."""
    rows = []
    for state, choices in _numbered("outcomes", table, len(table) - 1):
        for action, listed in _numbered(f"outcomes[{state}]", choices, 2**31):
            name = f"outcomes[{state}][{action}]"
            if not all(hasattr(outcome, "__len__") and len(outcome) == 4 for outcome in listed):
                raise ValueError(f"{name} must list (probability, next state, reward, terminated)")
            for outcome in listed:
                whole_number(f"a next state in {name}", outcome[1], 0, len(table) - 1)
                rows.append((state, action, *outcome))
    if not rows:
        raise ValueError("outcomes is empty; it must list the outcomes of each state and action")
    columns = real_array("outcomes", rows).T
    state, action, next_state = columns[[0, 1, 3]].astype(int)
    available = np.zeros((len(table), action.max() + 1), bool)
    available[state, action] = True
    name = "outcomes[{state}][{action}]"
    return Outcomes(
        state, action, columns[2], next_state, columns[4], columns[5] != 0, available, name
    )


def _numbered(name: str, items: Any, high: int) -> Iterable[tuple[int, Any]]:
    if isinstance(items, Mapping):
        return [(whole_number(f"a key of {name}", i, 0, high), x) for i, x in items.items()]
    return enumerate(items)


def gymnasium_model(env: Any) -> tuple[Any, Any]:
    """Return an environment's table and initial distribution, if they tell how it behaves."""
    if isinstance(env, str):
        env = import_extra("gymnasium").make(env)
    core = getattr(env, "unwrapped", env)
    if not (hasattr(core, "P") and hasattr(core, "initial_state_distrib")):
        raise TypeError(
            f"env is a {type(core).__name__}, which has no table `P` and `initial_state_distrib`; "
            "pass a tabular environment, such as FrozenLake, CliffWalking or Taxi, or give "
            "your own table to FiniteMDP.from_outcomes"
        )
    if getattr(core, "fickle_passenger", False):
        raise ValueError(
            "env has fickle_passenger=True, whose changes of destination are not in its table; "
            "make it without that option"
        )
    while env is not core:
        if type(env).__name__ not in _HARMLESS:
            raise ValueError(
                f"env is wrapped in {type(env).__name__}, whose effect is not in its table; "
                "pass env.unwrapped for the model without it"
            )
        env = env.env
    return core.P, core.initial_state_distrib
