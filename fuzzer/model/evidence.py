"""Whether enough was judged for a pass to mean something."""

import math
from collections.abc import Mapping

from fuzzer.model.report import Tally

LEAST_JUDGED = 20


def shortfall(tallies: Mapping[str, Tally], refused: Mapping[str, int], asked: float) -> str:
    """What one kernel's cases lack, in words; empty if nothing.

    The mappings are by direction. A `refused` case failed without a result, by an exception say.
    `asked` is the number of cases that the user chose to give this kernel, or infinite.
    """
    judged = {
        direction: max(t.verdicts["passed"] + t.verdicts["failed"] - refused.get(direction, 0), 0)
        for direction, t in tallies.items()
    }
    if not (total := sum(judged.values())):
        return "no case was judged"
    if asked < LEAST_JUDGED:
        return ""
    # Some cases prove nothing by nature, so half of a small number will do.
    if total < (least := LEAST_JUDGED if math.isinf(asked) else min(LEAST_JUDGED, asked // 2)):
        cases = "1 case was" if total == 1 else f"{total} cases were"
        return f"only {cases} judged, and a pass takes {least:g}"
    for direction, tally in tallies.items():
        is_unsupported = 0 < tally.cases == tally.verdicts["unsupported"]
        is_exact = tally.ulp_histogram[0] > 0  # the gradient of `floor` is zero, and no more
        if not (judged[direction] or is_exact or is_unsupported):
            return f"no {direction} case was judged"
    return ""
