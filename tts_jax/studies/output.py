"""The folder that a study writes, which it shares with no other.

The checkpoint tells whether a study's runs are those that began the folder. The manifest names the
study file and lists the files that were written, so that no other, or edited, file is replaced.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from tts_jax.studies.mistakes import BusyError, OccupiedError
from tts_jax.studies.study_file import StudyFile, file_digest

FORMAT_VERSION = 1
RESULT, SUMMARY, CURVES, FIGURES = "result.nc", "summary.csv", "curves.csv", "figures"
CHECKPOINT, MANIFEST = "checkpoint.sqlite", "tts-jax.json"
_LOCK, _DRAFTS = ".tts-jax.lock", ".tts-jax-drafts"


class Output:
    def __init__(self, folder: Path):
        self.folder, self.checkpoint = folder, folder / CHECKPOINT
        self.manifest: dict[str, Any] = {"tts_jax_format": FORMAT_VERSION, "files": {}}

    @property
    def started(self) -> bool:
        """Whether any runs have been saved."""
        return self.checkpoint.is_file() and self.checkpoint.stat().st_size > 0

    def check(self, study: StudyFile) -> None:
        """Read the manifest, and refuse a folder in which anything could be lost."""
        nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        if not nearest.is_dir():
            raise OccupiedError(f"{nearest} is a file")
        if not os.access(nearest, os.W_OK):
            raise PermissionError(f"{nearest} is read-only; choose another folder with --output")
        if (path := self.folder / MANIFEST).exists():
            try:
                saved = json.loads(path.read_bytes())
                known = saved["tts_jax_format"] == FORMAT_VERSION and "files" in saved
            except (ValueError, TypeError, KeyError):
                known = False
            if not known:
                raise self.refusal(f"has a {MANIFEST} that is damaged, or of a later release")
            self.manifest = saved
        files = self.manifest["files"]
        for name in {RESULT, SUMMARY, CURVES, *(files or [FIGURES])}:
            self._check_ours(name)
        if not self.started and any((self.folder / name).exists() for name in files):
            raise self.refusal(f"has results but no {CHECKPOINT}, which alone tells their study")
        if not (self.folder / RESULT).exists():
            return
        if study.seeds < self.manifest.get("seeds", 0):
            raise self.refusal(f"has a result with more seeds, {self.manifest['seeds']:,}")
        # The checkpoint would serve a study that differs only in its labels, or in what it keeps.
        name = self.manifest.get("study_name", study.name)
        if name != study.name and self.manifest["study"] != study.text:
            raise self.refusal(f"has the results of another study file, {name}")

    @contextlib.contextmanager
    def claimed(self, study: StudyFile) -> Iterator[None]:
        """Hold the folder against other jobs. The system frees the lock if this one is killed."""
        if not (self.folder / _LOCK).exists():
            self.check(study)  # so that a refusal leaves no lock file
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise BusyError(f"{self.folder} is in use by a job that is still running") from None
        with lock:
            self.check(study)
            try:
                yield
            finally:
                shutil.rmtree(self.folder / _DRAFTS, ignore_errors=True)

    def note(self, **entries: Any) -> None:
        """Add to the manifest."""
        self.manifest |= entries
        text = json.dumps(self.manifest, indent=1)
        self._draft(MANIFEST, lambda path: path.write_text(text)).replace(self.folder / MANIFEST)

    def write(self, name: str, writer: Callable[[Path], object]) -> None:
        """Replace a file in one step. Until then the manifest owns both the old and the new."""
        draft, target, files = self._draft(name, writer), self.folder / name, self.manifest["files"]
        files[name] = [*self._check_ours(name), file_digest(draft)]
        self.note()
        target.parent.mkdir(exist_ok=True)
        draft.replace(target)

    def refusal(self, reason: str) -> OccupiedError:
        return OccupiedError(f"{self.folder} {reason}")

    def _check_ours(self, name: str) -> list[str]:
        """Return the digest of a file, in a list that is empty if there is no such file."""
        if not (path := self.folder / name).exists():
            return []
        if not (path.is_file() and (written := self.manifest["files"].get(name))):
            raise self.refusal(f"already has {name}, which this study did not write")
        if (digest := file_digest(path)) not in written:
            raise self.refusal(f"has a {name} that was changed after it was written")
        return [digest]

    def _draft(self, name: str, writer: Callable[[Path], object]) -> Path:
        (self.folder / _DRAFTS).mkdir(exist_ok=True)
        writer(draft := self.folder / _DRAFTS / Path(name).name)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        return draft
