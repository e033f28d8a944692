"""Quantizing to 8 and 4 bits, and back. A value is its code times its block's scale."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from fuzzer.refs.annotations import exactly, quantized, wide
from fuzzer.refs.choices import Choices
from fuzzer.refs.dtypes import PACKED_FP4
from fuzzer.refs.formats import FLOAT4_E2M1, FLOAT8_E4M3, FLOAT8_E8M0, Format
from fuzzer.refs.ops import Composite, Family, Function, Results
from fuzzer.refs.packing import pack_fp4, unpack_fp4
from fuzzer.refs.signature import FLAG, Shape, Spec, derived, one_of, tensor

ops = Family("quantization")

Quantized = tuple[Tensor, Tensor]

FP8, E8M0 = FLOAT8_E4M3.name, FLOAT8_E8M0.name
MX_BLOCK, NV_BLOCK, FP8_BLOCK = 32, 16, 128
OUT_DTYPE = derived(lambda d: d["case.dtype"])

_LEAST_PEAK = 2.0**-8  # kernels keep a scale from zero, each with a floor of its own
_TINY = 2.0**-100


def codes(shape: Shape, dtype: str = FP8) -> Spec:
    return tensor(shape, dtypes=(dtype,), grad=False)


def scales(shape: Shape, dtype: str | None = "float32") -> Spec:
    return tensor(shape, dtypes=(dtype,), grad=False, within=(2.0**-9, 16))


def blocks_of(length: int, size: int = FP8_BLOCK) -> int:
    return -(-length // size)


def per_element(scale: Tensor, size: int, length: int, axis: int = -1) -> Tensor:
    """The last block may be a partial one."""
    return scale.index_select(axis, torch.arange(length, device=scale.device) // size)


def _peaks(x: Tensor, size: int) -> Tensor:
    return x.abs().unflatten(-1, (-1, size)).amax(-1).clamp(min=_TINY)


def _floored(got: Results, expected: Results, inputs: Results) -> Results:
    """A block of next to nothing may have any codes and any scale, but no NaN."""
    x, shape = np.abs(inputs["input"]), got["scales"].shape
    if inputs.get("scale") is not None:
        return {}
    rows = x.reshape(*shape, -1) if len(shape) == 2 else x.reshape(1, -1)
    is_small = ~(rows.max(-1) >= _LEAST_PEAK) | ~np.isfinite(rows).all(-1)
    is_wild = ~np.isfinite(rows).all(-1)
    spread = partial(np.repeat, repeats=got["output"].size // is_small.size)
    by_code = (spread(mask).reshape(got["output"].shape) for mask in (is_small, is_wild))
    return {
        "output": (next(by_code) & np.isfinite(got["output"])) | next(by_code),
        "scales": (is_small & np.isfinite(got["scales"])) | is_wild,
    }


def _quantizer(output: tuple[str, ...], scale: str, /, **specs: Spec) -> Function:
    dtypes = {"output": output, "scales": (scale,)}
    facts = Composite(tuple(dtypes), tuple(dtypes), dtypes, excuses=_floored, quantizes=True)
    return ops.composite(facts, **specs)


def _to(fmt: Format, x: Tensor, scale: Tensor, size: int) -> Tensor:
    with wide():
        return quantized(x / per_element(scale, size, x.shape[-1]), fmt)


def _over(peaks: Tensor, top: float) -> Tensor:
    with wide():
        return peaks / top


_ROWS = tensor("tokens hidden", grad=False)


@_quantizer((FP8,), "float32", input=_ROWS, scale=scales("1"), use_per_token_if_dynamic=FLAG)
def scaled_fp8_quant(
    input: Tensor, scale: Tensor | None = None, use_per_token_if_dynamic: bool = False
) -> Quantized:
    if scale is None:
        rows = input if use_per_token_if_dynamic else input.reshape(-1)
        scale = _over(_peaks(rows, rows.shape[-1]), FLOAT8_E4M3.largest)
    return _to(FLOAT8_E4M3, input, scale, input.shape[-1]), scale


def _grouped(d: Choices) -> tuple[int, int]:
    return d.size("tokens"), d.size("groups") * d["group_size"]


@_quantizer((FP8,), "float32", group_size=one_of(16, 64, 128), input=tensor(_grouped, grad=False))
def per_token_group_quant_fp8(input: Tensor, group_size: int) -> Quantized:
    scale = _over(_peaks(input, group_size), FLOAT8_E4M3.largest)
    return _to(FLOAT8_E4M3, input, scale, group_size), scale


@_quantizer(("int8",), "float32", input=_ROWS)
def scaled_int8_quant(input: Tensor) -> Quantized:
    scale = _over(_peaks(input, input.shape[-1]), 127)
    with wide():
        return (input / scale).round().clamp(-127, 127).nan_to_num(0).to(torch.int8), scale


def _mx(fmt: Format, input: Tensor, scale_rounding: str) -> Quantized:
    """The OCP standard rounds the scale down, and so clips. Rounding it up clips nothing."""
    peaks = _peaks(input, MX_BLOCK)
    ratios = _over(
        peaks, fmt.largest if scale_rounding == "ceil" else 2 ** int(np.log2(fmt.largest))
    )
    with exactly():
        powers = ratios.log2()
        scale = (
            (powers.ceil() if scale_rounding == "ceil" else powers.floor()).clamp(-127, 127).exp2()
        )
    return _to(fmt, input, scale, MX_BLOCK), scale


_MX = {"input": tensor("tokens 32*blocks", grad=False), "scale_rounding": one_of("floor", "ceil")}


@_quantizer((FP8,), E8M0, **_MX)
def mxfp8_quantize(input: Tensor, scale_rounding: str = "floor") -> Quantized:
    return _mx(FLOAT8_E4M3, input, scale_rounding)


@_quantizer(("uint8", PACKED_FP4), E8M0, **_MX)
def mxfp4_quantize(input: Tensor, scale_rounding: str = "floor") -> Quantized:
    values, scale = _mx(FLOAT4_E2M1, input, scale_rounding)
    return pack_fp4(values), scale


@_quantizer(
    ("uint8", PACKED_FP4),
    FP8,
    input=tensor("tokens 16*blocks", grad=False),
    global_scale=tensor("1", dtypes=("float32",), grad=False, within=(0.25, 512)),
)
def nvfp4_quantize(input: Tensor, global_scale: Tensor) -> Quantized:
    """A block's scale is stored times `global_scale`. Where that rounds to 0, so do its codes."""
    with wide():
        scale = quantized(_peaks(input, NV_BLOCK) / FLOAT4_E2M1.largest * global_scale, FLOAT8_E4M3)
        divisor = (scale / global_scale).masked_fill(scale == 0, torch.inf)
    return pack_fp4(_to(FLOAT4_E2M1, input, divisor, NV_BLOCK)), scale


def _tiles(d: Choices) -> tuple[int, int]:
    return blocks_of(d.size("n")), blocks_of(d.size("k"))


@ops.composite(weight=codes("n k"), scale=scales(_tiles), out_dtype=OUT_DTYPE)
def block_dequantize_fp8(weight: Tensor, scale: Tensor, out_dtype: torch.dtype) -> Tensor:
    """With a scale for each tile of 128 by 128."""
    n, k = weight.shape
    return weight * per_element(per_element(scale, FP8_BLOCK, k), FP8_BLOCK, n, 0)


@ops.composite(
    input=codes("tokens 16*blocks", "uint8"),
    scale=scales("tokens blocks", E8M0),
    out_dtype=OUT_DTYPE,
)
def mxfp4_dequantize(input: Tensor, scale: Tensor, out_dtype: torch.dtype) -> Tensor:
    return unpack_fp4(input) * per_element(scale, MX_BLOCK, 2 * input.shape[-1])
