import math
from itertools import accumulate
from operator import mul

import numpy as np
import pytest
import torch
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils._python_dispatch import TorchDispatchMode

from fuzzer.refs.catalogue import catalogue
from tests.refs.plain import assert_matches, each_row, gradient, reducing, reference


def mean(row):
    return np.float64(math.fsum(row)) / len(row)


def var(row, correction):
    return np.float64(math.fsum((v - mean(row)) ** 2 for v in row)) / max(len(row) - correction, 0)


def logsumexp(row):
    return np.log(math.fsum(map(math.exp, row)))


def scanning(function):
    return lambda input, dim: each_row(function, input, dim)


def softmax(row):
    return [math.exp(v) / math.fsum(map(math.exp, row)) for v in row]


PLAIN = {
    "sum": reducing(math.fsum),
    "nansum": reducing(math.fsum),
    "mean": reducing(mean),
    "nanmean": reducing(mean),
    "prod": reducing(math.prod),
    "var": reducing(var),
    "std": reducing(lambda row, correction: np.sqrt(var(row, correction))),
    "logsumexp": reducing(logsumexp),
    "cumsum": scanning(lambda row: list(accumulate(row))),
    "cumprod": scanning(lambda row: list(accumulate(row, mul))),
    "logcumsumexp": scanning(lambda row: [logsumexp(row[: i + 1]) for i in range(len(row))]),
    "softmax": scanning(softmax),
    "log_softmax": scanning(lambda row: [math.log(p) for p in softmax(row)]),
    "softmin": scanning(lambda row: softmax([-v for v in row])),
}


@pytest.mark.parametrize("name", PLAIN)
def test_reference_matches_a_python_loop(name):
    assert_matches(name, PLAIN[name])


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("nansum", [1, nan, 2], 3),
        ("nansum", [inf, nan, -inf], nan),
        ("nanmean", [1, nan, 2], 1.5),
        ("nanmean", [nan, nan], nan),
        ("var", [1e9, 1e9 + 1, 1e9 + 2], 1),
        ("logsumexp", [-inf, -inf], -inf),
        ("logsumexp", [inf, 1, inf], inf),
        ("logsumexp", [inf, nan], nan),
        ("logsumexp", [1e4, 1e4, -inf], 1e4 + math.log(2)),
        ("logcumsumexp", [-inf, -inf, -1e4, -inf, 1e4], [-inf, -inf, -1e4, -1e4, 1e4]),
        ("logcumsumexp", [0, inf, 1, inf, -inf, nan, 2], [0, inf, inf, inf, inf, nan, nan]),
        ("softmax", [1e4, -inf, 1e4], [0.5, 0, 0.5]),
        ("softmax", [-inf, -inf], [nan, nan]),
        ("log_softmax", [0, -1e4, -inf], [0, -1e4, -inf]),
    ],
)
def test_special_and_extreme_values(name, row, expected):
    assert_allclose(reference(name, row, 0), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("name", "row", "head", "expected"),
    [
        ("prod", [2, 0, 3], 1, [0, 6, 0]),
        ("prod", [0, 2, 0], 1, [0, 0, 0]),
        ("cumprod", [2, 0, 3, 0, 5], [1, 10, 100, 1e3, 1e4], [1, 620, 0, 0, 0]),
        ("logsumexp", [1e30, -inf, 1e30], 2, [1, 0, 1]),
        ("logcumsumexp", [1e30, -inf, 1e30], [1, 2, 4], [5, 0, 2]),
        ("log_softmax", [0, -inf], [1, 2], [-2, 2]),
    ],
)
def test_gradients_at_zeros_and_masks(name, row, head, expected):
    assert_allclose(gradient(name, row, head, 0), expected, rtol=1e-14)


def test_masked_prefix_leaves_later_gradients_finite():
    assert_allclose(gradient("logcumsumexp", [-inf, -inf, 0, 0], [1, 1, 1, 2], 0)[2:], [2, 1])


def test_logcumsumexp_of_a_long_row():
    row = np.random.default_rng(0).standard_normal(130_001) * 30
    assert_allclose(reference("logcumsumexp", row, 0), np.logaddexp.accumulate(row), rtol=1e-12)


class CallCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["cumprod", "logcumsumexp"])
def test_scans_do_not_loop_over_elements_under_a_dispatch_mode(name):
    x = torch.ones(4096, dtype=torch.float64, requires_grad=True)
    with CallCounter() as calls:
        catalogue()[name].reference(x, 0).sum().backward()
    assert calls.count < len(x) / 4


def excused(name, rows):
    x, output = np.array(rows), reference(name, rows, 1)
    results = {"output": output, "grad_input": x}
    return catalogue()[name].facts.excuses(results, results, {"input": x, "dim": 1})


def test_a_product_is_excused_only_where_some_order_leaves_float64():
    big, small = 1e200, 1e-200
    rows = [[big, small, big], [big, small, 0], [small, big, small], [big, big, nan], [1e30] * 3]
    assert_array_equal(excused("prod", rows)["output"], [True, False, True, False, False])
    assert_array_equal(excused("prod", rows)["grad_input"][:3, 0], [True, False, True])
    assert_array_equal(excused("cumprod", rows)["output"][:2], [[0, 0, 1], [0, 0, 0]])
