"""A run's writes to its folder. They outlast an outage, and stop in good order on a full disk."""

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa

from fuzzer.store.compaction import compact, files_of
from fuzzer.store.files import reason_of
from fuzzer.store.folder import Folder, new_id, new_name
from fuzzer.store.rows import Row

RETRY_S, PATIENCE_S = 10.0, 900.0
_RESERVE, _RESERVE_BYTES = ".reserve", 16 * 2**20
_COMPACT_AT = 32  # new files


class Writer:
    def __init__(self, folder: Folder, campaign: str, on_error: Callable[[str], None]) -> None:
        self.run, self._folder, self._campaign = new_id(), folder, campaign
        self._on_error = on_error
        self.fatal = ""  # why the campaign cannot go on
        self._failing_since: float | None = None
        self._retry_at = 0.0
        self._loose_files = 0
        self._compactor = ThreadPoolExecutor(1)
        self._compaction: Future[Collection[str]] | None = None
        self._reserve()

    @property
    def is_ready(self) -> bool:
        return time.monotonic() >= self._retry_at

    def add_failures(self, rows: Sequence[Row]) -> bool:
        saved = self._write("failures", rows, new_name(self._campaign))
        self._loose_files += saved
        return saved

    def replace(self, tables: Mapping[str, Sequence[Row]], part: str = "") -> bool:
        """A run has one file in each of these. Replacing it whole, no count is ever there twice."""
        name = self.run + part
        return all(self._write(table, rows, name) for table, rows in tables.items() if rows)

    def compact(self, drop: set[str], now: bool = False) -> None:
        """In the background, if there is enough to do. Ids leave `drop` once their rows have."""
        if self._compaction and (now or self._compaction.done()):
            with suppress(OSError):  # nothing is lost, and the next one tries again
                drop.difference_update(self._compaction.result())
            self._compaction = None
        if not self._compaction and not self.fatal and (now or self._loose_files >= _COMPACT_AT):
            self._loose_files = 0
            self._compaction = self._compactor.submit(self._compact, frozenset(drop))

    def rescue(self, rows: Sequence[Row]) -> str:
        """Puts failures that the folder would not take into a new one, and says where."""
        try:
            folder = Folder(tempfile.mkdtemp(prefix="ulpfuzz-rescued-"))
            os.mkdir(folder.files.path("failures"))
            folder.append("failures", rows)
        except OSError:
            return ""
        return folder.location

    def close(self) -> None:
        self._compactor.shutdown()
        self._release()

    def _compact(self, drop: Collection[str]) -> Collection[str]:
        compact(self._folder, self._campaign, files_of(self._folder, self._campaign), drop)
        pa.default_memory_pool().release_unused()  # it would keep this thread's peak for ever
        return drop

    def _write(self, table: str, rows: Sequence[Row], name: str) -> bool:
        try:
            self._folder.append(table, rows, name)
        except OSError as error:
            problem = f"cannot write to {self._folder.location}: {reason_of(error)}"
            self._on_error(problem)
            now = time.monotonic()
            self._failing_since, self._retry_at = self._failing_since or now, now + RETRY_S
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            if is_full or now - self._failing_since > PATIENCE_S:
                self.fatal = problem
            return is_full and self._release() and self._write(table, rows, name)
        self._failing_since, self._retry_at = None, 0
        pa.default_memory_pool().release_unused()
        return True

    def _reserve(self) -> None:
        """Room for the last writes, should the disk fill up. Also clears what a kill has left."""
        files = self._folder.files
        if files.is_local:
            with suppress(OSError):
                for name in files.sizes("failures"):
                    if name.startswith(f"failures/.{self._campaign}-"):
                        files.delete(name)
                self._release()
                size = min(_RESERVE_BYTES, shutil.disk_usage(files.path()).free // 4)
                with open(files.path(_RESERVE), "wb") as file:
                    file.write(os.urandom(size))  # a filesystem may compress zeros away

    def _release(self) -> bool:
        with suppress(OSError):
            if self._folder.files.is_local:
                os.unlink(self._folder.files.path(_RESERVE))
                return True
        return False
