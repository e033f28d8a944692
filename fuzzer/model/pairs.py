"""What `verify` asks of a worker, and what it gets back."""

from dataclasses import dataclass
from typing import Literal

PairVerdict = Literal["pass", "fail", "untested"]
PAIR_VERDICTS: tuple[PairVerdict, ...] = ("pass", "fail", "untested")

DURATION_S = 20
"""For one solution, by default."""


@dataclass(frozen=True)
class Pair:
    """A problem and a solution of it. The paths are absolute."""

    problem: str
    solution: str
    name: str  # the solution's path as the user wrote it
    seed: int = 0
    duration_s: float | None = DURATION_S
    cases: int | None = None
    is_general: bool = False  # a finding outside the problem's shapes fails it too


@dataclass(frozen=True)
class Judgement:
    verdict: PairVerdict
    cause: str  # a finding's class of cause, or a word for why it is untested; empty for a pass
    reason: str
    failing: tuple[str, ...] = ()  # the findings that decide it
    sizes: tuple[str, ...] = ()  # those that ran, in words
    notes: tuple[str, ...] = ()
    custom_kernels: bool | None = None  # whether it launched any, if that is known
    is_sandboxed: bool = False


def untested(cause: str, reason: str) -> Judgement:
    return Judgement("untested", cause, reason)
