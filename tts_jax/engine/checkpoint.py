"""A study's progress, in one SQLite file. `docs/scaling.md` gives the layout.

Each leg is one transaction, so whatever stops a study leaves the file as some leg left it. Rows
hold rectangles of runs, which need not be the blocks of the process that reads them.
"""

import contextlib
import errno
import io
import itertools
import json
import os
import sqlite3
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from tts_jax.engine.blocks import Block, Job
from tts_jax.engine.legs import Position

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"ttsj")
MAX_STATE_BYTES = 9 * 10**8  # SQLite holds 1e9 bytes in a row

_SCHEMA = [
    "CREATE TABLE IF NOT EXISTS study (description TEXT, arrays BLOB)",
    """CREATE TABLE IF NOT EXISTS pieces (
        id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT, job INT, step INT,
        first_setting INT, end_setting INT, first_seed INT, end_seed INT, arrays BLOB)""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
]


class CheckpointError(ValueError):
    """A checkpoint cannot serve this study. The file is as it was."""


class Identity(Protocol):
    def as_data(self) -> dict[str, Any]: ...

    def difference(self, saved: dict[str, Any]) -> str | None: ...


class _Piece(NamedTuple):
    id: int
    step: int
    here: tuple[slice, ...]  # its overlap with a block, within the block
    there: tuple[slice, ...]  # and within itself


def as_path(checkpoint: Any) -> Path:
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(
            f'checkpoint is {checkpoint!r:.60}; it must be a path, such as "study.ckpt"'
        )
    path = Path(checkpoint).expanduser().resolve()
    if path.is_dir():
        raise IsADirectoryError(f"checkpoint is the folder {path}; add a file name")
    return path


class Checkpoint:
    """An open file, locked against other processes. Nothing is written before the first leg."""

    def __init__(self, path: Path, jobs: list[Job], identity: Identity):
        self._path, self._study, self._identity = path, jobs[0].study, identity
        self._jobs = {id(job): i for i, job in enumerate(jobs)}
        self._lock, self._recent = threading.Lock(), dict[int, list[np.ndarray]]()
        self._recorded = np.empty(0, int)
        self._heading: tuple[str, bytes] | None = None
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._explained():
            self._file = sqlite3.connect(path, 1, isolation_level=None, check_same_thread=False)

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def plan(self, blocks: list[Block]) -> list[Block]:
        """Check the file against the study, and split blocks whose runs are at different steps."""
        for block in blocks:
            if (size := 8 * block.size * block.job.programs.state_size) > MAX_STATE_BYTES:
                raise CheckpointError(
                    f"checkpoint would hold {size / 1e9:.1f} GB for a block of {block.size} runs, "
                    f"and the limit is {MAX_STATE_BYTES / 1e9} GB; run fewer seeds in each study"
                )
        with self._explained():
            self._file.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._pages = self._ask("PRAGMA page_count")
            if self._path.stat().st_size != self._pages * self._ask("PRAGMA page_size"):
                raise self._refusal("is truncated, damaged or not a checkpoint")
            self._file.execute("BEGIN EXCLUSIVE")
            self._file.execute("ROLLBACK")  # the lock stays
            if self._pages:
                self._check_file()
                self._check_study()
            blocks = [part for block in blocks for part in self._split(block)]
        # A step that this study does not record stays on offer if every run is past it.
        complete = self._recorded[self._recorded < min(map(self.reached, blocks))]
        arrays = _pack([self._study.seeds, np.union1d(complete, self._study.record)])
        self._heading = json.dumps(self._identity.as_data()), arrays
        return blocks

    def reached(self, block: Block) -> int:
        with self._lock, self._explained():
            return max((piece.step for piece in self._pieces("state", block)), default=0)

    def read(self, block: Block) -> tuple[Position | None, dict[int, np.ndarray]]:
        """Return where a block stands, and its metrics at the steps before that."""
        if not (step := self.reached(block)):
            return None, {}
        size, programs = (len(block.settings), len(block.seeds)), block.job.programs
        carry = [np.empty((*size, *x.shape), x.dtype) for x in programs.start.jaxpr.out_avals]
        earlier = [k for k in self._study.record.tolist() if k < step]
        metrics = {k: np.full((*size, len(programs.metrics)), np.nan) for k in earlier}
        with self._lock, self._explained():
            states = [piece for piece in self._pieces("state", block) if piece.step == step]
            tables = self._pieces("metrics", block)
            # Neighbouring blocks may be parts of one piece.
            self._recent = {
                x.id: self._recent.get(x.id) or self._load(x.id) for x in states + tables
            }
            for piece in states:
                for whole, saved in zip(carry, self._recent[piece.id], strict=True):
                    whole[piece.here] = saved[piece.there]
            for piece in tables:
                for k, saved in zip(*self._recent[piece.id], strict=True):
                    if k in metrics:
                        metrics[k][piece.here] = saved[piece.there]
        return Position(step, carry), metrics

    def write(self, block: Block, position: Position, metrics: dict[int, np.ndarray]) -> None:
        if position.step == self.reached(block):
            return
        pieces = {"state": _pack(position.carry)}
        if earlier := [k for k in metrics if k < position.step]:
            pieces["metrics"] = _pack([np.array(earlier), np.array([metrics[k] for k in earlier])])
        job, bounds = self._jobs[id(block.job)], _bounds(block)
        with self._lock, self._explained(), self._file:
            self._file.execute("BEGIN")
            if self._heading:
                for statement in [*_SCHEMA, "DELETE FROM study"]:
                    self._file.execute(statement)
                self._file.execute("INSERT INTO study VALUES (?, ?)", self._heading)
            self._file.execute(
                "DELETE FROM pieces WHERE kind = 'state' AND job = ? AND first_setting >= ? "
                "AND end_setting <= ? AND first_seed >= ? AND end_seed <= ?",
                (job, *bounds),
            )
            for kind, arrays in pieces.items():
                row = kind, job, position.step, *bounds, arrays
                self._file.execute("INSERT INTO pieces VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row)
            self._file.commit()
            self._heading, self._pages = None, 1

    def _check_file(self) -> None:
        if self._ask("PRAGMA application_id") != APPLICATION_ID:
            raise self._refusal("is not a checkpoint of tts_jax")
        if (version := self._ask("PRAGMA user_version")) != FORMAT_VERSION:
            raise self._refusal(f"has format version {version}, which needs a later tts_jax")
        # Runs may be due in days, and damage should show before the first of them.
        for (arrays,) in self._file.execute("SELECT arrays FROM pieces"):
            _unpack(arrays)

    def _check_study(self) -> None:
        seeds, self._recorded = _unpack(self._ask("SELECT arrays FROM study"))
        saved, study = json.loads(self._ask("SELECT description FROM study")), self._study
        if what := self._identity.difference(saved):
            raise self._refusal(f"is of a different study, which differs in {what}")
        if not np.array_equal(seeds, study.seeds[: len(seeds)]):
            raise self._refusal(f"has {len(seeds):,} seeds, and seeds must begin with all of them")
        if (furthest := self._ask("SELECT max(step) FROM pieces")) > study.steps:
            raise self._refusal(f"has reached step {furthest:,}, and steps must be no less")
        for step in np.setdiff1d(study.record[study.record < furthest], self._recorded):
            raise self._refusal(f"passed step {step:,} without recording it, and record needs it")

    def _split(self, block: Block) -> Iterator[Block]:
        steps = np.zeros((len(block.settings), len(block.seeds)), np.int64)
        for piece in self._pieces("state", block):
            steps[piece.here] = np.maximum(steps[piece.here], piece.step)

        def stretches(numbers: range, axis: int) -> list[range]:
            cuts = 1 + np.flatnonzero(np.diff(steps, axis=axis).any(axis=1 - axis))
            return [numbers[i:j] for i, j in itertools.pairwise([0, *cuts, None])]

        for parts in itertools.product(stretches(block.settings, 0), stretches(block.seeds, 1)):
            whole = parts == (block.settings, block.seeds)
            yield block if whole else Block(block.job, *parts, (len(parts[0]), len(parts[1])))

    def _pieces(self, kind: str, block: Block) -> list[_Piece]:
        def within(ends: Any, other: Any) -> tuple[slice, ...]:
            low, high = np.maximum(ends, other)[::2], np.minimum(ends, other)[1::2]
            return tuple(map(slice, low - ends[::2], high - ends[::2]))

        query = (
            "SELECT id, step, first_setting, end_setting, first_seed, end_seed FROM pieces "
            "WHERE kind = ? AND job = ? AND end_setting > ? AND first_setting < ? "
            "AND end_seed > ? AND first_seed < ?"
        )
        own, job = _bounds(block), self._jobs[id(block.job)]
        rows = self._file.execute(query, (kind, job, *own)) if self._pages else []
        return [_Piece(i, step, within(own, ends), within(ends, own)) for i, step, *ends in rows]

    def _load(self, piece: int) -> list[np.ndarray]:
        return _unpack(self._ask("SELECT arrays FROM pieces WHERE id = ?", piece))

    def _ask(self, query: str, *values: Any) -> Any:
        return self._file.execute(query, values).fetchone()[0]

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"checkpoint {self._path} {reason}. It is untouched; to start afresh, pass another path"
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise self._refusal("is in use by a study that is still running") from error
            raise OSError(
                errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO,
                f"checkpoint {self._path} cannot be written: {error}. What it held is kept; check "
                "the free space and the permissions, and call again to carry on",
            ) from error
        except (sqlite3.DatabaseError, zipfile.BadZipFile, json.JSONDecodeError) as error:
            raise self._refusal(f"is truncated, damaged or not a checkpoint ({error})") from error


def _bounds(block: Block) -> tuple[int, ...]:
    return block.settings.start, block.settings.stop, block.seeds.start, block.seeds.stop


def _pack(arrays: list[np.ndarray]) -> bytes:
    np.savez(file := io.BytesIO(), *arrays)
    return file.getvalue()


def _unpack(packed: bytes) -> list[np.ndarray]:
    """Read arrays, after a look at their checksums."""
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        members = [archive.read(name) for name in archive.namelist()]
    return [np.load(io.BytesIO(member), allow_pickle=False) for member in members]
