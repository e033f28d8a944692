"""The zoo's correct kernels agree with torch, so an alarm on one of them is the oracle's fault."""

import importlib
import inspect
import sys
from pathlib import Path

import pytest
import torch

from fuzzer.refs.catalogue import catalogue
from tests.refs.drawn import drawn_calls

ZOO = Path(__file__).parent / "zoo"
CALLS = 25


def _load_kernels():
    sys.path.insert(0, str(ZOO))
    try:
        modules = [importlib.import_module(path.stem) for path in sorted(ZOO.glob("*.py"))]
    finally:
        sys.path.remove(str(ZOO))
    members = (member for module in modules for member in vars(module).items())
    return {name: kernel for name, kernel in members if name.startswith(("ok_", "bug_", "two_"))}


KERNELS = _load_kernels()
CORRECT = [name for name in KERNELS if name.startswith("ok_")]
FAULTY = [name for name in KERNELS if name not in CORRECT]


def op_of(name):
    return catalogue()[name.split("_", 1)[1].split("__")[0]]


def _group_norm(x, num_groups, weight=None, bias=None, eps=1e-5):
    """torch 2.13 raises in the backward pass when there is a bias and no weight."""
    weight = x.new_ones(x.shape[1]) if weight is None else weight
    return torch.nn.functional.group_norm(x, num_groups, weight, bias, eps)


def torch_function(op):
    if op.name == "group_norm":
        return _group_norm
    spaces = torch.nn.functional, torch, torch.special, torch.linalg
    return next(getattr(space, op.name) for space in spaces if hasattr(space, op.name))


def calls_for(op, kernel, count):
    taken = inspect.signature(kernel).parameters
    return drawn_calls(op, count, never=[p for p in op.defaults if p not in taken])


def run(function, op, call, operands, dtype=torch.float64):
    """The output, the inputs as the call left them, and the gradients for a fixed cotangent."""
    given = {name: operands[name] for name in call.arguments}
    for name, meta in call.metas.items():
        floating = operands[name].is_floating_point()
        given[name] = operands[name].to(dtype if floating else operands[name].dtype, copy=True)
        given[name].requires_grad_(floating and meta.grad)
    required = [given[name] for name in op.parameters if name not in op.defaults]
    output = function(*required, **{name: given[name] for name in given if name in op.defaults})
    results = {"output": output} | {name: given[name] for name in call.metas}
    leaves = {name: given[name] for name in call.metas if given[name].requires_grad}
    if output.requires_grad:
        cotangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        grads = torch.autograd.grad(output, leaves, cotangent.to(dtype), materialize_grads=True)
        results |= {f"grad_{name}": grad for name, grad in grads.items()}
    return results


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CORRECT)
def test_correct_kernel_agrees_with_torch_in_float64(name):
    op, kernel = op_of(name), KERNELS[name]
    for call, operands in calls_for(op, kernel, CALLS):
        expected = run(torch_function(op), op, call, operands)
        # Half of float64's digits: far above rounding on mild values, far below any wrong formula.
        torch.testing.assert_close(
            run(kernel, op, call, operands), expected, rtol=1e-8, atol=1e-8, equal_nan=True
        )


@pytest.mark.parametrize("name", CORRECT)
def test_correct_kernel_returns_the_dtype_of_its_input(name):
    op, kernel = op_of(name), KERNELS[name]
    for call, operands in calls_for(op, kernel, 2):
        for dtype in torch.float16, torch.bfloat16, torch.float32:
            assert run(kernel, op, call, operands, dtype)["output"].dtype == dtype


def test_faulty_kernels_are_marked_and_fit_their_ops():
    for name in FAULTY:
        op, kernel = op_of(name), KERNELS[name]
        assert set(kernel.directions) <= {"forward", "backward"}, name
        assert kernel.kind != "size" or kernel.threshold is not None, name
        parameters = inspect.signature(kernel).parameters.values()
        optional = {p.name for p in parameters if p.default is not p.empty}
        assert len(parameters) - len(optional) == len(op.parameters) - len(op.defaults), name
        assert optional <= {*op.defaults, *kernel.needs}, name
