"""The order and the length of what `triage` prints."""

import json
import re
from dataclasses import replace

import pytest

from fuzzer.store.folder import Folder
from fuzzer.store.rows import failure_row
from tests.store.made import case_of, failure, operand


def made(name, cause, severity="error", error=2.0, value=1.0, **severities):
    plain = failure(name, severity, case=case_of(operand([value] * 3)))
    verdict = replace(plain.verdict, mismatch=replace(plain.verdict.mismatch, rel_linf=error))
    own = replace(plain.cause, category=cause, severities=severities)
    return failure_row(replace(plain, verdict=verdict, cause=own))


@pytest.fixture
def store(tmp_path):
    return lambda *rows: Folder.create(str(tmp_path / "out")).append("failures", rows)


def names(result):
    return re.findall(r"(?m)^[A-Z]+ \w{10}  abs: wrong values (\S+)", result.stdout)


def test_memory_faults_and_crashes_lead_and_the_rest_go_by_how_wrong_and_how_ordinary(cli, store):
    store(
        made("slight", "logic", error=1e-4),
        made("harsh", "logic", value=2000),
        made("plain", "logic"),
        made("lesser", "memory", "edge"),
        made("crash", "crash", value=2000),
        made("overrun", "memory", error=1e-6, value=1e6),
    )
    order = ["overrun", "crash", "plain", "harsh", "slight", "lesser"]
    assert names(cli("triage", "out")) == order
    assert [
        f["title"].split()[-1] for f in json.loads(cli("triage", "out", "--json").stdout)
    ] == order


def test_a_long_list_is_cut_by_class_and_nothing_is_lost(cli, store):
    kinds = [("memory", "error", 6), ("tf32", "error", 50), ("precision", "accuracy", 300)]
    store(*(made(f"{c}{i}", c, severity) for c, severity, count in kinds for i in range(count)))
    short = cli("triage", "out")
    assert [name.rstrip("0123456789") for name in names(short)] == ["memory"] * 6 + ["tf"] * 4
    assert "tf32 (4 of 50)" in short.stdout and "accuracy: 300 precision" in short.stdout
    assert len(names(cli("triage", "out", "--all"))) == 356
    assert len(json.loads(cli("triage", "out", "--json").stdout)) == 356
    assert len(names(cli("triage", "out", "--cause", "TF32"))) == 50
    refused = cli("triage", "out", "--cause", "memroy")
    assert (refused.status, "memory" in refused.stderr) == (2, True)


def test_a_finding_is_listed_under_every_dtype_that_fails(cli, store):
    store(made("mixed", "logic", float32="error", float16="edge", bfloat16="passed"))
    assert "(float32; edge in float16)" in cli("triage", "out", "--dtype", "fp16").stdout
    assert not names(cli("triage", "out", "--dtype", "bf16"))
    (finding,) = json.loads(cli("triage", "out", "--json").stdout)
    assert finding["severities"] == {"float32": "error", "float16": "edge"}
