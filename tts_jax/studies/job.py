"""A study file, from its text to its output."""

import contextlib
import functools
import importlib
import logging
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from tts_jax._arguments import one_of
from tts_jax.algorithms.base import Algorithm
from tts_jax.engine.options import check_memory
from tts_jax.engine.remote import as_executor
from tts_jax.engine.study import sweep
from tts_jax.results import statistics
from tts_jax.results.result import Result
from tts_jax.studies import recipes, tables
from tts_jax.studies.figures import figures
from tts_jax.studies.output import CURVES, FIGURES, RESULT, SUMMARY, Output
from tts_jax.studies.study_file import StudyFile, read_study
from tts_jax.studies.tuned import KeptTuner, untuned

_log = logging.getLogger("tts_jax")


def check_study(path: Path, folder: Path | None) -> Path:
    """Build every setting and take one step of it. Nothing is written. Return the output folder."""
    with _opened(path, folder) as (study, output):
        output.check(study)
        _try_a_step(study)
    return output.folder


def run_study(path: Path, folder: Path | None) -> tuple[Result, tables.Table]:
    """Run or resume a study, write its output, and return the result with its summary."""
    with _opened(path, folder) as (study, output):
        algorithms = study.algorithms(untuned)
        with output.claimed(study):
            with _executor(study) as executor:
                if study.tunes:
                    _try_a_step(study)
                    algorithms = study.algorithms(
                        KeptTuner(study, output), lambda at: _log.info("tuning %s", at)
                    )
                _log.info("running, with the checkpoint in %s", output.folder)
                result = _sweep(study, algorithms, checkpoint=output.checkpoint, executor=executor)
            return result, _write(study, result, output)


@contextlib.contextmanager
def _opened(path: Path, folder: Path | None) -> Iterator[tuple[StudyFile, Output]]:
    """Work in the study's folder, so that its paths and modules are found, in its code too."""
    folder, home = folder and folder.absolute(), path.absolute().parent
    sys.path.insert(0, str(home))
    importlib.invalidate_caches()
    try:
        with contextlib.chdir(home):
            study = read_study(home / path.name)
            for line in study.readings:
                _log.info("%s", line)
            size = f"{study.seeds:,} seeds × {study.options['steps']:,} steps"
            _log.info(
                "%s: %s%s", path, f"{study.settings:,} settings × " * bool(study.labels), size
            )
            yield study, Output(folder or study.output.absolute())
    finally:
        sys.path.remove(str(home))


@contextlib.contextmanager
def _executor(study: StudyFile) -> Iterator[Executor | None]:
    if (built := recipes.build(study.executor)) is None:
        yield None
    else:
        executor = as_executor(built)
        with built:
            yield executor


def _sweep(study: StudyFile, algorithms: dict[tuple[int, ...], Algorithm], **more: Any) -> Result:
    axes = {name: {label: i for i, label in enumerate(x)} for name, x in study.labels.items()}
    return sweep(lambda **point: algorithms[*point.values()], axes, **study.options | more)


def _try_a_step(study: StudyFile) -> None:
    """Find what only tracing and compiling show, such as a misspelt metric."""
    wanted = set()

    def tuner(problem: Any, **options: Any) -> Algorithm:
        wanted.add(options.get("metric"))
        return untuned(problem, **options)

    algorithms = study.algorithms(tuner)
    with warnings.catch_warnings(action="ignore"):
        trial = _sweep(study, algorithms, steps=1, seeds=1, record=[0], progress=False)
    for metric in wanted - {None} if "metrics" not in study.options else ():
        one_of("tune's metric", metric, trial.metrics)
    if not statistics.is_summary(trial.data):
        count = study.settings * study.seeds * study.records * len(trial.metrics)
        check_memory(8 * count, "the metrics of every run")


def _write(study: StudyFile, result: Result, output: Output) -> tables.Table:
    output.note(study_name=study.name, study=study.text, seeds=study.seeds)
    output.write(RESULT, result.save)
    summary = tables.summary(result, result.metrics)
    for name, table in {SUMMARY: summary, CURVES: tables.curves(result)}.items():
        output.write(name, functools.partial(tables.save_csv, table))
    for name, figure in figures(result):
        output.write(f"{FIGURES}/{name}", figure.savefig)
    _log.info("wrote %s, %s, %s and %s/ in %s", RESULT, SUMMARY, CURVES, FIGURES, output.folder)
    return summary
