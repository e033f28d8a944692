"""Data as Python source. Whatever a campaign holds stays data in a script."""

import keyword
import math
from typing import Any

from fuzzer.refs.dtypes import is_float
from fuzzer.refs.rounding import shortest


def literal(value: Any) -> str:
    """A script that uses these must import `inf` and `nan` from `math`."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if value is None or isinstance(value, bool | int | float | str):
        return ascii(value)
    raise ValueError(f"{type(value).__name__} cannot be written down")


def is_name(text: Any) -> bool:
    return bool(text.isascii() and text.isidentifier() and not keyword.iskeyword(text))


def number(value: Any, dtype: str) -> str:
    """Libraries go from a Python float to a half type by way of float32, and this allows for it."""
    if isinstance(value, complex):  # a literal would lose the sign of a zero
        return f"complex({value.real!r}, {value.imag!r})"
    if not is_float(dtype) or dtype == "float64" or not math.isfinite(value):
        return repr(value)
    text = shortest(value, dtype if dtype.endswith("16") and abs(value) > 1e-4 else "float32")
    return repr(float(text))
