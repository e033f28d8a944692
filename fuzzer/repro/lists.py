"""Writes lists of numbers: in full, as repeats, as runs, or else packed."""

import array
import base64
import zlib
from pathlib import Path

import numpy as np

from fuzzer.refs.dtypes import is_float
from fuzzer.refs.rounding import Array
from fuzzer.repro.excerpt import Excerpt
from fuzzer.repro.literals import number
from fuzzer.store.case_text import period_of

MOST_LISTED = 64
_MOST_RUNS = 12
_LINE = 96


class Lists:
    def __init__(self, excerpt: Excerpt, beside: Path | None) -> None:
        self._excerpt, self._beside = excerpt, beside
        self.packed: list[str] = []

    def of(self, values: Array, dtype: str) -> str:
        values = values.ravel()
        if np.iscomplexobj(values) and values.size > 8:
            parts = (self.of(part.copy(), "float64") for part in (values.real, values.imag))
            return f"list(map(complex, {', '.join(parts)}))"
        bits = values.view(f"V{values.itemsize}" if values.itemsize > 8 else f"u{values.itemsize}")
        starts = np.flatnonzero(np.r_[True, bits[1:] != bits[:-1]])
        if values.size <= 8 or (values.size <= MOST_LISTED and len(starts) > values.size / 4):
            return f"[{', '.join(number(value, dtype) for value in values.tolist())}]"
        if len(starts) <= _MOST_RUNS:
            runs = zip(starts, np.diff(np.r_[starts, values.size]), strict=True)
            return " + ".join(
                self.of(values[i : i + 1], dtype) + (f" * {n}" if n > 1 else "") for i, n in runs
            )
        if values.dtype == np.int64 and len(steps := np.unique(np.diff(values))) == 1:
            return f"list(range({values[0]}, {values[-1] + steps[0]}, {steps[0]}))"
        if (period := period_of(bits)) < values.size:
            times, rest = divmod(values.size, period)
            once = self.of(values[:period], dtype)
            once = f"({once})" if " + " in once else once
            return f"({once} * {times + 1})[:{values.size}]" if rest else f"{once} * {times}"
        if values.size <= MOST_LISTED:
            return f"[{', '.join(number(value, dtype) for value in values.tolist())}]"
        code = "d" if dtype == "float64" else "f" if is_float(dtype) else "q"
        raw = zlib.compress(array.array(code, values.tolist()).tobytes())
        self.packed.append(base64.b85encode(raw).decode())
        return f"{self._excerpt.piece('unpack')}({code!r}, PACKED[{len(self.packed) - 1}])"

    def definition(self) -> list[str]:
        if not self.packed:
            return []
        if self._beside:
            return [f"PACKED = {self._excerpt.piece('packed_beside')}({self._beside.name!a})"]
        lines = ["PACKED = ["]
        for text in self.packed:
            lines += [f"    {text[i : i + _LINE]!r}" for i in range(0, len(text), _LINE)]
            lines[-1] += ","
        return [*lines, "]"]
