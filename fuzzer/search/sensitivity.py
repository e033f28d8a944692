"""What a pass is worth: the least relative error that would have failed this very case."""

import math
from dataclasses import replace

import numpy as np

from fuzzer.execute.kernel import Kernel
from fuzzer.execute.run import Outcome, Result
from fuzzer.model.case import Case
from fuzzer.oracle.judge import judge
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.encoding import decode, encode
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import round_to


def least_caught(kernel: Kernel, case: Case, outcome: Outcome, below: float) -> float:
    """Scales the results by 1 + 2^-k until the oracle objects. Infinite if it never does."""
    error = 2 * FORMATS[case.result_dtype].unit_roundoff
    for _ in range(8):
        if error >= min(below, 1):
            break
        results = {name: _scaled(result, 1 + error) for name, result in outcome.results.items()}
        if judge(
            kernel.op, case, replace(outcome, results=results), contract=kernel.contract
        ).failed:
            return error
        error *= 2
    return math.inf


@np.errstate(all="ignore")
def _scaled(result: Result, factor: float) -> Result:
    if result.bits is None or not is_float(result.dtype):
        return result
    values = decode(result.bits, result.dtype)
    scaled = round_to(values * factor, FORMATS[result.dtype])
    # An overflow would be caught for another reason than its size.
    return Result(result.dtype, encode(np.where(np.isfinite(scaled), scaled, values), result.dtype))
