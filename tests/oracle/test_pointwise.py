import math

import mpmath as mp
import numpy as np
import pytest
import torch

from tests.oracle.cases import gaussian, make_case, operand, outcome_of, verdict_on, with_gradient


def stepped(steps):
    """tanh, correctly rounded and then moved by whole ULPs."""

    def kernel(x):
        y = x.double().tanh().to(x.dtype)
        bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
        return (y.view(bits) + steps).view(x.dtype)

    return kernel


@pytest.mark.parametrize(
    ("dtype", "steps", "outcome"),
    [
        *[("float32", *row) for row in [(4, "passed"), (7, "accuracy"), (500, "error")]],
        *[("float64", *row) for row in [(3, "passed"), (8, "accuracy"), (500, "error")]],
        *[("float16", *row) for row in [(0, "passed"), (2, "accuracy"), (40, "error")]],
        *[("bfloat16", *row) for row in [(0, "passed"), (-2, "accuracy"), (-40, "error")]],
    ],
)
def test_severity_follows_the_two_allowances(dtype, steps, outcome):
    assert outcome_of(stepped(steps), make_case("tanh", dtype, input=[0.3, 0.7])) == outcome


def test_a_failure_gives_its_worst_element_and_norms():
    def kernel(x):
        return x.square() + torch.tensor([0, 0, 1.0])

    mismatch = verdict_on(kernel, make_case("square", input=[1, 2, 3])).mismatch
    assert mismatch.worst == (2,)
    assert mismatch.max_ulp == 2**20  # floats from 8 to 16 are 2^-20 apart
    norms = mismatch.rel_l1, mismatch.rel_l2, mismatch.rel_linf
    assert norms == pytest.approx((1 / 14, 1 / math.sqrt(98), 1 / 9))


@pytest.mark.parametrize(("x", "outcome"), [(2.0**-28, "error"), (2.0**-40, "edge")])
def test_only_ordinary_inputs_make_an_error(x, outcome):
    assert outcome_of(lambda x: x.exp() - 1, make_case("expm1", input=[x])) == outcome


def test_a_result_past_the_dtype_makes_an_edge():
    saturating = make_case("exp", input=[100])
    assert outcome_of(lambda x: x.exp().nan_to_num(), saturating) == "edge"
    assert outcome_of(torch.exp, saturating) == "passed"


def test_a_tail_lost_to_the_usual_formula_is_only_inaccurate():
    def gelu(x):
        return x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))

    assert outcome_of(gelu, make_case("gelu", input=[-7])) == "accuracy"


def test_an_exact_op_has_no_allowance_at_its_threshold():
    def open_boundary(x, lambd=0.5):
        return torch.where(x.abs() < lambd, 0, x)

    assert outcome_of(open_boundary, make_case("hardshrink", input=[0.5, 1])) == "error"


@pytest.mark.parametrize("compared_as", [torch.bfloat16, torch.float32, torch.float64])
def test_a_threshold_may_be_rounded(compared_as):
    def hardshrink(x, lambd=0.5):
        return torch.where(x.double().abs() <= torch.tensor(lambd, dtype=compared_as), 0, x)

    case = make_case("hardshrink", "bfloat16", input=[0.3, 1], lambd=0.3)
    assert outcome_of(hardshrink, case) == "passed"


@pytest.mark.parametrize(
    ("slope", "outcome"), [(0, "passed"), (0.5, "passed"), (1, "passed"), (2, "error")]
)
def test_any_subgradient_passes_at_a_kink(slope, outcome):
    relu = with_gradient(torch.relu, lambda x, g: g * torch.where(x == 0, slope, (x > 0).float()))
    assert outcome_of(relu, make_case("relu", input=[0, 1], grad_output=[3, 3])) == outcome


@pytest.mark.parametrize(("limit", "outcome"), [(0, "passed"), (math.nan, "passed"), (-1, "edge")])
def test_an_indeterminate_form_may_give_nan_or_its_limit(limit, outcome):
    def silu(x):
        return torch.where(x.isinf(), limit, x * x.sigmoid())

    assert outcome_of(silu, make_case("silu", input=[-math.inf, 1])) == outcome


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("exponent", "outcome"), [(1, "passed"), (2, "error")])
def test_a_gradient_is_the_derivative_times_the_head(dtype, exponent, outcome):
    def backward(x, g):
        return (g * 2 / math.sqrt(math.pi) * torch.exp(-exponent * x.double() ** 2)).to(g.dtype)

    case = make_case("erf", dtype, input=gaussian(50), grad_output=gaussian(50, seed=1))
    assert outcome_of(with_gradient(torch.erf, backward), case) == outcome


def test_a_broadcast_gradient_may_cancel():
    head = np.tile([1e6, 0.1, -1e6], 5)
    case = make_case("mul", input=[2.0], other=np.ones(15), grad_output=head)
    assert outcome_of(torch.mul, case) == "passed"


