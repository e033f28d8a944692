"""The oneDNN that is built into torch.

torch picks between oneDNN and its own loops by size and dtype. A tensor in oneDNN's opaque layout
leaves it no choice: the call reaches a oneDNN primitive, or raises.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fuzzer.execute.kernel import Kernel
from fuzzer.model.contract import PrecisionContract
from fuzzer.model.limits import Limits
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.catalogue.windows import PerAxis, each
from fuzzer.refs.errors import InputError
from fuzzer.refs.ops import Function

if not torch.backends.mkldnn.is_available():
    raise InputError("this build of torch has no oneDNN; install one from PyPI")

_MOST_AXES = 5
_DTYPES = (
    "float32",
    *["float16"] * torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    *["bfloat16"] * torch.ops.mkldnn._is_mkldnn_bf16_supported(),
)


def _opaque(tensor: Tensor) -> Tensor:
    """oneDNN has no tensors of rank 0."""
    if tensor.ndim > _MOST_AXES:
        raise NotImplementedError(f"torch converts no tensor of more than {_MOST_AXES} axes")
    return torch.atleast_1d(tensor).to_mkldnn()  # type: ignore[no-any-return]


def _same_shape(function: Function) -> Function:
    def call(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(_opaque(input), *args, **kwargs).to_dense().reshape(input.shape)

    return call


def _post_op(input: Tensor, name: str, *scalars: float, algorithm: str = "") -> Any:
    """torch reaches these activations only fused to a product, so the product is by 1."""
    if input.requires_grad:
        raise NotImplementedError("a post-op has no gradient")
    column, one = input.reshape(-1, 1), input.new_ones(1, 1)
    result = torch.ops.mkldnn._linear_pointwise(column, one, None, name, scalars, algorithm)
    return result.reshape(input.shape)


def _gelu(input: Tensor, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return _post_op(input, "gelu", algorithm="tanh")
    return _same_shape(functional.gelu)(input)


def _leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Any:
    return _post_op(input, "leaky_relu", negative_slope)


def _hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    return _post_op(input, "hardtanh", min_val, max_val)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.shape[-1] == 0:
        raise NotImplementedError("oneDNN has no inner product over no terms")
    if input.requires_grad:  # the backward pass wants float32, and rounds back to the input's type
        weight, bias = weight.float(), None if bias is None else bias.float()
    result = functional.linear(_opaque(torch.atleast_2d(input)), weight, bias).to_dense()
    return result[0] if input.ndim == 1 else result


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    *,
    transposed: bool = False,
) -> Tensor:
    rank = weight.ndim - 2
    x = input if input.ndim == weight.ndim else input[None]
    if padding == "same":  # torch passes on only even padding: the odd element is added here
        totals = [d * (k - 1) for d, k in zip(each(dilation, rank), weight.shape[2:], strict=True)]
        if any(total % 2 for total in totals):
            x = functional.pad(x, [n for total in reversed(totals) for n in (0, total % 2)])
        padding = tuple(total // 2 for total in totals)
    elif isinstance(padding, str):
        padding = 0
    stride, padding, dilation, extra = (
        each(value, rank) for value in (stride, padding, dilation, output_padding)
    )
    if any(n >= step for n, step in zip(extra, stride, strict=True)):
        raise NotImplementedError("torch gives oneDNN no output padding as large as the stride")
    others = stride, padding, dilation, transposed, extra, groups
    # Where torch would choose oneDNN anyway the tensors stay as they are, channels-last included.
    chosen = torch._C._select_conv_backend(x, weight, bias, *others)
    if not chosen.name.startswith(("Mkldnn", "???")):  # Python has no name for MkldnnTranspose
        x = _opaque(x)
    result = torch.convolution(x, weight, bias, *others).to_dense()
    return result if input.ndim == weight.ndim else result[0]


def _native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if input.requires_grad and not training:
        raise NotImplementedError("torch has oneDNN's backward pass only for training")
    n, c, *spatial = input.shape
    image = input.reshape(n, c, *(1, 1, *spatial)[-2:]) if input.ndim < 5 else input.flatten(2, 3)
    # oneDNN keeps all four per-channel tensors in float32, whatever the input's type.
    scale = torch.ones(c) if weight is None else weight.float()
    shift = torch.zeros(c) if bias is None else bias.float()
    running = running_mean, running_var
    wide = [None if t is None else t.float() for t in running]
    output, mean, variance = torch.native_batch_norm(
        image.to_mkldnn(), scale, shift, wide[0], wide[1], training, momentum, eps
    )
    for given, updated in zip(running, wide, strict=True):
        if training and given is not None and updated is not None and updated is not given:
            given.copy_(updated)
    result = output.to_dense().reshape(input.shape)
    if not training:
        return result, None, None
    # It saves the variance, where torch saves the inverse deviation.
    return result, mean.to_dense(), (variance.to_dense() + eps).rsqrt()


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    running = running_mean, running_var
    return _native_batch_norm(input, weight, bias, *running, training, momentum, eps)[0]


_WITH_GRADIENTS: dict[str, Function] = {
    "batch_norm": _batch_norm,
    "native_batch_norm": _native_batch_norm,
    "linear": _linear,
    **{f"conv{n}d": _convolution for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": partial(_convolution, transposed=True) for n in (1, 2, 3)},
    "relu": _same_shape(torch.relu),
    "prelu": _same_shape(torch.prelu),
    "gelu": _gelu,
}

_FORWARD_ONLY: dict[str, Function] = {
    "sigmoid": _same_shape(torch.sigmoid),
    "tanh": _same_shape(torch.tanh),
    "softmax": _same_shape(torch.softmax),
    "silu": partial(_post_op, name="swish"),
    "hardswish": partial(_post_op, name="hardswish"),
    "hardsigmoid": partial(_post_op, name="hardsigmoid"),
    "leaky_relu": _leaky_relu,
    "hardtanh": _hardtanh,
    "relu6": partial(_hardtanh, min_val=0.0, max_val=6.0),
}

KERNELS = {
    name: Kernel(
        catalogue()[name],
        call,
        forms=frozenset({"mixed"} if name.endswith("batch_norm") else ()),
        limits=Limits(_DTYPES, gradients=() if name in _FORWARD_ONLY else None),
        contract=PrecisionContract(
            flush_to_zero=True
        ),  # its bfloat16 instructions have no subnormals
        on_host=True,
    )
    for name, call in (_WITH_GRADIENTS | _FORWARD_ONLY).items()
}
