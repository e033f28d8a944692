"""Evaluates a composite op's float64 reference, and its gradients, on a case."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fuzzer.execute.call import cotangent_of, output_names, with_torch_dtypes
from fuzzer.model.case import Case, gradient_of
from fuzzer.refs.ops import Function, Op
from fuzzer.refs.rounding import Array


def reference_arguments(op: Op, arguments: dict[str, Any], tensors: dict[str, Any]) -> list[Any]:
    """Every parameter's value, in the order of the call."""
    given = op.defaults | with_torch_dtypes(arguments) | tensors
    return [given[name] for name in op.parameters]


def name_results(op: Op, returned: Any) -> dict[str, torch.Tensor]:
    values = returned if isinstance(returned, tuple) else (returned,)
    return {n: v for n, v in zip(output_names(op), values, strict=True) if v is not None}


def evaluate(
    op: Op,
    case: Case,
    formula: Function | None = None,
    load: Callable[[Array], Array] = lambda values: values,
    mode: AbstractContextManager[Any] | None = None,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The outputs, and the results to be judged: those again, or the gradients."""
    tensors = {
        name: torch.from_numpy(load(operand.values).copy()).requires_grad_(operand.grad)
        for name, operand in case.tensors.items()
    }
    with mode or nullcontext():
        returned = (formula or op.reference)(*reference_arguments(op, case.arguments, tensors))
        results = outputs = name_results(op, returned)
        if case.direction == "backward":
            results = reference_gradients(op, outputs, tensors)
    return _arrays(outputs), _arrays(results)


def reference_gradients(
    op: Op, outputs: dict[str, torch.Tensor], tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    leaves = {gradient_of(name): t for name, t in tensors.items() if t.requires_grad}
    names = [
        n for n, output in outputs.items() if cotangent_of(op, n) in tensors and output.grad_fn
    ]
    if not names:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    gradients = torch.autograd.grad(
        [outputs[name] for name in names],
        list(leaves.values()),
        [tensors[cotangent_of(op, name)] for name in names],
        materialize_grads=True,
    )
    return dict(zip(leaves, gradients, strict=True))


def _arrays(tensors: dict[str, torch.Tensor]) -> dict[str, Array]:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
