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
        id INTEGER PRIMARY KEY AUTOINCREMENT, kind INT, job INT, step INT,
        first_setting INT, end_setting INT, first_seed INT, end_seed INT, arrays BLOB)""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
]


class CheckpointError(ValueError):
    """A checkpoint cannot serve this study. The file is as it was."""


class Identity(Protocol):
    def as_data(self, saved: dict[str, Any] | None) -> dict[str, Any]: ...

    def difference(self, saved: dict[str, Any]) -> str | None: ...


_STATE, _METRICS = 0, 1


class _Piece(NamedTuple):
    """The head of a row, which its arrays repeat under their checksum."""

    kind: int
    job: int
    step: int
    first_setting: int
    end_setting: int
    first_seed: int
    end_seed: int

    def overlap(self, block: Block) -> list[tuple[slice, ...]]:
        """Return where its runs and a block's meet: within the block, and within itself."""
        ends = np.array([_bounds(block), self[3:]])
        low, high = ends[:, ::2].max(axis=0), ends[:, 1::2].min(axis=0)
        return [tuple(map(slice, low - corner, high - corner)) for corner in ends[:, ::2]]

    def is_within(self, block: Block) -> bool:
        return bool((np.subtract(self[3:], _bounds(block)) * [1, -1, 1, -1] >= 0).all())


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
        self._seeds, self._recorded = self._study.seeds, np.empty(0, int)
        self._pieces: dict[Block, dict[int, _Piece]] = {}  # those that overlap it, by id
        self._heading: tuple[str, bytes] | None = None
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._explained():
            self._file = sqlite3.connect(
                path, timeout=1, isolation_level=None, check_same_thread=False
            )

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
            size = self._ask("PRAGMA page_count") * self._ask("PRAGMA page_size")
            if self._path.stat().st_size != size:
                raise self._refusal("is truncated, damaged or not a checkpoint")
            self._file.execute("BEGIN EXCLUSIVE")
            self._file.execute("ROLLBACK")  # the lock stays
            pieces = self._read_heads() if size else {}
            ids, heads = np.array([*pieces], int), np.array([*pieces.values()], int).reshape(-1, 7)
            for block in blocks:
                near = ids[self._overlapping(heads, block)].tolist()
                for part in _split(block, [pieces[i] for i in near]):
                    inside = self._overlapping(np.reshape([pieces[i] for i in near], (-1, 7)), part)
                    self._pieces[part] = {i: pieces[i] for i in itertools.compress(near, inside)}
            saved = self._checked_study(max(x.step for x in pieces.values())) if size else None
        # A step that this study does not record stays on offer if every run is past it.
        complete = self._recorded[self._recorded < min(map(self.reached, self._pieces))]
        arrays = _pack([self._seeds, np.union1d(complete, self._study.record)])
        self._heading = json.dumps(self._identity.as_data(saved)), arrays
        return list(self._pieces)

    def reached(self, block: Block) -> int:
        return max((piece.step for piece in self._pieces[block].values()), default=0)

    def read(self, block: Block) -> tuple[Position | None, dict[int, np.ndarray]]:
        """Return where a block stands, and its metrics at the steps before that."""
        if not (step := self.reached(block)):
            return None, {}
        size, programs = (len(block.settings), len(block.seeds)), block.job.programs
        carry = [np.empty((*size, *x.shape), x.dtype) for x in programs.start.jaxpr.out_avals]
        earlier = [k for k in self._study.record.tolist() if k < step]
        metrics = {k: np.full((*size, len(programs.metrics)), np.nan) for k in earlier}
        pieces = {
            i: x for i, x in self._pieces[block].items() if x.kind == _METRICS or x.step == step
        }
        with self._lock, self._explained():
            # Neighbouring blocks may be parts of one piece.
            self._recent = loaded = {i: self._recent.get(i) or self._load(i)[1:] for i in pieces}
        for i, piece in pieces.items():
            here, there = piece.overlap(block)
            if piece.kind == _STATE:
                pairs = list(zip(carry, loaded[i], strict=True))
            else:
                pairs = [(metrics[k], x) for k, x in zip(*loaded[i], strict=True) if k in metrics]
            for whole, saved in pairs:
                whole[here] = saved[there]
        return Position(step, carry), metrics

    def write(self, block: Block, position: Position, metrics: dict[int, np.ndarray]) -> None:
        if position.step == self.reached(block):
            return
        contents = {_STATE: position.carry}
        if earlier := [k for k in metrics if k < position.step]:
            contents[_METRICS] = [np.array(earlier), np.array([metrics[k] for k in earlier])]
        place = self._jobs[id(block.job)], position.step, *_bounds(block)
        rows = {_Piece(k, *place): _pack([np.array([k, *place]), *x]) for k, x in contents.items()}
        states = {i: piece for i, piece in self._pieces[block].items() if piece.kind == _STATE}
        stale = [(i,) for i, piece in states.items() if piece.is_within(block)]
        with self._lock, self._explained(), self._file:
            self._file.execute("BEGIN")
            if self._heading:
                for statement in [*_SCHEMA, "DELETE FROM study"]:
                    self._file.execute(statement)
                self._file.execute("INSERT INTO study VALUES (?, ?)", self._heading)
            self._file.executemany("DELETE FROM pieces WHERE id = ?", stale)
            insert = "INSERT INTO pieces VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)"
            written = {self._file.execute(insert, (*x, rows[x])).lastrowid or 0: x for x in rows}
            self._file.commit()
            self._heading, self._pieces[block] = None, written  # it will not be read again

    def _read_heads(self) -> dict[int, _Piece]:
        if self._ask("PRAGMA application_id") != APPLICATION_ID:
            raise self._refusal("is not a checkpoint of tts_jax")
        if (version := self._ask("PRAGMA user_version")) != FORMAT_VERSION:
            raise self._refusal(f"has format version {version}, which needs a later tts_jax")
        rows = self._file.execute(f"SELECT id, {', '.join(_Piece._fields)} FROM pieces").fetchall()
        # A block may not be due for days, and damage should show before any work.
        if not rows or any(self._load(i)[0].tolist() != head for i, *head in rows):
            raise self._refusal("is damaged")
        return {i: _Piece(*head) for i, *head in rows}

    def _checked_study(self, furthest: int) -> dict[str, Any]:
        """Return the description in the file, unless this study cannot carry on from it."""
        seeds, self._recorded = _unpack(self._ask("SELECT arrays FROM study"))
        saved, study = json.loads(self._ask("SELECT description FROM study")), self._study
        if what := self._identity.difference(saved):
            raise self._refusal(f"is of a different study, which differs in {what}")
        shorter, self._seeds = sorted([seeds, study.seeds], key=len)
        if not np.array_equal(shorter, self._seeds[: len(shorter)]):
            raise self._refusal("has other seeds, and one list must begin with the other")
        if (reached := max(map(self.reached, self._pieces))) > study.steps:
            raise self._refusal(f"has reached step {reached:,}, and steps must be no less")
        for step in np.setdiff1d(study.record[study.record < furthest], self._recorded):
            raise self._refusal(f"passed step {step:,} without recording it, and record needs it")
        return saved

    def _overlapping(self, heads: np.ndarray, block: Block) -> np.ndarray:
        ends = np.array(_bounds(block))
        meet = (heads[:, 3::2] < ends[1::2]) & (heads[:, 4::2] > ends[::2])
        return (heads[:, 1] == self._jobs[id(block.job)]) & meet.all(axis=1)

    def _load(self, piece: int) -> list[np.ndarray]:
        return _unpack(self._ask("SELECT arrays FROM pieces WHERE id = ?", piece))

    def _ask(self, query: str, *values: Any) -> Any:
        return self._file.execute(query, values).fetchall()[0][0]  # an open cursor keeps the lock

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


def _split(block: Block, pieces: list[_Piece]) -> Iterator[Block]:
    """Cut a block into parts whose runs are all at one step."""
    steps = np.zeros((len(block.settings), len(block.seeds)), np.int64)
    for piece in sorted(pieces, key=lambda piece: piece.step):
        steps[piece.overlap(block)[0]] = piece.step

    def stretches(numbers: range, axis: int) -> list[range]:
        cuts = 1 + np.flatnonzero(np.diff(steps, axis=axis).any(axis=1 - axis))
        return [numbers[i:j] for i, j in itertools.pairwise([0, *cuts, None])]

    for parts in itertools.product(stretches(block.settings, 0), stretches(block.seeds, 1)):
        whole = parts == (block.settings, block.seeds)
        yield block if whole else Block(block.job, *parts, (len(parts[0]), len(parts[1])))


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
