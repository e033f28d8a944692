"""Makes Triton's interpreter compute as a GPU does: bfloat16, TF32, float arguments, libdevice."""

import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

LIBDEVICES = ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice")

# Those that torch has under another name.
IN_TORCH = {
    "cyl_bessel_i0": "i0",
    "dividef": "div",
    "finitef": "isfinite",
    "isfinited": "isfinite",
    "j0": "bessel_j0",
    "j1": "bessel_j1",
    "nearbyint": "round",
    "normcdf": "ndtr",
    "normcdfinv": "ndtri",
    "rcp": "reciprocal",
    "rint": "round",
    "y0": "bessel_y0",
    "y1": "bessel_y1",
}
COMPOSED: dict[str, Callable[..., Any]] = {
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "exp10": lambda x: 10**x,
    "fma": lambda x, y, z: x * y + z,
    "remainder": lambda x, y: x - y * (x / y).round(),
    "round": lambda x: (x + x.sign() / 2).trunc(),
    "saturatef": lambda x: x.nan_to_num(0).clamp(0, 1),
}


@cache
def device_function(name: str) -> Callable[..., Any]:
    """libdevice's, correctly rounded. Its `fast_` ones are coarser on a GPU."""
    interpreter, tl = import_module("triton.runtime.interpreter"), import_module("triton.language")
    own = name.removesuffix("_rn")
    own = own.removeprefix("fast_").removesuffix("f") if own.startswith("fast_") else own
    own = IN_TORCH.get(own, IN_TORCH.get(f"{own}f", own))
    wide = COMPOSED.get(own) or getattr(torch.special, own, getattr(torch, own, None))

    def call(*operands: Any, **_: Any) -> Any:
        tensors = [interpreter.interpreter_semantic.to_tensor(each) for each in operands]
        kinds = [tensor.dtype for tensor in tensors if tensor.dtype.is_floating()]
        if wide is None or not kinds:
            raise NotImplementedError(f"libdevice.{name} has no stand-in")
        values = wide(*(torch.from_numpy(t.handle.data.astype(float)) for t in tensors)).numpy()
        kind = tl.int1 if values.dtype == bool else max(kinds, key=lambda k: k.primitive_bitwidth)
        handle = interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(kind)), kind)
        is_block = any(tensor.type.is_block() for tensor in tensors)
        return tl.tensor(handle, tl.block_type(kind, list(values.shape)) if is_block else kind)

    return call


def libdevice_patches(names: dict[str, Any]) -> dict[str, Any]:
    """For a module's globals, which may hold libdevice's functions under any name."""
    return {
        name: device_function(value.__name__)
        for name, value in names.items()
        if type(value) is type(libdevice_patches) and value.__module__ in LIBDEVICES
    }


@cache
def arithmetic_patches() -> dict[tuple[Any, str], Any]:
    interpreter, tl = import_module("triton.runtime.interpreter"), import_module("triton.language")
    builder, handle_of = interpreter.InterpreterBuilder, interpreter.TensorHandle
    numpy_type, argument = interpreter._get_np_dtype, interpreter._implicit_cvt
    dot, total, cumsum = builder.create_dot, interpreter.ReduceOps.sum, interpreter.ScanOps.cumsum

    numpy_types: dict[str, Any] = {}

    def numpy_type_with_bfloat16(kind: Any) -> Any:
        """The interpreter would compute with its bits as integers."""
        if (name := kind.scalar.name) not in numpy_types:
            is_bfloat16 = kind.scalar == tl.bfloat16
            own = import_module("ml_dtypes").bfloat16 if is_bfloat16 else numpy_type(kind)
            numpy_types[name] = np.dtype(own)
        return numpy_types[name]

    def cast(_: Any, source: Any, kind: Any) -> Any:
        return handle_of(source.data.astype(numpy_type_with_bfloat16(kind)), kind.scalar)

    def argument_with_floats(value: Any) -> Any:
        if isinstance(value, float):
            return tl.tensor(handle_of(np.array([value], np.float32), tl.float32), tl.float32)
        return argument(value)

    def factor(handle: Any, precision: Any) -> Any:
        if handle.dtype.scalar == tl.float32 and precision.name == "TF32":
            bits = np.ascontiguousarray(handle.data).view(np.uint32) & np.uint32(0xFFFFE000)
            return handle_of(bits.view(np.float32), handle.dtype)
        return cast(None, handle, tl.float32) if handle.dtype.scalar == tl.bfloat16 else handle

    def dot_with_tf32(own: Any, a: Any, b: Any, d: Any, precision: Any, most: Any) -> Any:
        return dot(own, factor(a, precision), factor(b, precision), d, precision, most)

    def in_float32(add: Callable[..., Any], own: Any, block: Any) -> Any:
        """NumPy would add one half value after another, where a GPU adds them in a tree."""
        if block.dtype not in (tl.float16, tl.bfloat16):
            return add(own, block)
        wide = add(own, own.to_tensor(block.handle.data.astype(np.float32), tl.float32))
        narrow = partial(own.to_tensor, dtype=block.dtype)
        if isinstance(wide, list):
            return [narrow(wide[0].handle.data)]
        return narrow(wide.handle.data if wide.type.is_block() else wide.handle.data[0])

    patches = {
        (interpreter, "_get_np_dtype"): numpy_type_with_bfloat16,
        (interpreter, "_implicit_cvt"): argument_with_floats,
        (builder, "cast_impl"): cast,
        (builder, "create_dot"): dot_with_tf32,
        (interpreter.ReduceOps, "sum"): lambda own, block: in_float32(total, own, block),
        (interpreter.ScanOps, "cumsum"): lambda own, block: in_float32(cumsum, own, block),
    }
    for name in LIBDEVICES:
        names = vars(import_module(name))
        patches |= {(sys.modules[name], n): new for n, new in libdevice_patches(names).items()}
    return patches
