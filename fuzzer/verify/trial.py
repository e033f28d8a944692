"""One plain call of both sides, to choose a solution's mode and to match its parameters."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fuzzer.api.examples import read_examples
from fuzzer.api.module_state import Around
from fuzzer.kernels.flat_call import leaves, nested_call, switch_dropout_off
from fuzzer.verify.binding import Instance, Setup
from fuzzer.verify.parameters import candidates

Call = Callable[[Callable[[], float]], float]
"""Runs the solution's code, and gives infinity if that fails."""

_PLAINLY_RIGHT, _AGREES = 2**-8, 2**-5  # of the result's largest element


@dataclass(frozen=True)
class Choice:
    setup: Setup
    doubt: str = ""  # why a wrong value may be the setup's fault
    is_settled: bool = True  # other sizes need no trial


def choose(instance: Instance, setup: Setup, call: Call, has_time: Callable[[], bool]) -> Choice:
    """KernelBench leaves a model in training mode, and many of its harnesses do not."""
    found = candidates(instance.fast, instance.reference)
    modes = (True, False) if instance.has_modes else (False,)
    every = [*found.likeliest_first, *[None] * found.has_copies]
    setups = [replace(setup, training=mode, partners=each) for each in every for mode in modes]
    if len(setups) == 1 and not found.doubt:
        return Choice(setups[0])
    errors: list[float] = []
    for each in setups:
        if errors and (min(errors) < _PLAINLY_RIGHT or not has_time()):
            break
        errors.append(_error(instance, each, call))
    if (least := min(errors)) < _AGREES:
        return Choice(setups[errors.index(least)])
    doubt = found.doubt
    if len(errors) < len(setups):
        doubt = "there was no time to try each way in which its parameters may match"
    return Choice(setups[int(np.argmin(errors[: len(modes)]))], doubt, is_settled=False)


def _error(instance: Instance, setup: Setup, call: Call) -> float:
    matching, rng = instance.matching(setup), np.random.default_rng(0)
    [example] = read_examples(instance.inputs, instance.reference)
    values = dict(example.tensors)
    for name, tensor in matching.tensors.items():
        around = Around(tensor.double().numpy(), keeps_sign="var" in name)
        varied = around(np.asarray(rng.standard_normal(tensor.shape)))
        values[f"self.{name}"] = torch.from_numpy(varied).to(tensor.dtype)
    leader = next((name for name, t in values.items() if t.is_floating_point()), "")
    form = {"names": list(values), "calls": [example.skeleton], "random": True, "fresh": True}
    form["main"] = (f"torch.{instance.dtype}", leader)

    def results(function: Any, state: Any, adapted: Any, device: str) -> list[torch.Tensor]:
        switch_dropout_off(function)
        own = {"state": {f"self.{n}": each for n, each in state.items()}}
        own["adapted"] = {f"self.{n}": each for n, each in adapted.items()}
        given = [tensor.to(device, copy=True) for tensor in values.values()]
        with torch.no_grad():
            return [t.cpu().double() for _, t in leaves(nested_call(function, form | own, given))]

    state = {name: (name, list(t.shape)) for name, t in matching.tensors.items()}
    expected = results(instance.reference, state, {}, "cpu")

    def error() -> float:
        got = results(instance.fast, matching.partners, matching.adapted, instance.device)
        return max(_relative(got, expected))

    return call(error)


def _relative(got: list[torch.Tensor], expected: list[torch.Tensor]) -> Iterator[float]:
    for ours, right in zip(got, expected, strict=True):
        error = float((ours - right).abs().max() / right.abs().max().clamp(min=1e-30))
        yield error if error < math.inf else math.inf
