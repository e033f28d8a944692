"""Every op goes through the whole engine: drawn calls are valid, and torch mostly passes them."""

import warnings
from collections import Counter

import numpy as np
import pytest
import torch

from fuzzer.backends.eager import KERNELS
from fuzzer.execute.run import run_case
from fuzzer.generate.draw import decode_structure
from fuzzer.generate.structure import Space
from fuzzer.generate.values import filled
from fuzzer.model.work import CHOICE_BYTES, Settings
from fuzzer.oracle.judge import judge
from fuzzer.oracle.sample_budget import QUICK
from fuzzer.supervise.survey import has_gradient

SETTINGS = Settings(dtypes=("float32",), case_memory_bytes=2**18)
CASES = 12
WITH_FLOATS = {name: kernel for name, kernel in KERNELS.items() if "float32" in kernel.op.dtypes}
TORCH_BUGS = {("ldexp", "backward"), ("group_norm", "backward")}  # most cases show these


@pytest.mark.parametrize("kernel", WITH_FLOATS.values(), ids=list(WITH_FLOATS))
def test_drawn_cases_run_and_pass(kernel):
    rng, op = np.random.default_rng(0), kernel.op
    for direction in ("forward", "backward")[
        : 1 + (has_gradient(op) and kernel.limits.gradients != ())
    ]:
        space, statuses = Space(kernel, direction, SETTINGS), Counter()
        for seed in range(CASES):
            structure, _ = decode_structure(space, rng.bytes(CHOICE_BYTES))
            case = next(filled(structure, seed)).case
            with warnings.catch_warnings(action="ignore"):
                outcome = run_case(kernel, case, torch.device("cpu"))
            verdict = judge(op, case, outcome, QUICK)
            statuses["error" if verdict.is_error else verdict.status] += 1
        if (op.name, direction) not in TORCH_BUGS:
            assert statuses["error"] <= CASES / 4, (direction, statuses)
            # A step function's gradient is all zeros, which proves nothing.
            assert statuses["passed"] >= 3 or statuses["inconclusive"] == CASES, (
                direction,
                statuses,
            )
