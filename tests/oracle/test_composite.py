import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.oracle.cases import gaussian, make_case, operand, outcome_of, verdict_on

SOUND = ("passed", "inconclusive", "accuracy")


def sequential_sum(x):
    return torch.from_numpy(np.cumsum(x.float().numpy(), dtype=np.float32))[-1].to(x.dtype)


@pytest.mark.parametrize(
    "terms",
    [
        gaussian(100_000),
        np.full(100_000, 0.1),
        np.sort(gaussian(100_000)),
        np.r_[-1e4, np.full(100_000, 0.1)],
    ],
    ids=["scattered", "constant", "sorted", "cancelling"],
)
def test_a_long_sum_may_be_taken_in_any_order(terms):
    for kernel in (sequential_sum, lambda x: sequential_sum(x.flip(0)), torch.sum):
        assert outcome_of(kernel, make_case("sum", input=terms)) in ("passed", "inconclusive")


def test_one_lost_term_shows_in_a_long_exact_sum():
    case = make_case("sum", input=np.ones(400_000))
    assert outcome_of(lambda x: x.sum(), case) == "passed"
    assert outcome_of(lambda x: x[1:].sum(), case) == "accuracy"
    signs = make_case("sum", input=np.sign(gaussian(400_000)))
    assert outcome_of(lambda x: x[1:].sum(), signs) == "error"


def test_a_half_accumulator_is_an_error():
    def accumulating(x):
        total = x.new_zeros(())
        for term in x:
            total = total + term
        return total

    assert outcome_of(accumulating, make_case("sum", "bfloat16", input=np.ones(300))) == "error"


def test_tf32_is_an_error():
    def tf32(a, b):
        return (a.view(torch.int32) & ~0x1FFF).view(torch.float32) @ b

    case = make_case("matmul", input=gaussian(4, 4), other=gaussian(4, 4, seed=1))
    assert (outcome_of(tf32, case), outcome_of(torch.matmul, case)) == ("error", "passed")


def test_an_all_zero_softmax_fails_on_a_long_row():
    case = make_case("softmax", "bfloat16", input=gaussian(5000), dim=0)
    assert outcome_of(lambda x, dim: torch.zeros_like(x), case) == "error"


def test_a_mask_is_an_ordinary_input():
    def shifting_by_first(x, dim):
        e = (x - x[0]).exp()
        return e / e.sum()

    masked = make_case("softmax", input=operand([-math.inf, 1, 2], masks=True), dim=0)
    assert (outcome_of(shifting_by_first, masked), outcome_of(None, masked)) == ("error", "passed")


def layer_norm_case(values, dtype="float32", **more):
    return make_case("layer_norm", dtype, input=values, normalized_shape=values.shape[-1:], **more)


def test_one_pass_variance_is_an_error_where_a_folded_form_is_not():
    def one_pass(x, shape):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * (x.square().mean(-1, keepdim=True) - mean**2 + 1e-5).rsqrt()

    def folded(x, shape):
        a = (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
        return a * x - a * x.mean(-1, keepdim=True)

    case = layer_norm_case(gaussian(8, 16) + 1000)
    assert (outcome_of(one_pass, case), outcome_of(folded, case)) == ("error", "passed")


@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (1.05, "error")])
def test_five_percent_shows_in_bfloat16(factor, outcome):
    def scaled(x, shape):
        return (F.layer_norm(x.float(), shape) * factor).to(x.dtype)

    assert outcome_of(scaled, layer_norm_case(gaussian(4, 64), "bfloat16")) == outcome


def test_an_activation_stored_between_steps_is_only_inaccurate():
    def two_steps(x, shape, bias=None):
        return F.layer_norm(x.float(), shape).to(x.dtype) + bias

    case = layer_norm_case(gaussian(32, 32), "bfloat16", bias=gaussian(32, seed=1))
    assert outcome_of(two_steps, case) == "accuracy"


@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize(("mean", "spread"), [(300, 1), (1e6, 1), (1e9, 0)])
def test_a_narrow_norm_with_a_large_mean_raises_no_alarm(width, mean, spread):
    values, head = gaussian(20, width) * spread + mean, gaussian(20, width, seed=1)
    assert outcome_of(None, layer_norm_case(values, grad_output=head, eps=1e-10)) in SOUND


