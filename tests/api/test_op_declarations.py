"""A bad declaration is refused where it is written, in one line that gives the way out."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ulpfuzz import floats, integers, one_of, op, tensor

X = {"x": tensor()}


def assert_refused(attempt, words):
    with pytest.raises(ValueError) as refusal:
        attempt()
    message = str(refusal.value)
    assert words in message
    assert "; " in message, "it names no way out"
    assert "\n" not in message


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (lambda: tensor((3, 4)), "is not a pattern"),
        (lambda: tensor("m, n"), "'m,', which is no dimension"),
        (lambda: tensor("n 0"), "'0', which is no dimension"),
        (lambda: tensor("... n ..."), "'...' twice"),
        (lambda: tensor("a b c d e f g h i"), "merge some"),
        (lambda: tensor(dtype="int63"), "did you mean 'int64'"),
        (lambda: tensor(dtype="float32", below=3), "has below= but dtype float32"),
        (lambda: tensor(below=0), "below=0"),
        (lambda: tensor(below=3, values=(0, 1)), "keep one"),
        (lambda: tensor(values=(1, 0)), "no range"),
        (lambda: tensor(values=(0, math.nan)), "no range"),
        (lambda: tensor(dtype="bool", values=(0, 1)), "is a mask"),
        (lambda: tensor(dtype="uint8", values=(-1, 5)), "from 0 to 255"),
        (lambda: tensor(dtype="float16", values=(1e6, 1e7)), "none of which float16 holds"),
        (lambda: tensor(dtype="int64", masks=True), "cannot hold -inf"),
        (lambda: floats(1, 0), "no range"),
        (lambda: floats(0, math.inf), "no range"),
        (lambda: integers(3, 1), "is empty"),
        (lambda: integers(0.5, 1), "bad bound"),
        (lambda: one_of(), "nothing to choose"),
        (lambda: one_of(["sum", "mean"]), "each as its own argument"),
        (lambda: one_of(torch.float32), "cannot store torch.float32"),
    ],
)
def test_a_bad_spec(spec, words):
    assert_refused(spec, words)


@pytest.mark.parametrize("dtype", ["int32", " INT32", "torch.int32", "i32", torch.int32, np.int32])
def test_a_dtype_may_be_spelled_any_usual_way(dtype):
    assert repr(tensor("n", dtype=dtype)) == "tensor('n', dtype='int32')"


def test_op_without_parentheses():
    assert_refused(lambda: op(lambda x: x), "@op(x=tensor())")


@pytest.mark.parametrize(
    ("specs", "function", "words"),
    [
        ({"inputs": tensor()}, lambda input: input, "did you mean 'input'"),
        ({"x": tensor}, lambda x: x, "which is no spec"),
        ({"x": "... d"}, lambda x: x, "which is no spec"),
        (X, lambda x, eps: x, "'eps' of op 'lambda' has no spec and no default"),
        (X, lambda x, *rest: x, "name each one"),
        (X | {"out": tensor()}, lambda x, out: x, "rename it"),
        ({"a": floats(0, 1)}, lambda a: torch.tensor(a), "requires no tensor"),
        ({"x": tensor("n"), "n": integers(1, 4)}, lambda x, n: x, "both as a dimension"),
        ({"x": tensor("n"), "i": tensor("m", below="v")}, lambda x, i: x[i], "dimension 'v'"),
        ({"x": tensor("n"), "k": integers(1, "m")}, lambda x, k: x[:k], "dimension 'm'"),
        (X, torch.sin, "wrap it in a def"),
    ],
)
def test_specs_that_do_not_fit_the_function(specs, function, words):
    assert_refused(lambda: op(**specs)(function), words)


def test_a_reference_that_raises_is_refused_with_its_own_traceback():
    with pytest.raises(ValueError, match="no attribute 'sofmax'") as refusal:
        op(**X)(lambda x: x.sofmax(-1))
    assert isinstance(refusal.value.__cause__, AttributeError)


class NarrowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, head):
        return 2 * head.float()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.from_numpy(np.exp(x.detach().numpy())), "out to NumPy"),
        (lambda x: x / x.max().item(), "out to Python numbers"),
        (lambda x: (x.float().view(torch.int32) & -8192).view(torch.float32), "a tensor's bits"),
        (lambda x: x.clamp_min(torch.finfo(x.dtype).eps), "torch.finfo"),
        (lambda x: F.dropout(x, 0.5), "random numbers"),
        (lambda x: NarrowGradient.apply(x), "drops to torch.float32"),
        (lambda x: {"y": x}, "returns a dict"),
        (lambda x: torch.complex(x, x), "complex128"),
        (lambda x: None, "returns no tensor"),
        (lambda x: torch.special.zeta(x, 2), "grad=False"),
    ],
)
def test_a_reference_with_no_float64_meaning(function, words):
    state, finfo = torch.get_rng_state(), torch.finfo
    assert_refused(lambda: op(**X)(function), words)
    assert torch.equal(torch.get_rng_state(), state)
    assert (torch.finfo, torch.get_default_dtype()) == (finfo, torch.float32)
