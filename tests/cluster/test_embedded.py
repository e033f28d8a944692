"""The run with no options: Ray on this machine, and on loopback only."""

import ipaddress
import os
import re
from pathlib import Path

import pytest

from fuzzer.backends.eager import KERNELS
from tests.cli.commands import ULPFUZZ, require, rows, run_command

pytestmark = pytest.mark.slow

CALLS = "bind,connect,sendto,sendmsg,sendmmsg"
ADDRESS = re.compile(r'inet_addr\("(.+?)"\)|inet_pton\(AF_INET6, "(.+?)"')


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_the_default_run(offline, tmp_path):
    result = run_command("run", cwd=tmp_path, program=(*offline, *ULPFUZZ))
    assert f"fuzzing {len(KERNELS)} kernels" in result.stderr
    assert "ulpfuzz itself failed" not in result.stderr
    (folder,) = (tmp_path / "ulpfuzz-out").iterdir()
    errors = [row for row in rows(folder, "failures") if row["severity"] == "error"]
    assert result.status == bool(errors), result.stderr
    cases = sum(row["cases"] for row in rows(folder, "coverage"))
    assert f"in {cases:,} cases" in result.stdout


def test_there_is_a_worker_for_each_core_that_it_may_use(offline, tmp_path):
    one_core = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
    options = ("--ops", "abs", "--cases", 5)
    result = run_command("run", *options, cwd=tmp_path, program=(*offline, *one_core, *ULPFUZZ))
    assert "with 1 worker on cpu" in result.stderr


def test_every_bind_and_connection_is_on_loopback(offline, tmp_path):
    require("strace")
    trace = tmp_path / "trace"
    strace = ("strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", f"trace={CALLS}", "-o", trace)
    options = ("--ops", "abs", "--cases", 20, "--workers", 1, "--metrics-port", 0)
    result = run_command("run", *options, cwd=tmp_path, program=(*offline, *strace, *ULPFUZZ))
    assert result.status == 0, result.stderr
    text = trace.read_text()
    addresses = {v4 or v6 for v4, v6 in ADDRESS.findall(text)}
    assert addresses
    assert [address for address in addresses if not is_loopback(address)] == []
    assert "htons(53)" not in text, "it looked up a name"
    (session,) = set(re.findall(r'sun_path="(/tmp/ulp\w+)/session', text))
    assert not Path(session).exists()


def test_workers_keep_the_command_s_priority(offline, tmp_path):
    (tmp_path / "k.py").write_text(
        "import os\n"
        "def f(x):\n"
        f"    assert os.nice(0) == {os.nice(0)}, os.nice(0)\n"
        "    return x.abs()\n"
    )
    options = ("--kernel", "abs=k.py:f", "--cases", 5, "--workers", 1, "--device", "cpu")
    result = run_command("run", *options, cwd=tmp_path, program=(*offline, *ULPFUZZ))
    assert result.status == 0, result.stdout + result.stderr
