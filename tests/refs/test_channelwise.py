"""glu and prelu against NumPy."""

import numpy as np
import pytest
import torch
from scipy.special import expit

from fuzzer.refs.catalogue import channelwise
from tests.refs.drawn import calls

GLU, PRELU = channelwise.ops.ops


def test_glu_matches_numpy():
    for call in calls(GLU, 40):
        a, b = np.split(call["input"].numpy(), 2, call["dim"])
        np.testing.assert_allclose(GLU.reference(**call).numpy(), a * expit(b), strict=True)


@pytest.mark.parametrize("gate", [-800, -60, 0, 60, 800])
def test_glu_gradient_is_accurate_where_the_gate_saturates(gate):
    x = torch.tensor([1, gate], dtype=torch.float64, requires_grad=True)
    GLU.reference(x).backward()
    np.testing.assert_allclose(x.grad, [expit(gate), expit(gate) * expit(-gate)], rtol=1e-14)


def test_prelu_matches_a_loop():
    for call in calls(PRELU, 40):
        x, weight = call["input"].numpy(), call["weight"].numpy()
        got = PRELU.reference(**call).numpy()
        assert got.shape == x.shape
        for index, value in np.ndenumerate(x):
            slope = weight[index[1] if len(weight) > 1 else 0]
            assert got[index] == (value if value > 0 else slope * value)


def test_prelu_may_take_any_slope_between_its_two_but_only_at_zero():
    x = np.array([0, 0, 0, 0, 0, -1.0])
    inputs = {"input": x, "weight": np.array([0.25]), "grad_output": np.full(6, 4.0)}
    got = {"grad_input": np.array([1, 2, 4, 0, 5, 4.0])}
    right = PRELU.facts.admits(got, {"grad_input": np.ones(6)}, inputs)
    assert right["grad_input"].tolist() == [True] * 3 + [False] * 3
