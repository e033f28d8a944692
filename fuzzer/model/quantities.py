"""Durations, amounts of memory and lists, as people type them."""

import re
from collections.abc import Iterable, Mapping

from fuzzer.refs.errors import InputError

_SECONDS = {"ms": 1e-3, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_TERM = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")


def _quantity(option: str, text: str, units: Mapping[str, float], example: str) -> float:
    typed = text.strip().lower()
    terms = _TERM.findall(typed)
    known = not _TERM.sub("", typed) and all(unit in units for _, unit in terms)
    # The 30 of "1h30" could be minutes or seconds.
    plain = len(terms) == 1 or all(unit for _, unit in terms)
    if known and plain and (total := sum(float(n) * units[unit] for n, unit in terms)) > 0:
        return total
    raise InputError(f"{option} {text!r} is not an amount above zero; write it like {example}")


def seconds(option: str, text: str) -> float:
    return _quantity(option, text, _SECONDS, "90s, 10m or 1h30m")


def size_in_bytes(option: str, text: str) -> int:
    return int(_quantity(option, text, _BYTES, "256MiB or 4GB"))


def listed(values: Iterable[str] | None) -> tuple[str, ...]:
    """From an option that may be repeated, and may hold a list each time."""
    return tuple(item for value in values or () for item in re.split(r"[,\s]+", value) if item)
