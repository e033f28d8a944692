"""Parses one Parquet file of a campaign."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from fuzzer.refs.errors import InputError
from fuzzer.store.schema import ADDED_IN, FORMAT_VERSION, VERSION_KEY


class Foreign(Exception):
    """A valid Parquet file that ulpfuzz did not write."""


class Unparsed(Exception):
    """Arrow raises OSError for bad bytes as for a bad disk, so this may mean either."""


def parse(source: pa.NativeFile, path: str, schema: pa.Schema) -> pa.Table:
    """The columns of `schema`. Those that are newer than the file are null."""
    with _opened(source) as file:
        version = _version(file, source, path)
        later = [field for field in schema if ADDED_IN.get(field.name, 1) > version]
        names = [field.name for field in schema if field not in later]
        # Each of Arrow's threads would keep memory of its own.
        content = file.read(names, use_threads=False)
        _check_length(file, len(content))
        for field in later:
            content = content.append_column(field, pa.nulls(len(content), field.type))
        return content.select(schema.names).cast(schema)


def verify(source: pa.NativeFile, path: str, schema: pa.Schema) -> None:
    """Checks every page. It holds one column at a time, since all of them may be large."""
    with _opened(source) as file:
        version = _version(file, source, path)
        for field in schema:
            if ADDED_IN.get(field.name, 1) <= version:
                column = file.read([field.name], use_threads=False)[field.name]
                _check_length(file, len(column.cast(field.type)))


@contextmanager
def _opened(source: pa.NativeFile) -> Iterator[pq.ParquetFile]:
    try:
        yield pq.ParquetFile(source, page_checksum_verification=True)
    except (InputError, MemoryError):
        raise
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise Unparsed(" ".join(str(error).split())) from None


def _check_length(file: pq.ParquetFile, rows: int) -> None:
    """No checksum covers the footer or a page's header, and a fault there can hide rows."""
    if rows != file.metadata.num_rows:
        raise ValueError(f"it yields {rows} of its {file.metadata.num_rows} rows")


def _version(file: pq.ParquetFile, source: pa.NativeFile, path: str) -> int:
    # The footer has it twice, so one flipped bit cannot make a file look foreign or newer.
    plain, in_schema = (
        (metadata or {}).get(VERSION_KEY)
        for metadata in (file.metadata.metadata, file.schema_arrow.metadata)
    )
    if plain is None and in_schema is None:
        if VERSION_KEY in _footer(source):
            raise ValueError("its metadata does not parse")
        raise Foreign
    if plain and in_schema and plain != in_schema:
        raise ValueError("it states two format versions")
    if (version := int(plain or in_schema or b"")) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this ulpfuzz reads up to "
            f"{FORMAT_VERSION}; upgrade ulpfuzz"
        )
    return version


def _footer(source: pa.NativeFile) -> bytes:
    """A file ends with its footer, four bytes that give the footer's length, and "PAR1"."""
    end = source.size() - 8
    length = int.from_bytes(source.read_at(4, end), "little")
    return bytes(source.read_at(length, end - length))
