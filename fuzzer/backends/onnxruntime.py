"""ONNX Runtime's kernels. Each op is one ONNX operator, so no finding is an exporter's."""

from typing import Any

import numpy as np
from onnx import TensorProto

from fuzzer.backends.onnx_inference import GROUPS
from fuzzer.backends.onnx_node import run_node
from fuzzer.kernels.binding import Declared
from fuzzer.kernels.limits import Stated
from fuzzer.refs.catalogue.reduced_axes import Dim, reduced
from fuzzer.refs.catalogue.windows import PerAxis, each
from fuzzer.refs.choices import MAX_RANK
from fuzzer.refs.ops import Function
from fuzzer.refs.rounding import Array


def _unary(operator: str, **attributes: Any) -> Function:
    return lambda x: run_node(operator, x, **attributes)


def _binary(operator: str, **attributes: Any) -> Function:
    return lambda x, y: run_node(operator, x, y, **attributes)


def _with_alpha(operator: str) -> Function:
    return lambda x, alpha=1.0: run_node(operator, x, alpha=float(alpha))


def _shrink(soft: bool) -> Function:
    return lambda x, lambd=0.5: run_node("Shrink", x, lambd=float(lambd), bias=float(lambd * soft))


def _clip(x: Array, low: float | None, high: float | None) -> Any:
    # A bound that is left out is the largest finite number, which would clip an infinity.
    bounds = (-np.inf if low is None else low, np.inf if high is None else high)
    return run_node("Clip", x, *(np.array(bound, x.dtype) for bound in bounds))


def _prelu(x: Array, weight: Array) -> Any:
    return run_node("PRelu", x, weight.reshape((-1, *each(1, x.ndim - 2)) if x.ndim > 1 else ()))


def _reduction(operator: str) -> Function:
    def call(x: Array, dim: Dim = None, keepdim: bool = False) -> Any:
        # As they were given, so that negative axes are tested too.
        axes = None if dim is None else np.array(dim, np.int64).reshape(-1)
        return run_node(operator, x, axes, keepdims=keepdim)

    return call


def _vector_norm(x: Array, ord: float = 2, dim: Dim = None, keepdim: bool = False) -> Any:
    if ord not in (1, 2):
        raise NotImplementedError("ONNX has the 1-norm and the 2-norm")
    return _reduction(f"ReduceL{ord:g}")(x, reduced(dim, x.ndim), keepdim)


def _position(operator: str) -> Function:
    return lambda x, dim, keepdim=False: run_node(operator, x, axis=dim, keepdims=keepdim)


def _topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return run_node("TopK", x, np.array([k]), outputs=2, axis=dim, largest=largest, sorted=sorted)


