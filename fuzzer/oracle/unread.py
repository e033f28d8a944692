"""Which elements of a case the reference does not read: padding, a cache slot past the length.

They are found by experiment, so an op needs no declaration. An element counts only if the shapes,
the arguments, the indices and the masks alone keep it from being read.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from fuzzer.model.case import Case
from fuzzer.oracle.reference import evaluate, name_results, reference_arguments
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.errors import Undefined
from fuzzer.refs.ops import USER_FAMILY, Composite, Op
from fuzzer.refs.rounding import Array

Arrays = Mapping[str, Array]
_INTRUDERS = (np.nan, 1e4, -1e4)  # a comparison passes over NaN, and over one of the others


def with_values(case: Case, values: Mapping[str, Array]) -> Case:
    changed = {name: replace(case.tensors[name], values=own) for name, own in values.items()}
    return replace(case, tensors=case.tensors | changed)


@np.errstate(all="ignore")
def unread(op: Op, case: Case) -> dict[str, Array]:
    """A mask for each float input that has such elements. The case must be an ordinary one."""
    # What a built-in op's stride or dilation steps over is live data, which a transform may mix in.
    is_indexed = any(not is_float(t.dtype) or t.masks for t in case.inputs.values())
    if not isinstance(op.facts, Composite) or not (is_indexed or op.family == USER_FAMILY):
        return {}
    try:
        masks = _without_slope(op, case)
        right = _everything(op, case) if masks else {}
        masks = {n: m for n, m in masks.items() if _is_idle(op, case, {n: m}, right, _INTRUDERS)}
        return masks if len(masks) < 2 or _is_idle(op, case, masks, right, (np.nan,)) else {}
    except (Undefined, RuntimeError):  # a reference need not have a gradient
        return {}


def _without_slope(op: Op, case: Case) -> dict[str, Array]:
    """The same elements, whatever the other values are."""
    masks: dict[str, Array] | None = None
    for slopes in _slopes(op, case):
        if masks is None:
            masks = {name: slope == 0 for name, slope in slopes.items() if (slope == 0).any()}
        masks = {
            name: mask & np.isfinite(case.tensors[name].values)
            for name, mask in masks.items()
            if (((slopes[name] == 0) == mask) | np.isnan(slopes[name])).all()
        }
        if not masks:
            break
    return {name: mask for name, mask in (masks or {}).items() if mask.any()}


def _slopes(op: Op, case: Case) -> Iterator[dict[str, Array]]:
    """The gradients of a random sum of the results: on positive, negative and mixed values."""
    rng = np.random.default_rng(0)
    for low, high in ((0.25, 0.75), (-3, -0.5), (-8, 8)):
        tensors = {name: torch.from_numpy(t.values.copy()) for name, t in case.inputs.items()}
        leaves = {}
        for name, t in case.inputs.items():
            if is_float(t.dtype) and not t.as_scalar:
                values = np.where(np.isinf(t.values), t.values, rng.uniform(low, high, t.shape))
                leaves[name] = torch.from_numpy(values).requires_grad_()
        returned = op.reference(*reference_arguments(op, case.arguments, tensors | leaves))
        results = [y for y in name_results(op, returned).values() if y.requires_grad]
        if not results:
            return
        heads = [torch.from_numpy(np.asarray(rng.uniform(1, 2, y.shape))) for y in results]
        slopes = torch.autograd.grad(results, [*leaves.values()], heads, materialize_grads=True)
        yield {name: slope.numpy() for name, slope in zip(leaves, slopes, strict=True)}


def _everything(op: Op, case: Case) -> dict[str, Array]:
    """What the forward pass reads counts as read in a backward case too."""
    outputs, results = evaluate(op, case)
    return outputs | results


def _is_idle(op: Op, case: Case, masks: Arrays, right: Arrays, fills: Sequence[float]) -> bool:
    for intruder in fills:
        values = {n: np.where(mask, intruder, case.tensors[n].values) for n, mask in masks.items()}
        results = _everything(op, with_values(case, values))
        if not all(np.array_equal(results[name], own) for name, own in right.items()):
            return False
    return True


def without_unread_nan(op: Op, case: Case) -> Case | None:
    """The ordinary case that has the same results, if NaN is only where it is not read."""
    nans = {n: np.isnan(t.values) for n, t in case.inputs.items() if is_float(t.dtype)}
    nans = {name: mask for name, mask in nans.items() if mask.any()}
    plain = with_values(
        case, {n: np.where(m, 1.0, case.tensors[n].values) for n, m in nans.items()}
    )
    if not nans or not plain.is_ordinary:
        return None
    masks = unread(op, plain)
    return plain if all(n in masks and masks[n][m].all() for n, m in nans.items()) else None
