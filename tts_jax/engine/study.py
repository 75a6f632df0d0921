"""`run` and `sweep`."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

from tts_jax._arguments import check_instance, one_of, whole_number
from tts_jax._precision import float64_scope
from tts_jax.algorithms.base import Algorithm
from tts_jax.engine import blocks, costs, options, provenance
from tts_jax.engine.checkpoint import Checkpoint, as_path
from tts_jax.engine.groups import Group, Setting, flatten, group_settings
from tts_jax.engine.identity import Identity
from tts_jax.engine.ledger import Ledger
from tts_jax.engine.programs import Programs, programs_for
from tts_jax.engine.remote import Cluster, as_executor
from tts_jax.engine.tables import Summaries, Tables
from tts_jax.engine.workers import Threads
from tts_jax.results import tally
from tts_jax.results.predictions import Predictions
from tts_jax.results.result import Result, warn_of_runs

# What planning holds for each setting, apart from its arrays.
SETTING_BYTES = 4096


def run(
    algorithm: Algorithm,
    *,
    steps: int | float,
    seeds: int | Iterable[int],
    record: Iterable[int] | None = None,
    metrics: str | Iterable[str] | None = None,
    backend: str = "auto",
    dtype: Any = "float64",
    keep: str = "runs",
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Any = None,
    progress: bool | None = None,
) -> Result:
    """Run an algorithm once for each seed.

    Args:
        steps: the number of samples that each run takes.
        seeds: a count n, which means 0 to n − 1, or the seeds themselves. A run's draws depend
            on its seed and the step alone.
        record: the steps at which to take the metrics. By default 0, about ten a decade, and
            the last; or as few as two a decade where the metrics are dear, as on a large MDP.
        metrics: the names of those to record. By default, all.
        backend: "fused" compiles one native loop, and raises if it cannot. "scan" is XLA's loop
            over `vmap(step)`. "auto" is "fused" where that applies.
        dtype: "float32" does the arithmetic of a step in single precision.
        keep: "summary" keeps statistics in place of the runs, so that memory does not grow with
            the seeds.
        checkpoint: a file in which to save progress. The same call then carries on from it, and
            one with more steps or more seeds extends it.
        executor: a `concurrent.futures.Executor`, or a Dask client, on which to run. By default
            a study uses every core, or every local GPU.
        progress: whether to show a bar. By default one appears in a terminal or a notebook.

    >>> import tts_jax as tts
    >>> lsa = tts.LSA(tts.GaussianLinear(A=1, b=1, vector_noise=1), step_size=0.5)
    >>> result = tts.run(lsa, steps=10_000, seeds=256)
    >>> round(result.rate("error").slope)
    -1
    """
    return sweep(
        lambda: algorithm,
        {},
        steps=steps,
        seeds=seeds,
        record=record,
        metrics=metrics,
        backend=backend,
        dtype=dtype,
        keep=keep,
        checkpoint=checkpoint,
        executor=executor,
        progress=progress,
    )


def sweep(
    build: Callable[..., Algorithm],
    axes: Mapping[str, Any],
    *,
    steps: int | float,
    seeds: int | Iterable[int],
    record: Iterable[int] | None = None,
    metrics: str | Iterable[str] | None = None,
    backend: str = "auto",
    dtype: Any = "float64",
    keep: str = "runs",
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Any = None,
    progress: bool | None = None,
) -> Result:
    """Run `build(**point)` at every point of a grid. The options are those of `run`.

    `axes` maps each argument of `build` to its values: a list, or a dict from labels to values.
    All settings see the same draws, and those of one structure share one compilation.

    >>> import tts_jax as tts
    >>> def build(step_size):
    ...     return tts.LSA(tts.GaussianLinear(A=1, b=1, matrix_noise=1), step_size)
    >>> grid = tts.sweep(build, {"step_size": [1e-4, 0.1, 2.0]}, steps=1000, seeds=64)
    >>> grid.best("error")
    {'step_size': 0.1}
    """
    if isinstance(build, Algorithm) or not callable(build):
        raise TypeError("build must be a function that returns an algorithm; tts.run takes one")
    steps = whole_number("steps", steps, 1, options.MAX_STEPS)
    backend = one_of("backend", backend, ["auto", "fused", "scan"])
    kind = Summaries if one_of("keep", keep, ["runs", "summary"]) == "summary" else Tables
    grid, wanted = options.as_axes(axes), options.as_metrics(metrics)
    by_default, dtype = record is None, options.as_dtype(dtype)
    seeds, record = options.as_seeds(seeds), options.as_record(record, steps)
    path = None if checkpoint is None else as_path(checkpoint)
    workers = Threads() if executor is None else Cluster(as_executor(executor), wanted, backend)

    count = math.prod(len(axis.values) for axis in grid.values())
    size = f"{count:,} settings × {len(seeds):,} seeds × {len(record):,} recorded steps"
    per_metric = kind.curves_kept(len(seeds)) * len(record)
    options.check_memory(count * (SETTING_BYTES + 8 * per_metric), size)

    # `build` runs under the caller's JAX settings, so that it gives what it would give them.
    settings = _build_settings(build, grid)
    with float64_scope():
        plans = list(_plan(settings, wanted, dtype))
        probes = options.log_steps(steps - 1)
        algorithms = [jax.tree.unflatten(*setting) for setting in settings]
        for algorithm in algorithms:
            algorithm.check(probes)
    names = _metric_names([programs for _, programs in plans], wanted, grid, kind is Summaries)
    state = max(sum(x.size for x in programs.finish.jaxpr.out_avals) for _, programs in plans)
    options.check_memory(
        8 * count * (state * kind.runs_kept(len(seeds)) + per_metric * len(names)), size
    )

    prices = [costs.cost_of(algorithms[group.positions[0]]) for group, _ in plans]
    record = costs.default_record(steps, prices) if by_default else record
    runs = [len(group.positions) * len(seeds) for group, _ in plans]
    costs.warn_if_dear(list(zip(prices, runs, strict=True)), steps, len(record))

    study = blocks.Study(steps, seeds, record, dtype)
    jobs = [
        blocks.prepare(study, group, programs, backend, (len(group.positions), len(seeds)))
        for group, programs in plans
    ]
    shapes, backends = zip(*map(workers.plan, jobs), strict=True)
    work = list(itertools.chain(*map(blocks.cut, jobs, shapes)))
    labels = {name: axis.labels for name, axis in grid.items()}
    tables = kind(jobs, names, labels)
    if path is None:
        workers.run(Ledger(work, tables, None), progress)
    else:
        with contextlib.closing(Checkpoint(path, jobs, Identity(jobs, labels))) as saved:
            workers.run(Ledger(saved.plan(work), tables, saved), progress)

    final, made = tables.final(), provenance.settings(labels, jobs, list(backends))
    predictions = Predictions.of(algorithms, record, final)
    result = Result(tables.data(), final, made, dict(provenance.versions()), predictions)
    warn_of_runs(result)
    return result


def _build_settings(
    build: Callable[..., Algorithm], grid: dict[str, options.Axis]
) -> list[Setting]:
    settings: list[Setting] = []
    for values in itertools.product(*(axis.values for axis in grid.values())):
        point = dict(zip(grid, values, strict=True))
        try:
            algorithm = build(**point)
            name = "what build returned" if grid else "algorithm"
            check_instance(name, algorithm, Algorithm, "tts.LSA(problem, step_size)")
            settings.append(flatten(algorithm, settings[-1] if settings else None))
        except Exception as error:
            if grid:
                error.add_note(f"at the setting {point!r:.300}")
            raise
    return settings


def _plan(
    settings: list[Setting], metrics: tuple[str, ...] | None, dtype: str
) -> Iterator[tuple[Group, Programs]]:
    for group in group_settings(settings, range(len(settings)), floats=True):
        try:
            plans = [(group, programs_for(group, metrics, dtype))]
        except jax.errors.JAXTypeError:
            # The user's code needs the value of a float field, as in `if self.noise > 0`.
            groups = group_settings(settings, group.positions, floats=False)
            plans = [(part, programs_for(part, metrics, dtype)) for part in groups]
        yield from plans


def _metric_names(
    programs: list[Programs], wanted: tuple[str, ...] | None, axes: Iterable[str], summary: bool
) -> list[str]:
    available = dict.fromkeys(name for p in programs for name in p.available)
    names = [one_of("metrics", name, available) for name in wanted or available]
    for name in set(names).intersection(axes):
        raise ValueError(f"axes has the key {name!r}, which is also a metric; rename the axis")
    for name in tally.reserved_names(names) & {*names, *axes} if summary else ():
        raise ValueError(f'keep="summary" needs the name {name!r}; rename that axis or metric')
    return names
