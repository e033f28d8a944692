"""From a campaign to a filed bug, and to the proof of its fix."""

import json
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest

import fuzzer
from fuzzer.kernels.loading import import_file
from tests.cli.commands import LOG_IMPORTS, run_command
from tests.cli.sample import NARROW, kernel_options
from tests.repro.standalone import Runner, without_ulpfuzz
from tests.triage.faulty import HOSTILE

FAULTY = ("tail", "on_nan", "raises", "flaky", "stateful")


def run(cli, out, *functions, more=()):
    options = ("--no-ray", "--workers", 1, "--cases", 150 * len(functions), "--out", out, *NARROW)
    return cli("run", *options, *kernel_options(*functions, file="faulty.py"), *more)


def listed(cli, *arguments):
    return {
        f["kernel"].rpartition(":")[2]
        for f in json.loads(cli("triage", *arguments, "--json").stdout)
    }


def test_triage_ranks_filters_and_says_what_a_pass_is_worth(cli, found):
    lines = cli("triage", "old").stdout.splitlines()
    severities = [line.split()[0] for line in lines if re.match("[A-Z]+ ", line)]
    assert severities == sorted(severities, key=["ERROR", "EDGE", "ACCURACY"].index)
    (clean,) = (line for line in lines if line.startswith("clean"))
    assert re.search(r"faulty.py:correct .* relative error of \d.\de-07 in float32", clean)
    assert listed(cli, "old") == listed(cli, "old", "--op", "AB*", "--dtype", "FP32") == set(FAULTY)
    assert listed(cli, "old", "--severity", "edge", "--backend", "user", "--device", "cpu") == {
        "on_nan"
    }
    for option in (
        ("--op", "exp"),
        ("--device", "cuda"),
        ("--dtype", "bf16"),
        ("--status", "known"),
    ):
        assert listed(cli, "old", *option) == set()
    cli("triage", "old", "--severity", "eror").assert_refused("error")


def test_several_campaigns_are_read_as_one_without_torch_or_ray(cli, found, tmp_path):
    run(cli, "new", "tail")
    both = run_command("triage", "old", "new", "--json", cwd=tmp_path, env=LOG_IMPORTS)
    assert not both.imported & {"torch", "ray", "hypothesis"}
    seen = [
        {f["finding"]: f["seen"] for f in json.loads(text)}
        for text in (both.stdout, cli("triage", "old", "--json").stdout)
    ]
    assert seen[0].keys() == seen[1].keys()
    assert seen[0][found["tail"]] > seen[1][found["tail"]]


def test_show_says_where_the_errors_lie(cli, found):
    assert "1 of 5 elements: the last element" in cli("show", "old", found["tail"][:5]).stdout
    assert not re.search("[\x00\x1b]", cli("show", "old", found["raises"]).stdout)


def test_each_script_fails_until_the_kernel_is_mended(cli, found, mend, tmp_path):
    scripts = {name: cli("repro", "old", found[name]).stdout for name in FAULTY}
    with closing(Runner(tmp_path)) as runner:
        failing = {name: runner.run(script) for name, script in scripts.items()}
        assert {status for status, _ in failing.values()} == {1}
        assert [name for name, (_, text) in failing.items() if "Traceback" in text] == ["raises"]
        mend()
        assert {name: runner.run(s)[0] for name, s in scripts.items()} == dict.fromkeys(FAULTY, 0)


def test_a_script_can_be_a_test_or_lie_in_a_report(cli, found, mend, tmp_path):
    cli("repro", "old", found["tail"], "--pytest", "--out", "test_bug.py")
    test = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_bug.py"]

    def outcome():
        return subprocess.run(
            test, env=without_ulpfuzz(tmp_path), capture_output=True, text=True
        ).stdout

    assert "1 failed" in outcome()
    mend()
    assert "1 passed" in outcome()
    report = cli("repro", "old", found["raises"], "--markdown").stdout
    assert cli("repro", "old", found["raises"]).stdout in report
    assert "torch" in report and "\x1b" not in report
    outside_code = re.sub(r"(?ms)^(`{3,}).*?^\1$", "", report)
    assert "<img" not in outside_code


def test_replay_tells_failing_flaky_fixed_and_cannot_run(cli, found, mend):
    def states(*arguments):
        result = cli("replay", "old", "--json", *arguments)
        by_id = {each["finding"]: each["result"] for each in json.loads(result.stdout)}
        return result.status, {name: by_id[id_] for name, id_ in found.items() if id_ in by_id}

    assert states() == (1, dict.fromkeys(FAULTY, "still failing") | {"flaky": "flaky"})
    assert re.match(r"importing /.*faulty.py\n", cli("replay", "old", found["tail"]).stderr)
    assert states(found["tail"], "--backend", "torch") == (0, {"tail": "fixed"})
    assert states(found["tail"], "--kernel", "gone.py:f", "--bisect") == (
        125,
        {"tail": "cannot run"},
    )
    mend()
    assert states("--save") == (0, dict.fromkeys(FAULTY, "fixed"))
    assert listed(cli, "old", "--status", "fixed") == set(FAULTY)


