"""A run on disk, from its first shard to its manifest."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bitflip.errors import BitflipError
from bitflip.files import PARTIAL_SUFFIX, read_bytes, replacing, write_text
from bitflip.outputs import check_folder, explaining_failure, make_folder
from bitflip.runs.manifest import MANIFEST, read_manifest, write_manifest
from bitflip.runs.record import RECORD, REPORT, TABLE, Record, Request, read_record
from bitflip.runs.shards import Result, Store

PENDING = "unfinished.json"
SHARDS = "shards"
LOCK = ".lock"
DIGEST_BYTES = 32
ROWS_PER_GROUP = 500_000


class Pending(BaseModel):
    """An unfinished run. It keeps its first timing and edition, to resume with the same shards."""

    model_config = ConfigDict(populate_by_name=True)

    request: Request
    seconds_per_pass: float = Field(
        validation_alias="seconds_a_pass", serialization_alias="seconds_a_pass"
    )
    edition: int = 1


class RunFolder(Store):
    path: Path

    def __init__(self, path: Path) -> None:
        """Refuses a path that holds something else, and writes nothing yet."""
        self.path = path
        earlier = cache(self._earlier_request)
        check_folder(path, "a bitflip run", lambda entry: _is_debris(entry) or bool(earlier()))

    @property
    def is_finished(self) -> bool:
        return (self.path / MANIFEST).exists()

    def has_finished(self, request: Request) -> bool:
        """Refuses another request. It takes no lock, so a finished folder may be read-only."""
        if not self.is_finished:
            return False
        self._refuse_another(request)
        if (self.path / PENDING).exists():  # Its process was killed just before it tidied up.
            self._tidy()
        return True

    @contextmanager
    def claimed(self, pending: Pending) -> Iterator[Pending]:
        """Hold the folder against other processes. Yields what it was first claimed with."""
        lock = filelock.FileLock(self.path / LOCK)
        make_folder(self.path)
        with explaining_failure(self.path):
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                raise BitflipError(
                    f"Another process is writing to {self.path}. "
                    "Wait for it, or name another folder."
                ) from None
        try:
            yield self._begin(pending)
        finally:
            lock.release()
            if self.is_finished:
                self._tidy()

    def __contains__(self, name: str) -> bool:
        try:
            self._open(name)
        except BitflipError:  # A damaged shard is simply run again.
            return False
        return True

    def put(self, name: str, result: Result) -> None:
        table = result.table.replace_schema_metadata({"notes": json.dumps(result.notes)})
        content = pa.BufferOutputStream()
        pq.write_table(table, content, write_statistics=False)
        parquet = content.getvalue().to_pybytes()
        with replacing(self._shard(name)) as partial:
            partial.parent.mkdir(exist_ok=True)
            partial.write_bytes(hashlib.sha256(parquet).digest() + parquet)

    def get(self, name: str) -> Result:
        table = self._open(name).read()
        return Result(table.replace_schema_metadata(), json.loads(table.schema.metadata[b"notes"]))

    def notes(self, name: str) -> dict[str, Any]:
        notes: dict[str, Any] = json.loads(self._open(name).schema_arrow.metadata[b"notes"])
        return notes

    def write_table(self, schema: pa.Schema, pieces: Iterable[pa.Table]) -> int:
        """Returns the number of rows."""
        rows = 0
        # Without the stored Arrow schema, dictionary columns read back as plain strings.
        with (
            replacing(self.path / TABLE) as partial,
            pq.ParquetWriter(partial, schema, compression="zstd", store_schema=False) as writer,
        ):
            for group in _regrouped(pieces):
                writer.write_table(group)
                rows += len(group)
        return rows

    def finish(self, record: Record, report: str, more: Mapping[str, bytes]) -> None:
        for name, content in more.items():
            with replacing(self.path / name) as partial:
                partial.write_bytes(content)
        write_text(self.path / RECORD, record.model_dump_json(indent=2) + "\n")
        write_text(self.path / REPORT, report)
        write_manifest(self.path, record.study, only=(RECORD, TABLE, REPORT, *more))

    def _refuse_another(self, request: Request) -> None:
        earlier = self._earlier_request()
        if earlier and (differences := earlier.differences(request)):
            raise BitflipError(
                f"{self.path} holds another run, and is left as it is. What differs: "
                f"{'; '.join(differences)}. Repeat the first request, or name a new folder."
            )

    def _begin(self, pending: Pending) -> Pending:
        self._refuse_another(pending.request)
        if (shards := self.path / SHARDS).exists() and not shards.is_dir():
            raise BitflipError(
                f"{shards} is a file, where the run keeps a folder. Move it away, and run the same "
                "command again."
            )
        for partial in self.path.rglob(f".*{PARTIAL_SUFFIX}"):
            partial.unlink()
        if first := self._pending():
            return first
        if not self.is_finished:
            write_text(self.path / PENDING, pending.model_dump_json(indent=2, by_alias=True) + "\n")
        return pending

    def _tidy(self) -> None:
        shutil.rmtree(self.path / SHARDS, ignore_errors=True)
        for name in (PENDING, LOCK):
            with suppress(OSError):
                (self.path / name).unlink()

    def _pending(self) -> Pending | None:
        try:
            return Pending.model_validate_json((self.path / PENDING).read_bytes())
        except (OSError, ValidationError):
            return None

    def _earlier_request(self) -> Request | None:
        if pending := self._pending():
            return pending.request
        if self.is_finished and (self.path / RECORD).exists():
            return read_record(self.path)
        names = {entry.name for entry in self.path.iterdir() if not _is_debris(entry)}
        if names == {PENDING} or any((self.path / SHARDS).glob("*.shard")):
            raise BitflipError(
                f"{self.path / PENDING} is missing or damaged, so nothing says which run the "
                "folder holds. Restore that file, or name a new folder."
            )
        return None

    def _open(self, name: str) -> pq.ParquetFile:
        content = memoryview(read_bytes(self._shard(name)))
        digest, parquet = content[:DIGEST_BYTES], content[DIGEST_BYTES:]
        if hashlib.sha256(parquet).digest() != digest:
            raise BitflipError(f"{self._shard(name)} is damaged. Run the same command again.")
        return pq.ParquetFile(pa.BufferReader(pa.py_buffer(parquet)))

    def _shard(self, name: str) -> Path:
        """Its SHA-256 and then Parquet, whose own checksums would leave out the notes."""
        return self.path / SHARDS / f"{name}.shard"


def run_files_in(folder: Path) -> set[str]:
    """The names that a run or an experiment in the folder has taken, or will take."""
    if manifest := read_manifest(folder):
        return {MANIFEST, PENDING, *manifest.files}
    with explaining_failure(folder):
        is_unfinished = (folder / PENDING).exists()
    return {MANIFEST, PENDING, RECORD, REPORT, TABLE} if is_unfinished else set()


def _is_debris(entry: Path) -> bool:
    is_partial = entry.name.startswith(".") and entry.name.endswith(PARTIAL_SUFFIX)
    return is_partial or entry.name in (LOCK, ".DS_Store", "Thumbs.db")


def _regrouped(pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    waiting, rows = [], 0
    for piece in pieces:
        waiting.append(piece)
        rows += len(piece)
        if rows >= ROWS_PER_GROUP:
            yield pa.concat_tables(waiting).unify_dictionaries()
            waiting, rows = [], 0
    if rows:
        yield pa.concat_tables(waiting).unify_dictionaries()
