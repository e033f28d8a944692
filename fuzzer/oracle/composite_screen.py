"""Clears the cases of a composite op that plainly have no error, with one float64 evaluation.

It fails nothing: what it does not clear goes to the oracle. It is written in torch, over a batch
of cases, and runs on whichever device the tensors are.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from fuzzer.execute.buffers import DTYPE_NAMES
from fuzzer.execute.call import cotangent_of
from fuzzer.model.case import Case, gradient_of
from fuzzer.model.verdict import Verdict
from fuzzer.oracle.bias import DISTINCT
from fuzzer.oracle.decisive import LOGARITHMIC
from fuzzer.oracle.device_ulps import spacing_on_device
from fuzzer.oracle.judge import result_dtypes
from fuzzer.oracle.reference import name_results, reference_arguments, reference_gradients
from fuzzer.refs.dtypes import PACKED_FP4, is_code
from fuzzer.refs.formats import FORMATS, Format
from fuzzer.refs.ops import Op

_MAPPED_FROM = 3  # cases: `vmap` takes about as long to start as one of them
_INWARD = 0.9  # of the inexact elements
_UNMAPPABLE: WeakSet[Op] = WeakSet()  # references that branch on values, or call NumPy

Stacks = dict[str, Tensor]


class Figures(NamedTuple):
    """Each has one element for each case."""

    closeness: Tensor  # the largest error over the bound; NaN or above 1 for a suspect
    max_ulp: Tensor
    rel_l2: Tensor
    proves: Tensor  # 1 if a result of zeros would not have been cleared


def bound(fmt: Format) -> float:
    """As a share of the result's largest element. An error is twice as far off, or four times."""
    return (2 if fmt.bits <= 16 else 128) * fmt.unit_roundoff


def expected_stacks(op: Op, case: Case, tensors: Stacks) -> tuple[Stacks, Stacks]:
    """The outputs and the results to be judged, of cases like `case` along a leading axis."""
    tensors = {name: t.requires_grad_(case.tensors[name].grad) for name, t in tensors.items()}
    inputs = {name: tensors[name] for name in case.inputs}

    def reference(*own: Tensor) -> Stacks:
        given = dict(zip(inputs, own, strict=True))
        return name_results(op, op.reference(*reference_arguments(op, case.arguments, given)))

    outputs = _mapped(op, reference, list(inputs.values()))
    backward = case.direction == "backward"
    return outputs, reference_gradients(op, outputs, tensors) if backward else outputs


def _mapped(op: Op, function: Any, stacks: list[Tensor]) -> Stacks:
    if is_tried := len(stacks[0]) >= _MAPPED_FROM and op not in _UNMAPPABLE:
        try:
            return dict(torch.vmap(function)(*stacks))
        except Exception:  # the loop raises it again, unless it was `vmap`'s
            pass
    each = [function(*own) for own in zip(*(stack.unbind() for stack in stacks), strict=True)]
    if is_tried:
        _UNMAPPABLE.add(op)
    return {name: torch.stack([results[name] for results in each]) for name in each[0]}


@torch.no_grad()
def gradient_scales(op: Op, outputs: Stacks, tensors: Stacks) -> Stacks:
    """`decisive.gradient_scale` for each case. Where it is not finite it counts for nothing."""
    heads = ((tensors.get(cotangent_of(op, name)), y) for name, y in outputs.items())
    loss = sum((g * y).abs().reshape(len(y), -1).sum(1) for g, y in heads if g is not None)
    leaves = {gradient_of(n): t.reshape(len(t), -1) for n, t in tensors.items() if t.requires_grad}
    return {
        name: (loss / x.shape[1] / (x.abs().amax(1) / LOGARITHMIC).clamp(min=1)).nan_to_num(0, 0)
        for name, x in leaves.items()
    }


