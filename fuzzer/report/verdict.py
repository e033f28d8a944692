"""The page's first sentence."""

from collections import Counter
from typing import NamedTuple

from fuzzer.report.cells import Kernel, barely_tested
from fuzzer.store.rows import Row
from fuzzer.triage.block import counted
from fuzzer.triage.coverage import name_of
from fuzzer.triage.out_of_memory import OutOfMemory
from fuzzer.triage.standing import Standing


class Headline(NamedTuple):
    style: str
    text: str


def headline_of(
    found: list[Standing],
    kernels: list[Kernel],
    runs: list[Row],
    solutions: list[Row],
    exhausted: list[OutOfMemory],
    damaged_files: int,
) -> Headline:
    latest = {run["campaign"]: run["state"] for run in sorted(runs, key=lambda r: r["started"])}
    so_far = " so far" * any(state != "finished" for state in latest.values())
    parts = [_of_solutions(solutions, so_far)] if solutions else []
    # A solution has its own verdict, which not every finding decides.
    names = {row["solution"] for row in solutions}
    theirs = {k.name for k in kernels if k.name.rpartition(" as ")[0] in names}
    found = [s for s in found if _kernel_of(s) not in theirs]
    kernels = [kernel for kernel in kernels if kernel.name not in theirs]
    if kernels or not solutions:
        parts.append(_of_kernels(found, kernels, exhausted, so_far))
    grave = [part.text for part in parts if part.style == "error"]
    if damaged_files:
        damage = counted(damaged_files, "damaged file")
        return Headline(
            "error",
            "; ".join((*grave, damage)) if grave else f"The results are incomplete: {damage}",
        )
    style = min((part.style for part in parts), key=("error", "edge", "clean").index)
    return Headline(style, ". ".join(part.text for part in parts))


def _kernel_of(standing: Standing) -> str:
    return name_of(standing.finding.kernel, standing.finding.backend, standing.finding.op)


def _of_solutions(solutions: list[Row], so_far: str) -> Headline:
    counts = Counter(row["verdict"] for row in solutions)
    verdict = "fail" if counts["fail"] else "pass"
    text = f"{counts[verdict]:,} of {counted(len(solutions), 'solution')} {verdict}ed{so_far}"
    text += f"; {counts['untested']:,} could not be tested" * bool(counts["untested"])
    return Headline("error" if counts["fail"] else "edge" if counts["untested"] else "clean", text)


def _of_kernels(
    found: list[Standing], kernels: list[Kernel], exhausted: list[OutOfMemory], so_far: str
) -> Headline:
    new = [standing for standing in found if standing.status == "new"]
    if errors := [standing for standing in new if standing.finding.severity == "error"]:
        places = counted(len(set(map(_kernel_of, errors))), "kernel")
        number = counted(len(errors), "new error" if len(new) < len(found) else "error")
        return Headline("error", f"{number} on ordinary inputs{so_far}, in {places}")
    cells = [cell for kernel in kernels for cell in kernel.cells.values()]
    faulty = set(map(_kernel_of, found))
    bare = (cell for k in kernels if k.name not in faulty for cell in k.cells.values())
    if failed := sum(cell.tally.verdicts["failed"] for cell in bare):
        return Headline("edge", f"{counted(failed, 'case')} failed, and no finding is stored")
    memory = f"{counted(len(exhausted), 'kernel')} ran out of memory"
    if any(each.is_too_often for each in exhausted):
        return Headline("edge", f"Not fully tested: {memory}")
    if not (found or any(cell.judged or cell.swept for cell in cells)):
        return Headline("edge", f"No case was judged{so_far}")
    thin = {name for name, _, _ in barely_tested(kernels)}
    remarks = [counted(len(new), "lesser finding")] * bool(new) + [memory] * bool(exhausted)
    remarks += [f"{counted(len(thin), 'kernel')} barely tested"] * bool(thin)
    untraced = sum(any(cell.is_untraced for cell in k.cells.values()) for k in kernels)
    remarks += [f"failures without a finding in {counted(untraced, 'kernel')}"] * bool(untraced)
    text = f"No {'new ' * (len(new) < len(found))}error on ordinary inputs{so_far}"
    return Headline("edge" if remarks else "clean", "; ".join((text, *remarks)))
