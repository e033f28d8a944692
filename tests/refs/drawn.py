"""Small seeded calls of an op with mild values, for testing its reference."""

import random

import numpy as np
import torch

from fuzzer.execute.call import with_torch_dtypes
from fuzzer.refs.calls import make_call
from fuzzer.refs.choices import Choices

MILD = 4.0


def calls(op, count, seed=0):
    """Yields every parameter by name, in the order of the call, with defaults filled in."""
    return (call for _, call in drawn_calls(op, count, seed))


def drawn_calls(op, count, seed=0, never=(), extras=frozenset()):
    """The same, each with the plan that says what was passed and what has a gradient."""
    chooser, rng = random.Random(seed), np.random.default_rng(seed)
    for _ in range(count):
        call = make_call(op, Choices(_small(chooser), extras), "float64", never)
        given = call.arguments | {name: _fill(meta, rng) for name, meta in call.metas.items()}
        given = with_torch_dtypes(given)
        yield call, {name: (op.defaults | given)[name] for name in op.parameters}


def _small(chooser):
    def source(name, choice):
        if choice.kind == "size":
            if choice.low == 0 and chooser.random() < 0.05:
                return 0
            return choice.clamp(max(choice.low, 1) + chooser.randint(0, 3))
        if choice.kind == "rank":
            return choice.clamp(choice.low + chooser.randint(0, 3))
        return chooser.randint(choice.low, choice.high)

    return source


def _fill(meta, rng):
    if meta.dtype == "bool":
        values, dtype = rng.random(meta.shape) < 0.6, np.bool_
    elif "int" in meta.dtype:
        low, high = meta.within or (-MILD, MILD)
        values, dtype = rng.integers(int(low), int(max(low, high)) + 1, meta.shape), np.int64
    elif bounds := meta.domain or meta.within:
        low = max(bounds[0], min(-MILD, bounds[1] - MILD))
        values, dtype = rng.uniform(low, min(bounds[1], max(MILD, low + MILD)), meta.shape), float
    else:
        values, dtype = rng.standard_normal(meta.shape), float
    values = np.array(values, dtype)
    if meta.repair:
        values = np.array(meta.repair(values), dtype)
    return torch.from_numpy(values).contiguous()
