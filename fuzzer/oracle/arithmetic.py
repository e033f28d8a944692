"""How a sound kernel may round on one case of a composite op, at the strict and lenient level."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fuzzer.model.case import Case
from fuzzer.model.contract import NO_CONTRACT, PrecisionContract
from fuzzer.oracle.compare import Comparison
from fuzzer.oracle.contract import TF32_PRODUCT, narrow_format
from fuzzer.oracle.noise import Noise
from fuzzer.oracle.reference import evaluate
from fuzzer.refs.dtypes import holds_floats
from fuzzer.refs.formats import FLOAT16, FLOAT32, FLOAT64, FORMATS
from fuzzer.refs.ops import Composite, Op
from fuzzer.refs.rounding import Array, spacing

MARGIN = 4  # an allowance over the largest move seen
_PRODUCT_FAMILIES = ("products", "convolution")


class Arithmetic:
    def __init__(self, op: Op, facts: Composite, case: Case, contract: PrecisionContract) -> None:
        self._op, self._facts, self._case, self._contract = op, facts, case, contract
        self._fmt = FORMATS[case.dtype if case.direction == "backward" else case.result_dtype]
        self._narrow = narrow_format(contract, self._fmt.name)
        self.compute = self._narrow or self._fmt.compute
        self.changes_inputs = (
            self._narrow not in (None, FORMATS[case.dtype]) or contract.flush_to_zero
        )

    def noise(self, lenient: bool) -> Noise:
        compute = self.compute
        # In float64 the reference rounds as much as the kernel, and noise must outweigh that.
        unit = 0 if self._is_exact else compute.unit_roundoff * (4 if compute is FLOAT64 else 1)
        if lenient:
            storage = self._fmt if self._fmt is not self._fmt.compute else None
            noise = Noise(8 * unit, compute.smallest_normal, 3 * unit / MARGIN, compute, storage)
            # With the margin, this is the pointwise oracle's 4 or 32 roundings.
            noise = replace(noise, slip=(storage.unit_roundoff if storage else 8 * unit))
        else:
            noise = Noise(2 * unit, compute.smallest_subnormal, 1.5 * unit / MARGIN, compute)
            noise = replace(noise, slip=8 * FLOAT64.unit_roundoff)  # the reference's own
        return noise if self._contract == NO_CONTRACT else self._under_contract(noise, lenient)

    def _under_contract(self, noise: Noise, lenient: bool) -> Noise:
        if narrow := self._narrow:
            # float32's 2u and 8u make room for library functions that are a few ULPs off. In a
            # half type those are computed wider and round once, like any other step.
            relative = noise.relative / (4 if lenient else 2)
            underflow = narrow.smallest_subnormal if narrow is FLOAT16 else noise.underflow
            noise = replace(
                noise, relative=relative, underflow=underflow, slip=max(relative, noise.slip)
            )
        if bits := self._contract.accumulator_bits:
            noise = replace(noise, accumulator=(1.5 if lenient else 1) * 2.0 ** (1 - bits) / MARGIN)
        if self._contract.flush_to_zero:
            flushed = max(noise.compute.smallest_normal, self._fmt.smallest_normal)
            noise = replace(noise, underflow=noise.compute.smallest_normal, flushed=flushed)
        if self._contract.precision == "tf32" and self._tf32_loses_bits:
            # The bound is a worst case, so it needs little room: with 1.5 times as much, factors
            # rounded to bfloat16, which lose up to four times as much, still show in short sums.
            tf32 = (1.5 if lenient else 1.25) * TF32_PRODUCT / MARGIN
            products = self._facts.has_products or self._op.family in _PRODUCT_FAMILIES
            noise = replace(noise, tf32=tf32, tf32_products=products)
        return noise

    @cached_property
    def _tf32_loses_bits(self) -> bool:
        """Not if the factors are half-precision inputs or small integers, which it holds."""
        if self._fmt.compute is not FLOAT32:
            return False
        if self._facts.exact_on_integers and self._fmt.bits == 16:
            return False
        scalars = (v for v in self._case.arguments.values() if isinstance(v, int | float))
        largest = max(np.abs(t.values).max(initial=0) for t in self._case.tensors.values())
        return not (self._is_exact and largest * max([1, *map(abs, scalars)]) <= 2**11)

    @cached_property
    def _is_exact(self) -> bool:
        """Whether every partial sum, in any order, is an integer that the arithmetic holds."""
        case = self._case
        numbers: list[Any] = [operand.values for operand in case.tensors.values()]
        numbers += [
            v for v in (self._op.defaults | case.arguments).values() if isinstance(v, float)
        ]
        if not self._facts.exact_on_integers or any(
            (np.asarray(v, float) % 1 != 0).any() for v in numbers
        ):
            return False
        limit = 2**self.compute.precision
        if self._narrow and any((np.abs(v) > limit).any() for v in numbers):
            return False
        return all(size.max(initial=0) < limit for size in self.sums_of_sizes.values())

    @cached_property
    def sums_of_sizes(self) -> dict[str, Array]:
        """For an op that only adds and multiplies, the bound on every partial sum."""
        arguments = self._case.arguments
        positive = {k: abs(v) if isinstance(v, float) else v for k, v in arguments.items()}

        def load(values: Array) -> Array:
            sizes = np.where(np.isfinite(values), np.abs(values), 0)
            return sizes if holds_floats(values) else values

        return evaluate(self._op, replace(self._case, arguments=positive), load=load)[1]

    def floor(self, comparison: Comparison, lenient: bool) -> Array:
        """For the last step or two, and the rounding of the result."""
        half, full = (3.0, 16.0) if lenient else (1.0, 2.0)
        if self._facts.selects and self._case.direction == "forward":
            half = full = 0.5
        floor = (half if comparison.fmt.bits <= 16 else full) * comparison.gap
        if self._narrow:
            floor = np.maximum(floor, half * spacing(comparison.expected, self._narrow))
        if self._contract.ulps:
            floor = np.maximum(floor, self._contract.ulps * comparison.gap)
        return floor
