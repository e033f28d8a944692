"""The ULPs of `refs.rounding` in torch, for tensors that stay on their device."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzer.refs.formats import Format
from fuzzer.refs.rounding import EXPONENT_BITS


class Scale(NamedTuple):
    """A format as a comparison needs it."""

    least: float  # the lowest binade
    top: float  # the highest
    unit: float  # one ULP of 1
    overflow: float  # anything larger rounds to infinity, or to NaN if there is none
    has_infinity: bool


@cache
def scale_of(fmt: Format) -> Scale:
    top, unit = 2.0 ** (math.frexp(fmt.largest)[1] - 1), 2 * fmt.unit_roundoff
    return Scale(fmt.smallest_normal, top, unit, fmt.largest + top * unit / 2, fmt.has_infinity)


def spacing_on_device(values: Tensor, fmt: Format) -> Tensor:
    scale, binade = scale_of(fmt), (values.view(torch.int64) & EXPONENT_BITS).view(torch.float64)
    return binade.clamp_(scale.least, scale.top).mul_(scale.unit)


def errors_on_device(got: Tensor, expected: Tensor, fmt: Format) -> Tensor:
    """In ULPs, as `ulp_error` has them, but infinite wherever `got` is wrongly no number."""
    scale, got = scale_of(fmt), got.double()
    errors = (got - expected).abs_().div_(spacing_on_device(expected, fmt))
    is_nan, overflows = got.isnan(), expected.abs() > scale.overflow
    agree = is_nan & expected.isnan()
    agree |= overflows & (got * expected.sign() == math.inf if fmt.has_infinity else is_nan)
    return errors.masked_fill_(agree, 0).nan_to_num_(math.inf, math.inf)
