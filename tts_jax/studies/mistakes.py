"""Errors that the user can put right, told without a traceback."""

import contextlib
import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

_OURS = [Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))]


class StudyError(Exception):
    """A mistake in a study file, or in the data or the code that it names."""


class OccupiedError(Exception):
    """The output folder holds something that is not this study's to replace."""


class BusyError(OSError):
    """Another job is writing to the output folder."""


@contextlib.contextmanager
def blamed_on(place: str) -> Iterator[None]:
    """Report whatever goes wrong as a mistake at this place of the study file."""
    try:
        yield
    except OccupiedError:
        raise
    except (Exception, SystemExit) as error:
        raise StudyError(f"{place}: {explain(error)}") from error


def explain(error: BaseException) -> str:
    """Give the message and, if the user's code is involved, its file and line."""
    if frame := users_frame(error):
        what = error.msg if isinstance(error, SyntaxError) else error
        where = f"{frame.filename}, line {frame.lineno}"
        return f"{type(error).__name__}: {what}\n  at {where}: {frame.line}"
    plain = isinstance(
        error, StudyError | ValueError | TypeError | OSError | MemoryError | ImportError
    )
    # The library's advice is for Python.
    message = str(error).replace(
        "tts.sweep tries several", "to sweep it, list its values under [axes]"
    )
    return message if plain and message else f"{type(error).__name__}: {error}"


def users_frame(error: BaseException | None) -> traceback.FrameSummary | None:
    """Return the innermost line that is not in tts_jax, Python or an installed package."""
    if error is None or isinstance(error, StudyError):
        return None
    if isinstance(error, SyntaxError) and error.filename:
        return traceback.FrameSummary(error.filename, error.lineno, "")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        installed = {"site-packages", "dist-packages"}.intersection(path.parts)
        if path.is_file() and not installed and not any(map(path.is_relative_to, _OURS)):
            return frame
    return users_frame(error.__cause__)


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Return " (did you mean …?)", or nothing."""
    by_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(name.lower(), by_case, n=1)
    return f" (did you mean {by_case[close[0]]!r}?)" if close else ""


def check_file(path: Path, limit: int, advice: str) -> None:
    if not path.is_file():
        near = (file.name for file in path.parent.glob("*"))
        raise StudyError(f"there is no file {path.absolute()}{suggestion(path.name, near)}")
    if (size := path.stat().st_size) > limit:
        raise StudyError(
            f"it has {size / 2**20:,.0f} MiB, and the limit is {limit >> 20:,}; {advice}"
        )