def test_a_gradient_that_is_all_cancellation_is_inconclusive():
    case = make_case("softmax", input=gaussian(3, 9), dim=1, grad_output=np.ones((3, 9)))
    assert outcome_of(None, case) == "inconclusive"


def test_a_deviation_of_equal_values_raises_no_alarm():
    case = make_case(
        "std", "float64", input=np.full(1022, 1.216734801420025), grad_output=np.array(1.0)
    )
    assert outcome_of(None, case) in SOUND


def test_a_selected_gradient_may_round_where_it_adds_up():
    case = make_case("cummax", input=[1.5, -1.47, 1.24], dim=0, grad_output=[-0.4, 1.6, -1.2])
    assert outcome_of(None, case) in SOUND


def batch_norm_case(**more):
    running = {"running_mean": operand([0, 0]), "running_var": operand([1, 1])}
    return make_case("batch_norm", input=gaussian(3, 2, 2), **running, training=True, **more)


def test_running_variance_must_be_the_unbiased_one():
    def biased(x, running_mean, running_var, training=False):
        y = F.batch_norm(x, running_mean, running_var.clone(), training=True)
        running_var.lerp_(x.var((0, 2), correction=0), 0.1)
        return y

    verdict = verdict_on(biased, batch_norm_case())
    assert (verdict.severity, verdict.output) == ("error", "running_var")
    assert outcome_of(None, batch_norm_case()) == "passed"


def test_each_gradient_is_judged_on_its_own():
    def shift_counts_twice(x, mean, var, weight=None, bias=None, training=False):
        return F.batch_norm(x, mean, var, weight, 2 * bias - bias.detach(), training)

    case = batch_norm_case(weight=[1, 2], bias=[3, 4], grad_output=gaussian(3, 2, 2, seed=1))
    assert verdict_on(shift_counts_twice, case).output == "grad_bias"


def test_a_verdict_repeats():
    case = layer_norm_case(gaussian(4, 8) + 100)
    first, second = (verdict_on(lambda x, shape: x, case).mismatch for _ in range(2))
    assert np.array_equal(first.allowance, second.allowance)


def test_a_plain_sum_may_overflow_on_the_way_but_only_in_float32():
    def in_own_dtype(x):
        return (x[0] + x[1]) + x[2]

    assert outcome_of(in_own_dtype, make_case("sum", input=[3e38, 3e38, -3e38])) in SOUND
    assert outcome_of(in_own_dtype, make_case("sum", "float16", input=[6e4, 6e4, -6e4])) == "edge"


def test_a_reference_that_overflows_accuses_nobody():
    case = make_case("mean", "float64", input=[1.5e308, 1.5e308])
    assert outcome_of(lambda x: (x / 2).sum(), case) == "inconclusive"


def test_a_flushed_subnormal_input_is_only_inaccurate():
    case = make_case("dot", input=[1e-39], tensor=[1e6])
    assert outcome_of(lambda a, b: (a * (a.abs() > 1.2e-38)) @ b, case) == "accuracy"


def test_a_wholly_masked_reduction_is_an_edge():
    def shifted(x, dim):
        return (x - x.max()).exp().sum(dim).log() + x.max()

    case = make_case("logsumexp", input=operand([-math.inf] * 2, masks=True), dim=0)
    assert outcome_of(shifted, case) == "edge"


@pytest.mark.parametrize(("last", "severity"), [(-math.inf, "edge"), (0, "error")])
def test_raising_on_a_mask_is_an_edge_only_if_the_row_has_no_result(last, severity):
    def raises(x, dim):
        raise ValueError("there is a mask")

    case = make_case("softmax", input=operand([-math.inf, last], masks=True), dim=0)
    assert outcome_of(raises, case) == severity


def test_a_masked_row_does_not_take_away_another_rows_room_to_underflow():
    def flushing(x, dim):
        y = x.softmax(dim)
        return y.masked_fill(y < 2e-38, 0)

    alone = make_case("softmax", input=[[1.0, 88]], dim=-1)
    beside = make_case("softmax", input=[[1.0, 88], [-np.inf, -np.inf]], dim=-1)
    assert outcome_of(flushing, beside) == outcome_of(flushing, alone) == "accuracy"
