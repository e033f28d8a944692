"""A file that declares its kernels and ops runs as a campaign."""

from pathlib import Path

import pytest

from tests.cli.commands import rows

pytestmark = pytest.mark.slow

FILE = Path(__file__).with_name("declaring.py")
BOUNDED = ("--no-ray", "--workers", 1, "--seed", 0, "--direction", "forward", "--out", "out")


def test_every_kernel_runs_under_its_limits_and_its_failures_replay(cli):
    result = cli("run", "--kernel", FILE, "--cases", 300, *BOUNDED)
    assert result.status == 1, result.stderr
    assert "when w has a strided last axis" in result.stdout
    assert "narrowed  rank of input: 2" in result.stdout
    assert {row["op"] for row in rows("out", "coverage")} == {"scale_shift", "relu"}
    assert {row["op"] for row in rows("out", "failures")} == {"scale_shift"}
    assert cli("replay", "out").status == 1


def test_one_kernel_is_picked_by_its_name(cli):
    assert cli("run", "--kernel", f"{FILE}:relu", "--cases", 40, *BOUNDED).status == 0
    assert {row["op"] for row in rows("out", "coverage")} == {"relu"}
