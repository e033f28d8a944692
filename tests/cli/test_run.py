"""Options and exit statuses."""

import json
from collections import Counter

import pytest

from fuzzer.refs.catalogue import catalogue
from tests.cli.commands import rows
from tests.cli.sample import NARROW, copy_kernels, kernel_options

RUN = ("run", "--no-ray", "--workers", 1)


def counts(folder):
    total = Counter()
    for row in rows(folder, "coverage"):
        for column in ("cases", "elements", "passed"):
            total[row["op"], row["direction"], row["dtype"], row["layout"], column] += row[column]
    return total


def test_a_clean_run_exits_with_0_and_its_folder_can_be_read(cli, tmp_path):
    result = cli(*RUN, *NARROW, *kernel_options("correct"), "--cases", 20)
    assert result.status == 0
    assert result.stdout.startswith("no findings in 20 cases")
    (folder,) = (tmp_path / "ulpfuzz-out").iterdir()
    assert rows(folder, "failures") == []
    assert cli("triage", folder, "--json").stdout == "[]\n"
    assert cli("replay", folder).status == 0


@pytest.mark.parametrize(("bar", "status"), [("error", 0), ("EDGE", 1), ("accuracy", 1)])
def test_fail_on_sets_the_least_severity_that_counts(cli, bar, status):
    result = cli(*RUN, *NARROW, *kernel_options("wrong_on_nan"), "--cases", 400, "--fail-on", bar)
    assert result.stdout.startswith("EDGE")
    assert result.status == status


def test_a_run_that_judges_nothing_exits_with_2(cli):
    result = cli(*RUN, *NARROW, *kernel_options("refuses"), "--cases", 10)
    assert result.status == 2
    assert "no case was judged" in result.stderr


def test_a_duration_ends_the_run(cli):
    assert cli(*RUN, *NARROW, "--ops", "abs", "--duration", "200ms").status == 0


@pytest.mark.parametrize(("cases", "workers"), [(1, 2), (7, 3), (101, 2)])
def test_cases_is_exact(cli, tmp_path, cases, workers):
    cli(
        "run",
        "--no-ray",
        "--ops",
        "abs,floor",
        "--cases",
        cases,
        "--workers",
        workers,
        "--out",
        "o",
    )
    assert sum(row["cases"] for row in rows(tmp_path / "o", "coverage")) == cases


def test_one_seed_and_one_worker_give_one_run(cli, tmp_path):
    for out, seed in (("first", 5), ("again", 5), ("other", 6)):
        options = ("--cases", 300, "--timeout", "1000h", "--seed", seed, "--out", out)
        cli(*RUN, "--ops", "abs,floor", *options)
    assert counts(tmp_path / "first") == counts(tmp_path / "again") != counts(tmp_path / "other")


def test_coverage_is_by_op_dtype_direction_and_layout_and_adds_up(cli, tmp_path):
    spellings = ("--ops", "ABS", "--ops", "rel?", "--dtypes", "FP16, BF16,torch.Float32")
    cli(*RUN, *spellings, "--device", "CPU", "--cases", 1200, "--seed", 1, "--out", "o")
    coverage = rows(tmp_path / "o", "coverage")
    assert {(row["op"], row["direction"], row["dtype"]) for row in coverage} == {
        (op, direction, dtype)
        for op in ("abs", "relu")
        for direction in ("forward", "backward")
        for dtype in ("float16", "bfloat16", "float32")
    }
    for op in ("abs", "relu"):
        assert len({row["layout"] for row in coverage if row["op"] == op}) >= 5
    assert sum(row["cases"] for row in coverage) == 1200
    for row in coverage:
        verdicts = row["passed"] + row["failed"] + row["unsupported"] + row["inconclusive"]
        assert sum(row["ulp_histogram"]) <= row["cases"] == verdicts
    assert sum(sum(row["ulp_histogram"]) for row in coverage) > 600


def test_a_second_run_adds_to_a_folder(cli, tmp_path):
    for _ in range(2):
        cli(*RUN, *NARROW, *kernel_options("wrong"), "--cases", 20, "--out", "o")
    assert sum(row["cases"] for row in rows(tmp_path / "o", "coverage")) == 40
    findings = json.loads(cli("triage", "o", "--json").stdout)
    assert [finding["severity"] for finding in findings].count("error") == 1


def test_replay_follows_the_kernel_file(cli, tmp_path):
    file = copy_kernels(tmp_path)
    assert cli(
        *RUN, *NARROW, *kernel_options("wrong", file=file), "--cases", 20, "--out", "o"
    ).status
    assert cli("replay", "o").status == 1
    for source, status, words in (
        ("def wrong(x): return x.abs()", 0, "fixed: passes"),
        ("import ctypes; ctypes.string_at(0)", 2, "cannot run: importing"),
        ("", 2, "cannot run: unknown function"),
    ):
        file.write_text(source)
        result = cli("replay", "o")
        assert (result.status, words in result.stdout) == (status, True), result.stdout
    file.unlink()
    assert "does not exist" in cli("replay", "o").stdout


@pytest.mark.parametrize("module", ["helpers", "parts.helpers"])
def test_two_versions_of_a_kernel_each_get_their_own_modules(cli, tmp_path, module):
    for version, factor in (("old", 2), ("new", 1)):
        helpers = tmp_path / version / f"{module.replace('.', '/')}.py"
        helpers.parent.mkdir(parents=True)
        helpers.write_text(f"FACTOR = {factor}")
        (tmp_path / version / "k.py").write_text(
            f"import {module} as helpers\nf = lambda x: x.abs() * helpers.FACTOR"
        )
    kernels = "--kernel", "abs=old/k.py:f", "--kernel", "abs=new/k.py:f"
    cli(*RUN, *NARROW, *kernels, "--cases", 40, "--out", "o")
    assert {row["kernel"] for row in rows(tmp_path / "o", "failures")} == {"old/k.py:f"}


def test_ops_lists_the_catalogue(cli):
    listed = {op["name"]: op for op in json.loads(cli("ops", "--json").stdout)}
    assert listed.keys() == catalogue().keys()
    assert listed["softmax"]["signature"].startswith("softmax(input")
    assert (listed["softmax"]["gradient"], listed["argmax"]["gradient"]) == (True, False)
    assert len(cli("ops").stdout.splitlines()) == len(listed)


def test_version(cli):
    assert cli("--version").stdout.startswith("ulpfuzz 0.")
