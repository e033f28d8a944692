"""The failures of earlier checks, kept as a campaign folder for each kernel."""

import hashlib
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow.compute as pc

from fuzzer.execute.kernel import Kernel
from fuzzer.kernels.binding import Declared
from fuzzer.model.failure import Failure, KernelRef
from fuzzer.store.folder import Folder
from fuzzer.store.rows import failure_row, row_failure

_MOST_REPLAYED = 32


def folder_of(root: Path, declared: Declared, kernel: Kernel) -> Path:
    """It stays the same when the kernel's code is edited, and changes with its limits."""
    identity = (
        kernel.op.name,
        kernel.op.identity,
        getattr(declared, "__module__", "") or "",
        getattr(declared, "__qualname__", declared.name),
        os.environ.get("PYTEST_CURRENT_TEST", ""),  # lambdas have no other name
        *replace(kernel.limits, dtypes=()).describe(),
    )
    digest = hashlib.sha256("\0".join(identity).encode(errors="replace")).hexdigest()[:10]
    name = re.sub(r"\W", "", declared.name, flags=re.ASCII)[:60]
    return root / f"{name}-{digest}"


def recall(folder: Path, kernel: KernelRef) -> list[Failure]:
    """The newest first. A namesake in the same test has the same folder."""
    kept = Folder(str(folder))
    kept.verify()
    rows = kept.read("failures").sort_by([("time", "descending")])
    for path, reason in kept.damaged.items():
        warnings.warn(
            f"{path} is damaged ({reason}), so any failures kept in it are not tried again; "
            "restore it from a copy, or delete it",
            stacklevel=3,
        )
    own = rows.filter(pc.field("function").is_null() | (pc.field("function") == kernel.function))
    return [row_failure(row) for row in own[:_MOST_REPLAYED].to_pylist()]


def remember(folder: Path, failures: Sequence[Failure]) -> None:
    if not failures:
        return
    is_new = not folder.parent.exists()
    Folder.create(str(folder)).append("failures", [failure_row(f) for f in failures])
    if is_new:
        (folder.parent / ".gitignore").write_text("*\n")
