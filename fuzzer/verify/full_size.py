"""A problem's own sizes on an accelerator, where neither inputs nor results leave the device.

What goes wrong only there is gross: an offset past 2^31, a grid that is too long, a race. So the
result is held to a coarse bound, and to the reference as it runs in the same dtype.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuzzer.execute.devices import is_out_of_memory, release_memory, running_on
from fuzzer.kernels.flat_call import leaves, switch_dropout_off
from fuzzer.oracle.decisive import GROSS
from fuzzer.oracle.declared import one_line
from fuzzer.oracle.widening import widened
from fuzzer.verify.binding import Instance, Setup
from fuzzer.verify.parameters import tensors_of

_COARSE = {2: 2**-4, 4: 2**-7, 8: 2**-7}  # of the largest element, by the dtype's bytes
_SLICE = 2**24  # elements


class NotRun(Exception):
    """The message says why."""


def fault_at_full_size(
    instance: Instance, setup: Setup, device: torch.device, calling: Callable[[], Any]
) -> str:
    """Empty if there is none. The inputs are the problem's own."""
    matching = instance.matching(setup)
    theirs = tensors_of(instance.fast)
    for name, (own, shape) in matching.partners.items():
        values = matching.tensors[name]
        values = values.transpose(0, 1) if matching.adapted.get(name) else values
        theirs[own].copy_(values.reshape(shape))

    def results(function: Any, dtype: torch.dtype | None = None) -> list[Tensor]:
        def moved(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.to(device, dtype if value.is_floating_point() else None, copy=True)

        if isinstance(function, torch.nn.Module):
            switch_dropout_off(function)
            function = function.to(device, dtype)
        with torch.no_grad(), running_on(device):
            return [tensor for _, tensor in leaves(function(*map(moved, instance.inputs)))]

    try:
        eager = results(copy.deepcopy(instance.reference))
        with widened(device):
            exact = results(instance.reference, torch.float64)
    except Exception as error:
        raise NotRun(f"the reference gives {one_line(error)}") from None
    release_memory(device)
    try:
        with calling():
            got = results(instance.fast)
    except Exception as error:
        if is_out_of_memory(error):
            raise NotRun("the device has too little memory") from None
        return f"it raises {one_line(error)}"
    if [t.shape for t in got] != [t.shape for t in exact]:
        return f"its result has the shape {[list(t.shape) for t in got]}"
    floats = (each for each in zip(got, eager, exact, strict=True) if each[2].is_floating_point())
    return next(filter(None, (_fault(*each) for each in floats)), "")


def _fault(got: Tensor, eager: Tensor, exact: Tensor) -> str:
    worst, usual, peak = 0.0, 0.0, 0.0
    for ours, theirs, right in zip(
        *(t.reshape(-1).split(_SLICE) for t in (got, eager, exact)), strict=True
    ):
        unjudged = ~(right.isfinite() & theirs.isfinite())
        errors = ((t - right).abs().nan_to_num(math.inf, math.inf) for t in (ours, theirs))
        most = [float(t.masked_fill(unjudged, 0).max()) for t in (*errors, right.abs())]
        worst, usual, peak = map(max, (worst, usual, peak), most)
    if worst <= max(GROSS * usual, _COARSE[eager.element_size()] * peak):
        return ""
    return f"it is off by {worst:.3g}, where the largest element is {peak:.3g}"
