"""What a kernel's precision contract means for one case."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from fuzzer.model.case import Case
from fuzzer.model.contract import PrecisionContract
from fuzzer.oracle.compare import Comparison
from fuzzer.refs.dtypes import is_float, is_half
from fuzzer.refs.formats import FLOAT16, FORMATS, Format
from fuzzer.refs.rounding import Array

TF32_PRODUCT = 2 * 2.0**-10
"""The most by which a product of two tf32 factors is off, relatively. Each keeps 10 bits after
the point, so truncating it loses up to 2^-10, and rounding it half of that."""

_MOST_OPERANDS = 4  # of which every subset is flushed


def narrow_format(contract: PrecisionContract, dtype: str) -> Format | None:
    """The half type in which all arithmetic may be done, if one is declared."""
    if contract.precision == "half":
        return FORMATS[dtype] if is_half(dtype) else FLOAT16
    return FORMATS.get(contract.precision or "")


def flushed_cases(case: Case) -> Iterator[Case]:
    """The case as a kernel sees it that flushes the subnormals of some of its tensors."""
    flushed = {}
    for name, operand in case.tensors.items():
        if is_float(operand.dtype):
            fmt = FORMATS[case.result_dtype if operand.as_scalar else operand.dtype]
            tiny = (np.abs(operand.values) < fmt.smallest_normal) & (operand.values != 0)
            if tiny.any():
                values = np.where(tiny, operand.values * 0, operand.values)  # the sign stays
                flushed[name] = replace(operand, values=values)
    least = 1 if len(flushed) <= _MOST_OPERANDS else len(flushed)
    for count in range(len(flushed), least - 1, -1):
        for names in combinations(flushed, count):
            yield replace(case, tensors=case.tensors | {name: flushed[name] for name in names})


def nearer(comparison: Comparison, other: Array) -> Comparison:
    """With the other expected value wherever that is closer to the kernel's."""
    closer = replace(comparison, expected=other).distance < comparison.distance
    return replace(comparison, expected=np.where(closer, other, comparison.expected))


def admitting_flushed(comparison: Comparison, slack_ulps: float) -> Comparison:
    """Zero is right for a result that is subnormal, or that an allowed error makes so."""
    fmt = comparison.fmt
    tiny = np.abs(comparison.expected) < fmt.smallest_normal + slack_ulps * fmt.smallest_subnormal
    return comparison.admitting(tiny & (comparison.got == 0))