def measure(
    got: Tensor, expected: Tensor, fmt: Format | None, terms: Tensor | None, budget: float = 0
) -> Figures:
    """Of one result. `fmt` is None for integers. A gradient is held against its `terms` too.

    With a `budget` of ULPs, as for a pointwise op, each element is held against its own size, and
    `terms` has a size for each.
    """
    got, expected = got.reshape(len(got), -1), expected.detach().reshape(len(got), -1)
    if fmt is None:
        zeros = torch.zeros(len(got), dtype=torch.float64, device=got.device)
        return Figures(
            zeros.masked_fill((got != expected).any(1), math.inf), zeros, zeros, zeros + 1
        )
    got = got.double()
    error, size = (got - expected).abs_(), expected.abs()
    worst = error.amax(1)
    # Few cases hold NaN or infinity, but asking a device which ones would mean waiting for it.
    odd: Any = (~(worst < math.inf)).nonzero()[:, 0] if got.is_cpu else slice(None)
    if not got.is_cpu or len(odd):
        is_right = _is_rightly_not_finite(got[odd], expected[odd], fmt)
        error[odd], size[odd] = (t[odd].masked_fill_(is_right, 0) for t in (error, size))
        worst = error.amax(1)
    peak = size.amax(1)
    scale = peak.clamp(min=fmt.smallest_normal)
    allowed = bound(fmt) * (scale if terms is None or budget else scale.maximum(terms))
    closeness = worst / allowed
    each = error / spacing_on_device(size, fmt)
    ulps = each.amax(1)
    if budget:  # an ill-conditioned element may be further off, if little beside a typical one
        typical = size.clamp(min=fmt.smallest_subnormal).log_().mean(1, keepdim=True).exp_()
        typical = typical if terms is None else typical + terms.reshape(len(got), -1)
        closeness = torch.minimum(each.div_(budget), error / typical / bound(fmt)).amax(1)
    if fmt.bits <= 16 and got.shape[1] >= DISTINCT:  # truncation stays within any such bound
        inward, inexact = (got.abs() < size).sum(1), error.count_nonzero(1)
        closeness.masked_fill_((inward > _INWARD * inexact) & (ulps >= 0.75), math.inf)
    if fmt.bits == 64:  # or the squares would leave the range
        error, size = error / scale[:, None], size / scale[:, None]
    norms = [torch.linalg.vector_norm(t, dim=1) for t in (error, size)]
    rel_l2 = (norms[0] / norms[1]).nan_to_num_(0, math.inf)
    return Figures(
        closeness, ulps, rel_l2, ((peak >= fmt.smallest_normal) & (peak > allowed)).double()
    )


def _is_rightly_not_finite(got: Tensor, expected: Tensor, fmt: Format) -> Tensor:
    overflows = expected.abs() > fmt.largest * (1 + fmt.unit_roundoff)
    is_infinite = (got.abs() == math.inf) & ((got == expected) | (overflows & (got * expected > 0)))
    return is_infinite | (got.isnan() & expected.isnan())


def combined(figures: Iterable[Figures]) -> Tensor:
    """Over all the results: a row for each case."""
    return torch.stack([torch.stack(own) for own in figures]).amax(0).T


def measure_all(op: Op, case: Case, tensors: Stacks, results: Stacks) -> Tensor | None:
    """From float64 `tensors`. None if the results are not even of the right shapes and dtypes."""
    if op.samples:
        return None
    outputs, expected = expected_stacks(op, case, tensors)
    figures, terms = [], gradient_scales(op, outputs, tensors)
    for name, right in ((outputs if op.needs_outputs else {}) | expected).items():
        if not is_alike(op, case, name, results.get(name), right):
            return None
        got, dtype = results[name], DTYPE_NAMES[results[name].dtype]
        if is_code(dtype):  # only the very same code is plainly right
            got = got.view(torch.uint8) if dtype == PACKED_FP4 else got.double()
        fmt = None if is_code(dtype) else FORMATS.get(dtype)
        own = measure(got, right, fmt, terms.get(name))
        figures.append(own if name in expected else own._replace(proves=own.proves * 0))
    return combined(figures)


def is_alike(op: Op, case: Case, name: str, got: Tensor | None, right: Tensor) -> bool:
    if got is None or got.shape != right.shape or not right.numel():
        return False
    kind = np.empty(0, DTYPE_NAMES[right.dtype])
    return DTYPE_NAMES[got.dtype] in result_dtypes(op, case, name, kind)


def verdicts_of(rows: Iterable[Sequence[float]]) -> list[Verdict | None]:
    return [
        Verdict("passed" if proves else "inconclusive", max_ulp=m, rel_l2=r)
        if closeness <= 1
        else None
        for closeness, m, r, proves in rows
    ]
