"""The text of a study file, with the slips that TOML would misread or not explain."""

import re
import tomllib
from pathlib import Path, PureWindowsPath
from typing import Any

from tts_jax.studies.mistakes import StudyError, check_file

MAX_BYTES = 2**22

_TEXT_OR_COMMENT = re.compile(r"""".*?"|'.*?'|#.*""")
_INNERMOST_LIST = re.compile(r"\[([^][{}]*)\]")
_BACKSLASHES = "write paths with / in place of \\, or between single quotes"
_COMMAS = "write numbers with a decimal point, and without thousands separators"


def read_document(path: Path) -> tuple[str, dict[str, Any]]:
    """Return the text and its tables."""
    check_file(path, MAX_BYTES, "keep large matrices in files of their own")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise StudyError("it is in UTF-16 or another encoding; save it as UTF-8") from None
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise StudyError(f"it is not valid TOML: {error}{_hint(text, str(error))}") from None
    _check_commas(_TEXT_OR_COMMENT.sub("", text))
    return text, tables


def as_path(text: Any) -> Path:
    if not isinstance(text, str) or not text:
        raise StudyError(f"{text!r:.60} is not a path; give one in quotes")
    if re.search(r"[\b\t\n\f\r]", text):
        raise StudyError(f"TOML took a backslash in {text!r} for an escape; {_BACKSLASHES}")
    return Path(PureWindowsPath(text).as_posix()).expanduser()


def _hint(text: str, message: str) -> str:
    if not (found := re.search(r"at line (\d+)", message)):
        return ""
    line = text.split("\n")[int(found[1]) - 1].strip()
    bare = _TEXT_OR_COMMENT.sub("", line)
    hints = {
        "\0": (line, "save it as UTF-8"),
        r"\\": (line, _BACKSLASHES),
        "\u00a0": (bare, "it has a no-break space; type an ordinary one"),
        "[“”‘’]": (bare, "use straight quotes"),
        r"\d ?/ ?\d": (bare, 'put a fraction in quotes, as in "2/3"'),
        r"\b(True|False|None)\b": (bare, 'write true, false or "none"'),
        r"\d;": (bare, "write a matrix as [[1, 2], [3, 4]]"),
        r"\d,\d": (bare, _COMMAS),
        r"(?<!\d)\.\d|\d\.(?!\d)": (bare, "put digits on both sides of a decimal point"),
        r"= *[A-Za-z]": (bare, "put text in quotes"),
    }
    fixes = [f"\n  {fix}" for pattern, (part, fix) in hints.items() if re.search(pattern, part)]
    return f"\n  {line:.100}" + "".join(fixes[:1])


def _check_commas(bare: str) -> None:
    """[0,5, 1,5] is valid TOML, for four numbers."""
    for found in _INNERMOST_LIST.finditer(bare):
        commas = [item.count(",") for item in re.split(r",\s+", found[1].strip(" ,\t\n"))]
        if len(commas) > 1 and max(commas) == 1 and re.search(r"\d,\d", found[1]):
            line = bare.count("\n", 0, found.start()) + 1
            raise StudyError(
                f"line {line}: {' '.join(found[0].split()):.60} seems to have decimal commas; "
                f"{_COMMAS}, or put a space after every comma"
            )
