import shutil
from pathlib import Path

import pytest

from tests.cli.commands import rows, run_command
from tests.cli.sample import NARROW, kernel_options

FUNCTIONS = ("tail", "on_nan", "raises", "flaky", "stateful", "correct")


@pytest.fixture(scope="session")
def _weekend(tmp_path_factory):
    home = tmp_path_factory.mktemp("weekend")
    shutil.copy(Path(__file__).with_name("faulty.py"), home)
    options = ("--no-ray", "--workers", 1, "--cases", 1800, "--out", "old", "--junit", "junit.xml")
    result = run_command(
        "run", *options, *NARROW, *kernel_options(*FUNCTIONS, file="faulty.py"), cwd=home
    )
    assert result.status == 1, result.stderr
    return home


@pytest.fixture
def found(_weekend, tmp_path):
    """Puts the campaign `old` and its kernels in `tmp_path`. Gives each function's finding."""
    shutil.copytree(_weekend, tmp_path, dirs_exist_ok=True)
    every = sorted(
        rows(tmp_path / "old", "failures"),
        key=lambda row: (row["severity"] == "error", -row["numel"]),
    )
    return {row["kernel"].rpartition(":")[2]: row["finding"] for row in every}


@pytest.fixture
def mend(_weekend, tmp_path):
    """A campaign names its kernels' file where it was run, so both copies are mended."""
    marks = [_weekend / "fixed", tmp_path / "fixed"]
    yield lambda: [mark.touch() for mark in marks]
    marks[0].unlink(missing_ok=True)
