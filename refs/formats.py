"""Floating-point formats as data."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Format:
    """A binary format with subnormals. `name` is torch's."""

    name: str
    bits: int
    precision: int  # significand bits, the hidden one included
    min_exponent: int  # of the smallest normal number
    largest: float
    has_infinity: bool = True
    has_negative_zero: bool = True
    is_scale: bool = False  # it holds positive numbers only

    @cached_property
    def unit_roundoff(self) -> float:
        """The largest relative error of one rounding to nearest."""
        return 2.0**-self.precision

    @cached_property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @cached_property
    def smallest_subnormal(self) -> float:
        return 2.0 ** (self.min_exponent - self.precision + 1)

    @cached_property
    def compute(self) -> "Format":
        """The format in which a sound kernel does its arithmetic."""
        return self if self.bits >= 32 else FLOAT32


FLOAT64 = Format("float64", 64, 53, -1022, (2 - 2.0**-52) * 2.0**1023)
FLOAT32 = Format("float32", 32, 24, -126, (2 - 2.0**-23) * 2.0**127)
FLOAT16 = Format("float16", 16, 11, -14, 65504.0)
BFLOAT16 = Format("bfloat16", 16, 8, -126, (2 - 2.0**-7) * 2.0**127)
FLOAT8_E4M3 = Format("float8_e4m3fn", 8, 4, -6, 448.0, has_infinity=False)
FLOAT8_E5M2 = Format("float8_e5m2", 8, 3, -14, 57344.0)

FLOAT8_E4M3_FNUZ = Format("float8_e4m3fnuz", 8, 4, -7, 240.0, False, False)
FLOAT8_E5M2_FNUZ = Format("float8_e5m2fnuz", 8, 3, -15, 57344.0, False, False)
FLOAT8_E8M0 = Format("float8_e8m0fnu", 8, 1, -127, 2.0**127, False, False, is_scale=True)

FORMATS = {
    f.name: f
    for f in (
        *(FLOAT32, FLOAT16, BFLOAT16, FLOAT64, FLOAT8_E4M3, FLOAT8_E5M2),
        *(FLOAT8_E4M3_FNUZ, FLOAT8_E5M2_FNUZ, FLOAT8_E8M0),
    )
}

FLOAT4_E2M1 = Format("float4_e2m1fn", 4, 2, 0, 6.0, has_infinity=False)
"""No tensor has this dtype: two of its codes share a byte."""

CASE_DTYPES = ("float32", "float16", "bfloat16", "float64")
"""The floats that a case is drawn in. The 8-bit formats are for single tensors, and for sweeps."""
