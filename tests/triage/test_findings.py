from collections import Counter

import pytest

from fuzzer.model.failure import Target
from fuzzer.model.report import Report, Sighting
from fuzzer.model.work import Device
from fuzzer.refs.errors import InputError
from fuzzer.store.folder import Folder
from fuzzer.store.rows import failure_row
from fuzzer.triage.findings import read_findings, resolve
from tests.campaign.harness import recorder_for
from tests.store.made import failure


@pytest.fixture
def folder(tmp_path):
    return Folder.create(str(tmp_path))


def test_findings_rank_by_severity_then_by_sightings_in_a_run_and_after_it(folder):
    seen = {("rare", "error"): 2, ("slight", "accuracy"): 900, ("common", "error"): 50}
    seen["odd", "edge"] = 70
    recorder, _ = recorder_for(folder.location, [])
    for (trigger, severity), count in seen.items():
        made = failure(trigger, severity)
        report = Report(sightings=Counter({Sighting("", made.finding): count}))
        recorder.count(Target(made.kernel, "forward"), Device("cpu", "", "", ""), report)
        recorder.accept(made)
    recorder.close("finished")
    findings = read_findings(folder)
    ranked = [(finding.title.split()[-1], finding.seen) for finding in findings]
    assert ranked == [("common", 50), ("rare", 2), ("odd", 70), ("slight", 900)]
    assert findings == recorder.ledger.findings


def test_a_finding_is_shown_by_its_gravest_then_smallest_failure(folder):
    members = {
        "lesser": failure(severity="edge", numel=1, dtype="bfloat16"),
        "unshrunk": failure(numel=2, minimized=False),
        "double": failure(numel=2, dtype="float64"),
        "best": failure(numel=4, dtype="float16"),
        "larger": failure(numel=9),
    }
    folder.append("failures", [{"id": id_, **failure_row(f)} for id_, f in members.items()])
    (finding,) = read_findings(folder)
    assert (finding.failure, finding.severity, finding.seen) == ("best", "error", 5)
    assert finding.dtypes == ["float32", "float16", "float64"]


def test_an_id_may_be_cut_short_and_may_name_one_failure(folder):
    ids = [("ab12", "f001"), ("ab34", "f002"), ("ab34", "e003")]
    rows = [failure_row(failure(numel=3 + i)) for i in range(3)]
    folder.append(
        "failures", [r | {"finding": f, "id": i} for r, (f, i) in zip(rows, ids, strict=True)]
    )
    findings = read_findings(folder)

    def resolved(prefix):
        finding, failure_id = resolve(folder, findings, prefix)
        return finding.finding, failure_id

    assert [resolved(prefix) for prefix in ("ab1", " AB3 ", "e")] == ids
    for prefix, complaint in (("ab", "starts 2 ids"), ("f00", "starts 2"), ("c", "no finding")):
        with pytest.raises(InputError, match=complaint):
            resolved(prefix)
