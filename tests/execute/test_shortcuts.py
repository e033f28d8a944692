"""The interpreter gives the same with the shortcuts as without."""

import operator
from itertools import product

import numpy as np
import pytest

from fuzzer.execute.interpreter import shortcuts
from tests.cli.commands import require_library

pytestmark = pytest.mark.slow


def outcome(function, *operands):
    try:
        with np.errstate(all="ignore"):
            results = function(*operands)
    except Exception as error:
        return type(error)
    results = results if isinstance(results, tuple) else [results]
    return [(str(t.type), t.handle.data.dtype, str(t.handle.data.tolist())) for t in results]


def test_on_every_pair_of_operands(monkeypatch):
    require_library("triton")
    import triton.language as tl
    from triton.runtime import interpreter

    def tensor(kind, shape):
        values = np.resize([-7, 3, 2**31 - 1, -2], shape or 1).astype(
            interpreter._get_np_dtype(kind)
        )
        return tl.tensor(
            interpreter.TensorHandle(values, kind), tl.block_type(kind, shape) if shape else kind
        )

    kinds = (
        tl.int32,
        tl.int64,
        tl.float32,
        tl.float16,
        tl.int1,
        tl.uint32,
        tl.pointer_type(tl.float16),
    )
    with np.errstate(all="ignore"):
        tensors = [tensor(kind, shape) for kind in kinds for shape in ([], [4], [2, 1], [2])]
    numbers = [5, -3, 2**40, 0.1, tl.constexpr(4), True]
    pairs = [*product(tensors, tensors + numbers), *product(numbers[:4], tensors)]
    calls = [
        (getattr(operator, f"__{name}__"), *pair) for name in shortcuts.OPERATORS for pair in pairs
    ]
    keys = [(None, slice(None)), (slice(None), None), (slice(None), None, slice(None)), None]
    calls += [(operator.getitem, *each) for each in product(tensors, keys)]
    semantic = interpreter.interpreter_semantic
    calls += [
        (lambda a, b: semantic.broadcast_impl_value(a, b), *p) for p in product(tensors, tensors)
    ]
    scope = interpreter._patch_lang(eval("lambda: None", {"tl": tl}))
    try:
        usual = [outcome(*call) for call in calls]
        with monkeypatch.context() as patch:
            for (owner, name), value in shortcuts.shortcut_patches().items():
                patch.setattr(owner, name, value)
            short = [outcome(*call) for call in calls]
    finally:
        scope.restore()
    assert [(call, a, b) for call, a, b in zip(calls, usual, short, strict=True) if a != b][
        :3
    ] == []
    assert sum(shortcuts.SHORTCUT_HOLDS.values()) > 50
