"""How hard the oracle tries to explain an error away before it calls a result wrong."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SampleBudget:
    """Sampling stops after `rounds` samples of each formula if the spread is `shortfall` times too
    small. One sample falls below 1/x of the largest move with a chance of about 1/x."""

    give_up: tuple[tuple[int, float], ...]  # (rounds, shortfall)
    strict: bool = True  # whether to look for accuracy failures at all
    rechecks: bool = False  # whether mpmath is asked about float64 suspects

    @property
    def most(self) -> int:
        return self.give_up[-1][0]


SEARCHING = SampleBudget(((2, 256), (3, 32), (4, 12), (6, 4), (10, 1)))

# For shrinking, and for large cases. A wrong guess does no harm, since failures are confirmed.
QUICK = SampleBudget(((1, 64), (2, 6), (3, 3), (5, 1)))
QUICK_ERRORS_ONLY = SampleBudget(QUICK.give_up, strict=False)

CONFIRMING = SampleBudget(((8, 4096), (16, 64), (32, 1)), rechecks=True)
"""Nothing fails a run without this."""

DEEP_TENSORS = 32
"""A case with more is a whole model's, of which one sample takes a second. There the reference's
own run in the case's dtype is the better evidence, and few samples confirm."""

LISTING = SampleBudget(((3, 64), (12, 1)), rechecks=True)
"""For a failure that is only listed, as too slight to fail a `check`."""
