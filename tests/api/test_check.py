"""`check` as a test calls it."""

import ctypes
import shlex
import subprocess
import sys
import time
import warnings

import numpy as np
import psutil
import pytest
import torch

import fuzzer
import ulpfuzz
from ulpfuzz import check, kernel


@pytest.fixture(autouse=True)
def _elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def failure_of(*arguments, **options):
    with pytest.raises(AssertionError) as raised:
        check(*arguments, **{"seed": 0, "cases": 150} | options)
    return str(raised.value)


def drops_its_tail(x):
    y = x.relu().contiguous()
    y.view(-1)[32 * (x.numel() // 32 or 1) :] = 0
    return y


def test_the_public_names():
    assert dir(fuzzer) == [
        "check",
        "floats",
        "integers",
        "kernel",
        "load",
        "one_of",
        "op",
        "tensor",
    ]
    assert dir(ulpfuzz) == ulpfuzz.__all__ == dir(fuzzer)
    assert all(getattr(ulpfuzz, name) is getattr(fuzzer, name) for name in dir(fuzzer))


def test_a_right_kernel_gives_a_summary_of_what_was_covered(tmp_path):
    summary = check(lambda x: x.relu(), "relu", seed=0, cases=500)
    assert (summary.op, summary.findings) == ("relu", ())
    assert summary.cases == 500
    assert summary.directions.keys() == {"forward", "backward"}
    assert summary.dtypes.keys() == {"float32", "float16", "bfloat16"}
    assert {"contiguous", "transposed", "stepped", "expanded"} <= summary.layouts.keys()
    assert "500 cases, seed=0" in str(summary)
    assert not list(tmp_path.iterdir())


def test_one_seed_gives_one_search():
    first, again, other = (
        check(torch.relu, "relu", seed=s, cases=60, timeout=1e6) for s in (1, 1, 2)
    )
    assert first == again
    assert first.layouts != other.layouts


def test_a_failure_holds_the_smallest_case_and_a_command_that_works(cli):
    text = failure_of(drops_its_tail, "relu", direction="forward")
    assert "relu: wrong values when input.numel() > 32 and not a multiple of 32" in text
    assert "input = float32[33]" in text
    shown = cli(*shlex.split(text.rpartition("  next ")[2])[1:])
    assert shown.status == 0
    assert "expected output" in shown.stdout


def test_an_earlier_failure_is_tried_first_until_it_is_fixed():
    state = {"function": drops_its_tail}

    def mine(x):
        return state["function"](x)

    failure_of(mine, "relu")
    assert "Found by an earlier check" in failure_of(mine, "relu", cases=1, seed=5)
    state["function"] = torch.relu
    assert check(mine, "relu", cases=20, seed=5).cases == 20


def test_nothing_is_kept_without_a_folder(tmp_path):
    assert "ERROR" in failure_of(lambda x: x.abs(), "relu", out=None)
    assert not list(tmp_path.iterdir())


def test_a_lesser_failure_raises_only_on_request():
    def cancels(x):
        return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))

    options = {"direction": "forward", "dtypes": "fp32", "values": (-6, -4)}
    summary = check(cancels, "gelu", seed=0, cases=100, **options)
    assert summary.findings[0].startswith("ACCURACY")
    assert failure_of(cancels, "gelu", fail_on="Accuracy", **options).startswith("ACCURACY")


def test_a_crash_is_reported_and_the_caller_lives():
    def crashes(x):
        if x.numel() > 16:
            ctypes.string_at(0)
        return x.relu()

    before = psutil.Process().children()
    assert "relu: crashes (SIGSEGV) when input.numel() > 16" in failure_of(crashes, "relu")
    assert psutil.Process().children() == before


def test_a_hang_is_reported():
    def hangs(x):
        while not x.is_contiguous():
            time.monotonic()
        return x.relu()

    assert "relu: hangs" in failure_of(hangs, "relu", timeout=0.5, direction="forward")


def test_the_callers_modes_do_not_matter():
    with torch.inference_mode(), warnings.catch_warnings(action="error"):
        assert check(torch.relu, "relu", seed=0, cases=40).directions["backward"] > 0


def test_a_numpy_kernel_gets_real_strided_arrays():
    def ignores_strides(x: np.ndarray):
        return np.maximum(x.ravel(order="K").reshape(x.shape), 0)

    assert len(check(lambda x: np.maximum(x, 0), "relu", seed=0, cases=200).layouts) > 5
    assert "when input is contiguous" in failure_of(ignores_strides, "relu")


def test_a_declared_kernel_stays_callable_and_keeps_its_limits():
    @kernel("relu", rank=2)
    def mine(x):
        assert x.ndim == 2
        return x.relu()

    assert mine(torch.tensor([[-1.0, 2.0]])).tolist() == [[0, 2]]
    summary = check(mine, seed=0, cases=40, dtypes=[torch.bfloat16])
    assert summary.narrowings == ("dtypes: bfloat16", "rank of input: 2")


def test_a_kernel_that_supports_nothing_does_not_pass():
    def nothing(x):
        raise NotImplementedError("only on Tuesdays")

    with pytest.raises(ValueError, match=r"(?s)no case was judged.*only on Tuesdays"):
        check(nothing, "relu", seed=0, cases=20)


@pytest.mark.parametrize(
    ("op", "options", "cause"),
    [
        ("sofmax", {}, "softmax"),
        (None, {}, "needs the op"),
        ("relu", {"cases": 0}, "cases=0"),
        ("relu", {"duration": "10s"}, "duration='10s'"),
        ("relu", {"device": "gpu7"}, "gpu7"),
        ("relu", {"dtypes": ["float17"]}, "float17"),
        ("relu", {"contiguous": True}, 'layout="contiguous"'),
        ("relu", {"rank": "two"}, "rank has 'two'"),
        ("relu", {"values": (1, 0)}, "values has"),
        ("relu", {"sizes": (1, 7), "multiple_of": 8}, "multiple of 8"),
        ("relu", {"fixed": {"dim": -1}}, "dim"),
        ("relu", {"configs": {"BLOCK": [64]}}, "no parameter 'BLOCK'"),
        ("relu", {"ulps": 0}, "ulps=0"),
        ("matmul", {}, "does not take other"),
        ("relu", {"fail_on": "eror"}, "eror"),
    ],
)
def test_bad_input_names_its_cause(op, options, cause):
    with pytest.raises(ValueError, match=cause):
        check(lambda x: x, op, **options)


def test_it_needs_neither_ray_nor_pydantic():
    script = (
        "import sys, torch, fuzzer; fuzzer.check(torch.relu, 'relu', cases=9);"
        "print(sorted({'ray', 'pydantic', 'torch'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['torch']\n"
