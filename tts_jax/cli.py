"""The command line, `tts-jax`. `docs/command-line.md` is its manual."""

import contextlib
import enum
import functools
import io
import logging
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any

import click

from tts_jax.engine.checkpoint import CheckpointError
from tts_jax.fusion import UnsupportedError
from tts_jax.results import statistics
from tts_jax.results.result import load
from tts_jax.studies import papers, tables
from tts_jax.studies.mistakes import BusyError, OccupiedError, StudyError, explain, users_frame

# A job that has not wound up this long after SIGTERM is ended. No file is harmed by that.
GRACE_SECONDS = 10

_log = logging.getLogger("tts_jax")
_FOLDER = click.Path(file_okay=False, path_type=Path)


class Exit(enum.IntEnum):
    FAILURE = 1
    MISTAKE = 2
    OCCUPIED = 3
    BUSY = 4
    ALL_LOST = 5


class _Terminated(KeyboardInterrupt):
    """SIGTERM, as a scheduler sends it at the time limit."""


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tts_jax", prog_name="tts-jax")
def main() -> None:
    """Monte Carlo studies of stochastic approximation.

    \b
    Exit codes:
      0    done
      1    the system failed, as with a full disk
      2    a mistake in the command, the study file, its data or its code
      3    the output folder holds another study, or other files
      4    another job is using the output folder
      5    done, but every run was lost
      130  stopped by Ctrl-C (143: by SIGTERM); run again to resume
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


@main.command()
@click.argument("study", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-o", "--output", type=_FOLDER, help="By default NAME-results, beside NAME.toml.")
@click.option("--check", is_flag=True, help="Build the study and try one step; write nothing.")
@click.option("--traceback", "debug", is_flag=True, help="Show the traceback of an error.")
def run(study: Path, output: Path | None, check: bool, debug: bool) -> None:
    """Run a study file, or resume it.

    It writes result.nc, summary.csv, curves.csv and figures. The smallest study is:

    \b
        steps = 1e5
        seeds = 256
        problem = "catalog.paper_lqr"
        algorithm = "tune"
    """
    with _session(f"{study}: ", debug, "; run the same command to resume"):
        from tts_jax.studies import job  # with Matplotlib, which the other commands can spare

        if check:
            click.echo(f"{study} is in order, and would write to {job.check_study(study, output)}")
            return
        result, summary = job.run_study(study, output)
        click.echo(tables.as_text(result, summary))
        if (statistics.lost_count(result.data) == statistics.seed_count(result.data)).all():
            _log.error("every run was lost; try smaller step sizes")
            sys.exit(Exit.ALL_LOST)


@main.command()
@click.argument("result", type=click.Path(exists=True, path_type=Path))
@click.option("--metric", "metrics", multiple=True, help="By default, all. It may be repeated.")
@click.option("--window", type=(float, float), metavar="FIRST LAST", help="The steps to fit.")
@click.option("--log-power", default=0.0, help="The power of log k in the fitted rate.")
@click.option("--survivors", is_flag=True, help="Leave out the runs that were lost.")
@click.option("--csv", is_flag=True, help="Print every setting, as in summary.csv.")
def show(result: Path, metrics: tuple[str, ...], csv: bool, **fit: Any) -> None:
    """Print the means and rates of a saved result, or of an output folder."""
    with _session():
        if result.is_dir():
            result = click.Path(exists=True, path_type=Path)(result / "result.nc")
        saved = load(result)
        summary = tables.summary(saved, metrics or saved.metrics, **fit)
        if csv:
            tables.write_csv(summary, sys.stdout)
        else:
            click.echo(tables.as_text(saved, summary))


@main.command(
    epilog="\b\nThe names are:\n"
    + "\n".join(f"  {name:{max(map(len, papers.NAMES))}}  {x}" for name, x in papers.NAMES.items())
)
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--quick", is_flag=True, help="Make short runs, which leave some claims undecided.")
@click.option("-o", "--output", type=_FOLDER, default="reproduction", show_default=True)
def reproduce(names: tuple[str, ...], quick: bool, output: Path) -> None:
    """Run the papers' experiments, or the named ones.

    It writes their figures, and a table of what is claimed against what is measured.
    """
    with _session():
        papers.reproduce(names, output, quick, click.echo)


@contextlib.contextmanager
def _session(subject: str = "", debug: bool = False, resuming: str = "") -> Iterator[None]:
    """Log to standard error, and turn signals and errors into messages and exit codes."""
    with _logging(), _sigterm_as_interrupt():
        try:
            yield
        except KeyboardInterrupt as error:
            number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
            _log.error("stopped by %s%s", number.name, resuming)
            sys.exit(128 + number)
        except (BrokenPipeError, click.ClickException):
            raise
        except Exception as error:
            if (code := _exit_code(error)) is None:
                raise
            if debug:
                traceback.print_exception(error)
            if code == Exit.OCCUPIED:
                reason = str(error).partition(". It is untouched")[0]
                _log.error(
                    "error: %s. Nothing was replaced; give this study another folder with "
                    "--output, or move what is there",
                    reason,
                )
            else:
                _log.error("error: %s%s", subject * (code == Exit.MISTAKE), explain(error))
            sys.exit(code)


def _exit_code(error: Exception) -> Exit | None:
    """Return None for a fault of tts_jax, whose traceback is wanted."""
    if isinstance(error, OccupiedError | CheckpointError):
        return Exit.OCCUPIED
    if isinstance(error, BusyError):
        return Exit.BUSY
    if isinstance(error, OSError | BrokenExecutor):
        return Exit.FAILURE
    refusals = StudyError, ValueError, TypeError, MemoryError, UnsupportedError
    return Exit.MISTAKE if isinstance(error, refusals) or users_frame(error) else None


@contextlib.contextmanager
def _logging() -> Iterator[None]:
    handler, level, propagate = logging.StreamHandler(), _log.level, _log.propagate
    if not sys.stderr.isatty():
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    _log.propagate = False
    try:
        with warnings.catch_warnings():
            once = functools.cache(lambda message: _log.warning("warning: %s", message))
            warnings.showwarning = lambda message, *_, **__: once(str(message))
            yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)
        _log.propagate = propagate


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    # Python drops an exception that it raises inside a finaliser, so the signal is sent again.
    again = threading.Timer(GRACE_SECONDS, os.kill, (os.getpid(), signal.SIGTERM))

    def stop(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        again.start()
        raise _Terminated

    usual = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        again.cancel()
        signal.signal(signal.SIGTERM, usual)
