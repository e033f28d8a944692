"""The convolutions against loops over places and taps."""

import numpy as np
import pytest
import torch

from fuzzer.refs.catalogue import convolution
from tests.refs.drawn import calls

OPS = {op.name: op for op in convolution.ops.ops}


def block_diagonal(weight, groups):
    """The weight of the same convolution with one group."""
    rows, columns = len(weight) // groups, weight.shape[1]
    full = np.zeros((len(weight), columns * groups, *weight.shape[2:]))
    for row in range(len(weight)):
        full[row, row // rows * columns :][:columns] = weight[row]
    return full


def links(coarse, fine, kernel, stride, before, dilation):
    """Each place of the strided side, with a tap and the place it meets on the other side."""
    for place in np.ndindex(*coarse):
        for tap in np.ndindex(*kernel):
            met = np.multiply(place, stride) + np.multiply(tap, dilation) - before
            if (met >= 0).all() and (met < fine).all():
                yield (..., *place), (..., *tap), (..., *met)


def conv(x, weight, stride, padding, dilation):
    kernel, fine = np.array(weight.shape[2:]), np.array(x.shape[2:])
    reach = (kernel - 1) * dilation
    total = reach if padding == "same" else 0 if padding == "valid" else 2 * np.array(padding)
    y = np.zeros((len(x), len(weight), *((fine + total - reach - 1) // stride + 1)))
    for place, tap, met in links(y.shape[2:], fine, kernel, stride, total // 2, dilation):
        y[place] += x[met] @ weight[tap].T
    return y


def conv_transpose(x, weight, stride, padding, output_padding, dilation):
    kernel, coarse = np.array(weight.shape[2:]), np.array(x.shape[2:])
    fine = (coarse - 1) * stride + (kernel - 1) * dilation + 1
    fine = fine - 2 * np.array(padding) + output_padding
    y = np.zeros((len(x), weight.shape[1], *fine))
    for place, tap, met in links(coarse, fine, kernel, stride, padding, dilation):
        y[met] += x[place] @ weight[tap]
    return y


@pytest.mark.parametrize("name", OPS)
def test_reference_matches_loops(name):
    for call in calls(OPS[name], 10 if name.endswith("3d") else 40):
        got = OPS[name].reference(**call).numpy()
        x, bias = call.pop("input").numpy(), call.pop("bias")
        weight = block_diagonal(call.pop("weight").numpy(), call.pop("groups"))
        if x.ndim < weight.ndim:
            x, got = x[None], got[None]
        expected = (conv_transpose if "transpose" in name else conv)(x, weight, **call)
        if bias is not None:
            np.moveaxis(expected, 1, -1)[...] += bias.numpy()
        np.testing.assert_allclose(got, expected, atol=1e-11, strict=True)


def admitted(name, weight, got, **settings):
    op = OPS[name]
    inputs = op.defaults | {"input": np.ones((1, 1, 3)), "weight": np.array(weight)} | settings
    tensors = {k: torch.tensor(v) for k, v in inputs.items() if isinstance(v, np.ndarray)}
    expected = op.reference(**inputs | tensors).numpy()
    right = op.facts.excuses({"output": np.full_like(expected, got)}, {"output": expected}, inputs)
    return np.broadcast_to(right.get("output", False), expected.shape)[0].tolist()


def test_padding_may_be_skipped_only_where_it_meets_a_weight_that_is_not_finite():
    weight = [[[np.inf, 1, 1]], [[1, 1, 1]]]
    assert admitted("conv1d", weight, 2, padding=1) == [[True, False, False], [False] * 3]
    assert admitted("conv1d", weight, 2) == [[False], [False]]


def test_inserted_zeros_may_give_nan_only_in_the_channel_of_such_a_weight():
    weight = [[[np.inf], [1]]]
    assert admitted("conv_transpose1d", weight, np.nan, stride=2) == [[True] * 5, [False] * 5]
    assert not np.any(admitted("conv_transpose1d", weight, 7, stride=2))
