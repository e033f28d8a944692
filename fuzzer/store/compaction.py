"""Merges a campaign's small files of failures, and drops the rows that are no longer kept.

A merged file is on the disk before its sources are deleted. So a kill or a power cut loses no row,
and leaves at worst some twice, under one id, until the next compaction.
"""

from collections.abc import Collection, Iterator

import pyarrow as pa

from fuzzer.store.folder import Folder, new_name

_TABLE = "failures"
_FULL_BYTES = 4 * 2**20  # on disk: a file this large is rewritten only to drop rows
_MOST_HELD_BYTES = 64 * 2**20


def files_of(folder: Folder, campaign: str) -> dict[str, int]:
    sizes = folder.sizes(_TABLE)
    return {name: size for name, size in sizes.items() if name.startswith(f"{_TABLE}/{campaign}-")}


def compact(folder: Folder, campaign: str, files: dict[str, int], drop: Collection[str]) -> None:
    """One row stays for each id that is not in `drop`. A damaged file is left alone."""
    unwanted = set(drop)
    sources = []
    for file, size in sorted(files.items(), key=lambda item: -item[1]):
        # A row of a damaged file must not displace its sound copy.
        if folder.is_damaged(file) or (part := folder.read_file(file, ["id"])) is None:
            continue
        ids = part["id"].to_pylist()
        if unwanted.isdisjoint(ids) and (size >= _FULL_BYTES or len(files) == 1):
            unwanted.update(ids)
        else:
            sources.append(file)
    for merged, replaced in _merged(folder, sources, unwanted):
        if merged.num_rows:
            folder.write(_TABLE, merged, new_name(campaign))
        for file in replaced:
            folder.files.delete(file)


def _merged(
    folder: Folder, files: list[str], unwanted: set[str]
) -> Iterator[tuple[pa.Table, list[str]]]:
    parts: dict[str, pa.Table] = {}
    for file in files:
        if (part := folder.read_file(file)) is None:
            continue
        wanted = []
        for id_ in part["id"].to_pylist():
            wanted.append(id_ not in unwanted)
            unwanted.add(id_)
        parts[file] = part.filter(pa.array(wanted, pa.bool_()))
        if sum(part.nbytes for part in parts.values()) > _MOST_HELD_BYTES:
            yield pa.concat_tables(parts.values()), list(parts)
            parts = {}
    if parts:
        yield pa.concat_tables(parts.values()), list(parts)
