"""Kernels that take another library's arrays, made to take and return torch tensors."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.execute.buffers import TORCH_DTYPES
from fuzzer.execute.introspection import names_in, package_of
from fuzzer.refs.ops import Function

Pullback = Callable[[Sequence[Any]], Sequence[Any]]


def as_tensor(value: Any) -> Any:
    """Any library's array as a tensor of the same bits. Anything else stays as it is."""
    if isinstance(value, Tensor) or not hasattr(value, "__array__"):
        return value
    array = np.array(value, order="C")
    if array.dtype.name not in TORCH_DTYPES:
        return array
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    # Through bytes, since torch does not know NumPy's bfloat16 and float8 extensions.
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    dtype = TORCH_DTYPES[array.dtype.name]
    return (
        raw.view(dtype).reshape(array.shape) if array.size else torch.zeros(array.shape).to(dtype)
    )


@dataclass(frozen=True)
class Library:
    name: str
    wrap: Callable[[Tensor], Any]
    """A view of the tensor's own memory, or else an array with its values and strides."""

    unwrap: Callable[[Any], Any] = as_tensor

    vjp: Callable[[Function, Sequence[Any]], tuple[Sequence[Any], Pullback]] | None = None
    """`vjp(function, primals)` gives the tuple `function(*primals)` and its pullback. That takes
    a cotangent for each output, None for one that is no float, and gives each primal's gradient."""

    implies: dict[str, Any] = field(default_factory=dict)
    """Limits that hold for any kernel in this library, unless it declares others."""

    def wrapped(self, value: Any) -> Any:
        if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
            return tuple(map(self.wrapped, value))
        return self.wrap(value.detach()) if isinstance(value, Tensor) else value


def adapt(function: Function, library: Library) -> Function:
    """The function on torch tensors, differentiable if the library is. It returns a tuple."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        arrays = [library.wrapped(value) for value in given]
        varied = [i for i, value in enumerate(given) if getattr(value, "requires_grad", False)]

        def of(*primals: Any) -> tuple[Any, ...]:
            changed = dict(zip(varied, primals, strict=False))
            values = [changed.get(i, array) for i, array in enumerate(arrays)]
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            returned = function(*values[: len(args)], **keywords)
            return tuple(returned) if isinstance(returned, tuple | list) else (returned,)

        if not (varied and library.vjp):
            return tuple(map(library.unwrap, of()))
        outputs, pullback = library.vjp(of, [arrays[i] for i in varied])
        inputs = (given[i] for i in varied)
        return _Foreign.apply(library, outputs, pullback, *inputs)  # type: ignore[no-untyped-call]

    return call


class _Foreign(torch.autograd.Function):
    """Puts results that another library has computed into torch's graph."""

    @staticmethod
    def forward(
        ctx: Any, library: Library, outputs: Sequence[Any], pullback: Pullback, *inputs: Tensor
    ) -> tuple[Any, ...]:
        results = [library.unwrap(output) for output in outputs]
        ctx.library, ctx.pullback, ctx.device = library, pullback, inputs[0].device
        ctx.floats = [isinstance(r, Tensor) and r.is_floating_point() for r in results]
        return tuple(r.to(ctx.device) if isinstance(r, Tensor) else r for r in results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        pairs = zip(cotangents, ctx.floats, strict=True)
        gradients = ctx.pullback([ctx.library.wrapped(c) if real else None for c, real in pairs])
        tensors = (g if g is None else ctx.library.unwrap(g).to(ctx.device) for g in gradients)
        return None, None, None, *tensors


# JAX keeps a program for each shape, and each takes about 10 of the 65,530 memory maps that Linux
# allows a process. Running out would look like a crash of the kernel.
_MOST_JAX_PROGRAMS = 1000


def _to_jax(tensor: Tensor) -> Any:
    import jax

    if not tensor.is_cpu and jax.default_backend() == "cpu":
        raise NotImplementedError(f"this JAX cannot run on {tensor.device}; use the device cpu")
    if not jax.config.read("jax_enable_x64"):
        if tensor.dtype == torch.float64:
            raise NotImplementedError("float64 needs jax_enable_x64")
        tensor = tensor.int() if tensor.dtype == torch.int64 else tensor
    array = jax.dlpack.from_dlpack(tensor.clone(memory_format=torch.contiguous_format))
    if len(array.device.client.live_executables()) > _MOST_JAX_PROGRAMS:
        jax.clear_caches()
    return array


def _from_jax(value: Any) -> Any:
    tensor = as_tensor(value)  # JAX's indices are int32 unless it is told otherwise
    return tensor.long() if getattr(tensor, "dtype", None) == torch.int32 else tensor


_NO_JAX_GRADIENT = re.compile(
    "do not support JVP|cannot be differentiated|differentiation does not work|Linearization failed"
)


@contextmanager
def _declining_gradients() -> Iterator[None]:
    """A callback, a while loop, a Pallas kernel or a call of NumPy may be right and have none."""
    import jax

    try:
        yield
    except (ValueError, jax.errors.TracerArrayConversionError) as error:
        if isinstance(error, ValueError) and not _NO_JAX_GRADIENT.search(str(error)):
            raise
        reason = str(error).partition("\n")[0]
        raise NotImplementedError(f"JAX cannot differentiate it: {reason}") from None


@_declining_gradients()
def jax_vjp(function: Function, primals: Sequence[Any]) -> tuple[Sequence[Any], Pullback]:
    import jax

    outputs, pullback = jax.vjp(function, *primals)

    @_declining_gradients()
    def pull(cotangents: Sequence[Any]) -> Any:
        pairs = zip(cotangents, outputs, strict=True)
        return pullback(
            tuple(np.zeros(np.shape(o), jax.dtypes.float0) if c is None else c for c, o in pairs)
        )

    return outputs, pull


NUMPY = Library("numpy", lambda t: t.numpy(force=True), implies={"dtypes": ("float32", "float16")})
# XLA has no strided views, and flushes subnormals.
JAX = Library("jax", _to_jax, _from_jax, jax_vjp, {"layout": "aligned", "flush_to_zero": True})

LIBRARIES = {"torch": None, "numpy": NUMPY, "jax": JAX}

_NUMERIC = {"numpy", "scipy"}
_TORCH_ONLY = {n for n in dir(Tensor) if not hasattr(np.ndarray, n) and not hasattr(np, n)}


def evident_library(signature: inspect.Signature, objects: Sequence[Any]) -> Library | None:
    """From the first parameter's annotation, or else from the libraries that the code names."""
    first = next(iter(signature.parameters.values()), None)
    annotation = inspect.formatannotation(first.annotation) if first else ""
    if "Tensor" in annotation:
        return None
    packages = {package_of(value) for value in objects}
    if "jax" in annotation or "jnp" in annotation:
        return JAX
    if "ndarray" in annotation.lower():
        return NUMPY
    if packages & {"torch", "triton"}:
        return None
    if packages & {"jax", "jaxlib"}:
        return JAX
    own = (f for f in objects if isinstance(f, FunctionType) and package_of(f) not in _NUMERIC)
    uses_tensors = any(names_in(function.__code__) & _TORCH_ONLY for function in own)
    return NUMPY if packages & _NUMERIC and not uses_tensors else None
