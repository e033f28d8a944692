"""Conversions between float formats."""

import numpy as np
import torch

from fuzzer.refs.formats import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, Format
from fuzzer.refs.ops import Family, Pointwise
from fuzzer.refs.rounding import Array, spacing
from fuzzer.refs.signature import tensor

ops = Family("casts")


def _declare_cast(fmt: Format) -> None:
    def reference(input: Array) -> Array:
        return input

    def saturating(input: Array) -> Array:
        return np.clip(input, -fmt.largest, fmt.largest)

    reference.__name__ = f"to_{fmt.name}"
    overflow = fmt.largest + float(spacing(np.array(fmt.largest), fmt)) / 2
    ties = (1 + fmt.unit_roundoff, 1 + 3 * fmt.unit_roundoff, 1.5 * fmt.smallest_subnormal)
    edges = (*ties, fmt.smallest_subnormal / 2, fmt.smallest_normal, fmt.largest, overflow)
    # The 8-bit formats are for storage: their casts may saturate, and gradients are kept wider.
    storage, dtype = fmt.bits == 8, getattr(torch, fmt.name)
    facts = Pointwise(
        lambda x: x,
        None if storage else np.ones_like,
        ulps=0.5,
        also=[saturating] if storage else [],
        returns=fmt.name,
        composition=lambda input: input.to(dtype),
    )
    marks = [side * edge for edge in edges for side in (1, -1)]
    ops.pointwise(facts, input=tensor(grad=not storage, marks=marks))(reference)


for _target in (FLOAT16, BFLOAT16, FLOAT32, FLOAT8_E4M3, FLOAT8_E5M2):
    _declare_cast(_target)
