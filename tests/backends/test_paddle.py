import importlib

import pytest
import torch

from tests.backends.strided import (
    VIEWS,
    assert_a_campaign_passes,
    assert_agrees_with_torch,
    log_calls,
    strided,
)
from tests.cli.commands import require_library

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def backend():
    require_library("paddle")
    return importlib.import_module("fuzzer.backends.paddle")


def test_each_entry_computes_its_op(backend, subtests):
    for name, kernel in backend.KERNELS.items():
        with subtests.test(name):
            assert_agrees_with_torch(kernel)


@pytest.mark.parametrize("view", VIEWS)
def test_paddle_receives_its_own_view_of_the_same_memory(backend, monkeypatch, view):
    maker, *layout = VIEWS[view]
    x, head, log = strided(*layout).requires_grad_(), strided(*layout), []
    for name in ("transpose", "as_strided", "grad"):
        log_calls(monkeypatch, backend.paddle, name, log)

    (y,) = backend.KERNELS["sin"].call(x)
    (gradient,) = torch.autograd.grad(y, x, head)

    assert [name for name, _ in log] == [maker, maker, "grad"]
    _, (primal,), (cotangent,) = log[-1][1]
    for theirs, ours in ((primal, x), (cotangent, head)):
        assert not theirs.is_contiguous()
        assert (tuple(theirs.strides), theirs.data_ptr()) == (ours.stride(), ours.data_ptr())
    torch.testing.assert_close((y, gradient), (x.sin(), head * x.cos()))


def test_a_call_in_place_writes_through_the_view_and_not_into_its_gaps(backend):
    memory = torch.full((7,), 4.0)
    backend.KERNELS["sqrt"].inplace(memory[1::2])
    assert memory.tolist() == [4, 2, 4, 2, 4, 2, 4]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_0_dim_and_empty_tensors_keep_their_shape(backend, shape):
    x = torch.ones(shape, requires_grad=True)
    (y,) = backend.KERNELS["sin"].call(x)
    assert y.shape == torch.autograd.grad(y, x, torch.ones(shape))[0].shape == shape


def test_bfloat16_comes_back_as_bfloat16(backend):
    x = torch.tensor([1.5, -2.5], dtype=torch.bfloat16)
    torch.testing.assert_close(backend.KERNELS["floor"].call(x)[0], x.floor())


def test_a_dtype_without_a_kernel_is_declined(backend):
    with pytest.raises(NotImplementedError):
        backend.KERNELS["acos"].call(torch.zeros(2, dtype=torch.bfloat16))


def test_a_short_campaign(tmp_path):
    assert_a_campaign_passes("paddle", ["cos", "abs", "leaky_relu"], tmp_path)
