"""Bugs that a random draw meets by luck, and that the plan meets on any seed."""

import random

import pytest
import torch

from fuzzer.execute.run import run_case
from fuzzer.generate.draw import decode_structure
from fuzzer.generate.structure import Space
from fuzzer.generate.values import filled
from fuzzer.kernels.binding import Declared, bind
from fuzzer.model.work import CHOICE_BYTES, Settings
from ulpfuzz import check, integers, op, tensor

# Twice the plan's cases, so that no clock has a say.
WHOLE_PLAN = {"seed": 0, "out": None, "direction": "forward", "cases": 800, "timeout": 1e6}


@op(a=tensor("m"), b=tensor("n"))
def outer(a, b):
    return a[:, None] * b


@pytest.mark.parametrize(
    ("is_wrong", "words"),
    [
        (lambda a, b: len(a) > 65535 and a.dtype == torch.bfloat16, "65535"),
        (lambda a, b: 1024 < len(b) < 1030 and a.dtype == torch.float16, "1024"),
        (lambda a, b: len(a) > 256 and len(b) > 128, "> 256"),
    ],
)
@pytest.mark.slow
def test_sizes_past_a_threshold(is_wrong, words):
    with pytest.raises(AssertionError, match=words):
        check(lambda a, b: outer(a, b) * (1 + is_wrong(a, b)), outer, **WHOLE_PLAN)


@pytest.mark.slow
def test_inputs_the_size_of_an_eps():
    @op(x=tensor("n"))
    def soft_sign(x):
        return x / (x.abs() + 1e-8)

    with pytest.raises(AssertionError, match="ERROR"):
        check(lambda x: x / (x.abs() + 3e-8), soft_sign, dtypes="float32", **WHOLE_PLAN)


def lengths_met(**options):
    lengths = set()

    def neg(x):
        lengths.add(x.shape[-1])
        return -x

    return check(neg, "neg", rank=1, dtypes="float32", **WHOLE_PLAN | options), lengths


def test_declared_sizes_are_met_past_the_usual_memory():
    listed = [40, 1000, 600_000]
    assert lengths_met(sizes={"input[-1]": listed}, cases=120)[1] == set(listed)
    assert 700_001 in lengths_met(sizes=(1, 700_001), cases=400)[1]


@pytest.mark.parametrize("memory", [2**26, "64MiB"])
def test_a_stated_case_memory_holds_and_names_what_it_costs(memory):
    with pytest.warns(UserWarning, match=r"from 600,000 \(past the case memory\)"):
        _, lengths = lengths_met(sizes={"input[-1]": [40, 600_000]}, cases=120, case_memory=memory)
    assert lengths == {40}


@pytest.mark.parametrize("memory", [12, "lots", -(2**30)])
def test_a_bad_case_memory_is_named(memory):
    with pytest.raises(ValueError, match="case_memory"):
        check(torch.neg, "neg", case_memory=memory)


@op(x=tensor("m n"), start=integers(0, "n"))
def tail(x, start):
    return x[:, start:] * 2


def conv2d_in_float64(input, weight, stride=1, padding=0, groups=1):
    """In float32 such calls can crash oneDNN."""
    return torch.conv2d(input.double(), weight.double(), None, stride, padding, groups=groups)


@pytest.mark.parametrize(
    ("function", "name", "fixed"),
    [
        (torch.topk, "topk", {"k": 2048}),
        (torch.topk, "topk", {"k": 40, "dim": 2}),
        (torch.softmax, "softmax", {"dim": -3}),
        (torch.sum, "sum", {"dim": (0, 2)}),
        (torch.cumsum, "cumsum", {"dim": 3}),
        (torch.gather, "gather", {"dim": 2}),
        (torch.nn.functional.group_norm, "group_norm", {"num_groups": 32}),
        (torch.nn.functional.layer_norm, "layer_norm", {"normalized_shape": (5, 768)}),
        (conv2d_in_float64, "conv2d", {"groups": 16, "stride": 4, "padding": 5}),
        (torch.nn.functional.max_pool2d, "max_pool2d", {"kernel_size": 7, "padding": 3}),
        (torch.nn.functional.avg_pool1d, "avg_pool1d", {"padding": 3}),
        (lambda x, start: x.narrow(1, start, x.shape[1] - start), tail, {"start": 300}),
    ],
)
def test_a_fixed_argument_gets_tensors_that_it_is_valid_for(function, name, fixed):
    kernel = bind(Declared(function, name, {"fixed": fixed, "dtypes": "float32"}), "f")
    space, rng = Space(kernel, "forward", Settings(case_memory_bytes=2**24)), random.Random(0)
    drawn = filter(None, (decode_structure(space, rng.randbytes(CHOICE_BYTES)) for _ in range(40)))
    cases = [next(filled(structure, 0)).case for structure, _ in drawn]
    assert len(cases) > 20
    assert not [e for case in cases if (e := run_case(kernel, case, torch.device("cpu")).exception)]
