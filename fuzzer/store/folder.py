"""Reads and writes a campaign folder. A reader never sees half a file."""

import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from fuzzer.refs.errors import InputError
from fuzzer.store.rows import Row
from fuzzer.store.schema import FORMAT_VERSION, SCHEMAS, VERSION_KEY

log = logging.getLogger(__name__)


class Folder:
    def __init__(self, location: str) -> None:
        self.location = location
        uri = location if "://" in location else Path(os.path.expanduser(location)).absolute()
        try:
            self._fs, self._root = fs.FileSystem.from_uri(uri)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"cannot open {location}: {error}; give a folder or a URI") from None
        self._local = isinstance(self._fs, fs.LocalFileSystem)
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
            reason = os.strerror(error.errno) if error.errno else error
            raise InputError(
                f"cannot write to {location}: {reason}; choose another --out"
            ) from None
        return folder

    def _create_table(self, table: str) -> None:
        directory = PurePosixPath(self._root, table)
        if self._local:
            self._made += [
                str(p) for p in (*directory.parents[::-1], directory) if not os.path.lexists(p)
            ]
        self._fs.create_dir(str(directory))
        had_files = bool(self._files(table))
        # An empty file, so that a glob over a clean campaign still reads as a table.
        empty = self.append(table, [])
        if had_files:
            self._fs.delete_file(empty)
        else:
            self._made.append(empty)

    def undo_create(self) -> None:
        """For a campaign that never began. What was there before, or has come since, stays."""
        while self._made:
            path = self._made.pop()
            with suppress(OSError):
                if self._local and os.path.isdir(path):
                    os.rmdir(path)
                else:
                    self._fs.delete_file(path)

    @classmethod
    def open(cls, location: str) -> "Folder":
        folder = cls(location)
        try:
            has_files = any(folder._files(table) for table in SCHEMAS)
        except OSError as error:
            raise InputError(f"cannot read {location}: {error}; check the path") from None
        if not has_files:
            raise InputError(f"{location} holds no campaign; give the folder that `run` wrote")
        return folder

    def append(self, table: str, rows: Sequence[Row]) -> str:
        """Writes one new file, and gives each row an id. Returns the file's path."""
        identified = [{"id": uuid.uuid4().hex[:16], **row} for row in rows]
        # In memory first: an object store would publish whatever an error left of a stream.
        buffer = pa.BufferOutputStream()
        content = pa.Table.from_pylist(identified, SCHEMAS[table])
        pq.write_table(content, buffer, compression="zstd", write_page_checksum=True)
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}.parquet"
        final = f"{self._root}/{table}/{name}"
        first = f"{self._root}/{table}/.{name}.tmp" if self._local else final
        with self._fs.open_output_stream(first) as stream:
            stream.write(buffer.getvalue())
        if self._local:
            self._fs.move(first, final)
        return final

    def read(self, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        return pa.concat_tables([_schema(table, columns).empty_table(), *self.scan(table, columns)])

    def scan(self, table: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """File by file. One that is damaged or foreign is named and skipped."""
        schema = _schema(table, columns)
        for path in self._files(table):
            try:
                with pq.ParquetFile(
                    path, filesystem=self._fs, page_checksum_verification=True
                ) as file:
                    _check_version(path, file.schema_arrow)
                    part = file.read(schema.names).select(schema.names).cast(schema)
            except InputError:
                raise
            except (pa.ArrowException, OSError, KeyError, ValueError) as error:
                if path not in self._skipped:
                    log.warning("skipping %s: %s", path, " ".join(str(error).split()))
                self._skipped.add(path)
            else:
                yield part

    def _files(self, table: str) -> list[str]:
        directory = f"{self._root}/{table}"
        if self._fs.get_file_info(directory).type != fs.FileType.Directory:
            return []
        found = self._fs.get_file_info(fs.FileSelector(directory))
        return sorted(f.path for f in found if f.extension == "parquet" and f.base_name[0] != ".")


def _schema(table: str, columns: Sequence[str] | None) -> pa.Schema:
    return pa.schema([SCHEMAS[table].field(name) for name in columns or SCHEMAS[table].names])


def _check_version(path: str, schema: pa.Schema) -> None:
    version = (schema.metadata or {}).get(VERSION_KEY)
    if version is None:
        raise ValueError("ulpfuzz did not write it")
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {int(version)}, and this ulpfuzz reads up to "
            f"{FORMAT_VERSION}; upgrade ulpfuzz"
        )
