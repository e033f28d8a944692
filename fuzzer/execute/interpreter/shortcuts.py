"""Does the commonest operators of Triton's interpreter in NumPy, without its checks of types.

Those take nine tenths of a kernel's time, and give the same answer for the same types. So the
first use of an operator on some types goes both ways, and the shortcut stays only if they agree.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

# The operands that NumPy promotes as Triton does.
INTEGERS = ("int32", "int64", "int")
ALIKE = {"int32": INTEGERS, "int64": INTEGERS, "fp32": ("fp32", "float", "int")}
SHORTCUT_HOLDS: dict[tuple[Any, ...], bool] = {}


def truncating(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": truncating,
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@functools.cache
def tensor_maker() -> Callable[[Any, Any, bool], Any]:
    """From the data, the type of an element, and whether it is a block."""
    tl, interpreter = import_module("triton.language"), import_module("triton.runtime.interpreter")
    models: dict[tuple[Any, ...], Any] = {}

    def make(data: Any, kind: Any, is_block: bool) -> Any:
        if not (model := models.get(key := (kind.name, data.shape, is_block))):
            whole = tl.block_type(kind, list(data.shape)) if is_block else kind
            model = models[key] = vars(tl.tensor(None, whole))
        made, handle = object.__new__(tl.tensor), object.__new__(interpreter.TensorHandle)
        vars(handle).update(data=data, dtype=kind, attr={})
        vars(made).update(model, handle=handle)
        return made

    return make


def is_same(one: Any, other: Any) -> bool:
    ours, theirs = one.handle.data, other.handle.data
    is_alike = one.type == other.type and ours.dtype == theirs.dtype
    return bool(is_alike and np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f"))


def with_shortcut(name: str, is_reversed: bool, usual: Callable[..., Any]) -> Callable[..., Any]:
    tl, make, compute = import_module("triton.language"), tensor_maker(), OPERATORS[name]
    tensor, block, constant = tl.tensor, tl.block_type, tl.constexpr
    kinds = {np.dtype(own): getattr(tl, own) for own in ("int32", "int64", "float32")}
    kinds[np.dtype(bool)] = tl.int1

    def short(own: Any, other: Any) -> tuple[Any, Any]:
        """The other's type and the result, or None where the usual way must be taken."""
        a, kind, is_block = own.handle.data, own.dtype, type(own.type) is block
        if type(other) is tensor:
            b, its = other.handle.data, other.dtype.name
            is_block = is_block or type(other.type) is block
        elif type(other) is int and abs(other) < 2**24:
            b, its = other, "int"
        elif type(other) is float and kind.name == "fp32" and 1e-30 < abs(other) < 1e30:
            b, its = other, "float"
        else:
            return None, None
        if kind.is_ptr():
            if name != "add" or its not in INTEGERS:
                return None, None
            steps = np.multiply(b, max(kind.element_ty.primitive_bitwidth // 8, 1), dtype=np.int64)
            return its, make(a + np.asarray(steps).view(np.uint64), kind, is_block)
        if its == kind.name == "int1" and name in ("and", "or"):
            return its, make(compute(a, b), kind, is_block)
        if its not in ALIKE.get(kind.name, ()):
            return None, None
        data = compute(b, a) if is_reversed else compute(a, b)
        return its, make(data, kinds[data.dtype], is_block)

    def operator(own: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            its, result = short(own, other.value if type(other) is constant else other)
        except (
            AttributeError,
            KeyError,
            TypeError,
            ValueError,
        ):  # the usual way says what is wrong
            result = None
        if result is not None and not (args or kwargs):
            if SHORTCUT_HOLDS.get(key := (name, is_reversed, own.dtype.name, its)):
                return result
            if key not in SHORTCUT_HOLDS:
                SHORTCUT_HOLDS[key] = is_same(result, right := usual(own, other))
                return right
        return usual(own, other, *args, **kwargs)

    return operator


def with_new_axes(usual: Callable[..., Any]) -> Callable[..., Any]:
    make, whole = tensor_maker(), slice(None)

    def index(own: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        data = own.handle.data
        if type(key) is tuple and own.type.is_block():
            kept = sum(type(each) is slice and each == whole for each in key)
            if kept == data.ndim == len(key) - sum(each is None for each in key):
                return make(data[key], own.dtype, True)
        return usual(own, key, *args, **kwargs)

    return index


def with_broadcasting(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Each load, store and `where` broadcasts its operands in pairs."""
    make, block = tensor_maker(), import_module("triton.language").block_type

    def broadcast(*pair: Any) -> Any:
        blocks = [type(each.type) is block for each in pair]
        a, b = (each.handle.data for each in pair)
        if a.shape == b.shape and blocks[0] == blocks[1]:
            return pair
        if not any(blocks) or any(
            m != n and 1 not in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False)
        ):
            return usual(*pair)
        shape = np.broadcast(a, b).shape
        return tuple(
            each
            if is_block and data.shape == shape
            else make(np.full(shape, data), each.dtype, True)
            for each, data, is_block in zip(pair, (a, b), blocks, strict=True)
        )

    return broadcast


def shortcut_patches() -> dict[tuple[Any, str], Any]:
    """Around the operators as the interpreter has just set them."""
    tensor = import_module("triton.language").tensor
    semantic = import_module("triton.runtime.interpreter").interpreter_semantic
    patches = {
        (tensor, "__getitem__"): with_new_axes(tensor.__getitem__),
        (semantic, "broadcast_impl_value"): with_broadcasting(semantic.broadcast_impl_value),
    }
    for name in OPERATORS:
        for own, is_reversed in ((f"__{name}__", False), (f"__r{name}__", True)):
            if own in vars(tensor):
                patches[tensor, own] = with_shortcut(name, is_reversed, getattr(tensor, own))
    return patches
