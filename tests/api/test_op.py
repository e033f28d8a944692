"""What a declaration draws, and what its reference means."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.api.drawn_ops import drawn
from ulpfuzz import check, floats, integers, one_of, op, tensor

ONCE = {"seed": 0, "out": None, "cases": 40, "dtypes": "float32"}


def cases_of(declared, count=60, **where):
    cases = list(drawn(declared, declared, count, **where))
    assert len(cases) == count
    return cases


def failure(kernel, declared, **options):
    with pytest.raises(AssertionError) as raised:
        check(kernel, declared, **ONCE | options)
    return str(raised.value)


def test_a_name_is_one_length_and_varies_apart_from_the_others():
    @op(a=tensor("... m k"), b=tensor("... k 2*n"), bias=tensor("2 n"))
    def gated(a, b, bias):
        return ((a @ b).unflatten(-1, bias.shape) + bias).prod(-2)

    seen = set()
    for case in cases_of(gated):
        (*batch, m, k), (two, n) = case.inputs["a"].shape, case.inputs["bias"].shape
        assert (two, case.inputs["b"].shape) == (2, (*batch, k, 2 * n))
        seen.add((len(batch), m, k, n))
    assert all(len(set(lengths)) > 2 for lengths in zip(*seen, strict=True))
    assert any(len({m, k, n}) == 3 for _, m, k, n in seen)


def test_indices_masks_and_ranges_are_drawn_as_declared():
    @op(
        table=tensor("v d", values=(1, 2)),
        ids=tensor("n", dtype="int32", below="v"),
        keep=tensor("n", dtype="bool"),
        gain=tensor("d", dtype="float32"),
    )
    def lookup(table, ids, keep, gain):
        return table[ids] * keep[:, None] * gain

    reaches_the_end, kept = False, set()
    for case in cases_of(lookup, dtypes=("bfloat16",)):
        table, ids, keep, _ = (case.inputs[name] for name in lookup.parameters)
        dtypes = [case.inputs[name].dtype for name in lookup.parameters]
        assert dtypes == ["bfloat16", "int32", "bool", "float32"]
        assert ((table.values >= 1) & (table.values <= 2)).all()
        assert ((ids.values >= 0) & (ids.values < table.shape[0])).all()
        reaches_the_end |= table.shape[0] > 2 and table.shape[0] - 1 in ids.values
        kept |= set(keep.values.flat)
    assert reaches_the_end
    assert kept == {False, True}


@pytest.mark.parametrize("masks", [False, True])
def test_minus_infinity_is_ordinary_only_in_a_tensor_that_takes_masks(masks):
    cases = cases_of(op(x=tensor("m n", masks=masks))(lambda x: x.softmax(-1)), 200)
    masked = [case for case in cases if np.isneginf(case.inputs["x"].values).any()]
    assert any(case.is_ordinary for case in masked) == masks


def test_scalars_stay_within_their_bounds():
    @op(x=tensor("n"), k=integers(1, "n"), scale=floats(0.5, 2), mode=one_of("sum", "mean"))
    def top(x, k, scale, *, mode="sum", power=2):
        return getattr(x.topk(k).values ** power, mode)() * scale

    cases = cases_of(top)
    for case in cases:
        assert 1 <= case.arguments["k"] <= case.inputs["x"].shape[0]
        assert 0.5 <= case.arguments["scale"] <= 2
        assert "power" not in case.arguments
    assert len({case.arguments["k"] for case in cases}) > 2
    assert {case.arguments.get("mode") for case in cases} == {None, "sum", "mean"}


@op(x=tensor("... d"), y=tensor("... d"))
def sum_product_and_peak(x, y):
    return x + y, x * y, x.argmax(-1)


@pytest.mark.parametrize("wrong", range(3))
@pytest.mark.slow
def test_each_output_is_judged(wrong):
    def kernel(x, y):
        right, others = sum_product_and_peak(x, y), (x - y, x * x, x.argmin(-1))
        return (*right[:wrong], others[wrong], *right[wrong + 1 :])

    assert f"output{wrong}" in failure(kernel, sum_product_and_peak, direction="forward")


def test_the_gradient_through_a_second_output_is_judged():
    def kernel(x, y):
        return x + y, x * y.detach(), x.argmax(-1)

    check(kernel, sum_product_and_peak, direction="forward", **ONCE)
    assert "grad_y" in failure(kernel, sum_product_and_peak)


def test_grad_false_leaves_one_gradient_unchecked():
    product = op(x=tensor("n"), y=tensor("n", grad=False))(lambda x, y: x * y)
    assert check(lambda x, y: x * y.detach(), product, **ONCE).directions["backward"]


def test_a_reference_that_returns_nothing_is_judged_on_what_it_updates():
    @op(weight=tensor("n"), step=tensor("n"), rate=floats(0.1, 1))
    def descend(weight, step, rate):
        weight -= rate * step

    def in_place(weight, step, rate):
        weight.sub_(step, alpha=rate)

    assert check(in_place, descend, **ONCE).directions.keys() == {"forward"}
    assert "weight[" in failure(lambda weight, step, rate: weight - rate * step, descend)


@pytest.mark.parametrize(
    "narrow",
    [
        lambda x: x.float(),
        lambda x: x.half(),
        lambda x: x.to(torch.bfloat16),
        lambda x: x.to("cpu", dtype=torch.float32),
        lambda x: x.type(torch.FloatTensor),
        lambda x: x.type_as(torch.ones(1)),
        lambda x: x[None].sum(0, dtype=torch.float32),
        lambda x: torch.empty(x.shape).copy_(x),
    ],
)
def test_a_reference_stays_in_float64_whatever_it_casts_to(narrow):
    declared = op(x=tensor())(lambda x: narrow(x))
    x = torch.tensor([math.pi], dtype=torch.float64)
    assert declared.reference(x)[0].item() == math.pi
    assert declared(x).item() != math.pi, "called by its author, it casts as it is written"


def test_a_reference_that_calls_float_does_not_vouch_for_its_own_overflow():
    @op(x=tensor("n", values=(-200, 200)))
    def softplus(x):
        return x.float().exp().log1p().to(x.dtype)

    check(lambda x: F.softplus(x), softplus, direction="forward", **ONCE)
    assert "infinity" in failure(softplus, softplus, direction="forward", fail_on="edge")


def test_an_op_is_still_its_function():
    @op(x=tensor())
    def twice(x):
        """Doubles."""
        return 2 * x

    assert (twice.__name__, twice.__doc__, twice(x=torch.ones(())).item()) == (
        "twice",
        "Doubles.",
        2,
    )
