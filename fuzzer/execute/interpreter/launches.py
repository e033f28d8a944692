"""Sends every launch of a Triton kernel to the interpreter, and watches it."""

import contextlib
import ctypes
import functools
import inspect
import os
import types
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

from fuzzer.execute.interpreter.arithmetic import arithmetic_patches, libdevice_patches
from fuzzer.execute.interpreter.memory import Launch
from fuzzer.execute.interpreter.pretence import pretence_patches
from fuzzer.execute.interpreter.shortcuts import shortcut_patches

LAUNCHES: list[Launch] = []  # the one that is running
UNDOING: list[contextlib.ExitStack] = []
PATCHED: set[int] = set()  # the globals of the functions that it has called


def patch(stack: contextlib.ExitStack, patches: dict[tuple[Any, str], Any]) -> None:
    for (owner, name), value in patches.items():
        if name in vars(owner):
            stack.callback(setattr, owner, name, vars(owner)[name])
        else:
            stack.callback(delattr, owner, name)
        setattr(owner, name, value)


@functools.cache
def launch_patches() -> dict[tuple[Any, str], Any]:
    interpreter, jit = (
        import_module("triton.runtime.interpreter"),
        import_module("triton.runtime.jit"),
    )
    builder, execute = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__
    patch_language = interpreter._patch_lang
    interpreted = functools.cache(interpreter.InterpretedFunction)

    def run(own: Any, *args: Any, **kwargs: Any) -> Any:
        interpreted(own.fn).pre_run_hooks = own.pre_run_hooks
        return interpreted(own.fn).run(*args, **kwargs)

    def watched(own: Any, *args: Any, **kwargs: Any) -> None:
        grid = own.grid
        own.grid = lambda meta: tuple(map(int, grid(plain(meta)) if callable(grid) else grid))
        LAUNCHES[:] = [launch := Launch(dict(zip(own.arg_names, args, strict=False)) | kwargs)]
        PATCHED.clear()
        with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
            UNDOING[:] = [stack]
            execute(own, *args, **kwargs)
        if launch.race and not launch.has_atomics:
            frame, line = launch.race.place
            raise launch.race.with_traceback(types.TracebackType(None, frame, -1, line))

    def plain(meta: dict[str, Any]) -> dict[str, Any]:
        """A grid function gets numbers on a GPU."""
        handles = {name: value.handle for name, value in meta.items() if hasattr(value, "handle")}
        numbers = {n: h for n, h in handles.items() if hasattr(h, "data") and not h.dtype.is_ptr()}
        return meta | {name: handle.data.item() for name, handle in numbers.items()}

    def patch_once(function: Any) -> Any:
        """The interpreter would do it again for each call of `tl.sum`, which takes milliseconds."""
        if id(names := function.__globals__) in PATCHED:
            return None
        PATCHED.add(id(names))
        stand_ins = libdevice_patches(names)
        UNDOING[-1].callback(names.update, {name: names[name] for name in stand_ins})
        names.update(stand_ins)
        # It would leave a called function's patches in place, and spoil later compiling.
        if scope := patch_language(function):
            UNDOING[-1].callback(scope.restore)
        patch(UNDOING[-1], shortcut_patches())
        return types.SimpleNamespace(restore=lambda: None)

    def read(pointers: Any, mask: Any, others: Any) -> Any:
        """As integers, since the interpreter's C++ does not know NumPy's bfloat16."""
        bits = np.broadcast_to(others, pointers.data.shape).view(f"u{others.itemsize}")
        return interpreter._interpreter.load(pointers.data, mask.data, bits, bits.dtype)

    def watched_load(own: Any, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        dtype = interpreter._get_np_dtype(kind := pointers.get_element_ty())
        LAUNCHES[-1].load(own.grid_idx, pointers.data, mask.data, dtype.itemsize)
        others = np.zeros(1, dtype) if other is None else other.data.astype(dtype)
        return interpreter.TensorHandle(read(pointers, mask, others).view(dtype), kind)

    def watched_store(own: Any, pointers: Any, value: Any, mask: Any, *_: Any) -> None:
        bits = value.data.view(f"u{value.data.itemsize}")
        old = functools.partial(read, pointers, mask, bits)
        LAUNCHES[-1].store(own.grid_idx, pointers.data, mask.data, bits, old)
        interpreter._interpreter.store(pointers.data, bits, mask.data)

    def add_each(pointers: Any, terms: Any, mask: Any) -> Any:
        olds = np.zeros(mask.shape, terms.data.dtype)
        for at in map(tuple, np.argwhere(mask)):
            cell = ctypes.c_uint16.from_address(int(pointers.data[at]))
            total = np.frombuffer(memoryview(cell), olds.dtype)
            olds[at] = total[0]
            total += terms.data[at]
        return interpreter.TensorHandle(olds, terms.dtype.scalar)

    def width_of(kind: Any) -> int:
        return 8 if kind.is_ptr() else max(int(kind.primitive_bitwidth) // 8, 1)

    def atomic(name: str) -> Any:
        original = getattr(builder, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            pointers, mask = given["ptr"], getattr(given.get("mask"), "data", True)
            LAUNCHES[-1].has_atomics = True
            LAUNCHES[-1].places("updates", pointers.data, mask, width_of(pointers.dtype.element_ty))
            is_sum = getattr(given.get("rmwOp"), "name", "") == "FADD"
            if is_sum and given["val"].data.dtype.name == "bfloat16":
                return add_each(pointers, given["val"], np.broadcast_to(mask, pointers.data.shape))
            return original(*args, **kwargs)

        return call

    def from_address(own: Any, *args: Any) -> Any:
        LAUNCHES[-1].has_addresses = True
        return own.create_bitcast(*args)

    return {
        (jit.JITFunction, "run"): run,
        (jit.JITFunction, "__call__"): lambda own, *a, **k: interpreted(own.fn)(*a, **k),
        # Timing needs a GPU. An autotuner that the search has not found takes its first config.
        (import_module("triton.runtime.autotuner").Autotuner, "_bench"): lambda *a, **k: [0] * 3,
        (interpreter.GridExecutor, "__call__"): watched,
        (interpreter, "_patch_lang"): patch_once,
        (builder, "create_masked_load"): watched_load,
        (builder, "create_masked_store"): watched_store,
        (builder, "create_int_to_ptr"): from_address,
        **{(builder, n): atomic(n) for n in vars(builder) if n.startswith("create_atomic_")},
    }


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        patch(stack, arithmetic_patches() | launch_patches() | pretence_patches())
        if "TRITON_INTERPRET" not in os.environ:  # for a kernel that is defined inside its function
            os.environ["TRITON_INTERPRET"] = "1"
            stack.callback(os.environ.pop, "TRITON_INTERPRET")
        yield
