"""Several campaign folders, read as one."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from fuzzer.store.folder import Folder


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
        return pa.concat_tables(folder.read(table, columns, where) for folder in self.folders)

    def scan(self, table: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        for folder in self.folders:
            yield from folder.scan(table, columns)


Source = Folder | Campaigns
