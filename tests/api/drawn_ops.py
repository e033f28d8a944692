"""Drawn cases of a declared op, and the verdicts on a kernel for them."""

import warnings

import numpy as np
import torch

from fuzzer.execute.binding import Declared, bind
from fuzzer.execute.run import run_case
from fuzzer.generate.draw import express
from fuzzer.generate.structure import Space, build
from fuzzer.generate.values import filled
from fuzzer.judge.oracle import judge
from fuzzer.judge.rigor import CONFIRMING, HASTY_ERRORS_ONLY
from fuzzer.model.leeway import NO_LEEWAY
from fuzzer.model.work import GENOME_BYTES, Settings
from fuzzer.refs.choices import replaying
from fuzzer.refs.errors import Undefined


def kernel_of(op, function):
    return bind(Declared(function, op, {}), "test")


def verdict_on(op, function, case, leeway=NO_LEEWAY):
    with warnings.catch_warnings(action="ignore"):
        outcome = run_case(kernel_of(op, function), case, torch.device("cpu"))
        return judge(op, case, outcome, leeway=leeway)


def has_gradient(op):
    space = Space(kernel_of(op, op), "backward", Settings())
    return build(space, *space.plan(replaying({}))).has_gradient


def drawn(op, function, count, direction="forward", dtypes=(), seed=0, memory=2**18):
    """Cases, two for each structure."""
    rng = np.random.default_rng(seed)
    settings = Settings(dtypes=dtypes, case_memory_bytes=memory)
    space = Space(kernel_of(op, function), direction, settings)
    for _ in range(count // 2):
        try:
            structure, _ = express(space, rng.bytes(GENOME_BYTES))
        except Undefined:
            continue
        fills = filled(structure, int(rng.integers(2**63)))
        yield from (next(fills).case, next(fills).case)


def errors(op, function, count, *where, leeway=NO_LEEWAY, **settings):
    """The drawn cases with a confirmed `error`, each with its verdict."""
    kernel = kernel_of(op, function)
    for case in drawn(op, function, count, *where, **settings):
        with warnings.catch_warnings(action="ignore"):
            outcome = run_case(kernel, case, torch.device("cpu"))
            for rigor in (HASTY_ERRORS_ONLY, CONFIRMING):
                verdict = judge(op, case, outcome, rigor, leeway)
                if not verdict.failed or verdict.severity != "error":
                    break
            else:
                yield case, verdict
