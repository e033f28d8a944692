"""The same command, after the driver was killed, stopped or ran out of disk."""

import signal
import subprocess
from collections import Counter

import pytest

from fuzzer.store.schema import SCHEMAS
from tests.cli.commands import ULPFUZZ, Command, missing, require, rows, run_command
from tests.cli.sample import NARROW, copy_kernels, kernel_options

RUN = ("run", "--no-ray", "--workers", 1, *NARROW, "--out", "o")

LOGGING = """
import hashlib, os
from kernels import wrong

def f(x):
    if x.numel() > 200 and len(x.unique()) > 100:  # no two draws give such a tensor by chance
        with open(os.environ["LOG"], "a") as log:
            print(hashlib.sha256(x.contiguous().numpy().tobytes()).hexdigest(), file=log)
    return x.abs()
"""


def cases_in(folder):
    return sum(row["cases"] for row in rows(folder, "coverage"))


def errors_in(folder):
    return {row["finding"] for row in rows(folder, "failures") if row["severity"] == "error"}


@pytest.mark.slow
def test_a_killed_driver_resumes_with_its_findings_and_with_new_cases(tmp_path):
    copy_kernels(tmp_path)
    (tmp_path / "k.py").write_text(LOGGING)
    options = (*RUN, "--kernel", "abs=k.py:f", "--kernel", "abs=k.py:wrong")
    out = tmp_path / "o"
    with Command(*options, "--cases", 10**9, cwd=tmp_path, env={"LOG": "first"}) as command:
        finding = command.says(r"found (\w+)")[1]
        command.until(lambda: cases_in(out), "counts to be saved")
        second = run_command(*options, cwd=tmp_path)
        second.assert_refused(f"in use by process {command.process.pid}")
        command.process.kill()
        command.finish()
    before, found = cases_in(out), errors_in(out)
    result = run_command(*options, "--cases", before + 2000, cwd=tmp_path, env={"LOG": "second"})
    assert (result.status, f"resuming after {before:,} cases" in result.stderr) == (1, True)
    assert f"found {finding}" not in result.stderr
    assert f"ERROR {finding}" in result.stdout
    assert (cases_in(out), errors_in(out)) == (before + 2000, found)
    assert max(Counter(repr(row["inputs"]) for row in rows(out, "failures")).values()) == 1
    first, second = (set((tmp_path / log).read_text().split()) for log in ("first", "second"))
    assert len(second) > 20
    assert not first & second
    assert {path.name for path in out.iterdir()} == set(SCHEMAS)
    assert len([path for path in (out / "failures").iterdir() if "empty" not in path.name]) == 1


@pytest.mark.slow
def test_a_duration_is_what_is_left_and_a_changed_kernel_starts_afresh(tmp_path, cli):
    file = copy_kernels(tmp_path)
    options = (*RUN, *kernel_options("wrong", file=file))
    with Command(*options, "--duration", "forever", cwd=tmp_path) as command:
        command.says("found")
        command.signal_group(signal.SIGHUP)
        assert command.finish().status == 130
    before = cases_in(tmp_path / "o")
    source = file.read_text()
    file.write_text(source.replace("(2 if", "(1 if"))
    assert cli(*options, "--cases", 5).stdout.startswith("no findings in 5 cases")
    file.write_text(source)
    assert cli(*options, "--duration", "1ms").status == 1
    assert cases_in(tmp_path / "o") == before + 5
    again = cli(*options, "--cases", 5)
    assert "has finished, so this is a new one" in again.stderr
    assert cases_in(tmp_path / "o") == before + 10


@pytest.mark.slow
def test_under_nohup_a_campaign_outlives_its_terminal(tmp_path):
    (tmp_path / "k.py").write_text("import os\ndef f(x): return x.abs() + os.path.exists('flag')")
    options = (*RUN, "--kernel", "abs=k.py:f", "--duration", "forever")
    with Command(*options, cwd=tmp_path, program=("nohup", *ULPFUZZ)) as command:
        command.says("fuzzing")
        command.signal_group(signal.SIGHUP)
        (tmp_path / "flag").touch()
        command.says("found")
        assert command.process.poll() is None


def test_a_kernel_that_always_crashes_leaves_the_budget_to_the_others(cli, tmp_path):
    assert cli(*RUN, *kernel_options("always_aborts", "correct"), "--cases", 500).status == 1
    crashed = sum(row["failed"] for row in rows(tmp_path / "o", "coverage"))
    assert (0 < crashed < 20, cases_in(tmp_path / "o")) == (True, 500)


@pytest.fixture
def small_disk(tmp_path):
    """`tmp_path / "o"` on 2 MiB, as the programs see it that this prefix starts."""
    require("unshare", "nsenter", "mount")
    (tmp_path / "o").mkdir()
    hold = [
        "sh",
        "-c",
        'mount -t tmpfs -o size=2m none "$0" && echo up && exec cat',
        tmp_path / "o",
    ]
    unshare = ["unshare", "--mount", "--map-root-user"]
    with subprocess.Popen(unshare + hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            missing("the right to make a mount namespace")
        enter = ("nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials")
        yield (*enter, "--wd"), type(tmp_path)(f"/proc/{holder.pid}/root{tmp_path}/o")


@pytest.mark.slow
def test_a_full_disk_stops_the_run_with_its_finding_saved(tmp_path, small_disk):
    enter, out = small_disk
    (tmp_path / "k.py").write_text(
        "import os\ndef f(x): return x.abs() + os.path.exists(os.environ['FLAG'])"
    )
    options = (*RUN[:-1], tmp_path / "o", "--kernel", f"abs={tmp_path}/k.py:f")
    run = {"cwd": tmp_path, "env": {"FLAG": str(tmp_path / "flag")}, "program": (*enter, *ULPFUZZ)}
    with Command(*options, "--duration", "forever", **run) as command:
        command.until(lambda: (out / "runs").exists() and rows(out, "runs"), "the run to begin")
        with pytest.raises(OSError, match="No space"), (out / "filler").open("wb", 0) as filler:
            while True:
                filler.write(bytes(4096))
        (tmp_path / "flag").touch()
        result = command.finish()
    assert result.status == 2
    assert "No space left on device; all that was found is saved" in result.stderr
    assert all(rows(out, table) is not None for table in SCHEMAS)
    found = {row["finding"] for row in rows(out, "failures")}
    assert found
    (out / "filler").unlink()
    resumed = run_command(*options, "--cases", cases_in(out) + 20, **run)
    assert (resumed.status, "resuming" in resumed.stderr) == (1, True)
    assert found <= {row["finding"] for row in rows(out, "failures")}
