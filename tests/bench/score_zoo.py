"""Scores the search on a zoo of kernels with known verdicts.

    python -m tests.bench.score_zoo [FILE.py ...] [--only GLOB] [--bug-s 10] [--ok-s 60]

Each kernel gets one worker. `bug_OP__what` has one planted fault, `two_OP__what` has two, and
`ok_OP__how` has none. Times run from the first case to the stored, minimized failure.
"""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from fuzzer.campaign.events import Stored
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.schedule import Budget
from fuzzer.campaign.workers import LocalWorkers
from fuzzer.model.selection import Selection
from fuzzer.model.verdict import at_least
from fuzzer.model.work import FORMS, Settings
from fuzzer.refs.formats import CASE_DTYPES
from fuzzer.supervise.supervisor import Supervisor
from fuzzer.triage.block import details, headline
from tests.campaign.harness import Campaign

ZOO = sorted((Path(__file__).parent / "zoo").glob("*.py"))
LAYOUT_ELEMENTS = 16


@dataclass(frozen=True)
class Specimen:
    name: str
    file: Path
    kind: str
    severity: str
    threshold: int | None
    needs: tuple[str, ...]

    @property
    def faults(self):
        return {"ok": 0, "bug": 1, "two": 2}[self.name.partition("_")[0]]

    @property
    def op(self):
        return self.name.partition("_")[2].partition("__")[0]


@dataclass
class Score:
    specimen: Specimen
    recorder: Recorder
    caught_s: float | None

    @property
    def findings(self):
        """Those as grave as the planted fault. A kernel may be inaccurate besides."""
        return [
            f for f in self.recorder.ledger.findings if at_least(f.severity, self.specimen.severity)
        ]

    @property
    def size(self):
        return min((f.numel for f in self.findings), default=None)

    @property
    def one_finding_each(self):
        directions = [f.direction for f in self.findings]
        return max(map(directions.count, directions), default=0) == self.specimen.faults

    @property
    def minimal(self):
        """None if the zoo does not say how small the case can be."""
        if self.specimen.threshold is not None:
            return self.size == self.specimen.threshold
        if self.specimen.kind == "layout":
            return self.size is not None and self.size <= LAYOUT_ELEMENTS
        return None


def specimens(files):
    for file in files:
        sys.path.insert(0, str(file.parent))
        for name, kernel in vars(importlib.import_module(file.stem)).items():
            if name.startswith(("bug_", "two_", "ok_")):
                marks = {"kind": "", "severity": "error", "threshold": None, "needs": ()}
                marks = {mark: getattr(kernel, mark, default) for mark, default in marks.items()}
                yield Specimen(name, file, **marks)


def score(specimen, budget, out, seed=0, float64=False, until_caught=False):
    settings = Settings(
        forms=frozenset(specimen.needs) & set(FORMS),
        dtypes=CASE_DTYPES if float64 or "float64" in specimen.needs else (),
        huge_offsets="huge" in specimen.needs,
        timeout_s=1 if specimen.kind == "crash" else 10,
    )
    selection = Selection(
        kernels=(f"{specimen.op}={specimen.file}:{specimen.name}",), devices=("cpu",)
    )
    survey, pool = Supervisor(settings).survey(selection), LocalWorkers(settings, ["cpu"], 1)
    campaign = Campaign(f"{out}/{specimen.name}", survey.targets, pool, seed, survey)
    result = Score(specimen, campaign.recorder, None)
    campaign.pool.start()
    started = time.monotonic()

    def watch(event):
        if isinstance(event, Stored) and result.caught_s is None and result.findings:
            result.caught_s = time.monotonic() - started

    campaign.run(budget, [watch], lambda: until_caught and result.caught_s is not None)
    return result


def is_expected(result):
    faulty = result.specimen.faults > 0
    return result.one_finding_each and (not faulty or result.minimal is not False)


def print_row(result):
    specimen, recorder = result.specimen, result.recorder
    words = ("caught", "MISSED") if specimen.faults else ("FALSE ALARM", "clean")
    seconds = "" if result.caught_s is None else f"{result.caught_s:.2f}"
    size = "" if result.size is None else f"{result.size}{'!' * (result.minimal is False)}"
    count = f"{len(result.findings)}{'!' * (not result.one_finding_each)}"
    lesser = len(recorder.ledger.findings) - len(result.findings)
    columns = words[not result.findings], seconds, size, count, lesser, recorder.total.cases
    print(f"{specimen.name:<62}" + "".join(f"{column:>10}" for column in columns), flush=True)
    for trouble in {incident.message for incident in recorder.incidents["own_fault"]}:
        print(trouble)


def print_totals(results):
    bugs = [r for r in results if r.specimen.faults]
    caught = [r for r in bugs if r.findings]
    if caught:
        times = [r.caught_s for r in caught]
        sized = [r.minimal for r in caught if r.minimal is not None]
        print(f"caught {len(caught)} of {len(bugs)}", end="; ")
        print(f"median {statistics.median(times):.2f} s, slowest {max(times):.2f} s")
        print(f"one finding per fault and direction: {sum(r.one_finding_each for r in bugs)}")
        print(
            f"shrunk to the threshold or {LAYOUT_ELEMENTS} elements: {sum(sized)} of {len(sized)}"
        )
    if correct := [r for r in results if not r.specimen.faults]:
        alarms, cases = sum(bool(r.findings) for r in correct), 0
        cases += sum(r.recorder.total.cases for r in correct)
        print(f"false alarms: {alarms} of {len(correct)} correct kernels, in {cases:,} cases")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, default=ZOO)
    parser.add_argument("--only", action="append", help="a glob of kernel names")
    parser.add_argument("--bug-s", type=float, default=10, help="seconds for a faulty kernel")
    parser.add_argument("--ok-s", type=float, default=60, help="seconds for a correct kernel")
    parser.add_argument("--jobs", type=int, default=1, help="at most one for each core")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--float64", action="store_true", help="draw float64 cases too")
    parser.add_argument("--until-caught", action="store_true", help="stop at a kernel's first")
    parser.add_argument("--out", help="keep the campaigns here")
    parser.add_argument("--explain", action="count", help="show unexpected findings; twice for all")
    args = parser.parse_args()
    chosen = [
        specimen
        for specimen in specimens([file.resolve() for file in args.files])
        if any(fnmatch(specimen.name, glob) for glob in args.only or "*")
    ]
    header = "verdict", "seconds", "elements", "findings", "lesser", "cases"
    print(f"{'kernel':<62}" + "".join(f"{column:>10}" for column in header))
    results = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:

        def run(specimen):
            budget = Budget(args.bug_s if specimen.faults else args.ok_s)
            return score(
                specimen, budget, args.out or scratch, args.seed, args.float64, args.until_caught
            )

        for result in pool.map(run, chosen):
            results.append(result)
            print_row(result)
            if args.explain and (args.explain > 1 or not is_expected(result)):
                for finding in result.recorder.ledger.findings:
                    failure = result.recorder.ledger.clearest[finding.finding]
                    print(headline(finding), *details(finding, failure)[1:], sep="\n")
    print_totals(results)
    return int(any(bool(r.findings) != bool(r.specimen.faults) for r in results))


if __name__ == "__main__":
    sys.exit(main())
