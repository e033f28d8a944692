"""Commands end in good order, whatever happens to their streams, processes and files."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from tests.cli.commands import (
    LOG_IMPORTS,
    ULPFUZZ,
    Command,
    eventually,
    is_running,
    require,
    rows,
    run_command,
)
from tests.cli.sample import NARROW, kernel_options

RUN = ("run", "--no-ray", "--workers", 1, *NARROW, "--out", "o")
STORED = Path(__file__).parents[1] / "formats/v1/campaign"
slow = pytest.mark.slow


@pytest.mark.parametrize("words", [["--help"], ["triage", STORED], ["triage", STORED, "--json"]])
def test_a_full_stdout_is_named_and_a_closed_pipe_is_no_finding(tmp_path, words):
    with open("/dev/full", "w") as full:
        run_command(*words, cwd=tmp_path, stdout=full).assert_refused("stdout: No space left")
    reader, writer = os.pipe()
    os.close(reader)
    result = run_command(*words, cwd=tmp_path, stdout=writer)
    os.close(writer)
    assert (result.status, result.stderr) == (0, "")


@slow
def test_a_campaign_outlasts_a_full_log(tmp_path):
    with open("/dev/full", "w") as full:
        options = (*RUN, *kernel_options("wrong"), "--cases", 30, "--junit", "j.xml")
        assert run_command(*options, cwd=tmp_path, stdout=full, stderr=full).status == 2
    assert [run["state"] for run in rows(tmp_path / "o", "runs")] == ["finished"]
    assert 'failures="1"' in (tmp_path / "j.xml").read_text()


@pytest.mark.parametrize(
    "moment",
    [
        r"\| +typer\.",
        r"\| +numpy\._core",
        r"\| +pyarrow\.",
        r"(?s)(\| site\n.*){3}",  # the fork server's interpreter, after the resource tracker's
    ],
)
def test_ctrl_c_among_the_first_imports_ends_quietly(tmp_path, moment):
    options = (*RUN, "--ops", "abs", "--duration", "1h")
    with Command(*options, cwd=tmp_path, env=LOG_IMPORTS) as command:
        command.says(moment)
        command.signal_group(signal.SIGINT)
        result = command.finish()
    assert (result.status, "Traceback" in result.stderr) == (130, False), result.stderr


@pytest.mark.parametrize("option", ["--config", "--known"])
@pytest.mark.parametrize(
    "value",
    ["[" * 100_000 + "]" * 100_000, "{a=" * 100_000, "9" * 100_000],
    ids=["arrays", "tables", "digits"],
)
def test_toml_that_defeats_its_parser_is_refused(tmp_path, option, value):
    (tmp_path / "f.toml").write_text(f"ops = {value}")
    run_command("run", option, "f.toml", cwd=tmp_path).assert_refused("f.toml")


WAITS_ONCE = """
import pathlib, time

def f(x):
    if not (mark := pathlib.Path("called")).exists():
        mark.touch()
        time.sleep(3600)
    return x.abs()
"""


@slow
def test_a_killed_fork_server_is_started_again_and_no_kernel_is_blamed(tmp_path):
    def server():
        own = psutil.Process(command.process.pid).children()
        return next(
            (p for p in own if is_running(p) and "forkserver" in " ".join(p.cmdline())), None
        )

    (tmp_path / "k.py").write_text(WAITS_ONCE)
    options = ("--kernel", "abs=k.py:f", "--cases", 60, "--timeout", "1h")
    with Command(*RUN, *options, cwd=tmp_path) as command:
        command.until((tmp_path / "called").exists, "a long call")
        (first := server()).kill()
        eventually(lambda: not is_running(first), "its end")
        command.until(server, "the next one, while it imports").kill()
        result = command.finish()
    assert (result.status, rows(tmp_path / "o", "failures")) == (0, []), result.stderr


STUCK = """
import pathlib, subprocess, sys, ulpfuzz
{before}
def stuck(x):
    {uses}
    sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3600)"])
    pathlib.Path("stuck").touch()
    sleeper.wait()

ulpfuzz.check(stuck, "abs", timeout=3600, out=None)
"""


@slow
@pytest.mark.parametrize(
    ("before", "uses", "number"),
    [("", "", signal.SIGTERM), ("import numba", "numba", signal.SIGKILL)],
    ids=["forked", "spawned"],
)
def test_a_check_that_is_ended_takes_its_stuck_children_along(tmp_path, before, uses, number):
    (tmp_path / "t.py").write_text(STUCK.format(before=before, uses=uses))
    with Command("t.py", cwd=tmp_path, program=[sys.executable]) as command:
        command.until((tmp_path / "stuck").exists, "the kernel to be called")
        assert len(command.processes()) >= 4
        command.process.send_signal(number)
        assert command.finish().status == -number


HUGE = """
import resource, torch, ulpfuzz

def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

ulpfuzz.op(x=ulpfuzz.tensor("2 2"))(lambda x: x * 2)
before = peak_mib()
for shape, function in [
    ("12000 12000", lambda x: x * 2),
    ("3000000 3000000", lambda x: x * x.sum().item()),
    ("10000000000 10000000000", lambda x: x * 2),
]:
    try:
        ulpfuzz.check(function, ulpfuzz.op(x=ulpfuzz.tensor(shape))(function))
    except ValueError as error:
        print(error)
