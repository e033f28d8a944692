"""A campaign that exits with 0 has tested each of the user's kernels."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli.commands import require_library, rows, run_command

RUN = ("run", "--no-ray", "--workers", 1, "--seed", 0, "--device", "cpu", "--out", "o")

NEIGHBOURS = """
import os, torch
from ulpfuzz import kernel
{on_import}

@kernel("abs")
def untidy(x):
    y = x.abs()
    {in_call}
    return y

@kernel("neg")
def doubled_gradient(x):
    return x.detach() - 2 * x if x.requires_grad else -x
"""
INNOCENT = """
import torch
from ulpfuzz import kernel

@kernel("relu", dtypes="float32")
def innocent(x):
    return torch.zeros(x.shape).copy_(x * 1).relu()
"""


@pytest.mark.parametrize("when", ["in_call", "on_import"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("torch.set_grad_enabled(False)", "grad mode"),
        ("torch.set_default_dtype(torch.float16)", "the default dtype"),
        ("torch.set_flush_denormal(True); os.chdir('/')", "the flushing of subnormals"),
    ],
)
@pytest.mark.slow
def test_a_kernel_s_neighbours_meet_the_process_as_it_was(cli, when, change, words):
    Path("k.py").write_text(NEIGHBOURS.format(**{"in_call": "", "on_import": "", when: change}))
    Path("other.py").write_text(INNOCENT)
    result = cli(*RUN, "--kernel", "k.py", "--kernel", "other.py", "--cases", 300)
    found = {(row["kernel"], row["direction"]) for row in rows("o", "failures")}
    assert ("k.py:doubled_gradient", "backward") in found
    assert "other.py:innocent" not in {kernel for kernel, _ in found}
    for text in (result.stdout, cli("triage", "o").stdout):
        assert re.search(rf"k.py:untidy changes the state of its process.*{words}", text)
        assert "innocent changes" not in text


def test_a_kernel_keeps_what_its_file_has_set(cli):
    Path("k.py").write_text(
        "import torch\ntorch.set_default_dtype(torch.float64)\n"
        "def f(x):\n    assert torch.ones(1).dtype == torch.float64\n    return -x\n"
    )
    assert cli(*RUN, "--kernel", "neg=k.py:f", "--cases", 60).status == 0


def test_a_kernel_that_was_barely_tested_does_not_hide_behind_another(cli):
    Path("k.py").write_text(
        "def good(x): return -x\n"
        "def picky(x):\n"
        "    if x.shape != (3, 2) or not x.is_contiguous(): raise NotImplementedError\n"
        "    return x.abs()\n"
    )
    kernels = ("--kernel", "neg=k.py:good", "--kernel", "abs=k.py:picky", "--dtypes", "float32")
    result = cli(*RUN, *kernels, "--direction", "forward", "--cases", 200, "--junit", "j.xml")
    assert result.status == 2
    assert re.search(r"could not test k.py:picky as abs: only \d+ cases", result.stderr)
    assert "good" not in result.stderr.partition("could not test")[2]
    [error] = ElementTree.parse("j.xml").iter("error")
    assert error.get("message").startswith("could not test")


def test_the_summary_says_how_far_the_plan_got_and_a_resumed_run_goes_on_from_there(cli):
    def steps(text):
        return int(re.search(r"^plan: (\d+) of \d+ steps", text, re.MULTILINE)[1])

    options = (*RUN, "--ops", "neg", "--direction", "forward")
    first = cli(*options, "--cases", 80).stdout
    assert "torch.neg forward lacks" in first
    assert steps(cli("triage", "o").stdout) == steps(first)
    (file,) = (path for path in Path("o/runs").iterdir() if "empty" not in path.name)
    runs = pq.read_table(file)
    unfinished = [row | {"state": "interrupted"} for row in runs.to_pylist()]
    pq.write_table(pa.Table.from_pylist(unfinished, runs.schema), file)
    assert steps(cli(*options, "--cases", 100).stdout) > steps(first)


@pytest.mark.slow
def test_the_plan_goes_on_past_a_step_that_ends_the_process(cli):
    Path("k.py").write_text(
        "import os\nfrom ulpfuzz import kernel\n"
        "@kernel('neg', rank=1, dtypes='float32', layout='aligned', sizes=(1, 4096))\n"
        "def f(x):\n"
        "    if x.numel() == 17: os.abort()\n"
        "    return x if x.numel() == 2049 else -x\n"
    )
    cli(*RUN, "--kernel", "k.py", "--direction", "forward", "--cases", 400)
    assert {row["numel"] for row in rows("o", "failures")} == {17, 2049}


INTERPRETED = """
import time, torch, triton, triton.language as tl

@triton.jit
def negate(X, Y, n, BLOCK: tl.constexpr):
    time.sleep({seconds})
    at = tl.arange(0, BLOCK)
    tl.store(Y + at, -tl.load(X + at, at < n), at < n)

def f(x):
    x = x.detach().contiguous()
    y = torch.empty_like(x)
    negate[(1,)](x, y, x.numel(), triton.next_power_of_2(x.numel() + 1))
    return y
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seconds", "status", "words"), [(1.5, 0, "2 passed"), (3600, 2, "still in Triton's interp")]
)
def test_interpreting_is_no_hang(tmp_path, seconds, status, words):
    require_library("triton")
    (tmp_path / "k.py").write_text(INTERPRETED.format(seconds=seconds))
    options = ("--kernel", "neg=k.py:f", "--direction", "forward", "--cases", 2, "--timeout", "1s")
    result = run_command(*RUN, *options, cwd=tmp_path, env={"TRITON_INTERPRET": "1"})
    assert (result.status, words in result.stdout) == (status, True), result
