"""Results go to stdout and all else to stderr. Neither reads markup in the text it is given."""

import errno
import json
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

from fuzzer.model.failure import Failure
from fuzzer.refs.errors import InputError
from fuzzer.store.files import replace_file, without_secrets
from fuzzer.triage.block import counted, details, headline, printable
from fuzzer.triage.findings import Finding
from fuzzer.triage.out_of_memory import MEMORY_ADVICE, OutOfMemory

_PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
out, err = Console(**_PLAIN), Console(stderr=True, **_PLAIN)

_STYLES = {"error": "bold red", "edge": "yellow", "accuracy": "cyan"}


def print_json(objects: Iterable[dict[str, Any]]) -> None:
    print(json.dumps(list(objects), indent=2))


def write_file(path: str | Path, content: str | bytes) -> None:
    """A write that fails leaves the file as it was, if it is one that can be replaced."""
    file = Path(path).expanduser()
    data = content if isinstance(content, bytes) else content.encode(errors="replace")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if not _replaced(file, data):
            file.write_bytes(data)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}; choose another file") from None


def _replaced(file: Path, data: bytes) -> bool:
    """Not /dev/stdout, a file that is mounted into a container, or one in a locked folder."""
    if file.exists() and not file.is_file():
        return False
    try:
        replace_file(file, data)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY):
            return False
        raise
    return True


def command(*words: str) -> str:
    return printable(shlex.join(("ulpfuzz", *map(without_secrets, words))))


def print_headline(finding: Finding, name_kernel: bool = False, remark: str = "") -> None:
    kernel = f"  [{printable(finding.kernel)}]" if name_kernel and finding.backend == "user" else ""
    remark = f"  [{printable(remark)}]" if remark else ""
    out.print(headline(finding) + kernel + remark, style=_STYLES[finding.severity])


def print_block(finding: Finding, failure: Failure) -> None:
    print_headline(finding)
    out.print("\n".join(details(finding, failure)))


def print_out_of_memory(exhausted: list[OutOfMemory]) -> None:
    for each in exhausted:
        out.print(printable(f"not clean: {each.message}"), style="yellow")
    if exhausted:
        out.print(f"  {MEMORY_ADVICE}")


def count_findings(findings: list[Finding]) -> str:
    return count_severities(Counter(finding.severity for finding in findings))


def count_severities(counts: Mapping[str, int]) -> str:
    parts = ", ".join(f"{counts[s]} {s}" for s in _STYLES if counts.get(s))
    return f"{counted(sum(counts.values()), 'finding')} ({parts})" if parts else "no findings"
