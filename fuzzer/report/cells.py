"""What a campaign says of each kernel, direction and dtype. Only `clean` means that all is well."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from fuzzer.model.case import DIRECTIONS
from fuzzer.model.report import LEAST_JUDGED, Tally
from fuzzer.model.sweep import UNSUPPORTED, Swept
from fuzzer.model.verdict import SEVERITIES, at_least
from fuzzer.refs.dtypes import DTYPES
from fuzzer.store.sweeps import Subject
from fuzzer.triage.block import counted
from fuzzer.triage.coverage import Tested, Work, name_of, out_of_memory_in
from fuzzer.triage.standing import Standing
from fuzzer.triage.sweeps import Line, sweep_lines

STATES = {
    "error": "wrong on ordinary inputs",
    "edge": "wrong on extreme inputs",
    "accuracy": "less exact than it could be",
    "known": "fails, and that is accepted",
    "fixed": "failed, and has passed since",
    "failed": "failed, but not traced to a finding",
    "clean": "nothing failed",
    "few": f"nothing failed, in under {LEAST_JUDGED} cases",
    "inconclusive": "nothing was proved",
    "unsupported": "the kernel does not take it",
    "never reached": "time ran out first",
}


@dataclass
class Cell:
    tally: Tally = field(default_factory=Tally)
    sweeps: list[Swept] = field(default_factory=list)  # one for each result and accelerator type
    found: list[tuple[str, str]] = field(default_factory=list)  # status, and severity in this dtype
    doubt: str = ""  # why a pass proves nothing

    @property
    def judged(self) -> int:
        return self.tally.verdicts["passed"] + self.tally.verdicts["failed"]

    @cached_property
    def swept(self) -> int:
        return max((sweep.judged for sweep in self.sweeps), default=0)

    @property
    def evidence(self) -> int:
        """Judged cases, and the inputs of a finished sweep. A part may have no ordinary one."""
        return self.judged + max((s.judged for s in self.sweeps if s.is_complete), default=0)

    @property
    def swept_severities(self) -> list[str]:
        return [severity for sweep in self.sweeps for severity in +sweep.failed]

    @property
    def has_failed(self) -> bool:
        return bool(self.tally.verdicts["failed"] or self.swept_severities)

    @property
    def is_untraced(self) -> bool:
        """Whether something failed that no finding accounts for."""
        traced = [severity for _, severity in self.found]
        graver = (s for s in self.swept_severities if not any(at_least(t, s) for t in traced))
        return self.state == "failed" or any(graver)

    @cached_property
    def state(self) -> str:
        statuses = {status for status, _ in self.found}
        if new := [severity for status, severity in self.found if status == "new"]:
            return min(new + self.swept_severities, key=SEVERITIES.index)
        if statuses or self.has_failed:
            return next((status for status in ("known", "fixed") if status in statuses), "failed")
        problems = {sweep.problem.startswith(UNSUPPORTED) for sweep in self.sweeps if sweep.problem}
        if self.judged or self.swept:
            if self.doubt or False in problems or not self.evidence:
                return "inconclusive"
            return "clean" if self.evidence >= LEAST_JUDGED else "few"
        if self.tally.verdicts["inconclusive"] or False in problems:
            return "inconclusive"
        return "unsupported" if self.tally.verdicts["unsupported"] or problems else "never reached"

    @property
    def is_barely_tested(self) -> bool:
        return self.evidence < LEAST_JUDGED and (
            self.state in ("few", "inconclusive", "never reached")
        )

    @property
    def figure(self) -> str:
        """The judged cases, rounded down to fit a cell."""
        if not self.judged:
            return "swept" if self.swept else "0"
        power = min((len(str(self.judged)) - 1) // 3, 3)
        scaled = self.judged / 1000**power
        digits = 1 if power and scaled < 10 else 0
        shown = self.judged * 10**digits // 1000**power / 10**digits
        return f"{shown:.{digits}f}{('', 'k', 'M', 'G')[power]}"

    @property
    def words(self) -> str:
        parts = [self.state, f"{self.judged:,} judged of {counted(self.tally.cases, 'case')}"]
        parts += [f"{failed:,} failed"] if (failed := self.tally.verdicts["failed"]) else []
        parts += [f"{counted(self.swept, 'input')} swept"] if self.swept else []
        if self.found and not self.has_failed:
            parts.append("a finding's own case failed in this dtype")
        return "; ".join(parts + [self.doubt] * bool(self.doubt))

    @property
    def caught(self) -> str:
        return f"{self.tally.caught:.1e}" if math.isfinite(self.tally.caught) else ""


@dataclass
class Kernel:
    name: str
    cells: defaultdict[tuple[str, str], Cell] = field(  # by direction and dtype
        default_factory=lambda: defaultdict(Cell)
    )
    work: dict[str, Work] = field(default_factory=dict)  # by direction
    sweeps: dict[Subject, Swept] = field(default_factory=dict)

    @property
    def sweep_lines(self) -> list[Line]:
        return sweep_lines(self.sweeps)

    @property
    def rows(self) -> list[tuple[str, str, Cell]]:
        return [(*key, self.cells[key]) for key in sorted(self.cells, key=_order)]


def kernels_of(
    work: Mapping[Tested, Work],
    sweeps: Mapping[Subject, Swept],
    found: list[Standing],
    sighted: Mapping[str, Mapping[str, str]],
    is_damaged: bool,
) -> list[Kernel]:
    kernels: dict[str, Kernel] = {}

    def kernel(*names: str) -> Kernel:
        return kernels.setdefault(name := name_of(*names), Kernel(name))

    memory = {(each.kernel, each.op): each.message for each in out_of_memory_in(dict(work))}
    for tested, own in work.items():
        kernel(*tested[:3]).work[tested.direction] = own
        for dtype, tally in own.by_dtype.items():
            doubt = memory.get((tested.kernel, tested.op), "")
            kernel(*tested[:3]).cells[tested.direction, dtype] = Cell(tally, doubt=doubt)
    for subject, swept in sweeps.items():
        kernel(*subject[:3]).sweeps[subject] = swept
        kernel(*subject[:3]).cells[subject.direction, subject.dtype].sweeps.append(swept)
    for standing in found:
        f = standing.finding
        for dtype, severity in (*f.severities.items(), *sighted.get(f.finding, {}).items()):
            cell = kernel(f.kernel, f.backend, f.op).cells[f.direction, dtype]
            cell.found.append((standing.status, severity))
    for cell in (cell for own in kernels.values() for cell in own.cells.values() if is_damaged):
        cell.doubt = "a file is damaged"
    return [kernels[name] for name in sorted(kernels)]


def columns_of(kernels: list[Kernel]) -> list[tuple[str, str]]:
    return sorted({key for kernel in kernels for key in kernel.cells}, key=_order)


def barely_tested(kernels: list[Kernel]) -> list[tuple[str, str, str]]:
    """A kernel, a direction, and what it lacks. Those that lack it in every dtype come first."""
    ranked = []
    for kernel in kernels:
        for direction in DIRECTIONS:
            own = {t: c for d, t, c in kernel.rows if d == direction and c.state != "unsupported"}
            if thin := {dtype: cell for dtype, cell in own.items() if cell.is_barely_tested}:
                judged = sum(cell.judged for cell in thin.values())
                cases = counted(sum(cell.tally.cases for cell in thin.values()), "case")
                is_partly = len(thin) < len(own)
                words = f"{judged:,} judged of {cases}" + f" in {', '.join(thin)}" * is_partly
                words += ", and no finished sweep" * any(cell.swept for cell in thin.values())
                ranked.append(((is_partly, judged / len(thin)), (kernel.name, direction, words)))
    return [entry for _, entry in sorted(ranked)]


def _order(key: tuple[str, str]) -> tuple[bool, int, str]:
    direction, dtype = key
    return direction != "forward", [*DTYPES, dtype].index(dtype), dtype
