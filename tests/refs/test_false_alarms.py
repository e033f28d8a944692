"""Sound results that are no errors, each beside a slightly wrong one that must be reported."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from fuzzer.backends.eager import torch_kernel
from fuzzer.execute.run import Result, run_case
from fuzzer.model.case import Case, Layout, Operand, contiguous_strides
from fuzzer.oracle.composite_answers import expected_results
from fuzzer.oracle.formula import Formula
from fuzzer.oracle.judge import judge
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.encoding import encode
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.ops import Composite
from fuzzer.refs.rounding import round_to


def case(op, precision, tensors, wrt=None, **arguments):
    """A backward case if `wrt` names the tensor whose gradient is judged."""
    result_dtype = arguments.get("dtype", precision)

    def operand(name, values):
        dtype = result_dtype if name == "grad_output" else precision
        values = np.asarray(round_to(np.array(values, float), FORMATS[dtype]))
        layout = Layout("contiguous", contiguous_strides(values.shape))
        return Operand(dtype, values, layout, grad=name == wrt)

    operands = {name: operand(name, values) for name, values in tensors.items()}
    direction = "backward" if wrt else "forward"
    return Case(op, direction, precision, result_dtype, operands, arguments)


def verdict_on(case, spoil=lambda result: result, call=None):
    op = catalogue()[case.op]
    kernel = torch_kernel(op)
    call = call or kernel.call
    spoiled = dataclasses.replace(kernel, call=lambda *a, **k: spoil(call(*a, **k)))
    verdict = judge(op, case, run_case(spoiled, case, torch.device("cpu")))
    assert verdict.status != "unsupported"
    return verdict


def is_alarm(*args, **kwargs):
    return verdict_on(*args, **kwargs).is_error


def is_unexplained(*args, **kwargs):
    return verdict_on(*args, **kwargs).is_unexplained


def near_targets(difference):
    return {"input": [difference] + [0] * 299, "target": [0] * 300, "grad_output": 60000}


CASES = {
    "logsumexp stores its logarithm": case("logsumexp", "float16", {"input": [-1.1, -0.4]}, dim=-1),
    "outer stores the products that its gradient sums": case(
        "outer",
        "float16",
        {"input": [1, 1], "vec2": [-1.9, -0.6], "grad_output": [[0.3157, -1], [1, 1]]},
        "input",
    ),
    "addmm scales the head before it sums": case(
        "addmm",
        "bfloat16",
        {
            "input": [[1, 1]],
            "mat1": [[1], [1], [1]],
            "mat2": [[1, 1]],
            "grad_output": [[1.203, 1], [-0.703, 1], [-0.504, 1]],
        },
        "input",
        beta=-1.18,
    ),
    "cumsum narrows a wide head": case(
        "cumsum",
        "float16",
        {"input": [1, 1], "grad_output": [43.95, -43.9]},
        "input",
        dim=0,
        dtype="float32",
    ),
    "huber_loss stores a subnormal slope": case(
        "huber_loss", "float16", near_targets(1e-4), "input"
    ),
    "mse_loss stores a subnormal slope": case("mse_loss", "float16", near_targets(5e-5), "input"),
    "a small pos_weight is added to 1": case(
        "binary_cross_entropy_with_logits",
        "float16",
        {"input": [-2.514], "target": [0.9995], "pos_weight": [0.002104]},
    ),
    "instance_norm stores each instance's gradient": case(
        "instance_norm",
        "float16",
        {
            "input": [[[0, 1]], [[0, 1]]],
            "bias": [0],
            "grad_output": [[[8, 0.0039]], [[-8, 0.01]]],
        },
        "bias",
    ),
    "cosine_similarity differentiates through its floor": case(
        "cosine_similarity",
        "float32",
        {"x1": [[3e-9, 4e-9], [1, 2]], "x2": [[1, 2], [3, 1]], "grad_output": [1, 1]},
        "x1",
    ),
    "normalize rounds a norm onto its floor": case(
        "normalize",
        "bfloat16",
        {"input": [[0.0625, 0], [1, 2]], "grad_output": [[1, 0], [1, 0]]},
        "input",
        eps=0.0626,
    ),
    "hardshrink has a kink of no width": case(
        "hardshrink", "float32", {"input": [0, 1], "grad_output": [1, 1]}, "input", lambd=0.0
    ),
    "logit rounds its upper bound": case(
        "logit", "float16", {"input": [0.999, 0.5], "grad_output": [1, 1]}, "input", eps=0.001
    ),
    "trigamma rounds its argument next to a pole": case(
        "digamma", "float32", {"input": [-99.9999847, 1], "grad_output": [1, 1]}, "input"
    ),
    "bessel_y1 rounds its phase": case("bessel_y1", "float32", {"input": [3.6e7, 100]}),
    "spherical_bessel_j0 takes its limit": case(
        "spherical_bessel_j0", "float64", {"input": [-math.inf, 1]}
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_sound_result_is_no_error(case):
    assert not is_alarm(case)


@np.errstate(all="ignore")
def spoiled_at(case, name, index, change):
    """The verdict on the exact result, rounded once, with one element changed."""
    op = catalogue()[case.op]
    outcome = run_case(torch_kernel(op), case, torch.device("cpu"))
    exact = (
        expected_results(op, case)[1]
        if isinstance(op.facts, Composite)
        else Formula(op, op.facts, case).terms
    )
    dtype, values = outcome.results[name].dtype, np.array(exact[name])
    values[index] += change
    outcome.results[name] = Result(dtype, encode(round_to(values, FORMATS[dtype]), dtype))
    return judge(op, case, outcome)


# For each excuse: an element, and the least error in it that must be reported. That is a few
# roundings of the terms that the excuse is about, so that an excuse which grows fails here.
GUARDS = {
    "logsumexp stores its logarithm": ("output", (), 2e-4),
    "outer stores the products that its gradient sums": ("grad_input", 0, 2e-4),
    "addmm scales the head before it sums": ("grad_input", (0, 0), 2e-3),
    "cumsum narrows a wide head": ("grad_input", 0, 1e-3),
    "huber_loss stores a subnormal slope": ("grad_input", 0, 1e-3),
    "mse_loss stores a subnormal slope": ("grad_input", 0, 1e-3),
    "a small pos_weight is added to 1": ("output", (), 1e-4),
    "instance_norm stores each instance's gradient": ("grad_bias", 0, 1e-3),
    "cosine_similarity differentiates through its floor": ("grad_x1", (1, 0), 1e-5),
    "normalize rounds a norm onto its floor": ("grad_input", (1, 0), 2e-2),
    "hardshrink has a kink of no width": ("grad_input", 1, 1e-5),
    "logit rounds its upper bound": ("grad_input", 1, 2e-2),
    "trigamma rounds its argument next to a pole": ("grad_input", 1, 1e-4),
    "bessel_y1 rounds its phase": ("output", 1, 1e-6),
    "spherical_bessel_j0 takes its limit": ("output", 1, 1e-13),
}


@pytest.mark.parametrize("name", CASES)
def test_an_excuse_lets_no_small_error_pass(name):
    result, index, change = GUARDS[name]
    assert not spoiled_at(CASES[name], result, index, 0).failed
    verdict = spoiled_at(CASES[name], result, index, change)
    assert verdict.failed
    assert verdict.mismatch.worst == (index if isinstance(index, tuple) else (index,))


def folded_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    rstd = (x.var(-1, correction=0, keepdim=True) + eps).rsqrt()
    return x * rstd + (bias - x.mean(-1, keepdim=True) * rstd)


@pytest.mark.parametrize("width", [1, 4, 64])
@pytest.mark.parametrize(("constant", "bias"), [(2**30, -3e6), (2**26, 5e4), (2**24, 1e3)])
def test_a_variance_that_comes_out_exact_hides_no_cancellation(width, constant, bias):
    tensors = {"input": [constant] * width, "bias": [bias] * width}
    row = case("layer_norm", "float32", tensors, normalized_shape=(width,))
    assert not is_unexplained(row, call=folded_norm)
    assert is_unexplained(row, lambda result: result + constant, call=folded_norm)


def shifted_variance(x):
    shifted = (x - x[0]).numpy()
    deviations = shifted - shifted.cumsum()[-1] / np.float32(len(x))
    return torch.tensor(np.square(deviations).cumsum()[-1] / np.float32(len(x) - 1))


@pytest.mark.parametrize("length", [24575, 70000])
def test_a_variance_may_be_taken_about_the_first_element(length):
    row = case("var", "float32", {"input": [12.3203125] + [0] * (length - 1)})
    assert not is_unexplained(row, call=shifted_variance)
    assert is_unexplained(row, lambda result: result * 2, call=shifted_variance)


def test_a_variance_that_is_all_rounding_error_is_not_judged():
    neighbours = {"input": [17537.42, 17537.418]}
    assert not is_alarm(case("layer_norm", "float32", neighbours, normalized_shape=(2,), eps=1e-12))


def merging_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    """Chan's merge of two partial means, as after a vector loop: the tail's comes first."""
    tail, body = x[..., -1:], x[..., :-1].mean(-1, keepdim=True)
    mean = tail + (body - tail) * ((x.shape[-1] - 1) / x.shape[-1])
    return (x - mean) * (x.var(-1, correction=0, keepdim=True) + eps).rsqrt()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("call", [merging_norm, None], ids=["merging", "torch"])
def test_a_merged_mean_is_off_by_a_rounding_of_an_outlier(dtype, call):
    row = np.zeros(8190)
    row[[0, 3132, 6422, -1]] = -9.170177464542801, 2.07264421553107, -8.749825987977495, 17.20858938
    sparse = case("layer_norm", dtype, {"input": row}, normalized_shape=(8190,), eps=0.1)
    assert not is_unexplained(sparse, call=call)
    shift = 256 * FORMATS[dtype].unit_roundoff * 17.2 * 2.53  # in roundings of the largest result
    assert is_unexplained(sparse, lambda result: result + shift, call)


def ones_onto_addend(terms):
    """Each op adds that many products of 1 to 2**24, where float32 has no room for them."""
    ones, big = np.ones(terms), [2**24]
    row, column = ones.reshape(1, -1), ones.reshape(-1, 1)
    return {
        "addmm": {"input": [big], "mat1": row, "mat2": column},
        "baddbmm": {"input": [[big]], "batch1": row[None], "batch2": column[None]},
        "linear": {"input": row, "weight": row, "bias": big},
        "conv1d": {"input": row[None], "weight": row[None], "bias": big},
        "conv_transpose1d": {"input": column[None], "weight": column[..., None], "bias": big},
    }


@pytest.mark.parametrize("terms", [125, 3000])
@pytest.mark.parametrize("op", ones_onto_addend(1))
def test_an_accumulator_may_start_at_the_addend(op, terms):
    summed = np.array([2**24, *[1] * terms], np.float32).cumsum()[-1]
    assert summed == 2**24
    product = case(op, "float32", ones_onto_addend(terms)[op])
    assert not is_unexplained(product, lambda result: torch.full_like(result, float(summed)))
    assert is_unexplained(product, lambda result: result - 16 * terms)


@pytest.mark.parametrize("op", ones_onto_addend(1))
def test_terms_of_zero_do_not_round_the_addend(op):
    tensors = ones_onto_addend(3000)[op]
    sparse = {
        name: np.where(np.size(v) > 1, 0, np.add(v, 0.5)) * np.ones(np.shape(v))
        for name, v in tensors.items()
    }
    assert is_unexplained(case(op, "float32", sparse), lambda result: result - 256)
