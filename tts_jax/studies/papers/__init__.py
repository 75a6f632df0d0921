"""The experiments of the two papers, and the verdict on each claim that they test.

An experiment is a module whose `run(figure, quick)` draws on the figure and returns its claims.
`claims` has the rule of the verdicts, `table` their files, and `figures` the style.
"""

import dataclasses
import functools
import importlib
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import tts_jax as tts
from tts_jax._arguments import flag, one_of
from tts_jax.studies.papers import table
from tts_jax.studies.papers.claims import Claim

__all__ = ["NAMES", "Claim", "reproduce"]

NAMES = {
    "nested-loop": "Zeng et al., Figure 1: the online actor-critic against a nested loop",
    "rates": "Zeng et al., Table 1: the three rates, as upper bounds",
    "sharp": "Zeng et al., Theorem 1: a problem that attains k^(-2/3)",
    "applications": "Zeng et al., section 3: three actor-critics, and gradient TD",
    "bounds": "Lakshminarayanan and Szepesvári, Theorems 1 and 2: the 1/t and 1/t² terms",
    "diminishing": "Lakshminarayanan and Szepesvári: constant against diminishing step sizes",
    "td": "Lakshminarayanan and Szepesvári, Table 1: TD(0), GTD and GTD2 with averaging",
    "tuner": "Lakshminarayanan and Szepesvári, Figure 1: the tuner that halves its step size",
}
_FORMATS = "png", "pdf"


def reproduce(
    names: Sequence[str], folder: Path, quick: bool, report: Callable[[str], None]
) -> list[Claim]:
    """Run the named experiments, or all of them if there are no names, and return their claims.

    Each writes its figure into `folder`, as PNG and PDF, and its rows into `claims.md` and
    `claims.csv`, beside those of earlier runs. `quick` runs are short, and leave undecided what
    they cannot tell. `report` gets lines of progress, and then the table.
    """
    asked = [names] if isinstance(names, str) else names
    chosen = list(dict.fromkeys(one_of("name", name, NAMES) for name in asked)) or list(NAMES)
    folder, quick = Path(folder).expanduser(), flag("quick", quick)
    _check_ours(folder, [table.stem(name, quick) for name in chosen])
    folder.mkdir(parents=True, exist_ok=True)
    claims = []
    # Files are moved into place whole, so an interruption leaves the earlier ones.
    with tempfile.TemporaryDirectory(prefix=".tts_jax-", dir=folder) as drafts:
        publish = functools.partial(_publish, Path(drafts), folder)
        for number, name in enumerate(chosen, 1):
            report(f"[{number}/{len(chosen)}] {name}: {NAMES[name]}")
            start = time.monotonic()
            claims += (found := _run(name, quick, Path(drafts)))
            publish()
            rows = table.read_rows(folder, NAMES)
            table.write_markdown(Path(drafts, "claims.md"), rows, NAMES)
            table.write_csv(Path(drafts, "claims.csv"), rows)
            publish()
            report(f"      {table.tally(found)} ({time.monotonic() - start:.0f} s)")
    report(table.as_text(claims))
    report(f"The figures, claims.md and claims.csv are in {folder}")
    return claims


def _check_ours(folder: Path, stems: Sequence[str]) -> None:
    """Refuse to replace a figure or a table that has no rows beside it, as it is the user's."""
    fresh = [stem for stem in stems if not (folder / f"{stem}.json").exists()]
    names = [f"{stem}.{suffix}" for stem in fresh for suffix in _FORMATS]
    if not table.read_rows(folder, NAMES):
        names += ["claims.md", "claims.csv"]
    for path in filter(Path.exists, map(folder.joinpath, names)):
        raise ValueError(f"{path} would be replaced; move it away, or choose another folder")


def _run(name: str, quick: bool, folder: Path) -> list[Claim]:
    from tts_jax.studies.papers import figures  # Matplotlib is slow to import

    experiment = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    stem = table.stem(name, quick)
    with figures.styled() as figure, warnings.catch_warnings():
        # The experiments run failing settings on purpose, and the verdicts weigh the doubts.
        for category in tts.RateWarning, tts.ResultWarning:
            warnings.simplefilter("ignore", category)
        found = experiment.run(figure, quick)
        for suffix in _FORMATS:
            figure.savefig(folder / f"{stem}.{suffix}")
    claims = [dataclasses.replace(claim, experiment=name, quick=quick) for claim in found]
    table.write_rows(folder / f"{stem}.json", claims)
    return claims


def _publish(drafts: Path, folder: Path) -> None:
    for draft in sorted(drafts.iterdir()):
        draft.replace(folder / draft.name)
