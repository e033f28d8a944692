"""From a kernel's name to the kernel."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from fuzzer.execute.allocations import allocators_replaced
from fuzzer.execute.kernel import Kernel
from fuzzer.execute.torch_backend import torch_kernel
from fuzzer.model.failure import USER, KernelRef
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.errors import InputError, unknown
from fuzzer.refs.ops import Op

BACKENDS: dict[str, Callable[[Op], Kernel]] = {"torch": torch_kernel}


def find_op(name: str) -> Op:
    if name not in catalogue():
        raise unknown("op", name, catalogue(), "`ulpfuzz ops` lists them")
    return catalogue()[name]


@cache
def load_kernel(ref: KernelRef, forms: frozenset[str] = frozenset()) -> Kernel:
    """`forms` are those that the user asked for; a backend knows its own."""
    op = find_op(ref.op)
    if ref.backend != USER:
        if ref.backend not in BACKENDS:
            raise unknown("backend", ref.backend, BACKENDS)
        return BACKENDS[ref.backend](op)
    file, _, function = ref.name.rpartition(":")
    module = _import_file(Path(ref.path))
    functions = [name for name, value in vars(module).items() if callable(value)]
    if function not in functions:
        raise unknown("function", function, functions, f"{file} does not define it")
    return user_kernel(op, getattr(module, function), ref.name, forms)


def user_kernel(op: Op, call: Callable[..., Any], name: str, forms: frozenset[str]) -> Kernel:
    """Reads from the function's signature which arguments it can be given."""
    try:
        signature = inspect.signature(call)
    except ValueError:  # a compiled function: take it to be complete
        signature = inspect.signature(lambda *args, **kwargs: None)
    parameters = signature.parameters.values()
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    keywords = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    never = {n for n in (*op.defaults, "out", "inplace") if not takes_any and n not in keywords}
    always = {p.name for p in parameters if p.default is p.empty and p.name in op.defaults}
    try:
        required = [None for p in op.parameters if p not in op.defaults]
        signature.bind(*required, **dict.fromkeys(always))
    except TypeError as error:
        raise InputError(
            f"{name} cannot be called as {op.signature}: {error}; wrap it in a function that can"
        ) from None
    return Kernel(
        op,
        call,
        inplace=lambda *args, **kwargs: call(*args, **kwargs, inplace=True),
        forms=forms - never,
        never=frozenset(never),
        always=frozenset(always),
        is_users=True,
    )


@cache
def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"kernel file {path} does not exist; check the path")
    # Its siblings may import it by name, but it must not replace another module.
    name = path.stem
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"kernel file {path} is not a Python module; name a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        with allocators_replaced():
            spec.loader.exec_module(module)
    except BaseException as error:
        sys.modules.pop(name, None)
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise InputError(
            f"kernel file {path} fails on import with {reason}; run it with python to see where"
        ) from None
    return module
