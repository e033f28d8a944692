"""What was stored in format version 1 must open whole in every release. Never change `v1/`."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import fuzzer

V1 = Path(__file__).with_name("v1")
FINDINGS = json.loads((V1 / "triage.json").read_text())


@pytest.fixture(autouse=True)
def _copied(tmp_path):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)


def test_every_stored_value_is_read(tmp_path):
    campaign, files = fuzzer.load(tmp_path / "campaign"), list(V1.glob("campaign/*/*.parquet"))
    assert len({file.parent for file in files}) >= 7
    for table in {file.parent for file in files}:
        stored = pq.read_table(table)
        read = campaign.table(table.name, stored.column_names)
        assert sorted(map(repr, read.to_pylist())) == sorted(map(repr, stored.to_pylist()))


def test_triage_gives_what_it_gave(cli):
    now = {f["finding"]: f for f in json.loads(cli("triage", "campaign", "--json").stdout)}
    assert len(now) == len(FINDINGS)
    assert [{key: now[old["finding"]][key] for key in old} for old in FINDINGS] == FINDINGS
    assert next(iter(now.values()))["cause"] == "crash"
    assert "all 2^16" in cli("triage", "campaign", "--sweeps").stdout


def test_every_error_is_shown_written_as_a_script_and_replayed(cli):
    for finding in (f["finding"] for f in FINDINGS if f["severity"] == "error"):
        assert finding in cli("show", "campaign", finding).stdout
        compile(cli("repro", "campaign", finding).stdout, "bug.py", "exec")
        (replayed,) = json.loads(cli("replay", "campaign", finding, "--json").stdout)
        assert replayed["result"] == "still failing"
    assert cli("report", "campaign", "--html", "report.html").status == 0


def test_the_campaign_file_and_the_known_issues_still_work(cli):
    only = ("--kernel", "abs=kernels.py:tail", "--direction", "forward", "--cases", 40)
    assert cli("run", "--config", "campaign.toml", *only).status == 1
    result = cli("run", "--config", "campaign.toml", *only, "--known", "ulpfuzz-known.toml")
    assert (result.status, "known: " in result.stdout) == (0, True)


def test_an_old_id_finds_its_bug_in_a_new_campaign_and_in_a_diff(cli):
    old = next(f for f in FINDINGS if f["kernel"].endswith(":softmax") and f["severity"] == "error")
    only = ("--kernel", "softmax=kernels.py:softmax", "--direction", old["direction"])
    cli("run", "--config", "campaign.toml", *only, "--cases", 200, "--out", "new")
    shown = cli("show", "new", old["finding"])
    assert (shown.status, "softmax: " in shown.stdout) == (0, True), shown.stderr
    changes = json.loads(cli("diff", "campaign", "new", "--json").stdout)
    errors = [c["change"] for c in changes if (c["op"], c.get("severity")) == ("softmax", "error")]
    assert "unchanged" in errors
