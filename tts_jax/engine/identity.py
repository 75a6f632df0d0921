"""What tells one study from another: its settings, its data, and a short probe run of its code.

It must hold on another machine and under a later JAX. So it leaves out what problems solve for,
ignores the last bits of each number, and compares traces only within one installation.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from tts_jax.engine import jaxprs
from tts_jax.engine.blocks import Job
from tts_jax.engine.groups import to_plain
from tts_jax.engine.legs import Runs
from tts_jax.engine.options import log_steps
from tts_jax.engine.workers import on_a_thread
from tts_jax.problems.base import Sealed
from tts_jax.random import STREAM_VERSION

PROBE_SETTINGS, PROBE_SEEDS, PROBE_STEPS = 4, 2, 64
# How far two probes may differ in a state, and in a metric, relative to its size.
TOLERANCES = {"float64": (1e-10, 1e-7), "float32": (1e-4, 1e-3)}


class Identity:
    def __init__(self, jobs: list[Job], axes: dict[str, np.ndarray]):
        self._jobs, self._study = jobs, jobs[0].study
        self._probe = functools.cache(lambda steps: on_a_thread(lambda: _probes(jobs, steps)))
        self._facts = {
            "the version of the random stream": STREAM_VERSION,
            "dtype": self._study.dtype,
            "axes": [[name, len(labels)] for name, labels in axes.items()],
            "the kinds of setting": [_digest([job.group.positions]) for job in jobs],
            "metrics": [list(job.programs.metrics) for job in jobs],
        }
        for i, job in enumerate(jobs):
            self._facts |= _fields(job, "algorithm" + f" {i}" * (i > 0))
        self._traces = {_installation(): list(map(_trace, jobs))}

    def as_data(self) -> dict[str, Any]:
        steps = self._study.steps
        probe = self._probe(steps)
        return {"facts": self._facts, "traces": self._traces, "steps": steps, "probe": probe}

    def difference(self, saved: dict[str, Any]) -> str | None:
        """Name a way in which a saved study differs. Fields added since are left to the probe."""
        for name, value in saved["facts"].items():
            if self._facts.get(name) != value:
                return name
        retraced = any(self._traces.get(key, x) != x for key, x in saved["traces"].items())
        tolerances = TOLERANCES[self._study.dtype]
        probes = zip(saved["probe"], self._probe(saved["steps"]), strict=True)
        if retraced or not all(all(map(_agree, *pair, tolerances)) for pair in probes):
            return "its code, or a value that its code uses"
        return None


def _fields(job: Job, root: str) -> dict[str, str]:
    """Return a digest of each field of the algorithm over all the settings, by its path."""
    leaves = list(job.group.first.leaves)
    for slot, array in zip(job.group.slots, job.group.arrays, strict=True):
        leaves[slot] = array

    def walk(path: str, tree: Any) -> Iterator[tuple[str, str]]:
        pairs = jax.tree.leaves_with_path(tree, lambda x: x is None or isinstance(x, eqx.Module))
        for keys, value in pairs:
            place = path + jax.tree_util.keystr(keys)
            if eqx.is_array(value):
                yield place, _digest([value])
            elif isinstance(value, eqx.Module):
                yield place, type(value).__name__
                for name in _given(value):
                    yield from walk(f"{place}.{name}", getattr(value, name, None))
            else:
                yield place, repr(value) if isinstance(value, int | float | str | None) else "code"

    return dict(walk(root, jax.tree.unflatten(job.group.first.treedef, leaves)))


def _given(module: eqx.Module) -> Iterator[str]:
    ours = next(
        (c for c in type(module).__mro__ if c.__module__.startswith("tts_jax.")), eqx.Module
    )
    built_in = {field.name for field in dataclasses.fields(ours)}
    for field in dataclasses.fields(module):
        derived = module.is_derived(field) if isinstance(module, Sealed) else not field.repr
        if not (derived and field.name in built_in):
            yield field.name


def _digest(arrays: Iterable[Any]) -> str:
    """Hash arrays, with floats rounded to 32 significant bits."""
    digest = hashlib.sha256()
    for array in (np.asarray(to_plain(x)) for x in arrays):
        digest.update(repr(array.shape).encode())
        if array.dtype.kind == "f":
            array = (np.ravel(array.astype("<f8") + 0.0).view("<u8") + 2**20) >> 21
        digest.update(array.astype("<c16" if array.dtype.kind == "c" else "<u8").tobytes())
    return digest.hexdigest()[:32]


@functools.cache
def _installation() -> str:
    """Return a digest of all but the user's code that a trace depends on."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = [importlib.metadata.version(name) for name in ("jax", "equinox", "optax")]
    text = repr((versions, jax.default_backend())).encode()
    return hashlib.sha256(text + b"".join(path.read_bytes() for path in sources)).hexdigest()


def _trace(job: Job) -> str:
    """Digest the operations and numbers of the user's code, on paths that the probe misses too."""
    if job.group.is_built_in():
        return ""
    parts = []
    for program in (job.programs.start, job.programs.advance, job.programs.measure):
        closed = program.jaxpr
        numbers = [*program.constants, *jaxprs.constants(closed)]
        parts.append(_digest([*numbers, *(x.val for x in jaxprs.literals(closed))]))
        parts += [equation.primitive.name for equation in jaxprs.equations(closed)]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def _probes(jobs: list[Job], steps: int) -> list[Any]:
    return [_probe(job, steps) for job in jobs]


def _probe(job: Job, steps: int) -> list[Any]:
    """Sketch the states and metrics of a few runs.

    They take the first steps and then one at each tenth of a decade, for the schedules' sake.
    """
    count = len(job.group.positions)
    settings = np.linspace(0, count - 1, min(count, PROBE_SETTINGS)).astype(int).tolist()
    runs = Runs(job, settings, np.arange(PROBE_SEEDS), (len(settings), PROBE_SEEDS))
    first = min(PROBE_STEPS, steps)
    later = [(k, k + 1) for k in log_steps(steps - 1).tolist() if k >= first]
    carry, states, metrics = runs.start(), list[Any](), list[Any]()
    for spans in [[(0, 0)], [(0, first)], later]:
        for span in spans:
            carry = runs.advance(carry, *span, True)
        states += [_sketch(runs.fetch(x)) for x in carry]
        metrics += map(_sketch, np.moveaxis(runs.measure(carry), -1, 0))
    return [states, metrics]


@np.errstate(all="ignore")
def _sketch(array: np.ndarray) -> list[list[float]]:
    """Return, for each setting, a mix of its entries and their total size."""
    rows = array.reshape(len(array), math.prod(array.shape[1:]))
    rows = (rows.real + rows.imag) if rows.dtype.kind == "c" else rows.astype(float)
    return [(rows @ np.cos(np.arange(rows.shape[1]))).tolist(), np.abs(rows).sum(1).tolist()]


@np.errstate(all="ignore")
def _agree(saved: Any, ours: Any, tolerance: float) -> bool:
    if np.shape(saved) != np.shape(ours) or not np.size(ours):
        return np.shape(saved) == np.shape(ours)
    old, new = np.array([saved, ours])
    close = np.abs(old - new) <= tolerance * old[:, 1:] + 1e-20
    return bool(np.where(np.isfinite(old[:, 1:]), close, ~np.isfinite(new[:, 1:])).all())
