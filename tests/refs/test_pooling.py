"""The pools against loops over windows, and which gradients of a tied maximum pass."""

import math

import numpy as np
import pytest
import torch

from fuzzer.refs.catalogue import pooling
from tests.refs.drawn import calls

OPS = {op.name: op for op in pooling.ops.ops}


def along(call, name, axis, default=None):
    value = call.get(name) or default
    return value[axis] if isinstance(value, tuple) else value


def windows(call, axis, length):
    """The places inside the input of each window, and how many it has with the padding."""
    if "output_size" in call:
        n = along(call, "output_size", axis) or length
        spans = [range(i * length // n, math.ceil((i + 1) * length / n)) for i in range(n)]
        return [(list(span), len(span)) for span in spans]
    kernel, pad = along(call, "kernel_size", axis), along(call, "padding", axis, 0)
    stride, gap = along(call, "stride", axis, kernel), along(call, "dilation", axis, 1)
    steps = (length + 2 * pad - gap * (kernel - 1) - 1) / stride
    count = (math.ceil(steps) if call["ceil_mode"] else math.floor(steps)) + 1
    count -= (count - 1) * stride >= length + pad
    taps = [[i * stride - pad + j * gap for j in range(kernel)] for i in range(count)]
    return [([p for p in t if 0 <= p < length], sum(p < length + pad for p in t)) for t in taps]


def pool(name, call):
    x, rank = call["input"].numpy(), int(name[-2])
    axes = [windows(call, axis, length) for axis, length in enumerate(x.shape[-rank:])]
    y = np.empty((*x.shape[:-rank], *map(len, axes)))
    for place in np.ndindex(y.shape[-rank:]):
        inside, padded = zip(*(axis[i] for axis, i in zip(axes, place, strict=True)), strict=True)
        window, over = x[..., *np.ix_(*inside)], tuple(range(-rank, 0))
        count = math.prod(padded if call.get("count_include_pad") else map(len, inside))
        divisor = call.get("divisor_override") or count
        y[..., *place] = window.max(over) if "max" in name else window.sum(over) / divisor
    return y


@pytest.mark.parametrize("name", OPS)
def test_reference_matches_loops(name):
    for call in calls(OPS[name], 40):
        got = OPS[name].reference(**call).numpy()
        np.testing.assert_allclose(got, pool(name, call), atol=1e-12, strict=True)


def passes(op, call, head, gradient, dtype=torch.float64):
    """Rounded to `dtype`, each element is either the reference's or admitted."""
    x = call["input"].clone().requires_grad_()
    (expected,) = torch.autograd.grad(op.reference(**call | {"input": x}), x, head)
    inputs = call | {"input": call["input"].numpy(), "grad_output": head.numpy()}
    got, expected = (g.to(dtype).double().numpy() for g in (gradient, expected))
    right = op.facts.admits({"grad_input": got}, {"grad_input": expected}, inputs)
    return bool((np.isclose(got, expected) | right.get("grad_input", False)).all())


@pytest.mark.parametrize(
    ("gradient", "right"),
    [
        ([6, 0, 0, 0, 0], True),
        ([0, 0, 6, 0, 0], True),
        ([2, 2, 2, 0, 0], True),
        ([6, 6, 6, 0, 0], False),
        ([0, 0, 0, 0, 0], False),
        ([0, 0, 0, 6, 0], False),
        ([3, 0, 0, 3, 0], False),
        ([0, 0, 0, 0, 6], False),
        ([9, -3, 0, 0, 0], False),
        ([np.nan, 6, 0, 0, 0], False),
    ],
)
def test_a_gradient_goes_once_to_the_maxima_of_its_window(gradient, right):
    op = OPS["max_pool1d"]
    call = op.defaults | {"input": torch.tensor([[5, 5, 5, 1, 5.0]]).double(), "kernel_size": 4}
    head = torch.tensor([[6.0]]).double()
    assert passes(op, call, head, torch.tensor([gradient]).double()) == right


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", [name for name in OPS if "max" in name])
def test_other_winners_and_shares_pass_in_overlapping_windows_but_not_a_surplus(name, dtype):
    op, rng = OPS[name], torch.Generator().manual_seed(0)
    for call in calls(op, 12):
        call["input"] = x = call["input"].sign()
        head = torch.rand(op.reference(**call).shape, generator=rng).to(dtype).double()
        gradients = []
        for _ in range(2):
            untied = (x + torch.rand(x.shape, generator=rng) / 2).requires_grad_()
            gradients += torch.autograd.grad(op.reference(**call | {"input": untied}), untied, head)
        shared = (gradients[0] + 2 * gradients[1]) / 3
        for gradient in (*gradients, shared):
            assert passes(op, call, head, gradient, dtype)
        assert not x.numel() or not passes(op, call, head, 1.1 * shared, dtype)
