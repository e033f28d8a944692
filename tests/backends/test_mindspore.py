"""Opt-in, as MindSpore takes 2.8 GB: these run wherever it is installed."""

import importlib.util

import pytest
import torch

from tests.backends.strided import (
    VIEWS,
    assert_a_campaign_passes,
    assert_agrees_with_torch,
    log_calls,
    strided,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("mindspore"), reason="needs mindspore"),
]


@pytest.fixture
def backend():
    module = importlib.import_module("fuzzer.backends.mindspore")
    module.view(torch.zeros(1))  # the first makes calls of its own
    return module


def test_each_entry_computes_its_op(backend, subtests):
    for name, kernel in backend.KERNELS.items():
        with subtests.test(name):
            # selu's gradient is wrong in MindSpore 2.10: see docs/backends/mindspore.md.
            assert_agrees_with_torch(kernel, gradient=name != "selu")


@pytest.mark.parametrize("view", VIEWS)
def test_mindspore_receives_its_own_view_of_the_same_memory(backend, monkeypatch, view):
    maker, *layout = VIEWS[view]
    x, head, log = strided(*layout).requires_grad_(), strided(*layout), []
    log_calls(monkeypatch, backend.ops, "transpose", log)
    log_calls(monkeypatch, backend, "as_strided", log)
    log_calls(monkeypatch, backend.mindspore, "vjp", log)

    (y,) = backend.KERNELS["erf"].call(x)
    (gradient,) = torch.autograd.grad(y, x, head)

    assert [name for name, _ in log] == [maker, maker, "vjp"]
    torch.testing.assert_close((y, gradient), (x.erf(), *torch.autograd.grad(x.erf(), x, head)))
    _, primal = log[-1][1]
    assert not primal.is_contiguous()
    assert (tuple(primal.stride()), primal.storage_offset()) == (x.stride(), x.storage_offset())
    x.detach()[(0,) * x.ndim] = 5
    assert primal.asnumpy().flat[0] == 5


def test_a_dtype_without_a_kernel_is_declined(backend):
    with pytest.raises(NotImplementedError):
        backend.KERNELS["erf"].call(torch.zeros(2, dtype=torch.bfloat16))


def test_a_short_campaign(tmp_path):
    assert_a_campaign_passes("mindspore", ["cos", "abs", "erf"], tmp_path)
