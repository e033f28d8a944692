"""The screen of composite ops clears right results, and never an error."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from fuzzer.backends.eager import has_kernel
from fuzzer.backends.inference import PRIVATE_KERNELS
from fuzzer.execute.run import Outcome, Result, run_case
from fuzzer.generate.draw import decode_structure
from fuzzer.generate.structure import Space
from fuzzer.generate.values import Filler
from fuzzer.kernels.backends import backend_kernel
from fuzzer.kernels.binding import Declared, bind, find_op
from fuzzer.model.work import CHOICE_BYTES, Settings
from fuzzer.oracle.judge import judge
from fuzzer.oracle.sample_budget import QUICK_ERRORS_ONLY
from fuzzer.oracle.screen import screen
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.encoding import decode, encode
from fuzzer.refs.formats import CASE_DTYPES, FORMATS
from fuzzer.refs.ops import Composite
from fuzzer.refs.rounding import round_to
from tests.inference.families import SOUND

COMPOSITES = {
    op.family: name
    for name, op in catalogue().items()
    if isinstance(op.facts, Composite) and op.facts.is_for_floats and has_kernel(op)
}
INFERENCE = ("fused_add_rms_norm-wide", "fused_experts", "mxfp8_quantize", "nvfp4_mm")
FILLS = 6


@np.errstate(all="ignore")
def spoiled(outcome, rng):
    """One element of one result, by anything from a rounding to all of it."""
    name, result = rng.choice(list(outcome.results.items()))
    if not result.bits.size:
        return outcome
    values, at = decode(result.bits, result.dtype).copy(), rng.randrange(result.bits.size)
    if result.dtype in FORMATS:
        fmt, peak = FORMATS[result.dtype], np.abs(values).max()
        values.flat[at] += rng.choice(
            [np.nan, np.inf, *(peak * fmt.unit_roundoff * 4.0**k for k in range(7))]
        )
        values = round_to(values, fmt)
    else:
        values.flat[at] += 1
    changed = Result(result.dtype, encode(values, result.dtype))
    return replace(outcome, results=outcome.results | {name: changed})


def screened(kernel, fills, outcomes):
    results = {
        name: Result(first.dtype, np.stack([each.results[name].bits for each in outcomes]))
        for name, first in outcomes[0].results.items()
    }
    return screen(kernel.op, fills[0].case, fills.values, results, FILLS, kernel.contract)


def kernel_of(name):
    if name not in INFERENCE:
        return backend_kernel("torch", name)
    return bind(Declared(SOUND[name].kernel, find_op(SOUND[name].op), {}), name)


@pytest.mark.parametrize(
    ("name", "direction"),
    [
        *((name, "forward") for name in (*COMPOSITES.values(), *INFERENCE)),
        *((name, "backward") for name in COMPOSITES.values() if name not in PRIVATE_KERNELS),
    ],
)
def test_it_clears_most_right_results_and_no_error(name, direction):
    kernel, rng = kernel_of(name), random.Random(0)
    space = Space(kernel, direction, Settings(dtypes=CASE_DTYPES, case_memory_bytes=2**17))
    cleared = errors = cases = 0
    while cases < 60:
        decoded = decode_structure(space, rng.randbytes(CHOICE_BYTES))
        if not decoded or decoded[0].layout_kind == "empty":
            continue
        fills = Filler(decoded[0], cases).take(FILLS)
        outcomes = [run_case(kernel, fills[i].case, torch.device("cpu")) for i in range(FILLS)]
        if not all(isinstance(each, Outcome) and each.results for each in outcomes):
            continue
        cases += FILLS
        cleared += sum(map(bool, screened(kernel, fills, outcomes)))
        wrong = [spoiled(each, rng) for each in outcomes]
        for i, verdict in enumerate(screened(kernel, fills, wrong)):
            is_error = judge(kernel.op, fills[i].case, wrong[i], QUICK_ERRORS_ONLY).is_error
            assert not (verdict and is_error)
            errors += is_error
    assert cleared > cases / 3
    assert errors > 0
