"""Matrix products of quantized factors, and grouped ones."""

import torch
from torch import Tensor

from fuzzer.refs.annotations import stored, wide
from fuzzer.refs.catalogue.quantization import (
    E8M0,
    FP8,
    FP8_BLOCK,
    MX_BLOCK,
    NV_BLOCK,
    OUT_DTYPE,
    block_dequantize_fp8,
    blocks_of,
    codes,
    per_element,
    scales,
)
from fuzzer.refs.choices import Choices
from fuzzer.refs.constrained import holding
from fuzzer.refs.ops import Composite, Family, Variant
from fuzzer.refs.packing import unpack_fp4, unpack_nibbles
from fuzzer.refs.signature import Spec, one_of, tensor

ops = Family("quantized_products")

_PRODUCT = Composite(has_products=True)


def _scaled(dtype: str) -> dict[str, Spec]:
    return {
        "a": codes("m k", dtype),
        "b": codes("k n", dtype),
        "scale_a": scales(lambda d: (d.size("m"), 1) if d.flag("by_row") else (1,)),
        "scale_b": scales(lambda d: (1, d.size("n")) if d.flag("by_row") else (1,)),
        "out_dtype": OUT_DTYPE,
        "bias": tensor("n", grad=False),
    }


@ops.composite(_PRODUCT, **_scaled(FP8))
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    with wide():
        product = a.double() @ b.double() * scale_a * scale_b
    return product if bias is None else stored(product) + bias


@ops.composite(_PRODUCT, **_scaled("int8"))
def scaled_int8_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    return scaled_mm(a, b, scale_a, scale_b, out_dtype, bias)


@ops.composite(Composite(is_for_floats=False), input=tensor("m k"), mat2=tensor("k n"))
def int_mm(input: Tensor, mat2: Tensor) -> Tensor:
    return input.int() @ mat2.int()


VARIANTS = {"int_mm": Variant(lambda input, mat2: input @ mat2, ("int8",), "int32")}


@ops.composite(
    _PRODUCT,
    a=codes("m k"),
    b=codes("n k"),
    scale_a=scales(lambda d: (d.size("m"), blocks_of(d.size("k")))),
    scale_b=scales(lambda d: (blocks_of(d.size("n")), blocks_of(d.size("k")))),
    out_dtype=OUT_DTYPE,
)
def block_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """`a` has a scale for each 128 of a row, and `b` one for each tile of 128 by 128."""
    with wide():
        left = a * per_element(scale_a, FP8_BLOCK, a.shape[1])
        return left @ block_dequantize_fp8(b, scale_b, out_dtype).T


def _by_blocks(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, size: int) -> Tensor:
    with wide():
        left, right = (
            x * per_element(s, size, a.shape[1]) for x, s in ((a, scale_a), (b, scale_b))
        )
        return left @ right.T


def _blocked(row: str, dtype: str, scale: str) -> dict[str, Spec]:
    return {
        "a": codes(f"m {row}", dtype),
        "b": codes(f"n {row}", dtype),
        "scale_a": scales("m blocks", scale),
        "scale_b": scales("n blocks", scale),
        "out_dtype": OUT_DTYPE,
    }


@ops.composite(_PRODUCT, **_blocked("32*blocks", FP8, E8M0))
def mxfp8_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype
) -> Tensor:
    return _by_blocks(a, b, scale_a, scale_b, MX_BLOCK)


@ops.composite(_PRODUCT, **_blocked("16*blocks", "uint8", E8M0))
def mxfp4_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype
) -> Tensor:
    return _by_blocks(unpack_fp4(a), unpack_fp4(b), scale_a, scale_b, MX_BLOCK)


@ops.composite(_PRODUCT, **_blocked("8*blocks", "uint8", FP8), alpha=scales("1"))
def nvfp4_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, alpha: Tensor, out_dtype: torch.dtype
) -> Tensor:
    return _by_blocks(unpack_fp4(a), unpack_fp4(b), scale_a, scale_b, NV_BLOCK) * alpha


@ops.composite(
    _PRODUCT, input=tensor("m k", grad=False), weight=codes("n k", "int8"), scale=scales("n", None)
)
def weight_int8_mm(input: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return input @ stored(weight.double() * scale[:, None]).T


def _grouped_length(d: Choices) -> int:
    return int(d.size("groups") * d["group_size"])


@ops.composite(
    _PRODUCT,
    group_size=one_of(32, 64, 128),
    input=tensor(lambda d: (d.size("m"), _grouped_length(d)), grad=False),
    weight=codes(lambda d: (d.size("n"), _grouped_length(d) // 2), "uint8"),
    scale=scales("n groups", None),
    zero_points=tensor("n groups", dtypes=("uint8",), within=(0, 15)),
)
def weight_int4_mm(
    input: Tensor, weight: Tensor, group_size: int, scale: Tensor, zero_points: Tensor | None = None
) -> Tensor:
    """W4A16. A weight is its nibble less its group's zero point, or less 8, times the scale."""
    k = input.shape[1]
    zeros = 8 if zero_points is None else per_element(zero_points, group_size, k)
    return (
        input
        @ stored((unpack_nibbles(weight) - zeros).double() * per_element(scale, group_size, k)).T
    )


def _ends(d: Choices) -> tuple[int, int]:
    d.result_elements = d.size("m") * d.size("k") * d.size("n")
    return 0, d.size("m")


@ops.composite(
    _PRODUCT,
    input=tensor("m k"),
    mat2=tensor("groups k n"),
    offs=holding("ends", tensor("groups", dtypes=("int32",), within=_ends)),
)
def grouped_mm(input: Tensor, mat2: Tensor, offs: Tensor) -> Tensor:
    """The rows before `offs[0]` are multiplied by `mat2[0]`, and so on. A group may be empty."""
    groups = (torch.arange(len(input), device=offs.device)[:, None] >= offs[:-1]).sum(1)
    return (input[:, None] @ mat2[groups])[:, 0]
