"""Which of a solution's tensors stands for which parameter of the reference.

Solutions rename their parameters, and draw them in their own way. So neither names nor values may
tell, and then there are several candidates, for a trial to choose among.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, permutations, product
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import Module

from fuzzer.api.module_state import state_of

Partners = dict[str, tuple[str, bool]]
"""By the reference's name: the solution's, and whether its first two axes are swapped."""

_MOST_CANDIDATES = 24
_MOST_PERMUTED = 6  # tensors of one size
_SYNONYMS = {"gamma": "weight", "w": "weight", "scale": "weight", "beta": "bias", "b": "bias"}


@dataclass(frozen=True)
class Candidates:
    likeliest_first: list[Partners]
    doubt: str  # why the right one may not be among them
    has_copies: bool  # the solution has further tensors, which it may derive from its parameters


def tensors_of(function: Any) -> dict[str, Tensor]:
    """Its parameters and buffers, and the tensors that are plain attributes."""
    if not isinstance(function, Module):
        return {}
    plain = (
        (f"{prefix}.{name}".lstrip("."), value)
        for prefix, module in function.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    )
    every = (*function.named_parameters(), *function.named_buffers(), *plain)
    return {name: t.detach() for name, t in every if t.is_floating_point() and t.numel()}


def candidates(solution: Any, reference: Any) -> Candidates:
    ours, free, sure = dict(state_of(reference)), tensors_of(solution), Partners()
    for find in (_by_name, _by_value):
        for name, tensor in list(ours.items()):
            if partner := find(name, tensor, free):
                sure[name] = partner
                del ours[name], free[partner[0]]
    by_size: defaultdict[int, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, tensors in enumerate((ours, free)):
        for name, tensor in tensors.items():
            by_size[tensor.numel()][side].append(name)
    groups = [group for group in by_size.values() if all(group)]
    ranked = [list(islice(_ways(*group, ours, free), _MOST_CANDIDATES + 1)) for group in groups]
    ranks = islice(product(*(range(len(ways)) for ways in ranked)), 10_000)
    every = [
        sure | {k: v for ways, i in zip(ranked, each, strict=True) for k, v in ways[i].items()}
        for each in sorted(ranks, key=sum)[:_MOST_CANDIDATES]
    ]
    taken = {own for own, _ in every[0].values()}
    spare = [name for name in free if name not in taken and name not in tensors_of(reference)]
    lacking = [name for name in ours if name not in every[0] and must_vary(reference, name)]
    copies = [name for name in spare if free[name].min() != free[name].max()]
    doubt = ""
    if math.prod(map(len, ranked)) > len(every) or any(
        max(map(len, g)) > _MOST_PERMUTED for g in groups
    ):
        doubt = f"its parameters, such as {groups[0][1][0]}, match the reference's in too many ways"
    elif lacking and spare:
        doubt = f"the reference's {lacking[0]} has no match, and its own {spare[0]} has none"
    elif copies:
        doubt = f"its {copies[0]} has no match in the reference"
    return Candidates(every, doubt, bool(copies))


def must_vary(reference: Any, name: str) -> bool:
    """Whether training changes it. A solution may have any other tensor in its code."""
    parameter = dict(reference.named_parameters()).get(name)
    return parameter.requires_grad if parameter is not None else "running_" in name


def _orders(ours: Tensor, own: Tensor) -> list[bool]:
    """Whether the first two axes may be swapped, the likelier answer first."""
    if ours.numel() != own.numel():
        return []
    if ours.ndim < 2 or 1 in ours.shape[:2]:
        return [False]
    if own.shape == ours.transpose(0, 1).shape:
        return [False, True] if own.shape == ours.shape else [True]
    return [False]


def _by_name(name: str, tensor: Tensor, free: dict[str, Tensor]) -> tuple[str, bool] | None:
    orders = _orders(tensor, free[name]) if name in free else []
    return (_by_value(name, tensor, {name: free[name]}) or (name, orders[0])) if orders else None


def _by_value(name: str, tensor: Tensor, free: dict[str, Tensor]) -> tuple[str, bool] | None:
    for own, other in free.items() if tensor.min() != tensor.max() else ():
        for is_swapped in _orders(tensor, other):
            values = (tensor.transpose(0, 1) if is_swapped else tensor).to(other)
            if torch.equal(values.reshape(-1), other.reshape(-1)):
                return own, is_swapped
    return None


def _ways(
    names: list[str], owns: list[str], ours: dict[str, Tensor], free: dict[str, Tensor]
) -> Iterator[Partners]:
    """For tensors of one size, the likeliest first."""
    scores = np.zeros((max(len(names), len(owns)),) * 2)
    for (i, name), (j, own) in product(enumerate(names), enumerate(owns)):
        words, others = _words(name), _words(own)
        scores[i, j] = 1 + len(words & others) / len(words | others) - abs(i - j) / 1000
        scores[i, j] += (ours[name].squeeze().shape == free[own].squeeze().shape) / 2
        scores[i, j] += bool(ours[name].flatten()[0] == free[own].flatten()[0].cpu()) / 4
    orders = [tuple(linear_sum_assignment(scores, maximize=True)[1][: len(names)])]
    if len(scores) <= _MOST_PERMUTED:
        every = permutations(range(len(scores)), len(names))
        orders = sorted(every, key=lambda order: -scores[range(len(names)), order].sum())
    for order in orders:
        pairs = [(name, owns[j]) for name, j in zip(names, order, strict=True) if j < len(owns)]
        if len(pairs) == min(len(names), len(owns)):
            for swaps in product(*(_orders(ours[name], free[own]) for name, own in pairs)):
                yield {name: (own, s) for (name, own), s in zip(pairs, swaps, strict=True)}


def _words(name: str) -> set[str]:
    return {_SYNONYMS.get(word, word) for word in re.findall(r"[a-z]+|\d+", name.lower())} or {name}