def test_a_periodic_function_gets_room_at_its_peaks():
    """A step of 32 roundings from here comes back to the same value."""
    case = make_case("bessel_j0", input=[-190488.3, 735294.56])
    assert outcome_of(None, case) in ("passed", "accuracy")


def test_mpmath_overrules_a_float64_reference():
    """Near its zero, silu's derivative cancels in the reference as in any kernel."""
    x = -1.2784645
    with mp.workprec(200):
        exact = float(mp.diff(lambda t: t / (1 + mp.exp(-t)), mp.mpf(x)))
    silu = with_gradient(torch.nn.functional.silu, lambda x, g: g * exact)
    assert outcome_of(silu, make_case("silu", "float64", input=[x], grad_output=[1])) == "passed"


def test_a_truncating_store_is_an_error_though_within_one_ulp():
    def truncating(x):
        return (x.float().tanh().view(torch.int32) & ~0xFFFF).view(torch.float32).to(x.dtype)

    case = make_case("tanh", "bfloat16", input=gaussian(2000))
    verdict = verdict_on(truncating, case)
    assert (verdict.kind, verdict.severity) == ("bias", "error")
    assert verdict.max_ulp < 1
    assert outcome_of(lambda x: x.float().tanh().to(x.dtype), case) == "passed"


def test_a_pass_that_zeros_would_earn_is_inconclusive():
    assert outcome_of(torch.relu, make_case("relu", input=[-1, -2])) == "inconclusive"


def test_a_gradient_built_on_a_value_at_the_brink_of_overflow_is_an_edge():
    exp = with_gradient(torch.exp, lambda x, g: g * torch.exp2(x * 1.442696))
    assert outcome_of(exp, make_case("exp", input=[88.72283], grad_output=[0])) == "edge"


def test_a_product_that_rounds_among_float16_subnormals_is_only_inaccurate():
    case = make_case("hypot", "float16", input=[2e-4], other=[0], grad_output=[2**-6])
    assert outcome_of(None, case) == "accuracy"


def test_a_shared_factor_that_was_rounded_down_is_no_truncation():
    outcomes = {
        outcome_of(
            None, make_case("sin", "bfloat16", input=np.ones(n), grad_output=gaussian(n, seed=n))
        )
        for n in range(48, 400, 2)
    }
    assert "error" not in outcomes


def test_a_factor_that_was_rounded_to_one_is_no_truncation():
    expm1 = with_gradient(torch.expm1, lambda x, g: g * (torch.expm1(x) + 1))
    case = make_case("expm1", "float16", input=np.full(2000, 4.2e-4), grad_output=gaussian(2000))
    assert outcome_of(expm1, case) == "accuracy"


@pytest.mark.parametrize(
    "case",
    [
        make_case("pow", "float16", input=[0.25], exponent=[13.5], grad_output=[2]),
        make_case("polygamma", n=1, input=[-403529.97]),
    ],
    ids=["a power underflows before its factor", "a reflection rounds onto a pole"],
)
def test_a_sound_formula_that_loses_every_digit_is_only_inaccurate(case):
    assert outcome_of(None, case) == "accuracy"


def test_a_smooth_function_s_zero_slope_is_shown_as_zero():
    kernel = with_gradient(torch.cosh, lambda x, grad_output: grad_output)
    verdict = verdict_on(kernel, make_case("cosh", input=[0.0], grad_output=[1.0]))
    assert verdict.mismatch.expected.tolist() == [0]


@pytest.mark.parametrize("other", [1.1822646, 1.1831])
def test_the_nearest_of_several_right_answers_is_no_ground_for_a_bias(other):
    scalar = operand(other, "float64", as_scalar=True)
    case = make_case(
        "xlogy", "bfloat16", input=np.ones(2000), other=scalar, grad_output=gaussian(2000)
    )
    assert verdict_on(None, case).kind != "bias"


@pytest.mark.parametrize("x", [0.144531, 0.145508, 0.19043])
def test_a_shared_factor_that_is_rounded_down_is_no_truncation(x):
    def outcome(heads):
        return outcome_of(
            None, make_case("sinh", "bfloat16", input=np.full(len(heads), x), grad_output=heads)
        )

    # Of many results, those that happen to look truncated, as a shrinker would pick them.
    heads = torch.tensor(gaussian(2000)).bfloat16()
    slope = torch.tensor(x).bfloat16().cosh()
    exact = heads.double() * torch.tensor(x).bfloat16().double().cosh()
    short = exact.abs() - (heads * slope).double().abs()
    inner = (short >= 0) & (short < 2 ** (exact.abs().log2().floor() - 7))
    assert outcome(heads[inner].double().numpy()) != "error"