def test_a_known_issue_passes_until_another_comes_and_is_reported_once_fixed(cli, found, mend):
    known, file = ("--known", "ulpfuzz-known.toml"), Path("ulpfuzz-known.toml")
    assert cli("accept", "old", found["tail"], "--reason", "first").status == 0
    file.write_text(f"# ours\n{file.read_text()}", "utf-8-sig", newline="\r\n")
    assert "updated" in cli("accept", "old", found["tail"], "--reason", 'issue "12"').stdout
    assert (file.read_text().count("[[issue]]"), "# ours" in file.read_text()) == (1, True)
    assert listed(cli, "old", "--status", "known") == {"tail"}
    result = run(cli, "a", "tail", more=known)
    assert (result.status, 'issue "12"' in result.stdout) == (0, True)
    assert run(cli, "b", "tail", "raises", more=known).status == 1
    mend()
    assert f"fixed: {found['tail']}" in run(cli, "c", "tail", more=known).stdout


def test_check_lets_a_known_issue_pass(cli, found):
    cli("accept", "old", found["tail"], "--reason", "later", "--known", "k.toml")
    tail = import_file(Path("faulty.py").resolve()).module.tail
    options = {"dtypes": ["float32"], "direction": "forward", "cases": 60, "seed": 1, "out": None}
    with pytest.raises(AssertionError, match="wrong values"):
        fuzzer.check(tail, "abs", **options)
    assert "later" in str(fuzzer.check(tail, "abs", known="k.toml", **options))


@pytest.mark.parametrize(
    ("edit", "word"),
    [
        (lambda text: text.replace("version = 1", "version = 2"), "version 2"),
        (lambda text: text.replace("reason =", "reson ="), "reason"),
        (lambda text: text[: text.index("[[issue]]") + 5], "k.toml"),
    ],
)
def test_a_damaged_known_issues_file_is_refused(cli, found, edit, word):
    cli("accept", "old", found["tail"], "--reason", "later", "--known", "k.toml")
    Path("k.toml").write_text(edit(Path("k.toml").read_text()))
    cli("triage", "old", "--known", "k.toml").assert_refused(word)


def test_junit_has_a_case_for_each_kernel(found, tmp_path):
    cases = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase")
    failures = {"".join(case.attrib.values()): case.find("failure") for case in cases}
    failing = {
        name
        for name in (*FAULTY, "correct")
        for key, f in failures.items()
        if f":{name}" in key and f is not None
    }
    assert (len(cases), failing) == (6, set(FAULTY) - {"on_nan"})
    assert any(f is not None and HOSTILE[:40] in f.text for f in failures.values())


def test_diff_says_fixed_only_after_a_replay(cli, found, mend):
    def changes(*arguments):
        result = cli("diff", *arguments, "--json")
        return result.status, {
            (c["kernel"].rpartition(":")[2], c["change"]) for c in json.loads(result.stdout)
        }

    run(cli, "before", "tail")
    run(cli, "worse", "tail", "raises")
    assert changes("before", "worse") == (1, {("tail", "unchanged"), ("raises", "new")})
    mend()
    run(cli, "after", "tail")
    assert ("tail", "unverified") in changes("before", "after")[1]
    assert ("tail", "fixed") in changes("before", "after", "--replay")[1]


def test_diff_sees_a_shift_in_accuracy_that_is_no_finding(cli, found, mend):
    sweep = ("sweep", "--no-ray", "--workers", 1, "--dtypes", "bf16", "--direction", "forward")
    cli(*sweep, "--kernel", "exp=faulty.py:slow_to_round", "--out", "before")
    mend()
    cli(*sweep, "--kernel", "exp=faulty.py:slow_to_round", "--out", "after")
    assert "more accurate: faulty.py:slow_to_round" in cli("diff", "before", "after").stdout
    assert "less accurate" in cli("diff", "after", "before").stdout


def test_load_rebuilds_the_tensors_of_a_failure(found, tmp_path):
    campaign = fuzzer.load(tmp_path / "old")
    assert set(campaign.findings()["finding"].to_pylist()) >= set(found.values())
    assert sum(campaign.table("coverage", ["cases"])["cases"].to_pylist()) == 1800
    case = campaign.case(found["tail"])
    assert (
        case.tensors["input"].abs().double().tolist()
        == case.expected.tolist()
        != case.actual.tolist()
    )
    assert campaign.case(found["stateful"]).earlier
    with pytest.raises(ValueError, match="coverage"):
        campaign.table("covrage")


def test_the_recipes_of_the_manual_run(found, tmp_path, monkeypatch, capsys):
    text = (Path(__file__).parents[2] / "docs/triage.md").read_text()
    recipes = re.findall(r"(?s)```python\n(.*?)```", text.partition("## Your own queries")[2])
    monkeypatch.chdir(tmp_path)
    Path("old").rename("out")
    assert len(recipes) == 3
    for recipe in recipes:
        exec(recipe, {})
        assert "abs" in capsys.readouterr().out
