"""What tells one study from another: its settings, its data, and a short probe run of its code.

It must hold on another machine and under a later JAX. So it leaves out what problems solve for,
ignores the last bits of each number, and compares traces only within one installation.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from tts_jax.engine import jaxprs
from tts_jax.engine.blocks import Job
from tts_jax.engine.groups import Group, to_plain
from tts_jax.engine.options import log_steps
from tts_jax.engine.programs import Programs
from tts_jax.engine.runs import Runs
from tts_jax.engine.workers import on_a_thread
from tts_jax.problems.base import Sealed
from tts_jax.random import STREAM_VERSION

PROBE_SETTINGS, PROBE_SEEDS, PROBE_STEPS = 4, 2, 64
# How far two probes may differ in a state, and in a metric, relative to its size.
TOLERANCES = {"float64": (1e-10, 1e-7), "float32": (1e-4, 1e-3)}
# They may also differ by what this relative change of the first state does, as it shows how far a
# problem magnifies rounding.
NUDGES = {"float64": 1e-12, "float32": 1e-6}


class Identity:
    def __init__(self, jobs: list[Job], axes: dict[str, np.ndarray]):
        self._jobs, self._study = jobs, jobs[0].study
        self._facts = {
            "the version of the random stream": STREAM_VERSION,
            "dtype": self._study.dtype,
            "axes": [[name, len(labels)] for name, labels in axes.items()],
            "the kinds of setting": [_digest([job.group.positions]) for job in jobs],
            "metrics": [list(job.programs.metrics) for job in jobs],
        }
        for i, job in enumerate(jobs):
            self._facts |= _fields(job, "algorithm" + f" {i}" * (i > 0))
        self._traces = {installation(): [trace_digest(job.group, job.programs) for job in jobs]}

    def as_data(self, saved: dict[str, Any] | None) -> dict[str, Any]:
        """Describe the study. `saved` is a description from which it does not differ."""
        steps = self._study.steps
        if saved and saved["steps"] == steps and installation() in saved["traces"]:
            return saved
        probe = self._probes(steps)
        return {"facts": self._facts, "traces": self._traces, "steps": steps, "probe": probe}

    def difference(self, saved: dict[str, Any]) -> str | None:
        """Name a way in which a saved study differs. Fields added since are left to the probe."""
        for name, value in saved["facts"].items():
            if self._facts.get(name) != value:
                return name
        if installation() in saved["traces"]:
            same = saved["traces"] == self._traces
        else:
            steps, dtype = saved["steps"], self._study.dtype
            probes = saved["probe"], self._probes(steps), self._probes(steps, NUDGES[dtype])
            same = all(all(map(_agree, *x, TOLERANCES[dtype])) for x in zip(*probes, strict=True))
        return None if same else "its code, or a value that its code uses"

    def _probes(self, steps: int, nudge: float = 0) -> list[Any]:
        return on_a_thread(lambda: [_probe(job, steps, nudge) for job in self._jobs])


def _fields(job: Job, root: str) -> dict[str, str]:
    """Return a digest of each field of the algorithm over all the settings, by its path."""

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

    return dict(walk(root, job.group.assemble(job.group.arrays)))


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
        if array.dtype.kind in "OSU":
            array = np.frombuffer(_without_addresses(array.tolist()), np.uint8)
        if array.dtype.kind == "f":
            array = (np.ravel(array.astype("<f8") + 0.0).view("<u8") + 2**20) >> 21
        digest.update(array.astype("<c16" if array.dtype.kind == "c" else "<u8").tobytes())
    return digest.hexdigest()[:32]


@functools.cache
def installation() -> str:
    """Return a digest of all but the user's code that a trace depends on."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = [importlib.metadata.version(name) for name in ("jax", "equinox", "optax")]
    text = repr(versions).encode()
    return hashlib.sha256(text + b"".join(path.read_bytes() for path in sources)).hexdigest()


def trace_digest(group: Group, programs: Programs) -> str:
    """Digest what the user's code traced to. It holds between processes of one installation."""
    if group.is_built_in():
        return ""
    parts = [
        (jaxprs.fingerprint(program.jaxpr, lambda x: _digest([x])), _digest(program.constants))
        for program in (programs.start, programs.advance, programs.measure)
    ]
    return hashlib.sha256(_without_addresses(parts)).hexdigest()[:32]


def _without_addresses(value: Any) -> bytes:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).encode()


def _probe(job: Job, steps: int, nudge: float) -> list[Any]:
    """Sketch the states and metrics of a few runs.

    They take the first steps and then one at each tenth of a decade, for the schedules' sake.
    """
    count = len(job.group.positions)
    settings = np.linspace(0, count - 1, min(count, PROBE_SETTINGS)).astype(int).tolist()
    runs = Runs(job, settings, np.arange(PROBE_SEEDS), (len(settings), PROBE_SEEDS))
    first = min(PROBE_STEPS, steps)
    later = [(k, k + 1) for k in log_steps(steps - 1).tolist() if k >= first]
    carry, states, metrics = runs.start(), list[Any](), list[Any]()
    if nudge:
        start = map(runs.fetch, carry)
        carry = runs.restore([x * (1 + nudge) if x.dtype.kind == "f" else x for x in start])
    for spans in [[(0, 0)], [(0, first)], later]:
        for span in spans:
            carry = runs.advance(carry, *span, True)
        states.append([_sketch(runs.fetch(x)) for x in carry])
        metrics.append(list(map(_sketch, np.moveaxis(runs.measure(carry), -1, 0))))
    return [states, metrics]


@np.errstate(all="ignore")
def _sketch(array: np.ndarray) -> list[list[float]]:
    """Return, for each setting, a mix of its entries and their total size."""
    rows = array.reshape(len(array), math.prod(array.shape[1:]))
    rows = (rows.real + rows.imag) if rows.dtype.kind == "c" else rows.astype(float)
    return [(rows @ np.cos(np.arange(rows.shape[1]))).tolist(), np.abs(rows).sum(1).tolist()]


@np.errstate(all="ignore")
def _agree(saved: Any, ours: Any, nudged: Any, tolerance: float) -> bool:
    """Compare sketches over (stage, array, mix or size, setting)."""
    if np.shape(saved) != np.shape(ours) or not np.size(ours):
        return np.shape(saved) == np.shape(ours)
    old, new, other = np.array([saved, ours, nudged])
    finite = np.isfinite(old[:, :, 1:])
    size = np.max(old[:, :, 1:], axis=0, initial=1e-10, where=finite)
    close = np.abs(old - new) <= tolerance * size + np.abs(other - new).max(axis=2, keepdims=True)
    return bool(np.where(finite, close, ~np.isfinite(new[:, :, 1:])).all())
