import math

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from fuzzer.refs.calls import make_call
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.choices import Choices, replaying
from tests.refs.drawn import calls
from tests.refs.plain import assert_matches, gradient, reducing, reference


def affine(y, weight, bias):
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def standardized(block, eps):
    return (block - block.mean()) / math.sqrt(block.var() + eps)


def per_channel(y, weight, bias):
    return np.moveaxis(affine(np.moveaxis(y, 1, -1), weight, bias), -1, 1)


def each_block(function, x, shape):
    y = np.empty_like(x)
    for at in np.ndindex(x.shape[: -len(shape)]):
        y[at] = function(x[at])
    return y


def layer_norm(input, normalized_shape, weight, bias, eps):
    return affine(each_block(lambda b: standardized(b, eps), input, normalized_shape), weight, bias)


def rms_norm(input, normalized_shape, weight, eps):
    y = each_block(lambda b: b / math.sqrt((b * b).mean() + eps), input, normalized_shape)
    return affine(y, weight, None)


def group_norm(input, num_groups, weight, bias, eps):
    y, size = np.empty_like(input), input.shape[1] // num_groups
    for n, g in np.ndindex(len(input), num_groups):
        at = n, slice(g * size, (g + 1) * size)
        y[at] = standardized(input[at], eps)
    return per_channel(y, weight, bias)


def instance_norm(input, weight, bias, eps):
    y = each_block(lambda b: standardized(b, eps), input, input.shape[2:])
    return per_channel(y, weight, bias)


def native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps):
    channels = [input[:, c] for c in range(input.shape[1])]
    mean = np.array([c.mean() for c in channels]) if training else running_mean
    variance = np.array([c.var() for c in channels]) if training else running_var
    invstd = 1 / np.sqrt(variance + eps)
    y = np.stack([(c - m) * r for c, m, r in zip(channels, mean, invstd, strict=True)], 1)
    if training and running_mean is not None:
        unbiased = np.array([c.var(ddof=1) for c in channels])
        running_mean = running_mean + momentum * (mean - running_mean)
        running_var = running_var + momentum * (unbiased - running_var)
    saved = (mean, invstd) if training else (None, None)
    return per_channel(y, weight, bias), *saved, running_mean, running_var


def batch_norm(**arguments):
    y, _, _, *running = native_batch_norm(**arguments)
    return y, *running


def normalize(input, p, dim, eps):
    return input / np.maximum((abs(input) ** p).sum(dim, keepdims=True) ** (1 / p), eps)


def cosine_similarity(x1, x2, dim, eps):
    a, b = np.broadcast_arrays(x1, x2)
    return (a * b).sum(dim) / math.prod(np.maximum(np.sqrt((v * v).sum(dim)), eps) for v in (a, b))


def square_root_divide(data, scale):
    return [row / math.sqrt(s) if s > 0 else row for row, s in zip(data, scale, strict=True)]


PLAIN = {
    f.__name__: f
    for f in (
        *(layer_norm, rms_norm, group_norm, instance_norm, native_batch_norm, batch_norm),
        *(normalize, cosine_similarity, square_root_divide),
    )
} | {"vector_norm": reducing(np.linalg.norm)}


@pytest.mark.parametrize("name", PLAIN)
def test_reference_matches_numpy(name):
    assert_matches(name, PLAIN[name], count=40)


@pytest.mark.parametrize("name", ["batch_norm", "native_batch_norm"])
def test_batch_norm_is_drawn_in_every_mode(name):
    drawn = list(calls(catalogue()[name], 100))
    assert {c["input"].ndim for c in drawn} == {2, 3, 4, 5}
    assert len({(c["weight"] is None, c["bias"] is None) for c in drawn}) == 4
    modes = {(c["training"], c["running_var"] is not None) for c in drawn}
    assert modes == {(True, True), (True, False), (False, True)}


def test_the_smallest_training_batch_has_two_values_per_channel():
    call = make_call(catalogue()["native_batch_norm"], Choices(replaying({})), "float32")
    assert call.arguments["training"]
    assert call.metas["input"].shape == (2, 1)


def test_rms_norm_is_always_given_its_eps():
    assert all(call["eps"] is not None for call in calls(catalogue()["rms_norm"], 30))


def test_square_root_divide_leaves_rows_whose_scale_is_not_positive():
    got = reference("square_root_divide", [[6]] * 5, [4, 0, -4, nan, inf])
    assert_array_equal(got.ravel(), [3, 6, 6, 6, 0])


@pytest.mark.parametrize(
    ("row", "order", "expected"),
    [
        ([3e200, 4e200], 2, 5e200),
        ([3e-200, 4e-200], 2, 5e-200),
        ([0, 0], 3, 0),
        ([0, 2], -1, 0),
        ([inf, 2], -1, 2),
        ([-inf, 2], 2, inf),
        ([inf, nan], inf, nan),
    ],
)
def test_vector_norm_at_the_extremes(row, order, expected):
    assert_allclose(reference("vector_norm", row, order), expected, rtol=1e-14)


def test_normalize_has_a_gradient_at_the_zero_vector():
    assert_allclose(gradient("normalize", [[0, 0]], [[1, 2]], eps=0.1), [[10, 20]])


@pytest.mark.parametrize(
    ("order", "row", "shares", "right"),
    [
        (inf, [2, -2, 1], [1, -3, 0], [True, True, False]),
        (inf, [2, -2, 1], [1, 3, 0], [False] * 3),
        (inf, [2, -2, 1], [4, -4, 0], [False] * 3),
        (-inf, [2, -1, 1], [0, -4, 0], [False, True, True]),
        (1, [0, 0, 1], [-4, 5, 3], [True, False, False]),
    ],
)
def test_vector_norm_admits_subgradients_and_nothing_else(order, row, shares, right):
    inputs = {"input": np.array(row, float), "ord": order, "dim": 0, "grad_output": np.array(4.0)}
    got = {"grad_input": np.array(shares, float)}
    admitted = catalogue()["vector_norm"].facts.admits(got, {}, inputs)
    assert_array_equal(admitted["grad_input"], right)
