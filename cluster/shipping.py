"""Takes users' kernel files to workers that share no disk with the driver."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from fuzzer.model.version import VERSION
from fuzzer.refs.errors import InputError

MAX_BYTES = 200 * 2**20
_SUFFIXES = {".py", ".so", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".ptx", ".cubin", ".json"}


@cache
def code_identity() -> str:
    """Of ulpfuzz itself, which is not shipped. Two checkouts may share a version number."""
    contents = set()
    for package in ("fuzzer", "fuzzer.cluster", "fuzzer.refs"):
        spec = find_spec(package)
        assert spec and spec.origin
        files = Path(spec.origin).parent.rglob("*.py")
        contents |= {file.read_text("utf-8") for file in files}
    return f"{VERSION} ({hashlib.sha256(ascii(sorted(contents)).encode()).hexdigest()[:10]})"


@dataclass(frozen=True)
class Bundle:
    kernels: list[str] = field(default_factory=list)  # absolute paths on the driver
    files: dict[str, bytes] = field(default_factory=dict)


def pack(kernel_paths: Iterable[str]) -> Bundle:
    """Each kernel file, with the code beside it and the packages under its folder."""
    kernels = sorted({path for path in kernel_paths if path})
    folders = {Path(kernel).parent for kernel in kernels}
    files = {*(file for folder in folders for file in _code_in(folder)), *map(Path, kernels)}
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise InputError(
            f"the code beside {kernels[0]} is {size >> 20} MiB, over the {MAX_BYTES >> 20} MiB "
            "that are sent to workers; move the kernel to a folder of its own"
        )
    return Bundle(kernels, {str(file): file.read_bytes() for file in files})


def _code_in(folder: Path, in_package: bool = False) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.suffix in _SUFFIXES and entry.is_file() and os.access(entry, os.R_OK):
            yield entry
        elif entry.is_symlink() or not entry.is_dir():
            continue
        elif in_package or os.path.exists(entry / "__init__.py"):
            yield from _code_in(entry, in_package=True)


def unpack(bundle: Bundle, root: Path) -> dict[str, str]:
    """Returns where each kernel file is now."""
    for path, content in bundle.files.items():
        copy = root / path.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    return {path: str(root / path.lstrip("/")) for path in bundle.kernels}
