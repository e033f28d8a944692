"""Takes up an unfinished campaign from its folder. The tables are the only checkpoint."""

import hashlib
import secrets
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from fuzzer.campaign.ledger import Ledger
from fuzzer.campaign.schedule import Budget, Key, key_of
from fuzzer.model.report import Tally
from fuzzer.model.selection import Survey
from fuzzer.model.sweep import Swept
from fuzzer.model.verdict import STATUSES
from fuzzer.model.work import Settings
from fuzzer.search.run_queue import Experience
from fuzzer.store.folder import Folder, new_id
from fuzzer.store.sweeps import Subject, merged
from fuzzer.triage.findings import LIGHT_COLUMNS, read_failures
from fuzzer.triage.progress import read_progress


@dataclass
class Checkpoint:
    """Where a run begins: at the start of a campaign, or in the middle of one."""

    campaign: str
    plan: str
    seed: int
    ledger: Ledger
    stream: int = 0  # 0 for the first run of this plan and seed, so that a seed repeats a run
    runs: int = 0  # of this campaign before
    spent_s: float = 0
    totals: defaultdict[Key, Tally] = field(default_factory=lambda: defaultdict(Tally))
    experience: defaultdict[tuple[str, Key], Experience] = field(
        default_factory=lambda: defaultdict(Experience)
    )
    retried: set[tuple[str, str]] = field(default_factory=set)  # finding, accelerator type
    swept: dict[Subject, Swept] = field(default_factory=dict)
    unjudged: list[tuple[str, str, dict[str, int]]] = field(default_factory=list)  # kernel, op, why

    @property
    def cases(self) -> int:
        return sum(tally.cases for tally in self.totals.values())

    def left_of(self, budget: Budget) -> Budget:
        duration_s = max(budget.duration_s - self.spent_s, 0)
        return replace(budget, duration_s=duration_s, cases=max(budget.cases - self.cases, 0))


def fresh(seed: int | None, plan: str = "") -> Checkpoint:
    campaign = new_id()
    seed = secrets.randbelow(10**9) if seed is None else seed
    return Checkpoint(campaign, plan, seed, Ledger(campaign))


def plan_of(survey: Survey, settings: Settings, to_sweep: bool = False) -> str:
    """The same for two commands that test the same code in the same way, for however long."""
    targets = sorted((*key_of(t), t.device, survey.dtypes[t.kernel]) for t in survey.targets)
    kinds = sorted({device.partition(":")[0] for device in survey.devices})
    ways = sorted(settings.forms), settings.huge_offsets, settings.model_sizes, to_sweep
    plan = (targets, kinds, ways, survey.revision)
    return hashlib.sha256(repr(plan).encode(errors="replace")).hexdigest()[:16]


def take_up(folder: Folder, plan: str, seed: int | None) -> Checkpoint:
    runs = folder.read("runs", where=pc.field("plan") == plan).sort_by("started").to_pylist()
    runs = [run for run in runs if seed in (None, run["seed"])]
    if not runs:
        return fresh(seed, plan)
    last, stream = runs[-1], 1 + secrets.randbelow(2**63)
    if last["state"] == "finished":
        checkpoint = fresh(seed, plan)
        checkpoint.stream = 0 if seed is None else stream
        return checkpoint
    own = [run for run in runs if run["campaign"] == last["campaign"]]
    is_ours = pc.field("campaign") == last["campaign"]
    rows = folder.read("failures", [*LIGHT_COLUMNS, "campaign"], is_ours).sort_by("time")
    if folder.damaged:  # a failure whose case is lost has to be found again
        whole = (id_ for part in folder.scan("failures") for id_ in part["id"].to_pylist())
        rows = rows.filter(pc.field("id").isin(pa.array(whole, pa.string())))
    ledger = Ledger(last["campaign"], rows.to_pylist())
    checkpoint = Checkpoint(last["campaign"], plan, last["seed"], ledger, stream, len(own))
    checkpoint.spent_s = sum(run["seconds"] for run in own)
    clearest = read_failures(folder, [finding.failure for finding in ledger.findings])
    ledger.clearest = {failure.finding: failure for failure in clearest.values()}
    _recall_work(folder, checkpoint, is_ours)
    _recall_fingerprints(folder, checkpoint, is_ours)
    retrials = folder.read("retrials", where=is_ours).to_pylist()
    checkpoint.retried = {(row["finding"], row["accelerator"]) for row in retrials}
    checkpoint.swept = merged(folder.read("sweeps", where=is_ours).to_pylist())
    targets = folder.read("targets", where=is_ours).to_pylist()
    checkpoint.unjudged = [(row["kernel"], row["op"], dict(row["unjudged"])) for row in targets]
    return checkpoint


def _recall_work(folder: Folder, checkpoint: Checkpoint, is_ours: pc.Expression) -> None:
    names, counts = ["accelerator", "kernel", "op", "direction"], ["elements", *STATUSES]
    coverage = folder.read("coverage", ["campaign", *names, *counts], is_ours)
    for row in coverage.group_by(names).aggregate([(c, "sum") for c in counts]).to_pylist():
        key = row["kernel"], row["op"], row["direction"]
        verdicts = Counter[str]({status: row[f"{status}_sum"] for status in STATUSES})
        tally = Tally(+verdicts, row["elements_sum"])
        checkpoint.totals[key].add(tally)
        checkpoint.experience[row["accelerator"], key].cases = tally.cases
    for place, progress in read_progress(folder, checkpoint.campaign).items():
        checkpoint.experience[place].progress = progress


def _recall_fingerprints(folder: Folder, checkpoint: Checkpoint, is_ours: pc.Expression) -> None:
    """Only those of minimized findings: the others get another chance."""
    keys = {}
    for row in checkpoint.ledger.rows():
        if row["minimized"]:
            keys[row["finding"]] = key = row["kernel"], row["op"], row["direction"]
            checkpoint.experience[row["accelerator"], key].known[row["fingerprint"]] = row[
                "finding"
            ]
    for row in folder.read("sightings", where=is_ours).to_pylist():
        finding, accelerator = row["finding"], row["accelerator"]
        checkpoint.ledger.seen[finding] += row["count"]
        if finding in keys and checkpoint.ledger.has(finding, "accuracy", accelerator):
            experience = checkpoint.experience[accelerator, keys[finding]]
            experience.known.setdefault(row["fingerprint"], finding)
            experience.seen[row["fingerprint"]] += row["count"]
