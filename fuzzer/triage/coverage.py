"""What a campaign ran, and what that leaves unproved."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow.compute as pc

from fuzzer.model.report import Tally
from fuzzer.model.verdict import STATUSES, ULP_BOUNDS
from fuzzer.store.campaigns import Source
from fuzzer.triage.out_of_memory import OutOfMemory, out_of_memory
from fuzzer.triage.standing import Filter


def name_of(kernel: str, backend: str, op: str) -> str:
    return f"{kernel} as {op}" if backend == "user" else kernel


class Tested(NamedTuple):
    kernel: str
    backend: str
    op: str
    direction: str

    @property
    def label(self) -> str:
        return f"{name_of(*self[:3])} {self.direction}"


@dataclass
class Work:
    """On one kernel in one direction. A dtype that was meant to run and did not has no cases."""

    by_dtype: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    narrowings: list[str] = field(default_factory=list)
    unjudged: Counter[str] = field(default_factory=Counter)

    @property
    def total(self) -> Tally:
        total = Tally()
        for tally in self.by_dtype.values():
            total.add(tally)
        return total


def state_of(tally: Tally) -> str:
    """One of "judged", "inconclusive", "unsupported" and "never reached"."""
    is_swept = tally.elements and not tally.cases
    if is_swept or tally.verdicts["passed"] + tally.verdicts["failed"]:
        return "judged"
    return next((s for s in ("inconclusive", "unsupported") if tally.verdicts[s]), "never reached")


def read_work(source: Source, wanted: Filter | None = None) -> dict[Tested, Work]:
    wanted = wanted or Filter()
    work: defaultdict[Tested, Work] = defaultdict(Work)
    names = [*Tested._fields, "dtype", "device", "accelerator"]
    table = source.read("coverage", [*names, "elements", *STATUSES, "ulp_histogram", "caught"])
    buckets = [f"bucket {i}" for i in range(len(ULP_BOUNDS))]
    for i, bucket in enumerate(buckets):
        table = table.append_column(bucket, pc.list_element(table["ulp_histogram"], i))
    sums = [(column, "sum") for column in ("elements", *STATUSES, *buckets)]
    for row in table.group_by(names).aggregate([*sums, ("caught", "min")]).to_pylist():
        places = [row["device"], row["accelerator"]]
        if wanted.admits_work(row["op"], row["backend"], [row["dtype"]], places):
            verdicts = Counter[str]({status: row[f"{status}_sum"] for status in STATUSES})
            tally = Tally(+verdicts, row["elements_sum"], [row[f"{b}_sum"] for b in buckets])
            tally.caught = row["caught_min"] or math.inf
            work[Tested(*(row[name] for name in Tested._fields))].by_dtype[row["dtype"]].add(tally)
    for row in source.read("targets").to_pylist():
        tested = Tested(*(row[name] for name in Tested._fields))
        dtypes = [
            t for t in row["dtypes"] if wanted.admits_work(row["op"], row["backend"], [t], [])
        ]
        if dtypes and (tested in work or not wanted.devices):
            for dtype in dtypes:
                work[tested].by_dtype.setdefault(dtype, Tally())
            work[tested].narrowings = row["narrowings"]
            work[tested].unjudged.update(dict(row["unjudged"]))
    return dict(sorted(work.items()))


def out_of_memory_in(work: dict[Tested, Work]) -> list[OutOfMemory]:
    return out_of_memory((tested.kernel, tested.op, own.unjudged) for tested, own in work.items())


def unproved(work: dict[Tested, Work]) -> dict[str, list[str]]:
    """What has no judged case, by why."""
    gaps = defaultdict(list)
    for tested, own in work.items():
        for state, dtypes in _by_state(own):
            some = f" ({', '.join(dtypes)})" if len(dtypes) < len(own.by_dtype) else ""
            gaps[state].append(tested.label + some)
    return dict(gaps)


def _by_state(work: Work) -> Iterator[tuple[str, list[str]]]:
    for state in ("unsupported", "inconclusive", "never reached"):
        if dtypes := [dtype for dtype, tally in work.by_dtype.items() if state_of(tally) == state]:
            yield state, dtypes


def sensitivity(work: Work, only: str = "") -> str:
    """In words, the least relative error that was seen to be caught."""
    caught = {dtype: t.caught for dtype, t in work.by_dtype.items() if math.isfinite(t.caught)}
    return ", ".join(
        f"{error:.1e} in {dtype}" for dtype, error in sorted(caught.items()) if only in ("", dtype)
    )
