"""Drawn cases of a declared op, and the verdicts on a kernel for them."""

import warnings

import numpy as np
import torch

from fuzzer.execute.run import run_case
from fuzzer.generate.draw import decode_structure
from fuzzer.generate.structure import Space, build
from fuzzer.generate.values import filled
from fuzzer.kernels.binding import Declared, bind
from fuzzer.model.contract import NO_CONTRACT
from fuzzer.model.work import CHOICE_BYTES, Settings
from fuzzer.oracle.judge import judge
from fuzzer.oracle.sample_budget import CONFIRMING, QUICK_ERRORS_ONLY
from fuzzer.refs.choices import replaying
from fuzzer.refs.errors import Undefined


def kernel_of(op, function):
    return bind(Declared(function, op, {}), "test")


def verdict_on(op, function, case, contract=NO_CONTRACT):
    with warnings.catch_warnings(action="ignore"):
        outcome = run_case(kernel_of(op, function), case, torch.device("cpu"))
        return judge(op, case, outcome, contract=contract)


def has_gradient(op):
    space = Space(kernel_of(op, op), "backward", Settings())
    return build(space, *space.draw_call(replaying({}))).has_gradient


def drawn(op, function, count, direction="forward", dtypes=(), seed=0, memory=2**18):
    """Cases, two for each structure."""
    rng = np.random.default_rng(seed)
    settings = Settings(dtypes=dtypes, case_memory_bytes=memory)
    space = Space(kernel_of(op, function), direction, settings)
    for _ in range(count // 2):
        try:
            structure, _ = decode_structure(space, rng.bytes(CHOICE_BYTES))
        except Undefined:
            continue
        fills = filled(structure, int(rng.integers(2**63)))
        yield from (next(fills).case, next(fills).case)


def errors(op, function, count, *where, contract=NO_CONTRACT, **settings):
    """The drawn cases with a confirmed `error`, each with its verdict."""
    kernel = kernel_of(op, function)
    for case in drawn(op, function, count, *where, **settings):
        with warnings.catch_warnings(action="ignore"):
            outcome = run_case(kernel, case, torch.device("cpu"))
            for sampling in (QUICK_ERRORS_ONLY, CONFIRMING):
                verdict = judge(op, case, outcome, sampling, contract)
                if not verdict.failed or verdict.severity != "error":
                    break
            else:
                yield case, verdict
