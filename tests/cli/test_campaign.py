"""One campaign over faulty kernels, run as a user runs it, then read by every other command."""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.cli.commands import LOG_IMPORTS, Result, rows, run_command
from tests.cli.sample import KERNELS, NARROW, kernel_options

pytestmark = pytest.mark.slow

CASES = 150
FILE = "my kernels/odd file.py"
KINDS = {"wrong": "wrong_value", "raises": "exception", "segfaults": "crash"}


@dataclass(frozen=True)
class Campaign:
    home: Path
    result: Result

    @property
    def folder(self):
        return self.home / "the results"

    def failure(self, function):
        """The smallest error of that kernel."""
        own = [
            row for row in rows(self.folder, "failures") if row["kernel"] == f"{FILE}:{function}"
        ]
        return min((row for row in own if row["severity"] == "error"), key=lambda row: row["numel"])


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / FILE).parent.mkdir()
    (home / FILE).write_text(KERNELS.read_text(), encoding="utf-8-sig", newline="\r\n")
    for name in ("fuzzer", "random", "torch"):
        (home / f"{name}.py").write_text("raise SystemExit('a script of the user was imported')")
    result = run_command(
        *("run", "--no-ray", "--workers", 2, "--cases", CASES, "--out", "the results", *NARROW),
        *kernel_options(*KINDS, "prints", file=FILE),
        cwd=home,
        env=LOG_IMPORTS,
        program=[Path(sys.executable).with_name("ulpfuzz")],
    )
    assert result.status == 1, result.stderr
    return Campaign(home, result)


@pytest.mark.parametrize(("function", "kind"), KINDS.items())
def test_each_fault_is_a_minimized_finding(campaign, function, kind):
    row = campaign.failure(function)
    assert (row["kind"], row["numel"], row["op"], row["backend"]) == (kind, 2, "abs", "user")
    assert f"ERROR {row['finding']}" in campaign.result.stdout
    assert f"found {row['finding']}" in campaign.result.stderr


def test_the_campaign_goes_on_and_runs_exactly_its_cases(campaign):
    coverage = rows(campaign.folder, "coverage")
    assert sum(row["cases"] for row in coverage) == CASES
    assert f"in {CASES} cases" in campaign.result.stdout
    sound = [row for row in coverage if row["kernel"].endswith(":prints")]
    assert sum(row["passed"] for row in sound) > 10
    assert not any(row["failed"] for row in sound)


def test_what_a_kernel_prints_stays_out_of_the_results(campaign):
    assert "chatter" in campaign.result.stderr
    assert "chatter" not in campaign.result.stdout


def test_nothing_else_is_left_in_the_working_folder(campaign):
    names = {path.name for path in campaign.home.iterdir()}
    assert names == {"my kernels", "the results", "fuzzer.py", "random.py", "torch.py"}


def test_no_process_of_a_run_without_ray_imports_it(campaign):
    assert {"torch", "hypothesis"} <= campaign.result.imported  # so the children are being heard
    assert not {"ray", "pydantic"} & campaign.result.imported


def test_the_next_command_can_be_typed_as_it_is(campaign):
    suggestion = campaign.result.stdout.partition("next: ")[2].splitlines()[0]
    program, *arguments = shlex.split(suggestion)
    shown = run_command(*arguments, cwd=campaign.home, env=LOG_IMPORTS)
    assert (program, arguments[0], shown.status) == ("ulpfuzz", "show", 0)
    assert shown.stdout.startswith(f"ERROR {arguments[-1]}")
    assert "pyarrow" in shown.imported
    assert not {"torch", "hypothesis", "ray"} & shown.imported


def test_triage_gives_json_without_importing_torch(campaign):
    result = run_command("triage", campaign.folder, "--json", cwd=campaign.home, env=LOG_IMPORTS)
    findings = json.loads(result.stdout)
    assert {f["finding"] for f in findings} == {
        r["finding"] for r in rows(campaign.folder, "failures")
    }
    severities = [finding["severity"] for finding in findings]
    assert severities == sorted(severities, key=["error", "edge", "accuracy"].index)
    assert "pyarrow" in result.imported
    assert not {"torch", "hypothesis", "ray"} & result.imported


def test_triage_counts_what_the_run_counted(campaign, cli):
    result = cli("triage", campaign.folder)
    assert result.status == 0
    assert f"in {CASES} cases" in result.stdout
    assert f"[{FILE}:segfaults]" in result.stdout


def test_an_exception_s_text_stays_text(campaign, cli):
    shown = cli("show", campaign.folder, campaign.failure("raises")["finding"])
    for text in (shown.stdout, campaign.result.stdout):
        assert r"[bold red]markup[/] [/oops] \x1b[2J\x07 {braces} :smile:" in text
    assert "\x1b" not in shown.stdout + campaign.result.stdout + campaign.result.stderr


def test_show_takes_the_start_of_an_id_and_dumps_in_full(campaign, cli):
    finding = campaign.failure("wrong")["finding"]
    brief = cli("show", campaign.folder, finding[:6].upper()).stdout
    full = cli("show", campaign.folder, finding, "--full").stdout
    assert full.startswith(brief)
    for heading in ("\ninput =\n[", "\nexpected output =\n[", "\nactual output =\n["):
        assert heading in full
        assert heading not in brief


def test_show_names_the_signal_of_a_crash(campaign, cli):
    finding = campaign.failure("segfaults")["finding"]
    assert "SIGSEGV" in cli("show", campaign.folder, finding, "--full").stdout


@pytest.mark.parametrize("command", ["show", "replay"])
def test_an_unknown_id_is_refused(campaign, cli, command):
    cli(command, campaign.folder, "nothing").assert_refused("'nothing'", "triage")


def test_a_later_process_replays_every_finding_without_hypothesis(campaign, tmp_path):
    result = run_command("replay", campaign.folder, cwd=tmp_path, env=LOG_IMPORTS)
    findings = {row["finding"] for row in rows(campaign.folder, "failures")}
    assert (result.status, result.stdout.count("still failing: ")) == (1, len(findings))
    assert result.stdout.endswith(f"{len(findings)} still failing\n")
    assert "torch" in result.imported
    assert not {"hypothesis", "ray"} & result.imported


def test_replay_on_an_unknown_device_could_not_test(campaign, cli):
    result = cli("replay", campaign.folder, campaign.failure("wrong")["finding"], "--device", "gpu")
    assert result.status == 2
    assert "unknown device 'gpu'" in result.stdout
