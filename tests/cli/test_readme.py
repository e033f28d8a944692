"""The README's first command, on the example that it names."""

import re
import shlex
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_the_example_has_its_bug_found_and_its_fix_cleared(cli):
    typed = re.search(r"^ulpfuzz (run --kernel \S+)", (ROOT / "README.md").read_text(), re.M)[1]
    typed = typed.replace("docs/", f"{shlex.quote(str(ROOT))}/docs/")
    bounded = ("--no-ray", "--workers", 1, "--seed", 0, "--cases", 300)
    buggy = cli(*shlex.split(typed), *bounded)
    assert buggy.status == 1
    assert "softmax: NaN when input is" in buggy.stdout
    assert cli(*shlex.split(typed.replace(":buggy", ":fixed")), *bounded).status == 0
