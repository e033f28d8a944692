"""Reads and writes the tables of a campaign folder, also while a campaign changes them."""

import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fuzzer.refs.errors import InputError
from fuzzer.store.files import Files, reason_of, without_secrets
from fuzzer.store.rows import Row
from fuzzer.store.schema import ADDED_IN, FORMAT_VERSION, SCHEMAS, VERSION_KEY

log = logging.getLogger(__name__)

_LISTINGS = 8  # at most, while files vanish under a reader


def new_id() -> str:
    return secrets.token_hex(8)


def new_name(prefix: str = "") -> str:
    """For a file. Names sort by prefix, then by time."""
    return f"{prefix}{'-' * bool(prefix)}{datetime.now(UTC):%Y%m%dT%H%M%S}-{new_id()[:8]}"


class Folder:
    def __init__(self, location: str) -> None:
        self.location = without_secrets(location)
        self.uri, self.files = location, Files(location)
        self._skipped: set[str] = set()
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
        if self.sizes(table):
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
            has_files = any(folder.sizes(table) for table in SCHEMAS)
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
        parts = (
            part if where is None else part.filter(where) for part in self.scan(table, columns)
        )
        return pa.concat_tables([_schema(table, columns).empty_table(), *parts])

    def scan(self, table: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """File by file. While failures are being compacted, a row may come twice."""
        tried: set[str] = set()
        for listing in range(_LISTINGS):
            vanished = False
            for file in self.sizes(table):
                if file not in tried:
                    tried.add(file)
                    try:
                        if (part := self.read_file(file, columns)) is not None:
                            yield part
                    except FileNotFoundError:
                        vanished = True
            # Compaction writes before it deletes, so the next listing has what this one lost.
            if listing and not vanished:
                return

    def read_file(self, file: str, columns: Sequence[str] | None = None) -> pa.Table | None:
        """One that is damaged or foreign is named, and gives None."""
        path, schema = self.files.path(file), _schema(file.partition("/")[0], columns)
        for _ in range(2):  # an object store may have replaced it between two requests
            try:
                with pq.ParquetFile(
                    path, filesystem=self.files.filesystem, page_checksum_verification=True
                ) as opened:
                    version = _version(path, opened.schema_arrow)
                    later = [field for field in schema if ADDED_IN.get(field.name, 1) > version]
                    names = [field.name for field in schema if field not in later]
                    # Each of Arrow's threads would keep memory of its own.
                    content = opened.read(names, use_threads=False)
                    for field in later:
                        content = content.append_column(field, pa.nulls(len(content), field.type))
                    return content.select(schema.names).cast(schema)
            except (InputError, FileNotFoundError):
                raise
            except (pa.ArrowException, OSError, KeyError, ValueError) as error:
                reason = " ".join(str(error).split())
        if path not in self._skipped:
            log.warning("skipping %s: %s", path, reason)
        self._skipped.add(path)
        return None

    def sizes(self, table: str) -> dict[str, int]:
        return {
            name: size
            for name, size in self.files.sizes(table).items()
            if name.endswith(".parquet") and not name.startswith(f"{table}/.")
        }


def _schema(table: str, columns: Sequence[str] | None) -> pa.Schema:
    fields = [SCHEMAS[table].field(name) for name in columns or SCHEMAS[table].names]
    return pa.schema(fields, SCHEMAS[table].metadata)


def _version(path: str, schema: pa.Schema) -> int:
    version = (schema.metadata or {}).get(VERSION_KEY)
    if version is None:
        raise ValueError("ulpfuzz did not write it")
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {int(version)}, and this ulpfuzz reads up to "
            f"{FORMAT_VERSION}; upgrade ulpfuzz"
        )
    return int(version)
