"""The table of claimed against measured: as text, and in the folder.

Each run of an experiment keeps its rows in a JSON file of its own. `claims.md` and `claims.csv`
are made afresh from all of those, so no run takes away the rows of another.
"""

import collections
import csv
import dataclasses
import itertools
import json
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from tts_jax.studies.papers.claims import FAILS, HOLDS, UNDECIDED, Claim

KEY = (
    "Brackets hold 95% intervals. A claim holds if twice that interval lies in the claimed range, "
    "does not hold if it lies outside, and is otherwise undecided."
)


def stem(name: str, quick: bool) -> str:
    """Name an experiment's files. A quick run has its own, so that it spares a full one."""
    return f"{name}-quick" if quick else name


def write_rows(path: Path, claims: Sequence[Claim]) -> None:
    rows = [dataclasses.asdict(claim) for claim in claims]
    path.write_text(json.dumps(rows, indent=1), "utf-8")


def read_rows(folder: Path, names: Iterable[str]) -> list[Claim]:
    """Return the rows that the folder holds for these experiments."""
    claims = []
    for name, quick in itertools.product(names, (False, True)):
        if (path := folder / f"{stem(name, quick)}.json").exists():
            try:
                claims += [Claim(**row) for row in json.loads(path.read_bytes())]
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"{path} does not hold the rows of {name!r} ({error}); move it away, or "
                    "choose another folder"
                ) from None
    return claims


def write_csv(path: Path, claims: Sequence[Claim]) -> None:
    fields = [field.name for field in dataclasses.fields(Claim)]
    # With the byte-order mark, spreadsheets read the Greek letters.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(["experiment", "quick", *fields])))
        writer.writeheader()
        writer.writerows(map(dataclasses.asdict, claims))


def write_markdown(path: Path, claims: Sequence[Claim], descriptions: dict[str, str]) -> None:
    lines = ["# Claimed against measured", "", KEY]
    for (name, quick), rows in itertools.groupby(claims, _run):
        title = stem(name, quick)
        lines += ["", f"## {title}", "", f"{descriptions[name]}.", ""]
        lines += ["| Source | Statement | Claimed | Measured | Verdict |", "|---" * 5 + "|"]
        for row in rows:
            cells = row.source, row.statement, row.claimed, row.measured, f"**{row.verdict}**"
            lines.append(f"| {' | '.join(cells)} |")
        lines += ["", f"![{title}]({title}.png)"]
    path.write_text("\n".join(lines) + "\n", "utf-8")


def as_text(claims: Sequence[Claim]) -> str:
    """Lay the table out for a terminal."""
    lines = []
    for run, rows in itertools.groupby(claims, _run):
        lines += ["", stem(*run)]
        for row in rows:
            lines += _wrapped(f"  {row.verdict}", f"{row.statement} ({row.source})")
            lines += _wrapped("", f"claimed   {row.claimed}", hang=10)
            lines += _wrapped("", f"measured  {row.measured}", hang=10)
    return "\n".join([*lines, "", textwrap.fill(KEY, 100), tally(claims)])


def tally(claims: Sequence[Claim]) -> str:
    counts = collections.Counter(claim.verdict for claim in claims)
    return ", ".join(f"{verdict}: {counts[verdict]}" for verdict in (HOLDS, FAILS, UNDECIDED))


def _run(claim: Claim) -> tuple[str, bool]:
    return claim.experiment, claim.quick


def _wrapped(margin: str, text: str, hang: int = 0) -> list[str]:
    return textwrap.wrap(
        text, 100, initial_indent=margin.ljust(17), subsequent_indent=" " * (17 + hang)
    )