ulpfuzz.op(x=ulpfuzz.tensor("12000"))(lambda x: torch.outer(x, x) + x[:, None] * x)
print(peak_mib() - before)
"""


@slow
def test_a_huge_op_is_refused_before_its_tensors_are_made(tmp_path):
    result = run_command("-c", HUGE, cwd=tmp_path, program=[sys.executable])
    *refusals, grown_mib = result.stdout.splitlines()
    counts = [re.search(r"has ([\d,]+) elements in one tensor", line)[1] for line in refusals]
    assert counts == [f"{n**2:,}" for n in (12_000, 3_000_000, 10**10)], result.stderr
    assert int(grown_mib) < 400, "one tensor of the first in float32 has 549 MiB"


COMPILING = """
import os, time

compiler = {"__name__": "triton.compiler.compiler", "time": time}
exec("def compile(): time.sleep(3600)", compiler)

def f(x):
    if os.path.exists("compile"):
        compiler["compile"]()
    return x.abs() * (2 if x.numel() > 1 else 1)
"""


@slow
def test_a_campaign_does_not_wait_for_a_compiler_long_after_its_time_is_up(tmp_path):
    (tmp_path / "k.py").write_text(COMPILING)
    options = ("--kernel", "abs=k.py:f", "--duration", "3s", "--timeout", "1s")
    with Command(*RUN, *options, cwd=tmp_path) as command:
        command.says("found")
        (tmp_path / "compile").touch()
        assert command.finish().status == 1
    assert [run["state"] for run in rows(tmp_path / "o", "runs")] == ["finished"]
    assert {row["kind"] for row in rows(tmp_path / "o", "failures")} == {"wrong_value"}


@slow
def test_but_it_waits_for_a_kernel_s_first_batch(tmp_path):
    once = COMPILING.replace("time.sleep(3600)", "time.sleep(8)")
    (tmp_path / "k.py").write_text(once.replace("]()", "](), os.remove('compile')"))
    (tmp_path / "compile").touch()
    options = ("--kernel", "abs=k.py:f", "--duration", "0.5s", "--timeout", "1s")
    run_command(*RUN, *options, cwd=tmp_path)
    assert sum(row["cases"] for row in rows(tmp_path / "o", "coverage")) > 0


COMPACT = """
from fuzzer.store.compaction import compact, files_of
from fuzzer.store.folder import Folder

folder = Folder.open("o")
rows = folder.read("failures")
for i in range(2):
    folder.write("failures", rows[i : i + 1], f"c-{i}")
compact(folder, "c", files_of(folder, "c"), ())
"""


def test_a_merged_file_is_on_the_disk_before_its_sources_go(tmp_path):
    require("strace")
    shutil.copytree(STORED, tmp_path / "o")
    strace = ("strace", "-fy", "-e", "trace=/fsync|rename|unlink", "-o", "trace", sys.executable)
    assert run_command("-c", COMPACT, cwd=tmp_path, program=strace).status == 0
    trace = (tmp_path / "trace").read_text()
    calls = re.findall(r"(fsync|rename|unlink)\w*\(.*/o/failures(/\.?)?.* = 0", trace)
    steps = [("fsync", "/."), ("rename", "/"), ("fsync", ""), ("unlink", "/"), ("unlink", "/")]
    assert calls[-5:] == steps


@slow
def test_a_report_that_does_not_fit_leaves_the_last_one(tmp_path):
    require("prlimit")
    (tmp_path / "r.html").write_text("the last one")
    program = ("prlimit", "--fsize=1000000", *ULPFUZZ)
    result = run_command("report", STORED, "--html", "r.html", cwd=tmp_path, program=program)
    result.assert_refused("cannot write r.html: File too large")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the last one"]


def test_a_file_that_is_mounted_by_itself_is_written_in_place(tmp_path):
    require("unshare", "mount")
    for name in ("host.py", "bug.py"):
        (tmp_path / name).touch()
    mounted = ("unshare", "-rm", "sh", "-c", 'mount --bind host.py bug.py && exec "$@"', "sh")
    finding = rows(STORED, "failures")[0]["finding"]
    words = ("repro", STORED, finding, "--out", "bug.py")
    assert run_command(*words, cwd=tmp_path, program=(*mounted, *ULPFUZZ)).status == 0
    assert finding in (tmp_path / "host.py").read_text()


@pytest.mark.parametrize("order", [("o", "copy"), ("copy", "o")])
def test_a_campaign_and_an_earlier_copy_of_it_count_once(cli, tmp_path, order):
    for name in order:
        shutil.copytree(STORED, tmp_path / name)
    for file in (tmp_path / "copy/failures").iterdir():  # as before a compaction
        file.rename(file.with_stem(f"{file.stem}-loose"))
    file = max((tmp_path / "copy/coverage").iterdir(), key=os.path.getsize)
    table = pq.read_table(file)
    early = [row | {"time": row["time"].replace(year=2020)} for row in table.to_pylist()[:3]]
    pq.write_table(table.from_pylist(early, table.schema), file)
    both, alone = (run_command("triage", *own, cwd=tmp_path).stdout for own in (order, ["o"]))
    assert both.partition("next:")[0] == alone.partition("next:")[0]
    both, alone = (json.loads(cli("triage", *own, "--json").stdout) for own in (order, ["o"]))
    assert both == alone
