"""Every composite op against torch's own float64 function, and against its rearrangements."""

import itertools

import pytest
import torch

from fuzzer.backends.eager import has_kernel
from fuzzer.backends.inference import PRIVATE_KERNELS
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.ops import Composite
from tests.refs.drawn import drawn_calls

COMPOSITES = [
    op for op in catalogue().values() if isinstance(op.facts, Composite) and op.facts.is_for_floats
]
NAMESPACES = (torch.nn.functional, torch, torch.special, torch.linalg)

# The others are held against the kernels in tests/inference.
IN_TORCH = [op for op in COMPOSITES if has_kernel(op) and op.name not in PRIVATE_KERNELS]

in_torch = pytest.mark.parametrize("op", IN_TORCH, ids=lambda op: op.name)
every_op = pytest.mark.parametrize("op", COMPOSITES, ids=lambda op: op.name)
# torch warns about valid but odd calls, such as the variance of one value.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple) else (results,)


def result_names(op):
    return op.facts.outputs or ("output",)


def by_position(op, function):
    return lambda operands: dict(
        zip(result_names(op), as_tuple(function(*operands.values())), strict=True)
    )


def group_norm(input, num_groups, weight=None, **options):
    # torch 2.13 raises in the backward pass when it has a bias and no weight.
    weight = input.new_ones(input.shape[1]) if weight is None else weight
    return torch.nn.functional.group_norm(input, num_groups, weight, **options)


def rms_norm(input, normalized_shape, eps=2.0**-23, **options):
    # A kernel that has no `eps` is held to float32's, even in float64.
    return torch.nn.functional.rms_norm(input, normalized_shape, eps=eps, **options)


STAND_INS = {"group_norm": group_norm, "rms_norm": rms_norm}


def as_torch_kernel(op, call):
    found = (getattr(space, op.name) for space in NAMESPACES if hasattr(space, op.name))
    function = op.facts.composition or STAND_INS.get(op.name) or next(found)
    passed = call.metas.keys() | call.arguments.keys()

    def run(operands):
        required = [value for name, value in operands.items() if name not in op.defaults]
        results = function(
            *required, **{name: operands[name] for name in op.defaults.keys() & passed}
        )
        updated = [operands[name] for name in op.facts.outputs if name in operands]
        return dict(zip(result_names(op), (*as_tuple(results), *updated), strict=True))

    return run


def evaluate(op, run, call, operands):
    """The results and gradients by name, and the arguments as `admits` takes them."""
    operands = {name: v.clone() if name in call.metas else v for name, v in operands.items()}
    leaves = {
        name: operands[name].requires_grad_()
        for name, meta in call.metas.items()
        if meta.grad and operands[name].is_floating_point()
    }
    results = run(operands)
    outputs = [
        value
        for name, value in results.items()
        if name not in op.facts.statistics and value is not None and value.requires_grad
    ]
    if outputs:
        rng = torch.Generator().manual_seed(0)
        heads = [torch.randn(y.shape, dtype=y.dtype, generator=rng) for y in outputs]
        gradients = torch.autograd.grad(outputs, [*leaves.values()], heads, materialize_grads=True)
        results |= {f"grad_{name}": g for name, g in zip(leaves, gradients, strict=True)}
        operands["grad_output"] = heads[0]
    return arrays(results), arrays(operands)


def arrays(values):
    return {name: v.numpy(force=True) if torch.is_tensor(v) else v for name, v in values.items()}


def assert_agrees(op, run, call, operands):
    expected, inputs = evaluate(op, by_position(op, op.reference), call, operands)
    got, _ = evaluate(op, run, call, operands)
    assert got.keys() == expected.keys()
    fact = op.facts.admits or op.facts.excuses
    present = ({n: v for n, v in each.items() if v is not None} for each in (got, expected))
    admitted = fact(*present, inputs) if fact else {}
    for name in (name for name in expected if expected[name] is not None):
        a, b = torch.tensor(got[name]), torch.tensor(expected[name])
        assert (a.shape, a.dtype) == (b.shape, b.dtype), (name, call)
        # A norm with a tiny eps magnifies float64's roundings by up to 1e6.
        right = torch.isclose(a, b, rtol=1e-8, atol=1e-8, equal_nan=True)
        right |= torch.tensor(admitted.get(name, False))
        if name.startswith("grad_"):
            right |= ~b.isfinite()
        assert right.all(), (name, call, a, b)


@in_torch
def test_reference_agrees_with_torch(op):
    for call, operands in drawn_calls(op, 40):
        assert_agrees(op, as_torch_kernel(op, call), call, operands)


@in_torch
def test_calls_stay_valid_for_a_kernel_that_lacks_optional_parameters(op):
    optional = [name for name in op.specs if name in op.defaults]
    subsets = [*itertools.combinations(optional, 1), *itertools.combinations(optional, 2), optional]
    for seed, never in enumerate(subsets, 1):
        for call, operands in drawn_calls(op, 3, seed, never):
            assert_agrees(op, as_torch_kernel(op, call), call, operands)


@pytest.mark.parametrize("op", [op for op in COMPOSITES if op.facts.also], ids=lambda op: op.name)
def test_rearrangements_agree_with_the_reference(op):
    for form, (call, operands) in itertools.product(op.facts.also, drawn_calls(op, 25)):
        assert_agrees(op, by_position(op, form), call, operands)


@every_op
def test_reference_runs_on_zeros_and_leaves_its_inputs_alone(op):
    for call, operands in drawn_calls(op, 8):
        zeros = {name: torch.zeros_like(operands[name]) for name in call.metas}
        zeros |= {name: operands[name] for name, meta in call.metas.items() if meta.repair}
        for inputs in (operands, operands | zeros):
            _, after = evaluate(op, by_position(op, op.reference), call, inputs)
            assert all((after[name] == inputs[name].numpy()).all() for name in call.metas)
