import numpy as np
import pytest
import torch
from numpy import inf, nan
from numpy.testing import assert_array_equal

from fuzzer.refs.catalogue import catalogue
from tests.refs.drawn import drawn_calls
from tests.refs.plain import assert_matches, each_row, reducing, reference
from tests.refs.test_composites import as_torch_kernel, assert_agrees


def picking(positions, x, dim):
    values = each_row(lambda row: [row[i] for i in positions(row)], x, dim)
    return values, each_row(positions, x, dim)


def running(best):
    def positions(row):
        return [row.index(best(row[: i + 1])) for i in range(len(row))]

    return lambda input, dim: picking(positions, input, dim)


def order(row, descending):
    return sorted(range(len(row)), key=row.__getitem__, reverse=descending)


PLAIN = {
    "amax": reducing(max),
    "amin": reducing(min),
    "argmax": reducing(lambda row: row.index(max(row))),
    "argmin": reducing(lambda row: row.index(min(row))),
    "cummax": running(max),
    "cummin": running(min),
    "sort": lambda input, dim, descending, stable: picking(
        lambda row: order(row, descending), input, dim
    ),
    "topk": lambda input, k, dim, largest, sorted: picking(
        lambda row: order(row, largest)[:k], input, dim
    ),
}


@pytest.mark.parametrize("name", PLAIN)
def test_reference_matches_a_python_loop(name):
    assert_matches(name, PLAIN[name])


@pytest.mark.parametrize("name", [*PLAIN, "vector_norm"])
def test_torch_is_admitted_on_inputs_full_of_ties(name):
    op = catalogue()[name]
    for call, operands in drawn_calls(op, 60):
        assert_agrees(
            op, as_torch_kernel(op, call), call, operands | {"input": operands["input"].round()}
        )


def test_nan_wins_extremes_and_sorts_as_the_largest():
    row = [1, inf, nan, 1, nan]
    assert np.isnan(reference("amax", row)) and np.isnan(reference("amin", row))
    assert reference("argmax", row) == reference("argmin", row) == 2
    assert_array_equal(reference("cummin", row, 0)[0], [1, 1, nan, nan, nan])
    assert_array_equal(reference("sort", row)[1], [0, 3, 1, 2, 4])
    assert_array_equal(reference("sort", row, descending=True)[1], [2, 4, 1, 0, 3])


def accepted(name, row, got, head=None, **arguments):
    """Whether each element that `got` changes is admitted."""
    op, x = catalogue()[name], torch.tensor(row, dtype=torch.float64, requires_grad=True)
    results = op.reference(x, **arguments)
    results = results if op.facts.outputs else (results,)
    expected = dict(zip(op.facts.outputs or ["output"], results, strict=True))
    inputs = op.defaults | arguments | {"input": x.numpy(force=True)}
    if head is not None:
        inputs["grad_output"] = np.array(head, float)
        (expected["grad_input"],) = torch.autograd.grad(results[0], x, torch.tensor(head).double())
    expected = {key: value.numpy(force=True) for key, value in expected.items()}
    got = expected | {key: np.array(value, expected[key].dtype) for key, value in got.items()}
    admitted = op.facts.admits(got, expected, inputs)
    return all(((got[k] == expected[k]) | admitted.get(k, False)).all() for k in got)


@pytest.mark.parametrize(
    ("shares", "right"),
    [
        ([0, 6, 0, 0], True),
        ([2, 2, 0, 2], True),
        ([2.015625, 2.015625, 0, 2.015625], True),
        ([6, 6, 0, 6], False),
        ([0, 0, 0, 0], False),
        ([8, -2, 0, 0], False),
        ([2, 2, 2, 0], False),
        ([2, 2, 1, 2], False),
        ([nan, 3, 0, 3], False),
    ],
)
def test_tied_maxima_may_share_their_gradient(shares, right):
    assert accepted("amax", [5, 5, 1, 5], {"grad_input": shares}, 6) == right


def test_a_tiny_gradient_may_not_be_duplicated_either():
    assert not accepted("amin", [1, 1], {"grad_input": [2.0**-40] * 2}, 2.0**-40)


def test_a_lone_maximum_gets_no_slack():
    assert not accepted("amax", [5, 1], {"grad_input": [6.001, 0]}, 6)


@pytest.mark.parametrize(
    ("name", "arguments", "got", "right"),
    [
        ("sort", {}, {"indices": [1, 2, 0]}, True),
        ("sort", {"stable": True}, {"indices": [1, 2, 0]}, False),
        ("sort", {}, {"indices": [1, 0, 0]}, False),
        ("sort", {}, {"indices": [0, 1, 2]}, False),
        ("sort", {}, {"indices": [1, 0, -1]}, False),
        ("topk", {"k": 1}, {"indices": [2]}, True),
        ("topk", {"k": 1}, {"indices": [3]}, False),
        ("topk", {"k": 2}, {"indices": [2, 2]}, False),
        ("topk", {"k": 3}, {"values": [1, 7, 7], "indices": [1, 0, 2]}, False),
        ("topk", {"k": 3, "sorted": False}, {"values": [1, 7, 7], "indices": [1, 0, 2]}, True),
        ("topk", {"k": 3, "sorted": False}, {"values": [1, 7, 7], "indices": [0, 2, 1]}, False),
        ("topk", {"k": 2, "sorted": False}, {"values": [7, 1], "indices": [0, 1]}, False),
        ("cummax", {"dim": 0}, {"indices": [0, 0, 0]}, True),
        ("cummax", {"dim": 0}, {"indices": [2, 0, 2]}, False),
        ("cummax", {"dim": 0}, {"indices": [0, 1, 2]}, False),
    ],
)
def test_indices_of_ties(name, arguments, got, right):
    assert accepted(name, [7, 1, 7], got, **arguments) == right


@pytest.mark.parametrize(
    ("name", "arguments", "shares", "right"),
    [
        ("sort", {}, [4, 1, -2], True),
        ("sort", {"stable": True}, [4, 1, -2], False),
        ("sort", {}, [2, 1, 2], False),
        ("sort", {}, [1, -2, 4], False),
        ("cummax", {"dim": 0}, [3, 0, 0], True),
        ("cummax", {"dim": 0}, [3, 0, 4], False),
    ],
)
def test_gradients_of_ties(name, arguments, shares, right):
    assert accepted(name, [7, 1, 7], {"grad_input": shares}, [1, -2, 4], **arguments) == right


@pytest.mark.parametrize(("shares", "right"), [([1, 2, 0], True), ([2, 1, 0], False)])
def test_unsorted_topk_routes_gradients_in_the_kernels_own_order(shares, right):
    got = {"values": [5, 7], "indices": [0, 1], "grad_input": shares}
    op = catalogue()["topk"]
    got = {name: np.array(value) for name, value in got.items()}
    inputs = {"input": np.array([5.0, 7, 1]), "dim": 0, "sorted": False}
    inputs["grad_output"] = np.array([1.0, 2])
    assert op.facts.admits(got, {"values": np.array([7, 5])}, inputs)["grad_input"].all() == right
