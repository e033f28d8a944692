"""A run while it lasts: its display, its metrics, and the ways it is stopped."""

import os
import pty
import re
import select
import signal
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.commands import ULPFUZZ, Command, rows
from tests.cli.sample import NARROW, copy_kernels, kernel_options

pytestmark = pytest.mark.slow

RUN = ("run", *NARROW, "--workers", 1, "--duration", "1h", "--timeout", "1h", "--out", "o")


@pytest.fixture(params=["no-ray", "ray"])
def start(request, tmp_path):
    """Starts an endless run of a kernel that is wrong, and hangs once it is asked to."""
    with_ray = request.param == "ray"
    prefix = request.getfixturevalue("offline") if with_ray else ()
    kernels = kernel_options("hangs_on_request", file=copy_kernels(tmp_path))
    options = (*RUN, *kernels, *(() if with_ray else ("--no-ray",)))
    return lambda: Command(*options, cwd=tmp_path, program=(*prefix, *ULPFUZZ))


def hang_after_a_finding(command, folder):
    finding = command.says(r"found (\w+)")[1]
    (folder / "hang").touch()
    command.until((folder / "hanging").exists, "the kernel to hang")
    return finding


def test_ctrl_c_saves_what_was_found_and_ends_a_hung_kernel(start, tmp_path):
    with start() as command:
        finding = hang_after_a_finding(command, tmp_path)
        for _ in range(2):
            command.signal_group(signal.SIGINT)
        result = command.finish()
    assert result.status == 130
    assert f"ERROR {finding}" in result.stdout
    assert "Traceback" not in result.stderr
    failures = rows(tmp_path / "o", "failures")
    assert finding in {row["finding"] for row in failures}
    assert not {"crash", "hang"} & {row["kind"] for row in failures}
    cases = sum(row["cases"] for row in rows(tmp_path / "o", "coverage"))
    assert f"in {cases:,} case" in result.stdout


@pytest.mark.parametrize("moment", ["importing torch", "starting workers"])
def test_ctrl_c_during_start_up_ends_quietly(start, tmp_path, request, moment):
    def loading_torch():
        maps = (process.memory_maps() for process in command.processes())
        return any("libtorch" in region.path for regions in maps for region in regions)

    def starting_workers():
        if "no-ray" in request.node.name:
            return (tmp_path / "o").exists()
        return any(process.name() == "raylet" for process in command.processes())

    with start() as command:
        command.until(loading_torch if moment == "importing torch" else starting_workers, moment)
        command.signal_group(signal.SIGINT)
        result = command.finish()
    assert result.status == 130
    assert "Traceback" not in result.stderr
    assert (tmp_path / "o").exists() == ("fuzzing" in result.stderr)


def test_a_killed_driver_leaves_no_process_and_its_findings_stay(start, tmp_path):
    with start() as command:
        finding = hang_after_a_finding(command, tmp_path)
        assert len(command.processes()) >= 4
        words = " ".join(word for process in command.processes() for word in process.cmdline())
        command.process.kill()
        assert command.finish().status == -signal.SIGKILL
    assert not any(map(os.path.exists, re.findall(r"(/tmp/ulp\w+)/session", words)))
    assert finding in {row["finding"] for row in rows(tmp_path / "o", "failures")}


def test_metrics_are_served_during_a_run_and_sigterm_ends_it(tmp_path):
    options = (*RUN, "--no-ray", *kernel_options("wrong"), "--metrics-port", 0)
    with Command(*options, cwd=tmp_path) as command:
        url = command.says(r"metrics at (http://127\.0\.0\.1:\d+/metrics)")[1]
        command.says("found")
        with build_opener(ProxyHandler({})).open(url) as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        command.signal_group(signal.SIGTERM)
        assert command.finish().status == 130

    def value(name, **labels):
        samples = (sample for family in families for sample in family.samples)
        (match,) = (s for s in samples if s.name == name and labels.items() <= s.labels.items())
        return match.value

    coverage = rows(tmp_path / "o", "coverage")
    assert 0 < value("ulpfuzz_cases_total", verdict="failed") <= sum(r["failed"] for r in coverage)
    assert 0 < value("ulpfuzz_elements_total", op="abs") <= sum(r["elements"] for r in coverage)
    assert value("ulpfuzz_cases_total", verdict="unsupported") == 0
    assert value("ulpfuzz_failures_total", severity="error") >= 1
    assert value("ulpfuzz_findings", severity="error") >= 1
    judged = value("ulpfuzz_ulp_error_count", dtype="float32")
    assert value("ulpfuzz_ulp_error_bucket", le="1024.0") < judged
    assert value("ulpfuzz_ulp_error_bucket", le="+Inf") == judged
    assert "crash" not in {row["kind"] for row in rows(tmp_path / "o", "failures")}


def test_a_terminal_gets_a_live_display_and_its_cursor_back(tmp_path):
    screen, terminal = pty.openpty()
    shown = bytearray()

    def read():
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 65536))
        return shown.decode(errors="replace")

    def updated():
        return len(set(re.findall(r"([\d,]+) cases, [\d,]+ elements", read()))) > 1

    options = (*RUN, "--no-ray", *kernel_options("raises"))
    env = {"TERM": "xterm", "COLUMNS": "120"}
    with Command(*options, cwd=tmp_path, env=env, stderr=terminal) as command:
        command.until(lambda: updated() and "found" in read(), "the display to change")
        command.signal_group(signal.SIGINT)
        command.until(lambda: "interrupted" in read(), "the display to end")
        result = command.finish()
    text = read()
    os.close(screen)
    os.close(terminal)
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")
    assert "\x1b[2J" not in text, "the kernel's exception cleared the screen"
    assert result.stdout.startswith("ERROR")
    assert "\x1b" not in result.stdout