def _layer_norm(
    x: Array, shape: tuple[int, ...], weight: Array, bias: Array | None = None, eps: float = 1e-5
) -> Any:
    return run_node("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=eps)


def _rms_norm(x: Array, shape: tuple[int, ...], weight: Array, eps: float) -> Any:
    return run_node("RMSNormalization", x, weight, axis=-len(shape), epsilon=eps)


def _group_norm(x: Array, groups: int, weight: Array, bias: Array, eps: float = 1e-5) -> Any:
    return run_node("GroupNormalization", x, weight, bias, num_groups=groups, epsilon=eps)


def _instance_norm(x: Array, weight: Array, bias: Array, eps: float = 1e-5) -> Any:
    return run_node("InstanceNormalization", x, weight, bias, epsilon=eps)


def _batch_norm(
    x: Array, mean: Array, variance: Array, weight: Array, bias: Array, eps: float = 1e-5
) -> Any:
    return run_node("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)


def _matmul(x: Array, y: Array, constants: bool) -> Any:
    return run_node("MatMul", x, y, constants=constants)


def _addmm(c: Array, a: Array, b: Array, constants: bool, beta: float = 1, alpha: float = 1) -> Any:
    return run_node("Gemm", a, b, c, constants=constants, alpha=float(alpha), beta=float(beta))


def _linear(x: Array, weight: Array, constants: bool, bias: Array | None = None) -> Any:
    return run_node("Gemm", x, weight, bias, constants=constants, transB=1)


def _sliding(
    operator: str,
    rank: int,
    x: Array,
    *weights: Array | None,
    padding: PerAxis | str,
    per_axis: dict[str, PerAxis],
    **options: Any,
) -> Any:
    """ONNX wants a batch axis, a number for each spatial one, and padding for each end."""
    options |= {name: each(value, rank) for name, value in per_axis.items()}
    if isinstance(padding, str):
        options["auto_pad"] = {"valid": "VALID", "same": "SAME_UPPER"}[padding]
    else:
        options["pads"] = each(padding, rank) * 2
    if x.ndim == rank + 1:
        return run_node(operator, x[None], *weights, **options)[0]
    return run_node(operator, x, *weights, **options)


def _convolution(operator: str) -> Function:
    def call(
        x: Array,
        weight: Array,
        constants: bool,
        bias: Array | None = None,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        output_padding: PerAxis = 0,
    ) -> Any:
        rank = weight.ndim - 2
        if np.greater_equal(each(output_padding, rank), each(stride, rank)).any():
            raise NotImplementedError("ONNX's output padding is less than the stride")
        per_axis = {"strides": stride, "dilations": dilation}
        per_axis |= {"output_padding": output_padding} if output_padding else {}
        options: dict[str, Any] = {"padding": padding, "group": groups, "constants": constants}
        return _sliding(operator, rank, x, weight, bias, per_axis=per_axis, **options)

    return call


def _pool(operator: str, rank: int) -> Function:
    def call(
        x: Array,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Any:
        # ONNX's defaults are a stride of 1, and padding that is not counted.
        steps = stride or kernel_size
        per_axis = {"kernel_shape": kernel_size, "strides": steps, "dilations": dilation}
        options = {"ceil_mode": ceil_mode}
        options |= {"count_include_pad": count_include_pad} if operator == "AveragePool" else {}
        return _sliding(operator, rank, x, padding=padding, per_axis=per_axis, **options)

    return call


def _scatter_add(x: Array, dim: int, index: Array, src: Array) -> Any:
    return run_node("ScatterElements", x, index, src, axis=dim, reduction="add")


def _attention(
    query: Array,
    key: Array,
    value: Array,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,  # ONNX tells from the shapes
) -> Any:
    return run_node("Attention", query, key, value, is_causal=is_causal, scale=scale)


_UNARY = """Abs Neg Sign Ceil Floor Round Reciprocal Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan
Sinh Cosh Tanh Asinh Acosh Atanh Relu Selu Sigmoid Softplus Softsign Mish HardSwish"""
_RANKS = (1, 2, 3)

_ANY_RANK: dict[str, Function] = {
    **{operator.lower(): _unary(operator) for operator in _UNARY.split()},
    **{operator.lower(): _binary(operator) for operator in ("Add", "Sub", "Mul", "Div", "Pow")},
    "maximum": _binary("Max"),
    "minimum": _binary("Min"),
    "fmod": _binary("Mod", fmod=1),
    "where": lambda condition, x, y: run_node("Where", condition, x, y),
    "clamp": _clip,
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _clip(x, min_val, max_val),
    "relu6": lambda x: _clip(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01: _with_alpha("LeakyRelu")(x, negative_slope),
    "elu": _with_alpha("Elu"),
    "silu": _unary("Swish", alpha=1.0),
    "swish": lambda x, beta=1.0: _with_alpha("Swish")(x, beta),
    "gelu": lambda x, approximate="none": run_node("Gelu", x, approximate=approximate),
    "hardsigmoid": _unary("HardSigmoid", alpha=1 / 6),  # ONNX's default slope is 0.2
    "hardshrink": _shrink(soft=False),
    "softshrink": _shrink(soft=True),
    "prelu": _prelu,
    "to_float16": _unary("Cast", to=TensorProto.FLOAT16),
    "to_float32": _unary("Cast", to=TensorProto.FLOAT),
    "instance_norm": _instance_norm,
    "gather": lambda x, dim, index: run_node("GatherElements", x, index, axis=dim),
    "index_select": lambda x, dim, index: run_node("Gather", x, index, axis=dim),
    "embedding": lambda index, weight: run_node("Gather", weight, index),
    "scatter_add": _scatter_add,
    **{f"max_pool{rank}d": _pool("MaxPool", rank) for rank in _RANKS},
    **{f"avg_pool{rank}d": _pool("AveragePool", rank) for rank in _RANKS},
}

# torch lets a caller name an axis of a scalar, and ONNX does not.
_WITH_AN_AXIS: dict[str, Function] = {
    "sum": _reduction("ReduceSum"),
    "mean": _reduction("ReduceMean"),
    "prod": _reduction("ReduceProd"),
    "amax": _reduction("ReduceMax"),
    "amin": _reduction("ReduceMin"),
    "logsumexp": _reduction("ReduceLogSumExp"),
    "vector_norm": _vector_norm,
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "topk": _topk,
    "softmax": lambda x, dim: run_node("Softmax", x, axis=dim),
    "log_softmax": lambda x, dim: run_node("LogSoftmax", x, axis=dim),
    "cumsum": lambda x, dim: run_node("CumSum", x, np.array(dim)),
    "cumprod": lambda x, dim: run_node("CumProd", x, np.array(dim)),
}

_WITH_WEIGHTS: dict[str, Function] = {
    "matmul": _matmul,
    "mm": _matmul,
    "bmm": _matmul,
    "mv": _matmul,
    "dot": _matmul,
    "addmm": _addmm,
    **{f"conv{rank}d": _convolution("Conv") for rank in _RANKS},
    **{f"conv_transpose{rank}d": _convolution("ConvTranspose") for rank in _RANKS},
}

# Their statistics are float32 by `stash_type`, whatever the input is.
_STASHING: dict[str, Function] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
}

_FED_OR_CONSTANT: Stated = {"configs": {"constants": [False, True]}}

_GROUPS: list[tuple[dict[str, Function], Stated]] = [
    (_ANY_RANK, {}),
    (_WITH_AN_AXIS, {"rank": (1, MAX_RANK)}),
    (_WITH_WEIGHTS, _FED_OR_CONSTANT),
    (_STASHING, {"dtypes": ("float32", "float16")}),
    ({"celu": _with_alpha("Celu")}, {"dtypes": "float32"}),  # its schema has no other
    ({"linear": _linear}, {"rank": 2, **_FED_OR_CONSTANT}),
    ({"batch_norm": _batch_norm}, {"fixed": {"training": False}}),
    ({"scaled_dot_product_attention": _attention}, {"rank": 4}),
    *GROUPS,
]

# NumPy has no bfloat16, and ONNX Runtime no gradients.
_ALWAYS: Stated = {"arrays": "numpy", "dtypes": ("float32", "float16", "float64"), "gradients": ()}

KERNELS = {
    op: Declared(function, op, _ALWAYS | stated)
    for functions, stated in _GROUPS
    for op, function in functions.items()
}
