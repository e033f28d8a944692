"""Each limit leaves out what it says, and the advice for a rejected input is one that works."""

import re

import pytest
import torch

from ulpfuzz import check

pytestmark = pytest.mark.slow


def passes(function, op, **options):
    return check(function, op, **{"seed": 0, "cases": 120, "out": None} | options)


def fails(function, op, **options):
    with pytest.raises(AssertionError) as raised:
        passes(function, op, **{"cases": 400} | options)
    return str(raised.value)


def relu_if(accepts):
    def relu(x):
        if not accepts(x):
            raise ValueError("not for this kernel")
        return x.relu()

    return relu


@pytest.mark.parametrize(
    ("accepts", "advice"),
    [
        (lambda x: x.ndim == 2, "rank=2"),
        (lambda x: x.is_contiguous(), 'layout="contiguous"'),
        (lambda x: not x.ndim or x.stride(-1) == 1, 'layout="unit_last_stride"'),
        (lambda x: x.dtype != torch.float16, 'dtypes=["float32", "bfloat16"]'),
        (lambda x: x.numel() > 0, "empty=False"),
        (lambda x: not x.ndim or x.shape[-1] % 8 == 0, 'multiple_of={"input[-1]": 8}'),
        (lambda x: bool((x.abs() <= 100).all()), "values=(-100, 100)"),
    ],
)
def test_a_rejected_input_names_the_limit_that_covers_it(accepts, advice):
    text = fails(relu_if(accepts), "relu", direction="forward")
    assert re.findall(r"the kernel rejects this input; .* declare (.*)", text)[0] == advice
    summary = passes(relu_if(accepts), "relu", **eval(f"dict({advice})"))
    assert len(summary.narrowings) == 1
    assert summary.verdicts["passed"] > 60


def test_a_silent_fault_is_told_from_a_rejection():
    def assumes_contiguous(x):
        return x.as_strided(x.shape, torch.empty(x.shape).stride()).relu()

    text = fails(assumes_contiguous, "relu", direction="forward", layout="unit_last_stride")
    assert 'silently; if it need not, reject it and declare layout="contiguous"' in text


def test_a_bug_is_still_found_within_the_limits():
    def softmax(x, dim):
        assert (x.ndim, dim, x.shape[1] % 4) == (2, -1, 0)
        return x.softmax(dim) * (1 if x.shape[1] <= 64 else 0.9)

    text = fails(softmax, "softmax", rank=2, fixed={"dim": -1}, multiple_of={-1: 4})
    assert "softmax: wrong values when input.shape[-1] > 64" in text
    assert "float32[1, 68]" in text


def test_sizes_reach_both_ends_and_go_no_further():
    seen = set()

    def relu(x):
        seen.add(x.shape[-1])
        return x.relu()

    passes(relu, "relu", rank=(1, 2), sizes={"x[-1]": (3, 40)}, cases=400)
    assert (min(seen), max(seen)) == (3, 40)


def test_a_kernel_may_overwrite_what_it_says_it_does():
    assert "modifies input" in fails(lambda x: x.relu_(), "relu", direction="forward")
    assert "mutates: input" in passes(lambda x: x.relu_(), "relu", mutates="x").narrowings


def test_the_buffer_that_a_kernel_fills_is_what_counts():
    def whole(y, x):
        y.copy_(x.relu())

    def all_but_one(y, x):
        y[1:] = x[1:].relu()
        return x.relu()

    assert passes(whole, "relu", fills="y").verdicts["passed"] > 40
    assert "never written" in fails(all_but_one, "relu", fills="y", rank=1, direction="forward")


def test_a_separate_backward_kernel_is_judged():
    def right(grad, input):
        return grad * (input > 0)

    def wrong(grad, output):
        return grad * output

    options = {"direction": "backward", "values": (-9, 9), "cases": 120}
    forward = lambda x: x.detach().relu()  # noqa: E731
    assert passes(forward, "relu", backward=right, **options).directions["backward"] > 60
    assert "in grad_input" in fails(forward, "relu", backward=wrong, **options)


