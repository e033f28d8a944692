"""Finds a backend's table of kernels: a built-in one, or one that a package offers."""

import importlib.util
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points, packages_distributions, version
from typing import Any

from fuzzer.execute.kernel import Kernel
from fuzzer.kernels.binding import Declared, bind, find_op
from fuzzer.refs.errors import InputError, unknown

GROUP = "ulpfuzz.backends"

# Each one's module in `fuzzer.backends`, and what it imports with the name that pip knows.
_BUILT_IN: dict[str, tuple[str, dict[str, str]]] = {
    "torch": ("eager", {}),
    "compile": ("inductor", {}),
    "onednn": ("onednn", {}),
    "paddle": ("paddle", {"paddle": "paddlepaddle"}),
    "mindspore": ("mindspore", {"mindspore": "mindspore"}),
    "jax": ("jax", {"jax": "jax"}),
    "onnxruntime": ("onnxruntime", {"onnxruntime": "onnxruntime", "onnx": "onnx"}),
}


def built_in_module(backend: str) -> str:
    return f"fuzzer.backends.{_BUILT_IN[backend][0]}"


@cache
def entry_of(backend: str) -> EntryPoint:
    if backend in _BUILT_IN:
        needs = _BUILT_IN[backend][1]
        if missing := [pip for name, pip in needs.items() if not importlib.util.find_spec(name)]:
            raise InputError(
                f"backend {backend!r} needs a library that is not installed; "
                f"run: pip install {' '.join(missing)}"
            )
        return EntryPoint(backend, f"{built_in_module(backend)}:KERNELS", GROUP)
    offered = {entry.name.lower(): entry for entry in entry_points(group=GROUP)}
    if backend not in offered:
        raise unknown("backend", backend, [*_BUILT_IN, *offered])
    return offered[backend]


@cache
def table_of(backend: str) -> Mapping[str, Any]:
    entry = entry_of(backend)
    try:
        table = entry.load()
    except InputError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise InputError(
            f"backend {backend!r} fails on import with {reason}; "
            f"run `python -c 'import {entry.module}'` to see where"
        ) from None
    if not isinstance(table, Mapping):
        raise InputError(
            f"backend {backend!r} is {entry.value}, which is no dict from op to kernel"
        )
    return table


def backend_kernel(backend: str, op: str) -> Kernel:
    if (entry := table_of(backend).get(op)) is None:
        raise InputError(f"backend {backend!r} has no kernel for {op}")
    if isinstance(entry, Kernel):
        return entry
    declared = entry if isinstance(entry, Declared) else Declared(entry, find_op(op), {})
    return bind(declared, f"{backend}.{op}", is_users=False)


@cache
def backend_versions(backend: str) -> dict[str, str]:
    if backend not in _BUILT_IN:
        package = entry_of(backend).dist
        return {package.name: package.version} if package else {}
    # A library may come under another name, as onnxruntime-gpu does.
    modules = _BUILT_IN[backend][1]
    installed = packages_distributions() if modules else {}
    return {name: version(name) for module in modules for name in installed.get(module, ())}
