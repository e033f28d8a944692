"""One thing that a failure needs, found by trying the case without it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Need:
    condition: str  # "x is transposed"
    cure: str  # "x is contiguous"
    trigger: str = ""  # its coarse kind, if that tells one bug from another
    key: str = ""  # the same, finely; it is alike in every case of one bug
    kind: Literal["", "threshold", "gradual", "pattern", "mean"] = ""  # where the class turns on it
