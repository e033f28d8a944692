"""Several campaign folders, read as one. What one holds as a copy of another counts once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from fuzzer.store.folder import Folder, joined
from fuzzer.store.schema import SCHEMAS


class Campaigns:
    def __init__(self, folders: Sequence[Folder]) -> None:
        self.folders = list({folder.files.path(): folder for folder in folders}.values())
        self.locations = [folder.location for folder in self.folders]
        self.location = ", ".join(self.locations)

    @classmethod
    def open(cls, *locations: str) -> "Campaigns":
        return cls([Folder.open(location) for location in locations])

    @property
    def damaged(self) -> dict[str, str]:
        return {path: why for folder in self.folders for path, why in folder.damaged.items()}

    def verify(self) -> None:
        for folder in self.folders:
            folder.verify()

    def home_of(self, failure: str) -> str:
        """The location of a folder that has the failure with this id."""
        is_it = pc.field("id") == failure
        homes = (f for f in self.folders[:-1] if f.read("failures", ["id"], is_it).num_rows)
        return next(homes, self.folders[-1]).location

    def read(
        self, table: str, columns: Sequence[str] | None = None, where: pc.Expression | None = None
    ) -> pa.Table:
        return joined(table, columns, self.scan(table, columns), where)

    def scan(self, table: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        if len(self.folders) == 1:
            return self.folders[0].scan(table, columns)
        return self._failures(columns) if table == "failures" else self._latest(table, columns)

    def _failures(self, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        """Compaction moves a failure from file to file, and it keeps its id."""
        names, met = list(columns or SCHEMAS["failures"].names), pa.array([], pa.string())
        for folder in self.folders:
            ids = folder.read("failures", ["id"])["id"].combine_chunks()
            is_new = ~pc.field("id").isin(ids.filter(pc.is_in(ids, met)))
            for part in folder.scan("failures", list(dict.fromkeys([*names, "id"]))):
                yield part.filter(is_new).select(names)
            met = pa.concat_arrays([met, ids])

    def _latest(self, table: str, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        """A run keeps writing its file anew, so of two with one name the later holds it all."""
        homes = defaultdict(list)
        for folder in self.folders:
            for file in folder.sizes(table):
                homes[file].append(folder)
        latest = {
            file: max(folders, key=partial(_written, file))
            for file, folders in homes.items()
            if len(folders) > 1
        }
        for folder in self.folders:
            yield from folder.scan(table, columns, {f for f in latest if latest[f] is not folder})


def _written(file: str, folder: Folder) -> int:
    """In milliseconds, by its rows. 0 if it has none, or is damaged."""
    part = None if folder.is_damaged(file) else folder.read_file(file, ["time"])
    return pc.max(part["time"].cast(pa.int64())).as_py() if part else 0


Source = Folder | Campaigns
