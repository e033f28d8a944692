"""Whole files under one root, on a disk or in an object store. None is ever seen half written."""

import errno
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from fuzzer.refs.errors import InputError

RETRY_PAUSES_S = (0.1, 0.3, 0.9)

T = TypeVar("T")


class StorageError(InputError, OSError):
    """The disk or the object store keeps failing. That says nothing about the files in it."""


def without_secrets(location: str) -> str:
    """A URI may hold a key and its secret, which must stay out of logs."""
    return re.sub(r"(?<=://)[^/@:]*:[^@]*@", "", location)


def reason_of(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else " ".join(str(error).split())


def _retried(read: Callable[[], T]) -> T:
    for pause_s in RETRY_PAUSES_S:
        try:
            return read()
        except FileNotFoundError:
            raise
        except OSError:
            time.sleep(pause_s)
    return read()


def replace_file(path: Path, content: bytes | pa.Buffer) -> None:
    """In one step, which a power cut cannot undo once this has returned."""
    final = path.resolve()
    first = final.with_name(f".{final.name}.tmp")  # a name that every reader passes over
    try:
        with first.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # there is none, or the filesystem has no modes
            shutil.copymode(final, first)
        first.replace(final)
    finally:
        first.unlink(missing_ok=True)
    folder = os.open(final.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network filesystems
            raise
    finally:
        os.close(folder)


class Files:
    """Names are relative to the root, with `/` between their parts."""

    def __init__(self, location: str) -> None:
        uri = location if "://" in location else Path(os.path.expanduser(location)).absolute()
        try:
            self.filesystem, root = fs.FileSystem.from_uri(uri)
        except (pa.ArrowException, OSError, ValueError) as error:
            problem = without_secrets(f"cannot open {location}: {error}")
            raise InputError(f"{problem}; give a folder or a URI") from None
        self._root = root.rstrip("/")
        self.is_local = isinstance(self.filesystem, fs.LocalFileSystem)

    def path(self, name: str = "") -> str:
        return f"{self._root}/{name}" if name else self._root or "/"

    def sizes(self, directory: str = "") -> dict[str, int]:
        """Of the files in it, by name and in the order of their names."""
        return _retried(lambda: self._sizes(directory))

    def _sizes(self, directory: str) -> dict[str, int]:
        # Unlike `os.path.isdir`, this does not take a failing disk for a missing folder.
        if self.is_local:
            info = self.filesystem.get_file_info(self.path(directory))
            if info.type != fs.FileType.Directory:
                return {}
        selector = fs.FileSelector(self.path(directory), allow_not_found=True)
        found = (info for info in self.filesystem.get_file_info(selector) if info.is_file)
        return dict(sorted((f"{directory}/{f.base_name}".lstrip("/"), f.size) for f in found))

    def open(self, name: str) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path(name))

    def get(self, name: str) -> bytes:
        return _retried(lambda: self._get(name))

    def _get(self, name: str) -> bytes:
        with self.open(name) as file:
            return bytes(file.read())

    def put(self, name: str, content: bytes | pa.Buffer) -> None:
        """Takes the place of any file of that name, in one step."""
        if not self.is_local:  # from memory: an error in mid-stream would publish half an object
            with self.filesystem.open_output_stream(self.path(name)) as stream:
                stream.write(content)
            return
        replace_file(Path(self.path(name)), content)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path(name))
