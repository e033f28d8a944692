"""Every dtype that a tensor may have, by torch's name for it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fuzzer.refs.errors import unknown
from fuzzer.refs.formats import CASE_DTYPES, FORMATS

Kind = Literal["float", "complex", "integer", "bool", "packed"]

PACKED_FP4 = "float4_e2m1fn_x2"
INTEGER_DTYPES = ("uint8", "int8", "int32", "int64", "int16")
COMPLEX_DTYPES = ("complex64", "complex128")
ANY_CASE_DTYPE = (*CASE_DTYPES, *INTEGER_DTYPES, "bool", *COMPLEX_DTYPES)

_WIDE = {"float": np.float64, "complex": np.complex128, "bool": np.bool_}


@dataclass(frozen=True)
class DType:
    name: str
    kind: Kind
    bits: int

    @property
    def wide(self) -> Any:
        """The NumPy type in which its values are held. For a packed dtype those are the bytes."""
        return _WIDE.get(self.kind, np.int64)

    @property
    def part(self) -> str:
        """The dtype of a complex number's real part."""
        return f"float{self.bits // 2}" if self.kind == "complex" else self.name

    @property
    def bounds(self) -> tuple[int, int]:
        """Of a dtype that holds whole numbers."""
        if self.kind == "integer" and not self.name.startswith("u"):
            return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else 2**self.bits - 1


DTYPES = {
    dtype.name: dtype
    for dtype in (
        *(DType(name, "float", fmt.bits) for name, fmt in FORMATS.items()),
        *(DType(name, "integer", 8 * np.dtype(name).itemsize) for name in INTEGER_DTYPES),
        DType("bool", "bool", 8),
        *(DType(name, "complex", 8 * np.dtype(name).itemsize) for name in COMPLEX_DTYPES),
        DType(PACKED_FP4, "packed", 8),
    )
}

SPELLINGS = {
    "float32": ("fp32", "f32", "float", "single"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float64": ("fp64", "f64", "double"),
    "float8_e4m3fn": ("e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3"),
    "float8_e5m2": ("e5m2", "fp8_e5m2"),
    "float8_e4m3fnuz": ("e4m3fnuz",),
    "float8_e5m2fnuz": ("e5m2fnuz",),
    "float8_e8m0fnu": ("e8m0", "e8m0fnu", "float8_e8m0", "ue8m0"),
    PACKED_FP4: ("fp4", "e2m1", "float4_e2m1"),
    "uint8": ("u8", "int4", "uint4"),  # two of those to a byte
    "int8": ("i8",),
    "int16": ("i16", "short"),
    "int32": ("i32", "int"),
    "int64": ("i64", "long"),
    "complex64": ("c64", "cfloat"),
    "complex128": ("c128", "cdouble"),
}


def is_float(dtype: str | None) -> bool:
    """Whether it is a real float, with a `Format`."""
    return dtype in FORMATS


def is_half(dtype: str) -> bool:
    return is_float(dtype) and FORMATS[dtype].bits == 16


def is_code(dtype: str | None) -> bool:
    """Whether it only stores numbers: so few that its rounding is part of an op."""
    return dtype == PACKED_FP4 or (is_float(dtype) and DTYPES[str(dtype)].bits == 8)


def holds_floats(values: Any) -> bool:
    """Whether an array has the values of a float dtype."""
    return bool(values.dtype == np.float64)


def parse_dtype(text: str, among: Collection[str] = CASE_DTYPES) -> str:
    """torch's name for a dtype as people type it: `FP16`, `half`, `torch.float16`."""
    typed = text.strip().lower().removeprefix("torch.")
    for name in among:
        if typed == name or typed in SPELLINGS.get(name, ()):
            return name
    raise unknown("dtype", text, among)


def any_dtype(text: str) -> str:
    return parse_dtype(text, DTYPES)
