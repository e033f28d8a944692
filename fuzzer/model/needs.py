"""The keys of what a failure needs. Failures with the same keys have the same cure."""

import re
from collections.abc import Sequence

_LEAST_THRESHOLD = 4  # as a power of two: lower ones are not told apart
_SIZE = re.compile(r"size(?: 2\^(\d+))?(.*)")


def size_key(elements: int, dimension: str) -> str:
    """For a threshold, by the power of two at or below the largest size that passes."""
    power = (elements - 1).bit_length() - 1
    return " ".join(filter(None, ("size", f"2^{power}" * (power > _LEAST_THRESHOLD), dimension)))


def same_needs(ours: Sequence[str], theirs: Sequence[str], both_minimized: bool) -> bool:
    """Shrinking may stop a step short of a threshold, and a case that is not shrunk has none."""
    (rest, sizes), (other_rest, other_sizes) = _split(ours), _split(theirs)
    if rest != other_rest or not both_minimized:
        return rest == other_rest
    return sizes.keys() == other_sizes.keys() and all(
        abs(power - other_sizes[name]) <= 1 for name, power in sizes.items()
    )


def _split(keys: Sequence[str]) -> tuple[set[str], dict[str, int]]:
    matches = {key: _SIZE.fullmatch(key) if key.split()[:1] == ["size"] else None for key in keys}
    sizes = {m[2]: int(m[1] or _LEAST_THRESHOLD) for m in matches.values() if m}
    return {key for key, match in matches.items() if not match}, sizes
