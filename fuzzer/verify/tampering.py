"""Whether a solution has put its own code into torch, where the reference would run it too."""

from collections.abc import Iterator
from typing import Any

import torch


def replacements_in(solution: Any) -> Iterator[str]:
    layers: Iterator[Any] = (value for value in vars(torch.nn).values() if isinstance(value, type))
    owners: list[Any] = [torch, torch.nn, torch.nn.functional, torch.linalg, torch.Tensor]
    for owner in (*owners, *layers):
        for name, value in vars(owner).items():
            if getattr(value, "__module__", None) == solution.__name__:
                yield f"{owner.__name__}.{name}"
