"""The results of an op that quantizes.

A code is right if it is the rounding of some value that sound arithmetic may reach. So the
reference is run under noise, with its roundings to codes left real, and a code must lie between the
least and the greatest that it gives. Where a scale is a code too, only the runs that chose the
kernel's scale count for that block.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fuzzer.model.verdict import Verdict
from fuzzer.oracle.accumulation import is_float as is_float_tensor
from fuzzer.oracle.arithmetic import MARGIN
from fuzzer.oracle.composite_answers import Answers, Results
from fuzzer.oracle.decisive import OUT_OF_RANGE, least_error
from fuzzer.oracle.declared_noise import DeclaredRounding
from fuzzer.oracle.variants import exact_mismatch
from fuzzer.refs.dtypes import PACKED_FP4, is_code, is_float
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.packing import unpack_fp4
from fuzzer.refs.rounding import Array

_LEAST_SAMPLES = 24  # each misses a tie that the kernel has met with a chance of about a half
_GAIN = 1.5  # a real rounding is at its largest more often than uniform noise is


class _Watching(DeclaredRounding):
    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        to_integers = (
            func is torch.ops.aten._to_copy.default
            and not kwargs.get("dtype", torch.float64).is_floating_point
        )
        if to_integers and is_float_tensor(args[0]):  # what NaN becomes there is up to the machine
            self.overflowed |= not bool(args[0].isfinite().all())
        return super()._call(func, args, kwargs)


def wrong_codes(
    answers: Answers, got: Results, dtypes: dict[str, str], samples: int
) -> Verdict | None:
    """An `error`, but for the tests of a realistic case. None if all are right."""
    names = [name for name in answers.op.codes if name in got]
    expected, excused = answers.admit(got), answers.excused(got)
    packed = [name for name in names if PACKED_FP4 in answers.facts.dtypes[name]]

    def unpacked(results: Results) -> Results:
        return {
            n: unpack_fp4(torch.tensor(results[n])).numpy() if n in packed else results[n]
            for n in names
        }

    excused |= {n: np.repeat(excused[n], 2, -1) for n in packed if n in excused}
    ranges = _Ranges(unpacked(got), dtypes, unpacked(expected), excused)
    overflowed = False
    for sample, (results, has_overflowed) in enumerate(_samples(answers)):
        if not ranges.wrong():
            return None
        if sample >= max(samples, _LEAST_SAMPLES) * (1 + ranges.has_open_scales):
            break
        ranges.add(unpacked(results))
        overflowed |= has_overflowed
    name, wrong = ranges.wrong() or ("", np.zeros((), bool))
    if name in packed:
        wrong, reach = wrong[..., ::2] | wrong[..., 1::2], np.zeros(())
    else:
        low, high = ranges.of(name)
        reach = np.where(got[name] > high, high - expected[name], expected[name] - low)
    allowance = np.where(wrong, np.nan_to_num(reach, posinf=0).clip(0), np.inf)
    mismatch = exact_mismatch(dtypes[name], got[name], expected[name], wrong, allowance)
    kind = "nan" if np.isnan(got[name][mismatch.worst]) else "wrong_value"
    verdict = Verdict("failed", kind, "error", name, list(got).index(name), mismatch=mismatch)
    return replace(verdict, severity="edge", reason=OUT_OF_RANGE) if overflowed else verdict


def _samples(answers: Answers) -> Iterator[tuple[Results, bool]]:
    noise, sampler = replace(answers.arithmetic.noise(lenient=True), gain=_GAIN), answers.sampler
    noise = replace(noise, accumulated=MARGIN * noise.accumulated, tf32=MARGIN * noise.tf32)
    bounds: list[Any] = [{} for _ in sampler.formulas]
    for sample in range(2**31):
        formula = sample % len(sampler.formulas)
        rounding = _Watching(noise, sample, sample % 4 == 3, bounds[formula])
        yield sampler.run(formula, rounding)[1], rounding.overflowed


class _Ranges:
    def __init__(
        self, got: Results, dtypes: dict[str, str], expected: Results, excused: Results
    ) -> None:
        self._got, self._dtypes, self._expected = got, dtypes, expected
        self._low = {name: np.full(values.shape, np.inf) for name, values in got.items()}
        self._high = {name: np.full(values.shape, -np.inf) for name, values in got.items()}
        self._unjudged = {
            name: excused.get(name, np.False_) | np.zeros(v.shape, bool) for name, v in got.items()
        }
        self.has_open_scales = False
        self.add(expected)

    def _is_discrete(self, name: str) -> bool:
        return is_code(self._dtypes[name]) or not is_float(self._dtypes[name])

    def add(self, results: Results) -> None:
        for name, got in self._got.items():
            counts = np.ones(got.shape, bool)
            for scale in filter(self._is_discrete, self._got):
                agrees = _spread_over(np.asarray(results[scale] == self._got[scale]), got.shape)
                counts &= True if agrees is None else agrees
            self.has_open_scales |= not counts.all()
            values = results[name] * 1.0
            self._unjudged[name] = self._unjudged[name] | ~np.isfinite(values)
            self._low[name] = np.where(counts, np.fmin(self._low[name], values), self._low[name])
            self._high[name] = np.where(counts, np.fmax(self._high[name], values), self._high[name])

    def of(self, name: str) -> tuple[Array, Array]:
        low, high, right = self._low[name], self._high[name], self._expected[name]
        if self._is_discrete(name):
            return low, high
        floor = least_error(FORMATS[self._dtypes[name]]) * np.abs(right)
        reach = np.maximum(MARGIN / _GAIN * np.maximum(high - right, right - low), floor)
        return right - reach, right + reach

    def wrong(self) -> tuple[str, Array] | None:
        """Scales first: with a wrong one, its block's codes cannot be right."""
        for name in sorted(self._got, key=lambda name: self._got[name].size):
            low, high = self.of(name)
            is_right = (low <= self._got[name]) & (self._got[name] <= high) | self._unjudged[name]
            if not is_right.all():
                return name, np.asarray(~is_right)
        return None


def _spread_over(blocks: Array, shape: tuple[int, ...]) -> Array | None:
    """For each element of that shape, its block's. None if these are no blocks of it."""
    sizes = [*blocks.shape, *[1] * (len(shape) - blocks.ndim)]
    if blocks.size >= np.prod(shape) or blocks.ndim > len(shape):
        return None
    lengths = list(zip(shape, sizes, strict=True))
    if any(not m or n % m for n, m in lengths):
        return None
    return blocks.reshape(sizes)[np.ix_(*(np.arange(n) // (n // m) for n, m in lengths))]
