"""Every op goes through the whole engine: drawn calls are valid, and torch mostly passes them."""

import warnings
from collections import Counter

import numpy as np
import pytest
import torch

from fuzzer.backends.eager import torch_kernel
from fuzzer.execute.run import run_case
from fuzzer.generate.draw import express
from fuzzer.generate.structure import Space
from fuzzer.generate.values import filled
from fuzzer.judge.oracle import judge
from fuzzer.judge.rigor import HASTY
from fuzzer.model.work import GENOME_BYTES, Settings
from fuzzer.refs.catalogue import catalogue
from fuzzer.search.survey import has_gradient

SETTINGS = Settings(dtypes=("float32",), case_memory_bytes=2**18)


def test_the_catalogue_is_broad():
    assert len(catalogue()) >= 150


@pytest.mark.parametrize("op", catalogue().values(), ids=list(catalogue()))
def test_drawn_cases_run_and_pass(op):
    rng, kernel = np.random.default_rng(0), torch_kernel(op)
    for direction in ("forward", "backward")[: 1 + has_gradient(op)]:
        space, statuses = Space(kernel, direction, SETTINGS), Counter()
        while statuses["passed"] < 3 and statuses.total() < 40:
            structure, _ = express(space, rng.bytes(GENOME_BYTES))
            case = next(filled(structure, statuses.total())).case
            with warnings.catch_warnings(action="ignore"):
                outcome = run_case(kernel, case, torch.device("cpu"))
            statuses[judge(op, case, outcome, HASTY).status] += 1
        # A step function's gradient is zero, which proves nothing.
        assert statuses["passed"] == 3 or statuses["inconclusive"] > 30, (direction, statuses)
