"""Pairs the parameters and buffers of two modules, and says how each is varied."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fuzzer.refs.errors import InputError
from fuzzer.refs.rounding import Array

_COMPILED = "_orig_mod."


@dataclass
class Matching:
    """By the reference's names."""

    tensors: dict[str, Tensor] = field(default_factory=dict)  # the reference's
    partners: dict[str, tuple[str, list[int]]] = field(default_factory=dict)  # with their shapes
    parameters: set[str] = field(default_factory=set)  # the others are buffers
    ambiguous: list[str] = field(default_factory=list)  # these keep their values
    # Partners of another dtype or layout, and whether their first two axes are swapped.
    adapted: dict[str, bool] = field(default_factory=dict)


def state_of(function: Any) -> dict[str, Tensor]:
    """What a checkpoint may change. A buffer of zeros and ones is a mask, and part of the code."""
    if not isinstance(function, Module):
        return {}
    saved = function.state_dict(keep_vars=True)
    buffers = ((n, t) for n, t in function.named_buffers() if n in saved and not _is_mask(t))
    every = (*function.named_parameters(), *buffers)
    return {name: t for name, t in every if t.is_floating_point() and t.numel()}


def _is_mask(tensor: Tensor) -> bool:
    values = set(tensor.unique().tolist())
    return values == {0, 1} or not tensor.isfinite().all() or min(values, default=0) <= -1e4


def match(fast: Any, reference: Any) -> Matching:
    ours, free, matching = state_of(reference), state_of(fast), Matching()
    parameters = dict(reference.named_parameters()) if isinstance(reference, Module) else {}
    by_name = {name.replace(_COMPILED, ""): name for name in free}

    def pair(name: str, partner: str) -> None:
        matching.tensors[name] = ours[name].detach()
        matching.partners[name] = partner, list(free.pop(partner).shape)
        matching.parameters |= {name} & parameters.keys()

    for name, tensor in ours.items():
        if (partner := by_name.get(name.replace(_COMPILED, ""))) and free[
            partner
        ].shape == tensor.shape:
            pair(name, partner)
    rest = {name: t for name, t in ours.items() if name not in matching.partners}
    alike = {name: [own for own in free if _equal(t, free[own])] for name, t in rest.items()}
    for name, candidates in alike.items():
        if not candidates and name in parameters:
            raise InputError(
                f"the reference's parameter {name} has no match in the kernel, by name or by "
                "value; name them alike, or make both modules after the same torch.manual_seed"
            )
        if partner := _only(name, candidates, [n for n in alike if alike[n] == candidates]):
            pair(name, partner)
        elif candidates:
            matching.ambiguous.append(name)
    return matching


def _only(name: str, candidates: list[str], rivals: list[str]) -> str | None:
    """Among equal values, as a norm's zero bias and its zero mean, the last word may tell."""
    if len(candidates) > 1 or len(rivals) > 1:
        word = name.rpartition(".")[2]
        candidates, rivals = (
            [each for each in names if each.rpartition(".")[2] == word]
            for names in (candidates, rivals)
        )
    return candidates[0] if len(candidates) == len(rivals) == 1 else None


def _equal(one: Tensor, other: Tensor) -> bool:
    flat = (tensor.detach().reshape(-1).cpu().float() for tensor in (one, other))
    return one.numel() == other.numel() and torch.equal(*flat)


@dataclass(frozen=True, eq=False)
class Around:
    """From Gaussian values to ones of a tensor's own scale. None stays at 0 or at 1."""

    initial: Array
    keeps_sign: bool  # as a variance must

    def __call__(self, normal: Array) -> Array:
        initial = np.resize(self.initial, normal.shape)
        if not self.initial.any():
            return np.asarray((np.abs(normal) if self.keeps_sign else normal) / 4)
        if self.initial.min() == self.initial.max() and not self.keeps_sign:
            return np.asarray(initial * (1 + 0.6 * normal))
        if self.initial.min() >= 0 or self.initial.max() <= 0:
            return np.asarray(initial * np.exp(normal / 3))
        return np.asarray(normal * np.sqrt(np.mean(self.initial**2)))

    @property
    def peak(self) -> float:
        """That few draws exceed."""
        sizes = np.abs(self.initial)
        return float(max(3 * sizes.max(), 5 * np.sqrt(np.mean(sizes**2)))) or 1.25
