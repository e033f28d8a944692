import re
from itertools import product

import numpy as np
import pytest
import torch

from fuzzer.execute.run import run_case
from fuzzer.kernels.backends import backend_kernel, table_of
from fuzzer.oracle.judge import judge
from tests.cli.commands import missing, rows
from tests.oracle.cases import gaussian, make_case, operand

pytestmark = pytest.mark.slow

if not torch.backends.mkldnn.is_available():
    pytestmark = [pytestmark, pytest.mark.usefixtures("no_onednn")]


@pytest.fixture
def no_onednn():
    missing("a torch with oneDNN")


def verdict_on(case):
    kernel = backend_kernel("onednn", case.op)
    return judge(kernel.op, case, run_case(kernel, case, torch.device("cpu")))


def small_call(op):
    """The arguments, and the result's shape. torch alone keeps calls so small from oneDNN."""
    if op.startswith("conv"):
        ones = (1,) * int(op[-2])
        given = {"input": gaussian(1, 2, *ones), "weight": gaussian(2, 2, *ones, seed=1)}
        return given, (1, 2, *ones)
    others = {
        "linear": {"weight": gaussian(3, 3, seed=1)},
        "prelu": {"weight": [0.25]},
        "softmax": {"dim": -1},
    }
    if op.endswith("batch_norm"):
        others[op] = {"weight": [1.0, 2, 3], "bias": [3.0, 2, 1], "training": True}
        others[op] |= {"running_mean": None, "running_var": None, "momentum": 0.1, "eps": 1e-5}
    return {"input": gaussian(4, 3), **others.get(op, {})}, (4, 3)


def test_every_kernel_runs_a_onednn_primitive_and_is_right(capfd):
    for op, kernel in table_of("onednn").items():
        given, shape = small_call(op)
        directions = ["forward"] + ["backward"] * (kernel.limits.gradients is None)
        for dtype, direction in product(kernel.limits.dtypes, directions):
            head = {"grad_output": gaussian(*shape, seed=2)} if direction == "backward" else {}
            case = make_case(op, dtype, **given, **head)
            with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                outcome = run_case(kernel, case, torch.device("cpu"))
            log = capfd.readouterr().out
            assert re.search(f"primitive,exec,cpu,.*,{direction}", log), (op, dtype, direction)
            verdict = judge(kernel.op, case, outcome)
            slight = verdict.failed and verdict.severity == "accuracy"
            assert verdict.status == "passed" or slight, (op, dtype, direction, verdict)


def test_a_strided_bias_reaches_the_library_as_it_is():
    """torch hands oneDNN the bias's address without its stride."""
    bias = torch.tensor([1.0, 100, 1])[::2]
    direct = torch.nn.functional.linear(torch.ones(1, 1).to_mkldnn(), torch.ones(2, 1), bias)
    if direct.to_dense().tolist() == [[2, 2]]:
        pytest.skip("this torch does not have the bug")
    given = {"input": [[1.0]], "weight": [[1.0], [1.0]]}
    assert verdict_on(make_case("linear", **given, bias=[1.0, 1.0])).status == "passed"
    verdict = verdict_on(make_case("linear", **given, bias=operand(np.ones(2), strides=(2,))))
    assert (verdict.status, verdict.severity) == ("failed", "error")


def test_a_short_campaign_judges_both_directions(cli):
    ops = ("batch_norm", "conv2d", "linear", "relu")
    options = ("--no-ray", "--workers", 1, "--seed", 1, "--cases", 240, "--case-memory", "1MiB")
    result = cli("run", "--backend", "onednn", "--ops", ",".join(ops), "--out", "out", *options)
    assert result.status in (0, 1), result
    assert "ulpfuzz itself failed" not in result.stderr
    judged = {(row["op"], row["direction"]) for row in rows("out", "coverage") if row["passed"]}
    assert judged == set(product(ops, ("forward", "backward")))
    assert all(row["kind"] != "exception" for row in rows("out", "failures"))
