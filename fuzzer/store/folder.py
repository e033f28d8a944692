"""Reads and writes the tables of a campaign folder, also while a campaign changes them."""

import logging
import os
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fuzzer.refs.errors import InputError
from fuzzer.store import parquet
from fuzzer.store.files import Files, StorageError, reason_of, without_secrets
from fuzzer.store.rows import Row
from fuzzer.store.schema import SCHEMAS

log = logging.getLogger(__name__)

DAMAGE_ADVICE = (
    "restore what is damaged from a copy, or run the campaign again with another --out; "
    "to go on without the rows that it held, move it out of the folder"
)

_LISTINGS = 8  # at most, while files vanish under a reader
_FETCHES = 8  # at most, while a file changes under a reader

T = TypeVar("T")


def new_id() -> str:
    return secrets.token_hex(8)


def new_name(prefix: str = "") -> str:
    """For a file. Names sort by prefix, then by time."""
    return f"{prefix}{'-' * bool(prefix)}{datetime.now(UTC):%Y%m%dT%H%M%S}-{new_id()[:8]}"


class Folder:
    def __init__(self, location: str) -> None:
        self.location = without_secrets(location)
        self.uri, self.files = location, Files(location)
        self.damaged: dict[str, str] = {}  # by path, what is wrong with each file met so far
        self._foreign: set[str] = set()
        self._made: list[str] = []  # by `create`, each folder before what it holds

    @classmethod
    def create(cls, location: str) -> "Folder":
        """Proves that it can write now, not when there is a first failure to lose."""
        folder = cls(location)
        try:
            for table in SCHEMAS:
                folder._create_table(table)
        except OSError as error:
            folder.undo_create()
            raise folder.unwritable(error) from None
        return folder

    def unwritable(self, error: OSError) -> InputError:
        return InputError(
            f"cannot write to {self.location}: {reason_of(error)}; choose another --out"
        )

    def _create_table(self, table: str) -> None:
        if self.files.is_local:
            directory = PurePosixPath(self.files.path(table))
            above = (*directory.parents[::-1], directory)
            self._made += [str(path) for path in above if not os.path.lexists(path)]
            os.makedirs(directory, exist_ok=True)
        elif self.files.filesystem.type_name != "s3":  # there a marker would look like a file
            self.files.filesystem.create_dir(self.files.path(table))
        if self._sizes(table):
            self.files.put(probe := f"{table}/.{new_id()}", b"")
            self.files.delete(probe)
        else:  # an empty file, so that a glob over a clean campaign still reads as a table
            self._made.append(self.append(table, [], "empty-" + new_id()))

    def undo_create(self) -> None:
        """For a campaign that never began. What was there before, or has come since, stays."""
        while self._made:
            path = self._made.pop()
            with suppress(OSError):
                if self.files.is_local and os.path.isdir(path):
                    os.rmdir(path)
                else:
                    self.files.filesystem.delete_file(path)

    @classmethod
    def open(cls, location: str) -> "Folder":
        folder = cls(location)
        try:
            has_files = any(folder._sizes(table) for table in SCHEMAS)
        except OSError as error:
            raise InputError(
                f"cannot read {folder.location}: {reason_of(error)}; check the path"
            ) from None
        if not has_files:
            raise InputError(
                f"{folder.location} holds no campaign; give the folder that `run` wrote"
            )
        return folder

    def append(self, table: str, rows: Sequence[Row], name: str = "") -> str:
        """Writes one file, in place of any other of that name, and returns its path."""
        content = pa.Table.from_pylist([{"id": new_id(), **row} for row in rows], SCHEMAS[table])
        return self.write(table, content, name or new_name())

    def write(self, table: str, content: pa.Table, name: str) -> str:
        buffer = pa.BufferOutputStream()
        pq.write_table(content, buffer, compression="zstd", write_page_checksum=True)
        self.files.put(file := f"{table}/{name}.parquet", buffer.getvalue())
        return self.files.path(file)

    def read(
        self, table: str, columns: Sequence[str] | None = None, where: pc.Expression | None = None
    ) -> pa.Table:
        """`where` may name only columns that are asked for."""
        return joined(table, columns, self.scan(table, columns), where)

    def scan(
        self, table: str, columns: Sequence[str] | None = None, skip: Collection[str] = ()
    ) -> Iterator[pa.Table]:
        """File by file. While failures are being compacted, a row may come twice."""
        parts = self._each_file(
            table, lambda file: None if file in skip else self.read_file(file, columns)
        )
        return (part for part in parts if part is not None)

    def read_file(self, file: str, columns: Sequence[str] | None = None) -> pa.Table | None:
        """None if the file is foreign, or damaged where these columns are."""
        path, schema = self.files.path(file), _schema(file.partition("/")[0], columns)
        is_news = path not in self.damaged
        content = self._parsed(file, lambda source: parquet.parse(source, path, schema))
        if is_news and path in self.damaged:
            log.warning("%s is damaged: %s", path, self.damaged[path])
        return content

    def verify(self) -> None:
        """Completes `damaged`: a reader meets only the tables and columns that it asks for."""
        for table in SCHEMAS:
            list(self._each_file(table, self.is_damaged))

    def is_damaged(self, file: str) -> bool:
        path, schema = self.files.path(file), SCHEMAS[file.partition("/")[0]]
        self._parsed(file, lambda source: parquet.verify(source, path, schema))
        return path in self.damaged

    def sizes(self, table: str) -> dict[str, int]:
        try:
            return self._sizes(table)
        except OSError as error:
            raise self._unreadable(table, reason_of(error)) from None

    def _sizes(self, table: str) -> dict[str, int]:
        return {
            name: size
            for name, size in self.files.sizes(table).items()
            if name.endswith(".parquet") and not name.startswith(f"{table}/.")
        }

    def _each_file(self, table: str, read: Callable[[str], T]) -> Iterator[T]:
        done: set[str] = set()
        for listing in range(_LISTINGS):
            vanished = ""
            for file in self.sizes(table):
                if file not in done:
                    try:
                        yield read(file)
                        done.add(file)
                    except FileNotFoundError:
                        vanished = file
            # Compaction writes before it deletes, so the next listing has what this one lost.
            if listing and not vanished:
                return
        raise self._unreadable(vanished, "it is listed, and then not found")

    def _parsed(self, file: str, parse: Callable[[pa.NativeFile], T]) -> T | None:
        path = self.files.path(file)
        try:
            # This fetches only the columns that are asked for, and any failure is left to the rest.
            with suppress(OSError, parquet.Unparsed), self.files.open(file) as source:
                return parse(source)
            return self._parsed_from_memory(file, parse)
        except parquet.Unparsed as error:
            self.damaged.setdefault(path, str(error))
        except parquet.Foreign:
            if path not in self._foreign:
                log.warning("skipping %s: ulpfuzz did not write it", path)
            self._foreign.add(path)
        return None

    def _parsed_from_memory(self, file: str, parse: Callable[[pa.NativeFile], T]) -> T:
        """Bytes are to blame once they come twice: a store may replace a file in mid-request."""
        before = None
        for _ in range(_FETCHES):
            try:
                content = self.files.get(file)
            except FileNotFoundError:
                raise
            except OSError as error:
                raise self._unreadable(file, reason_of(error)) from None
            try:
                return parse(pa.BufferReader(content))
            except parquet.Unparsed:
                if content == before:
                    raise
            before = content
        raise self._unreadable(file, "it gives other bytes each time")

    def _unreadable(self, name: str, reason: str) -> StorageError:
        return StorageError(
            f"cannot read {self.files.path(name)}: {reason}; "
            "check the storage and your access to it, and try again"
        )


def joined(
    table: str,
    columns: Sequence[str] | None,
    parts: Iterable[pa.Table],
    where: pc.Expression | None,
) -> pa.Table:
    wanted = (part if where is None else part.filter(where) for part in parts)
    return pa.concat_tables([_schema(table, columns).empty_table(), *wanted])


def _schema(table: str, columns: Sequence[str] | None) -> pa.Schema:
    fields = [SCHEMAS[table].field(name) for name in columns or SCHEMAS[table].names]
    return pa.schema(fields, SCHEMAS[table].metadata)
