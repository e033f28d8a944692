"""Tells whether a kernel goes through `torch.compile`."""

import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from fuzzer.execute.introspection import is_librarys, names_in
from fuzzer.execute.kernel import Kernel


def may_be_used(kernel: Kernel) -> bool:
    """Its code need not show it, so once anything has been compiled, every user's kernel may."""
    has_compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    return kernel.uses_dynamo or (kernel.is_users and bool(has_compiled))


def is_used_by(objects: Sequence[Any]) -> bool:
    """Whether one of them is compiled, or calls `torch.compile`."""
    own = (f for f in objects if isinstance(f, FunctionType) and not is_librarys(f))
    if any({"torch", "compile"} <= names_in(function.__code__) for function in own):
        return True
    attributes = (getattr(value, "__dict__", {}) for value in objects)
    marks = ("_torchdynamo_orig_callable", "dynamo_ctx", "_compiled_call_impl")
    return any(names.get(mark) is not None for names in attributes for mark in marks)
