"""Option values as people type them."""

import re
from collections.abc import Iterable


def listed(values: Iterable[str] | None) -> tuple[str, ...]:
    """From an option that may be repeated, and may hold a list each time."""
    return tuple(item for value in values or () for item in re.split(r"[,\s]+", value) if item)
