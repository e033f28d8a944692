"""Small seeded calls of an op with mild values, for testing its reference."""

import random

import numpy as np
import torch

from fuzzer.refs.choices import Choices
from fuzzer.refs.plan import plan_call

MILD = 4.0


def calls(op, count, seed=0):
    """Yields every parameter by name, in the order of the call, with defaults filled in."""
    return (call for _, call in planned_calls(op, count, seed))


def planned_calls(op, count, seed=0, never=(), extras=frozenset()):
    """The same, each with the plan that says what was passed and what has a gradient."""
    chooser, rng = random.Random(seed), np.random.default_rng(seed)
    for _ in range(count):
        plan = plan_call(op, Choices(_small(chooser), extras), "float64", never)
        given = plan.arguments | {name: _fill(slot, rng) for name, slot in plan.slots.items()}
        if isinstance(given.get("dtype"), str):
            given["dtype"] = getattr(torch, given["dtype"])
        yield plan, {name: (op.defaults | given)[name] for name in op.parameters}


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


def _fill(slot, rng):
    if slot.dtype == "bool":
        values, dtype = rng.random(slot.shape) < 0.6, np.bool_
    elif slot.dtype.startswith("int"):
        low, high = slot.within or (-MILD, MILD)
        values, dtype = rng.integers(int(low), int(max(low, high)) + 1, slot.shape), np.int64
    elif bounds := slot.domain or slot.within:
        low = max(bounds[0], min(-MILD, bounds[1] - MILD))
        values, dtype = rng.uniform(low, min(bounds[1], max(MILD, low + MILD)), slot.shape), float
    else:
        values, dtype = rng.standard_normal(slot.shape), float
    values = np.array(values, dtype)
    if slot.repair:
        values = np.array(slot.repair(values), dtype)
    return torch.from_numpy(values).contiguous()
