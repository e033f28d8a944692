"""The known-issues file: accepted findings, each with a reason and its concrete case."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from fuzzer.model.case import Case
from fuzzer.model.failure import USER, Failure, KernelRef
from fuzzer.model.verdict import SEVERITIES, at_least
from fuzzer.refs.errors import InputError, known_word
from fuzzer.store.case_text import case_from, case_table
from fuzzer.store.toml import lowered, read_toml
from fuzzer.triage.findings import Finding

DEFAULT_FILE = "ulpfuzz-known.toml"
MAX_BYTES = 64 * 2**20
_VERSION = 1
_HEADER = f"# Findings that `ulpfuzz run --known` and `check` let pass.\nversion = {_VERSION}\n"


@dataclass(frozen=True)
class Issue:
    finding: str
    title: str
    reason: str
    severity: str
    kernel: str
    backend: str
    accelerator: str
    fault: str
    fingerprint: str
    is_flaky: bool
    case: Case

    def is_about(self, kernel: KernelRef) -> bool:
        """A user's file is known by the end of its path, which is the same in every checkout."""
        if (self.backend, self.case.op) != (kernel.backend, kernel.op):
            return False
        file, _, function = self.kernel.rpartition(":")
        if self.backend == USER and function != kernel.name.rpartition(":")[2]:
            return False
        parts = tuple(part for part in PurePath(file).parts if part not in ("..", "~"))
        return not (parts and kernel.path) or PurePath(kernel.path).parts[-len(parts) :] == parts


@dataclass(frozen=True)
class Known:
    issues: tuple[Issue, ...] = ()

    def covering(self, found: Finding | Failure) -> Issue | None:
        """An entry excuses nothing graver than what was accepted."""
        if isinstance(found, Failure):
            kernel, severity, direction = found.kernel, found.verdict.severity, found.case.direction
        else:
            kernel = KernelRef(found.op, found.backend, found.kernel, found.kernel_path)
            severity, direction = found.severity, found.direction  # type: ignore[assignment]
        for issue in self.issues:
            # One that was not minimized has no cause yet, so its fingerprint must do.
            is_alike = issue.fault == found.fault or (
                not found.minimized
                and issue.case.direction == direction
                and _stem(issue.fingerprint) == _stem(found.fingerprint) != ""
            )
            if is_alike and at_least(issue.severity, severity) and issue.is_about(kernel):
                return issue
        return None


def _stem(fingerprint: str) -> str:
    return fingerprint.rpartition(" ")[0]  # less its dtype


def read_known(path: str | os.PathLike[str] | None, or_default: bool = False) -> Known:
    if path is None and not (or_default and os.path.exists(DEFAULT_FILE)):
        return Known()
    file = Path(os.path.expanduser(path or DEFAULT_FILE))
    content = lowered(read_toml(file, "known-issues file", MAX_BYTES))
    if str(version := content.pop("version", _VERSION)).strip() != str(_VERSION):
        raise InputError(
            f"{file} has format version {version!r}, and this ulpfuzz reads {_VERSION}; upgrade it"
        )
    entries = content.pop("issue", [])
    if content or not isinstance(entries, list):
        raise InputError(
            f"{file}: {next(iter(content), 'issue')!r} is out of place; a known-issues file holds "
            "only the [[issue]] tables that `ulpfuzz accept` writes"
        )
    return Known(tuple(_issue(file, number, entry) for number, entry in enumerate(entries, 1)))


def _issue(file: Path, number: int, entry: Any) -> Issue:
    try:
        entry = lowered(entry)
        names = ("finding", "title", "reason", "kernel", "backend", "accelerator", "fault")
        texts = {name: str(entry[name]).strip() for name in names}
        return Issue(
            **texts | {name: texts[name].lower() for name in ("finding", "backend", "fault")},
            severity=known_word("severity", entry["severity"], SEVERITIES),
            fingerprint=entry["fingerprint"],
            is_flaky=bool(entry.get("flaky")),
            case=case_from(entry["case"]),
        )
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{file}: issue {number} cannot be read: {problem}; mend it, or accept it anew"
        ) from None


def accept(file: Path, failure: Failure, reason: str) -> bool:
    """Keeps the file's comments and order. Says whether an entry was replaced."""
    import tomlkit  # only this command writes TOML

    issues = read_known(file).issues if file.exists() else ()
    text = file.read_text("utf-8-sig") if file.exists() else _HEADER
    document, entry = tomlkit.parse(text), _entry(file, failure, reason)
    alike = (i for i, issue in enumerate(issues) if issue.fault == failure.fault)
    place = next((i for i in alike if issues[i].is_about(failure.kernel)), None)
    if place is not None:
        key = next(key for key in document if key.lower() == "issue")
        del document[key][place]
        if not document[key]:  # or it would be written as `issue = []`
            del document[key]
        text = tomlkit.dumps(document)
    text = f"{text.rstrip()}\n\n{tomlkit.dumps({'issue': [entry]})}"
    if len(content := text.encode(errors="replace")) > MAX_BYTES:
        raise InputError(f"{file} would be over {MAX_BYTES >> 20} MiB; accept a smaller failure")
    try:
        (first := file.with_name(f".{file.name}.tmp")).write_bytes(content)
        first.replace(file)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}; choose another --known") from None
    return place is not None


def _entry(file: Path, failure: Failure, reason: str) -> dict[str, Any]:
    kernel, home = failure.kernel.name, file.absolute().parent
    path, _, function = kernel.rpartition(":")
    if os.path.isabs(path) and Path(path).is_relative_to(home):
        kernel = f"{Path(path).relative_to(home)}:{function}"
    return {
        "finding": failure.finding,
        "title": failure.cause.title,
        "reason": reason,
        "severity": failure.verdict.severity,
        "kernel": kernel,
        "backend": failure.kernel.backend,
        "accelerator": failure.place.accelerator,
        "fault": failure.fault,
        "fingerprint": failure.fingerprint,
        **({"flaky": True} if failure.reproduced < failure.tries else {}),
        "case": case_table(failure.case),
    }
