"""The matrix products against NumPy."""

import numpy as np
import pytest
import torch

from fuzzer.refs.catalogue import products
from tests.refs.drawn import calls

OPS = {op.name: op for op in products.ops.ops}


def add_product(input, a, b, beta, alpha):
    return beta * input + alpha * np.einsum("...ik,...kj->...ij", a, b)


PLAIN = {
    "matmul": np.matmul,
    "mm": lambda a, b: np.einsum("ik,kj->ij", a, b),
    "bmm": lambda a, b: np.einsum("bik,bkj->bij", a, b),
    "mv": lambda a, v: (a * v).sum(1),
    "dot": lambda u, v: (u * v).sum(),
    "outer": np.outer,
    "addmm": add_product,
    "baddbmm": add_product,
    "linear": lambda x, w, b: np.einsum("...k,nk->...n", x, w) + (0 if b is None else b),
}


@pytest.mark.parametrize("name", OPS)
def test_reference_matches_numpy(name):
    for call in calls(OPS[name], 60):
        expected = PLAIN[name](*(v.numpy() if torch.is_tensor(v) else v for v in call.values()))
        got = OPS[name].reference(**call).numpy()
        np.testing.assert_allclose(got, expected, atol=1e-12, strict=True)


def test_matmul_draws_vectors_broadcast_batches_and_empty_sums():
    pairs = [(call["input"].shape, call["other"].shape) for call in calls(OPS["matmul"], 300)]
    assert {(len(a) == 1, len(b) == 1) for a, b in pairs} >= {(True, False), (False, True)}
    assert any(len(a) == len(b) > 2 and a[:-2] != b[:-2] for a, b in pairs)
    assert any(a[-1] == 0 for a, _ in pairs)


def test_zero_beta_ignores_nan_in_the_addend():
    ones = torch.ones(1, 1, dtype=torch.float64)
    assert products.addmm(ones * np.nan, ones, ones, 0.0, 2.0).item() == 2


@pytest.mark.parametrize(
    ("alpha", "addend", "right"), [(0, 1.0, True), (1, 1.0, False), (0, np.nan, False)]
)
def test_only_zero_alpha_may_drop_a_nan_and_only_the_products(alpha, addend, right):
    inputs = {"input": np.array([[addend]]), "alpha": alpha, "beta": 1}
    got, expected = {"output": np.ones((1, 1))}, {"output": np.full((1, 1), np.nan)}
    assert np.all(OPS["addmm"].facts.excuses(got, expected, inputs).get("output", False)) == right
