"""What was stored in format version 2 must open whole in every release. Never change `v2/`."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import fuzzer

V2 = Path(__file__).with_name("v2")
FINDINGS = json.loads((V2 / "triage.json").read_text())


@pytest.fixture(autouse=True)
def _copied(tmp_path):
    shutil.copytree(V2, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["campaign", "verified"])
def test_every_stored_value_is_read(tmp_path, name):
    campaign, tables = fuzzer.load(tmp_path / name), list((V2 / name).iterdir())
    assert len(tables) == 11
    for table in tables:
        stored = pq.read_table(table)
        read = campaign.table(table.name, stored.column_names)
        assert sorted(map(repr, read.to_pylist())) == sorted(map(repr, stored.to_pylist()))


def test_triage_gives_what_it_gave_and_every_finding_is_shown(cli):
    now = json.loads(cli("triage", "campaign", "verified", "--json").stdout)
    now = {f["finding"]: f for f in now}
    assert len(now) == len(FINDINGS)
    assert [{key: now[old["finding"]][key] for key in old} for old in FINDINGS] == FINDINGS
    for old in FINDINGS:
        folder = "verified" if old["kernel"] == "solution.py" else "campaign"
        assert old["finding"] in cli("show", folder, old["finding"]).stdout
        compile(cli("repro", folder, old["finding"]).stdout, "bug.py", "exec")
    assert cli("report", "campaign", "verified", "--html", "report.html").status == 0
    assert "1 of 1 solution failed" in Path("report.html").read_text()


@pytest.mark.slow
def test_its_cases_replay_and_its_known_issues_still_excuse(cli):
    replayed = json.loads(cli("replay", "campaign", "--json").stdout)
    assert {each["result"] for each in replayed} == {"still failing"}
    only = ("--kernel", "abs=kernels.py:tail", "--direction", "forward", "--cases", 40)
    assert cli("run", "--config", "campaign.toml", *only).status == 1
    result = cli("run", "--config", "campaign.toml", *only, "--known", "ulpfuzz-known.toml")
    assert (result.status, "known: " in result.stdout) == (0, True)
