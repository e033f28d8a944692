"""What a kernel's author has declared about its arithmetic."""

from dataclasses import dataclass

PRECISIONS = ("tf32", "half", "float16", "bfloat16")


@dataclass(frozen=True)
class PrecisionContract:
    precision: str | None = None
    """`tf32`: matrix products keep 10 bits of each float32 factor. `float16` or `bfloat16`: any
    step may round to that format. `half`: to the case's dtype, or to float16 if that is wider."""

    flush_to_zero: bool = False
    """A subnormal input, intermediate or result may count as zero."""

    ulps: float | None = None
    """A pointwise op's forward result must be this close, and need be no closer. For any other
    result it only raises the allowance's floor."""

    accumulator_bits: int = 0
    """The significand that matrix products add in, if it is narrower than float32's. They may
    truncate to it, as fp8 tensor cores do."""

    scales: tuple[tuple[str, float], ...] = ()
    """For each tensor whose declared range leaves out 1 and -1, its magnitude nearest to 1."""

    typical: tuple[tuple[str, float], ...] = ()
    """For each parameter or buffer of a module, a magnitude that its usual values stay below."""


NO_CONTRACT = PrecisionContract()
