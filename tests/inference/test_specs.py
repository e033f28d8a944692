"""Inputs that constrain each other, strategies, and references that quantize."""

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fuzzer import check, op, tensor

pytestmark = pytest.mark.filterwarnings("ignore:.*unfinished plan")

E4M3 = torch.float8_e4m3fn
QUICK = {"cases": 40, "seed": 0, "out": None}


def failure_of(kernel, declared, **options):
    with pytest.raises(AssertionError) as raised:
        check(kernel, declared, **QUICK | options)
    return str(raised.value)


@op(x=tensor("n", grad=False), offsets=tensor("b+1", holds="offsets", values=(0, "n")))
def segment_sums(x, offsets):
    at = torch.arange(len(x))
    return (x * ((at >= offsets[:-1, None]) & (at < offsets[1:, None]))).sum(1)


def test_offsets_rise_from_zero_to_the_total():
    def kernel(x, offsets):
        assert offsets.dtype == torch.int32 and (offsets.diff() >= 0).all()
        assert (offsets[0], offsets[-1]) == (0, len(x))
        return torch.stack([part.sum() for part in x.split(offsets.diff().tolist())])

    check(kernel, segment_sums, **QUICK)


def test_a_bug_in_empty_segments_shrinks_to_one():
    def kernel(x, offsets):
        return torch.from_numpy(
            np.add.reduceat(x.double().numpy(), offsets[:-1].clamp(max=len(x) - 1))
        ).to(x.dtype)

    text = failure_of(kernel, segment_sums)
    assert "x = float32[1]" in text and "offsets = int32[3]" in text


def test_ids_are_distinct_and_probabilities_sum_to_one():
    @op(
        x=tensor("t e"),
        ids=tensor("t k", holds="distinct", values=(-1, "e-1")),
        p=tensor("t k", dtype="float32", holds="probabilities", grad=False),
    )
    def mix(x, ids, p):
        return (x.gather(1, ids.clamp(min=0)) * p * (ids >= 0)).sum(1).to(x.dtype)

    skips = []

    def kernel(x, ids, p):
        assert ((ids.sort().values.diff() > 0) | (ids.sort().values[:, 1:] < 0)).all()
        assert (p >= 0).all() and ((p.double().sum(1) - 1).abs() < 1e-5).all()
        skips.append(bool((ids == -1).any()))
        return mix(x, ids, p)

    check(kernel, mix, **QUICK)
    assert any(skips) and not all(skips)


def test_tensors_of_one_buffer_have_its_row_stride():
    @op(q=tensor("t 2*d", buffer="qk", grad=False), k=tensor("t d", buffer="qk", grad=False))
    def both(q, k):
        return q[:, ::2] + k

    def packed(q, k):
        return q[:, ::2] + k.as_strided(k.shape, (k.shape[1], 1))

    summary = check(both.function, both, **QUICK)
    assert summary.layouts["sliced"] > 1
    text = failure_of(packed, both, layout="unit_last_stride")
    assert "passes    when k is contiguous" in text


def test_a_strategy_depends_on_sizes_and_hypothesis_shrinks_it():
    @op(x=tensor("n", grad=False), order=lambda n: st.permutations(range(n)).map(np.array))
    def permuted(x, order):
        return x[order]

    def inverted(x, order):
        return x[order.argsort()]

    check(permuted.function, permuted, **QUICK)
    assert "order = int64[3]" in failure_of(inverted, permuted)


def test_a_strategy_depends_on_an_earlier_one():
    @op(
        x=tensor("n", grad=False),
        low=st.integers(-1000, 1000),
        high=lambda low: st.integers(low, low + 1000),
    )
    def clipped(x, low, high):
        return x.clamp(low, high)

    def kernel(x, low, high):
        assert low <= high
        return x.clamp(low, high) + (low >= 37) * 100

    assert "low=37" in failure_of(kernel, clipped).replace(" = ", "=")


def test_a_strategy_may_give_the_only_tensor():
    @op(x=arrays(np.float32, (2, 3), elements=st.floats(-8, 8, width=16)))
    def doubled(x):
        return 2 * x

    check(lambda x: x + x, doubled, **QUICK)
    failure_of(lambda x: x.abs() + x, doubled)


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: tensor("n", holds="offset"), "offsets"),
        (lambda: tensor("n", holds="offsets"), "values="),
        (lambda: tensor("n", dtype="int32", holds="probabilities"), "float dtype"),
        (lambda: tensor("n", values=(0, "n")), "only an integer's"),
        (lambda: op(x=tensor("n"), k=lambda m: st.none())(lambda x, k: x), "may take n, x"),
        (lambda: op(x=tensor("n"), k=lambda n: 3)(lambda x, k: x), "return a strategy"),
        (lambda: op(x=tensor("n"), k=st.just({1}))(lambda x, k: x), "cannot store"),
    ],
)
def test_a_wrong_spec_names_its_cause(declare, words):
    with pytest.raises(ValueError, match=words):
        declare()


def quantize(x, top=448.0, inverts=False, dtype=E4M3):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / top
    scaled = x * (1 / scale) if inverts else x / scale
    return scaled.clamp(-top, top).to(dtype), scale


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_a_reference_may_quantize(name):
    dtype = getattr(torch, f"float8_{name}")
    top = torch.finfo(dtype).max
    declared = op(x=tensor("m n"))(lambda x: quantize(x, top, dtype=dtype))
    check(lambda x: quantize(x, top, inverts=True, dtype=dtype), declared, **QUICK)
    if name == "e4m3fn":
        failure_of(lambda x: quantize(x, top / 1.03, dtype=dtype), declared, cases=6)


def test_only_a_near_tie_may_go_either_way():
    @op(x=tensor("n", dtype="float32"), y=tensor("1", values=(3, 3)))
    def thirds(x, y):
        return (x / y).clamp(-448, 448).to(E4M3)

    def nudged(by):
        return lambda x, y: (x / y * (1 + by)).clamp(-448, 448).to(E4M3)

    tie, few = 3 * 1.0625, {"dtypes": "float32", "cases": 4}
    for by in (2**-23, -(2**-23)):
        check(nudged(by), thirds, values={"x": (tie, tie)}, **QUICK | few)
    failure_of(nudged(2**-9), thirds, values={"x": (tie - 0.002, tie - 0.001)}, **few)


def test_example_inputs_may_be_fp8_and_results_too():
    def requantize(codes, scale):
        return quantize(codes.float() * scale)

    def off(codes, scale):
        return quantize(codes.float() * scale, 440.0)

    inputs = torch.linspace(-9, 9, 24).view(4, 6).to(E4M3), torch.linspace(1, 2, 4)[:, None]
    check(requantize, requantize, inputs=inputs, **QUICK)
    failure_of(off, requantize, inputs=inputs, cases=6)
