"""The known-issues file: accepted findings, each with a reason and its concrete case."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from fuzzer.model.case import Case
from fuzzer.model.causes import same_needs
from fuzzer.model.failure import PASSED, USER, Failure, KernelRef
from fuzzer.model.verdict import SEVERITIES, at_least
from fuzzer.refs.dtypes import any_dtype, is_half
from fuzzer.refs.errors import InputError, known_word
from fuzzer.store.case_text import case_from, case_table
from fuzzer.store.files import replace_file
from fuzzer.store.toml import lowered, read_toml
from fuzzer.triage.findings import Example, Finding, finding_of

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
    passes_in: frozenset[str]  # the dtypes in which its case is known to pass
    # An entry of format 1 has none of these.
    needs: tuple[str, ...] | None = None
    symptom: str = ""
    is_minimized: bool = True
    function: str = ""

    def is_about(self, kernel: KernelRef) -> bool:
        """A user's file is known by the end of its path, which is the same in every checkout."""
        if (self.backend, self.case.op) != (kernel.backend, kernel.op):
            return False
        file, _, name = self.kernel.rpartition(":")
        if self.backend == USER and name != kernel.name.rpartition(":")[2]:
            return False
        (own_file, _, own), (other_file, _, other) = (
            f.rpartition(":") for f in (self.function, kernel.function)
        )
        if own and other and own != other:
            return False
        return _end_alike(file or own_file, kernel.path or other_file)

    def has_the_cure_of(self, found: Finding) -> bool:
        """Whether it is the same bug by all but its dtype and its severity."""
        kernel = KernelRef(found.op, found.backend, found.kernel, found.kernel_path, found.function)
        if self.case.direction != found.direction or not self.is_about(kernel):
            return False
        # One that was not minimized has no cause yet, so its fingerprint must do.
        if not found.minimized and _stem(self.fingerprint) == _stem(found.fingerprint) != "":
            return True
        if self.needs is None or found.needs is None:
            return self.fault == found.fault
        both_minimized = self.is_minimized and found.minimized
        return self.symptom == found.symptom and same_needs(self.needs, found.needs, both_minimized)

    def fails_like(self, example: Example) -> bool:
        """One half type's smallest case may be too small for the other."""
        if example.dtype not in self.passes_in:
            return True
        are_halves = all(is_half(t) for t in (example.dtype, self.case.dtype))
        is_fixed = self.case.dtype in self.passes_in
        return are_halves and not is_fixed and self.case.dtype in example.failing_dtypes


@dataclass(frozen=True)
class Known:
    issues: tuple[Issue, ...] = ()

    def covering(self, found: Finding | Failure) -> Issue | None:
        """An entry excuses nothing graver than was accepted, and no dtype that it passes in."""
        if not self.issues:
            return None
        found = found if isinstance(found, Finding) else finding_of(found)
        alike = [
            i
            for i in self.issues
            if at_least(i.severity, found.severity) and i.has_the_cure_of(found)
        ]
        each = [next((i for i in alike if i.fails_like(e)), None) for e in found.examples]
        return each[0] if all(each) else None


def _end_alike(one: str, other: str) -> bool:
    ours, theirs = (
        [p for p in PurePath(path).parts if p not in ("..", "~")] for path in (one, other)
    )
    return all(a == b for a, b in zip(reversed(ours), reversed(theirs), strict=False))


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
        case, needs = case_from(entry["case"]), entry.get("needs")
        # Format 1 does not say. But shrinking moves a case to float32 if it fails there.
        passes_in = entry.get("passes_in", ["float32"] * (is_half(case.dtype)))
        return Issue(
            **texts | {name: texts[name].lower() for name in ("finding", "backend", "fault")},
            severity=known_word("severity", entry["severity"], SEVERITIES),
            fingerprint=entry["fingerprint"],
            is_flaky=bool(entry.get("flaky")),
            case=case,
            passes_in=frozenset(map(any_dtype, passes_in)),
            needs=None if needs is None else tuple(map(str, needs)),
            symptom=entry.get("symptom", ""),
            is_minimized=bool(entry.get("minimized", True)),
            function=entry.get("function", ""),
        )
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{file}: issue {number} cannot be read: {problem}; mend it, or accept it anew"
        ) from None


def accept(file: Path, failures: Sequence[Failure], reason: str) -> bool:
    """For one finding's examples. Keeps comments and order. Says whether an entry was replaced."""
    import tomlkit  # only this command writes TOML

    issues = read_known(file).issues if file.exists() else ()
    text = file.read_text("utf-8-sig") if file.exists() else _HEADER
    document, findings = tomlkit.parse(text), list(map(finding_of, failures))
    entries: list[dict[str, Any]] = []
    for failure in failures:  # one entry, unless its case passes in another's dtype
        if not Known(tuple(_issue(file, 0, entry) for entry in entries)).covering(failure):
            entries.append(_entry(file, failure, reason))
    replaced = [
        place
        for place, issue in enumerate(issues)
        if any(issue.has_the_cure_of(f) and issue.fails_like(f.examples[0]) for f in findings)
    ]
    for place in reversed(replaced):
        key = next(key for key in document if key.lower() == "issue")
        del document[key][place]
        if not document[key]:  # or it would be written as `issue = []`
            del document[key]
    text = f"{tomlkit.dumps(document).rstrip()}\n\n{tomlkit.dumps({'issue': entries})}"
    if len(content := text.encode(errors="replace")) > MAX_BYTES:
        raise InputError(f"{file} would be over {MAX_BYTES >> 20} MiB; accept a smaller failure")
    try:
        replace_file(file, content)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}; choose another --known") from None
    return bool(replaced)


def _entry(file: Path, failure: Failure, reason: str) -> dict[str, Any]:
    kernel, home = failure.kernel.name, file.absolute().parent
    path, _, function = kernel.rpartition(":")
    if os.path.isabs(path) and Path(path).is_relative_to(home):
        kernel = f"{Path(path).relative_to(home)}:{function}"
    cause = failure.cause
    passes_in = [dtype for dtype, own in cause.severities.items() if own == PASSED]
    telling = {"symptom": failure.symptom, "needs": list(cause.needs), "passes_in": passes_in}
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
        **(telling if cause.category else {}),
        **({"function": failure.kernel.function} if failure.kernel.function else {}),
        **({} if failure.minimized else {"minimized": False}),
        **({"flaky": True} if failure.reproduced < failure.tries else {}),
        "case": case_table(failure.case),
    }
