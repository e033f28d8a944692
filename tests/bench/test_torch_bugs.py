"""The search finds real bugs in torch, told only the op, the direction and the dtype.

Some depend on the release or the instruction set, so each is first shown to be present.
"""

import json

import pytest
import torch
import torch.nn.functional as F

HALF, BFLOAT = torch.float16, torch.bfloat16


def bias_gradient():
    x, bias = torch.randn(1000, 2, dtype=BFLOAT), torch.zeros(2, dtype=BFLOAT, requires_grad=True)
    F.layer_norm(x, (2,), torch.ones(2, dtype=BFLOAT), bias).sum().backward()
    return bias.grad[0]


def gradient(function, *values):
    leaves = [torch.tensor(value, dtype=HALF, requires_grad=True) for value in values]
    return torch.autograd.grad(function(*leaves), leaves)[0]


def gelu_into_transposed():
    out = torch.zeros(2, 2).T
    F.gelu(torch.ones(2, 2), out=out)
    return out[0, 0]


def channels_last_group_norm():
    x = (10000 + torch.arange(4.0)).view(1, 2, 2, 1).to(memory_format=torch.channels_last)
    return F.group_norm(x, 1).flatten()[0]


BUGS = {
    "layer_norm backward bfloat16": (lambda: bias_gradient() < 900, "error", "grad_bias"),
    "gelu forward float32": (lambda: gelu_into_transposed() == 0, "error", "never written"),
    "group_norm forward float32": (lambda: channels_last_group_norm() < -2, "error", "its spread"),
    "log_softmax forward float16": (
        lambda: torch.zeros(70000, dtype=HALF).log_softmax(0)[0].isinf(),
        "error",
        "infinity",
    ),
    "asinh backward float16": (lambda: gradient(torch.asinh, 300) == 0, "error", "grad_input"),
    "atan2 backward float16": (
        lambda: gradient(torch.atan2, 2**-9, 2**-9).isinf(),
        "error",
        "grad_",
    ),
    "sinh forward float32": (lambda: torch.full((65,), 89.0).sinh()[0].isinf(), "error", "numel()"),
    "ndtr forward float32": (
        lambda: torch.special.ndtr(torch.tensor(-9.0)) == 0,
        "accuracy",
        "inaccurate",
    ),
}
CASES = {"layer_norm": 200, "gelu": 1200, "log_softmax": 3000}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_it_is_found_and_replay_confirms_it(bug, cli):
    is_present, severity, words = BUGS[bug]
    if not is_present():
        pytest.skip("this torch does not have the bug on this processor")
    op, direction, dtype = bug.split()
    chosen = "--ops", op, "--direction", direction, "--dtypes", dtype
    cases = CASES.get(op, 400)
    cli("run", *chosen, "--cases", cases, "--seed", 0, "--no-ray", "--workers", 1, "--out", "out")
    findings = json.loads(cli("triage", "out", "--json").stdout)
    matching = [f for f in findings if f["severity"] == severity and words in f["title"]]
    assert matching, [finding["title"] for finding in findings]
    assert cli("replay", "out", matching[0]["finding"]).status == 1
