"""Reads and writes a campaign folder. A reader never sees half a file."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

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
        uri = location if "://" in location else Path(location).expanduser().absolute()
        try:
            self._fs, self._root = fs.FileSystem.from_uri(uri)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot open {location}: {error}; give a folder or a URI") from None
        self._skipped: set[str] = set()

    @classmethod
    def create(cls, location: str) -> "Folder":
        """Proves that it can write now, not when there is a first failure to lose."""
        folder = cls(location)
        try:
            for table in SCHEMAS:
                folder._fs.create_dir(f"{folder._root}/{table}")
                # An empty file, so that a glob over a clean campaign still reads as a table.
                if not folder._files(table):
                    folder.append(table, [])
            probe = f"{folder._root}/.{uuid.uuid4().hex}.tmp"
            folder._fs.open_output_stream(probe).close()
            folder._fs.delete_file(probe)
        except OSError as error:
            raise InputError(f"cannot write to {location}: {error}; choose another --out") from None
        return folder

    @classmethod
    def open(cls, location: str) -> "Folder":
        folder = cls(location)
        if not any(folder._files(table) for table in SCHEMAS):
            raise InputError(f"{location} holds no campaign; give the folder that `run` wrote")
        return folder

    def append(self, table: str, rows: Sequence[Row]) -> None:
        """Writes one new file, and gives each row an id."""
        identified = [{"id": uuid.uuid4().hex[:16], **row} for row in rows]
        # In memory first: an object store would publish whatever an error left of a stream.
        buffer = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(identified, SCHEMAS[table]), buffer, compression="zstd")
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}.parquet"
        final = f"{self._root}/{table}/{name}"
        local = isinstance(self._fs, fs.LocalFileSystem)
        first = f"{self._root}/{table}/.{name}.tmp" if local else final
        with self._fs.open_output_stream(first) as stream:
            stream.write(buffer.getvalue())
        if local:
            self._fs.move(first, final)

    def read(self, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        parts = list(self.scan(table, columns))
        return (
            pa.concat_tables(parts)
            if parts
            else SCHEMAS[table].empty_table().select(columns or SCHEMAS[table].names)
        )

    def scan(self, table: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """File by file. One that is damaged or foreign is named and skipped."""
        for path in self._files(table):
            try:
                with pq.ParquetFile(path, filesystem=self._fs) as file:
                    _check_version(path, file.schema_arrow)
                    part = file.read(columns)
            except (pa.ArrowException, OSError, ValueError) as error:
                if path not in self._skipped:
                    log.warning("skipping %s: %s", path, error)
                self._skipped.add(path)
            else:
                yield part

    def _files(self, table: str) -> list[str]:
        directory = f"{self._root}/{table}"
        if self._fs.get_file_info(directory).type != fs.FileType.Directory:
            return []
        found = self._fs.get_file_info(fs.FileSelector(directory))
        return sorted(f.path for f in found if f.extension == "parquet" and f.base_name[0] != ".")


def _check_version(path: str, schema: pa.Schema) -> None:
    version = (schema.metadata or {}).get(VERSION_KEY)
    if version is None:
        raise ValueError("ulpfuzz did not write it")
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {int(version)}, and this ulpfuzz reads up to "
            f"{FORMAT_VERSION}; upgrade ulpfuzz"
        )
