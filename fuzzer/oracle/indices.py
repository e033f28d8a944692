"""Index outputs are in range, and distinct where the op says so, whatever the values are.

The next kernel uses them as addresses. For a declared op the rule comes from the call of `topk`,
`sort` or their kin that made the result.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from fuzzer.model.case import Case
from fuzzer.model.verdict import Verdict, fault
from fuzzer.oracle.reference import name_results, reference_arguments
from fuzzer.refs.ops import USER_FAMILY, Composite, Op
from fuzzer.refs.rounding import Array

# With the position of `dim` among the arguments, and its default.
_SEARCHES = {"argmax": (1, None), "argmin": (1, None), "kthvalue": (2, -1)}
_SEARCHES |= dict.fromkeys(("max", "min", "median", "mode", "cummax", "cummin"), (1, -1))
_RANKINGS = {"topk": (2, -1), "sort": (1, -1)}
_COPIES = {"_to_copy", "clone", "detach", "alias"}
_VIEWS = {"view", "_unsafe_view", "slice", "select", "squeeze", "unsqueeze", "flip"}
_VIEWS |= {"t", "transpose", "permute"}


class _Rule(NamedTuple):
    below: int
    rows: Tensor | None  # of the result's shape: indices with one number here must differ


def _rule(shape: tuple[int, ...], below: int, distinct_along: int | None) -> _Rule:
    if distinct_along is None or not shape:
        return _Rule(below, None)
    one_each = list(shape)
    one_each[distinct_along] = 1
    rows = torch.arange(int(np.prod(one_each))).reshape(one_each).expand(shape)
    return _Rule(below, rows.contiguous())


class _Tracing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rules: Any = WeakTensorKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result, first = func(*args, **kwargs), args[0] if args else None
        rule = self.rules.get(first) if isinstance(first, Tensor) else None
        if where := (_SEARCHES | _RANKINGS).get(name):
            indices = result[1] if isinstance(result, tuple) else result
            if isinstance(result, tuple) or name.startswith("arg"):
                dim = kwargs.get("dim", args[where[0]] if len(args) > where[0] else where[1])
                below = args[0].numel() if dim is None or not args[0].ndim else args[0].shape[dim]
                along = dim if name in _RANKINGS else None
                self.rules[indices] = _rule(tuple(indices.shape), below, along)
        elif rule and name in _COPIES:
            self.rules[result] = rule
        elif rule and name in _VIEWS:
            rows = None if rule.rows is None else func(rule.rows.contiguous(), *args[1:], **kwargs)
            self.rules[result] = _Rule(rule.below, rows)
        elif func._schema.is_mutable:  # perhaps through a view, as when -1 marks a dropped token
            self.rules.clear()
        return result


def _rules(op: Op, facts: Composite, case: Case, got: Mapping[str, Array]) -> dict[str, _Rule]:
    if op.family != USER_FAMILY:
        given = op.defaults | case.arguments | {n: t.values for n, t in case.inputs.items()}
        stated = facts.indices(given) if facts.indices else {}
        return {name: _rule(got[name].shape, *rule) for name, rule in stated.items() if name in got}
    tensors = {name: torch.from_numpy(t.values.copy()) for name, t in case.inputs.items()}
    with _Tracing() as tracing:
        results = name_results(op, op.reference(*reference_arguments(op, case.arguments, tensors)))
    return {n: tracing.rules[y] for n, y in results.items() if n in got and y in tracing.rules}


def invalid_index(
    op: Op, case: Case, got: Mapping[str, Array], expected: Mapping[str, Array]
) -> Verdict | None:
    integers = {name: own for name, own in got.items() if own.dtype.kind in "iu"}
    if all(np.array_equal(own, expected.get(name, own)) for name, own in integers.items()):
        return None
    assert isinstance(op.facts, Composite)
    for name, (below, rows) in _rules(op, op.facts, case, integers).items():
        flat = got[name].ravel().astype(np.int64)
        if (outside := np.flatnonzero((flat < 0) | (flat >= below))).size:
            i = outside[0]
            message = f"{name} has {flat[i]} at element {i}, outside 0 to {below - 1}"
            return fault(case, "invalid_index", message, name)
        if rows is not None:
            keys = rows.numpy().ravel() * below + flat
            order = np.argsort(keys, stable=True)
            if (twice := np.flatnonzero(np.diff(keys[order]) == 0)).size:
                i, j = order[twice[0] : twice[0] + 2]
                message = f"{name} has {flat[i]} at elements {i} and {j}, which must differ"
                return fault(case, "invalid_index", message, name)
    return None
