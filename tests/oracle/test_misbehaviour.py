"""What a kernel can do wrong besides its arithmetic."""

import ctypes
from dataclasses import replace

import pytest
import torch

from tests.oracle.cases import make_case, operand, verdict_on, with_gradient

CASE = make_case("abs", input=[-1, 2, -3])


def leaves_last(x):
    out = torch.empty_like(x)
    out[:-1] = x[:-1].abs()
    return out


def overruns_own_output(x):
    out = x.new_empty(x.shape).copy_(x.abs())
    out.as_strided((len(x) + 1,), (1,))[-1] = 0
    return out


def overruns_input(x):
    x.as_strided((len(x) + 1,), (1,))[-1] = 0
    return x.abs()


def raising(error):
    def kernel(x):
        raise error

    return kernel


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (leaves_last, "unwritten"),
        (overruns_own_output, "out_of_bounds"),
        (overruns_input, "out_of_bounds"),
        (lambda x: x.abs_(), "input_modified"),
        (lambda x: x.abs()[None], "wrong_shape"),
        (lambda x: x.abs().double(), "wrong_dtype"),
        (lambda x: None, "wrong_dtype"),
        (lambda x: x.sqrt(), "nan"),
        (lambda x: x.abs() / 0, "infinity"),
        (raising(IndexError("block 3")), "exception"),
        (raising(SystemExit(0)), "exception"),
        (lambda x: x.shape + None, "exception"),
    ],
)
def test_each_kind_is_named(kernel, kind):
    verdict = verdict_on(kernel, CASE)
    assert (verdict.status, verdict.kind, verdict.severity) == ("failed", kind, "error")


def frees_its_output(x):
    out = x.abs()
    out.untyped_storage().resize_(0)
    return out


def overwrites_its_output_s_sizes(x):
    """As an overrun on the heap may."""
    out = x.new_zeros(5, 7)
    words = (ctypes.c_int64 * 16).from_address(out._cdata)
    first = next(i for i in range(15) if words[i : i + 2] == [5, 7])
    words[first] = words[first + 1] = 2**40
    return out


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        raise RuntimeError("it has no elements")


def escapes_from_vmap(x):
    kept = []
    torch.vmap(lambda row: kept.append(row.abs()) or row)(x[None])
    return kept[0]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (frees_its_output, "larger than its storage"),
        (overwrites_its_output_s_sizes, "larger than its storage"),
        (escapes_from_vmap, "without storage"),
        (lambda x: torch.Tensor._make_wrapper_subclass(Opaque, x.shape), "cannot be read"),
        (lambda x: torch.nested.nested_tensor([x.abs()]), "nested"),
        (lambda x: x.abs().to_sparse(), "sparse"),
    ],
)
def test_a_result_that_cannot_be_read_is_the_kernel_s_fault(kernel, words):
    verdict = verdict_on(kernel, CASE)
    assert (verdict.kind, words in verdict.message) == ("wrong_dtype", True), verdict


def test_a_swallowed_nan_is_an_edge():
    verdict = verdict_on(lambda x: x.abs().nan_to_num(), make_case("abs", input=[float("nan")]))
    assert (verdict.kind, verdict.severity) == ("finite", "edge")


@pytest.mark.parametrize(
    "error", [NotImplementedError(), RuntimeError("\"abs\" not implemented for 'Half'")]
)
def test_a_declined_case_is_no_failure(error):
    assert verdict_on(raising(error), CASE).status == "unsupported"


def test_a_kernel_without_autograd_has_no_backward():
    case = make_case("abs", input=[1], grad_output=[1])
    assert verdict_on(lambda x: x.detach().abs(), case).status == "unsupported"


def test_a_modified_grad_output_is_named():
    kernel = with_gradient(torch.abs, lambda x, g: g.mul_(x.sign()))
    verdict = verdict_on(kernel, make_case("abs", input=[-1], grad_output=[1]))
    assert (verdict.kind, verdict.output) == ("input_modified", "grad_output")


def test_allocations_are_guarded_in_the_backward_pass_too():
    kernel = with_gradient(torch.abs, lambda x, g: torch.empty_like(g))
    assert verdict_on(kernel, make_case("abs", input=[-1], grad_output=[1])).kind == "unwritten"


def test_torch_has_its_own_allocators_back_afterwards():
    before = torch.empty, torch.Tensor.new_empty
    verdict_on(raising(ValueError()), CASE)
    assert (torch.empty, torch.Tensor.new_empty) == before


def test_it_is_the_callers_out_that_is_judged():
    case = replace(CASE, tensors=CASE.tensors | {"out": operand([0, 0, 0], strides=(2,))})
    assert verdict_on(lambda x, out=None: x.abs(), case).kind == "unwritten"
    assert verdict_on(lambda x, out=None: torch.abs(x, out=out), case).status == "passed"


def test_a_write_into_a_gap_is_outside_the_tensor():
    def clears_gaps(x, out=None):
        out.as_strided((5,), (1,)).zero_()
        return torch.abs(x, out=out)

    case = replace(CASE, tensors=CASE.tensors | {"out": operand([0, 0, 0], strides=(2,))})
    assert verdict_on(clears_gaps, case).kind == "out_of_bounds"