def test_a_finding_names_the_configs_that_fail():
    def relu(x, BLOCK):
        return x.relu() + (BLOCK == 128)

    text = fails(relu, "relu", configs={"BLOCK": [32, 64, 128]})
    assert "when BLOCK is 128" in text
    assert "passes    when BLOCK is 32 or 64" in text


def test_tf32_is_a_bug_unless_it_is_declared():
    def tf32(x):
        return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    def matmul(a, b):
        return tf32(a) @ tf32(b)

    options = {"dtypes": "float32", "direction": "forward", "sizes": (1, 24), "values": (0.1, 9)}
    options["cases"] = 60
    assert 'declare precision="tf32"' in fails(matmul, "matmul", **options)
    assert not passes(matmul, "matmul", precision="tf32", **options).findings


def test_flushing_is_a_finding_unless_it_is_declared():
    def flushes(x):
        return (x * (x.abs() >= torch.finfo(x.dtype).tiny)).abs()

    options = {"dtypes": "float16", "direction": "forward", "fail_on": "accuracy"}
    options["values"] = (-1e-3, 1e-3)
    assert "declare flush_to_zero=True" in fails(flushes, "abs", **options)
    assert not passes(flushes, "abs", flush_to_zero=True, **options).findings


def test_a_ulp_budget_takes_the_place_of_the_ops():
    def two_off(x):
        y = x.double().exp().float()
        return (y.view(torch.int32) + 2).view(torch.float32)

    options = {"dtypes": "float32", "direction": "forward", "values": (0.1, 0.6), "cases": 60}
    assert "exp:" in fails(two_off, "exp", ulps=1, **options)
    assert "budget: 3 ULP" in passes(two_off, "exp", ulps=3, **options).narrowings


def test_an_exception_shows_the_kernels_line():
    def relu(x):
        return torch.nn.functional.pad(x.relu(), (0,))

    text = fails(relu, "relu", direction="forward", rank=1, cases=10)
    assert re.search(r"source    test_limits.py:\d+: return torch.nn.functional.pad\(", text)


def test_a_shape_argument_is_limited_before_the_rank_is():
    def layer_norm(x, normalized_shape):
        (width,) = normalized_shape
        return torch.layer_norm(x.double(), (width,)).to(x.dtype)

    text = fails(layer_norm, "layer_norm", direction="forward", cases=60)
    assert 'declare rank={"normalized_shape": 1}' in text
    assert passes(layer_norm, "layer_norm", rank={"normalized_shape": 1}, cases=30).cases == 30


@pytest.mark.parametrize("is_meant", [True, False])
def test_leaving_a_tensor_out_is_advised_only_if_the_kernel_refuses_it(is_meant):
    def linear(x, weight, bias=None):
        assert not is_meant or bias is None
        product = x.double() @ weight.double().T
        return (product if bias is None else product + bias.no_such_method()).to(x.dtype)

    text = fails(linear, "linear", direction="forward", cases=40)
    assert ('fixed={"bias": None}' in text) == is_meant


def test_one_line_that_rejects_two_things_gets_both_limits():
    text = fails(relu_if(lambda x: x.ndim == 2 and x.is_contiguous()), "relu", cases=100)
    advice = re.findall(r"the kernel rejects this input; .* declare (.*)", text)
    assert advice
    for each in advice:
        assert passes(
            relu_if(lambda x: x.ndim == 2 and x.is_contiguous()), "relu", **eval(f"dict({each})")
        )


def test_a_flush_is_not_advised_where_other_cases_would_still_fail():
    def rough(x):
        return (x * (x.abs() >= torch.finfo(x.dtype).tiny)).abs() + (x.abs() > 0.5)

    assert "flush_to_zero" not in fails(rough, "abs", dtypes="float16", direction="forward")
