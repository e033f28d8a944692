"""Caps the share of a target's time that goes to each costly part of the search."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakKeyDictionary

from fuzzer.execute.kernel import Kernel

Part = Literal["sampling", "large", "known", "unread"]

_SHARES: dict[Part, float] = {
    "sampling": 0.1,  # the whole oracle, on cases that the screen has cleared
    "large": 0.25,  # random structures of that size; the plan has those that matter most
    "known": 0.1,  # telling which finding a familiar failure belongs to
    "unread": 0.04,
}
_ADVANCE_S = 0.5  # counts as searched from the start


@dataclass
class Shares:
    searched_s: float = _ADVANCE_S
    _spent_s: defaultdict[Part, float] = field(default_factory=lambda: defaultdict(float))

    def allows(self, part: Part) -> bool:
        return self._spent_s[part] < _SHARES[part] * self.searched_s

    def charge(self, part: Part, seconds: float) -> None:
        self._spent_s[part] += seconds

    @contextmanager
    def spending(self, part: Part) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.charge(part, time.monotonic() - started)


_KEPT: WeakKeyDictionary[Kernel, dict[tuple[str, str], Shares]] = WeakKeyDictionary()


def shares_of(kernel: Kernel, direction: str, device: str) -> Shares:
    """Kept for as long as the kernel is: one large case may outlast several batches."""
    return _KEPT.setdefault(kernel, {}).setdefault((direction, device), Shares())
