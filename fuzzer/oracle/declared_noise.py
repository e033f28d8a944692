"""Monte Carlo arithmetic for a user's reference, which says nothing about its ties or its kinks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.oracle.accumulation import ACCUMULATING, FUSED_SUMS, is_float
from fuzzer.oracle.noise import Rounding
from fuzzer.refs.dtypes import holds_floats
from fuzzer.refs.rounding import Array

aten = torch.ops.aten

# Where each has its `dim`. A kernel may take any of several equal elements.
_INDEXING = {
    aten.argmax.default: 1,
    aten.argmin.default: 1,
    aten.max.dim: 1,
    aten.min.dim: 1,
    aten.median.dim: 1,
    aten.sort.default: 1,
    aten.topk.default: 2,
    aten.kthvalue.default: 2,
}
_ALMOST_ZERO = 2.0**-200  # far below every format but float64, and its square is still a number


class DeclaredRounding(Rounding):
    accumulating = ACCUMULATING | FUSED_SUMS

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func not in _INDEXING or not is_float(x := args[0]) or x.numel() < 2:
            return func(*args, **kwargs)
        of_all = func.overloadpacket in (aten.argmax, aten.argmin)
        dim = args[_INDEXING[func]] if len(args) > _INDEXING[func] else None if of_all else -1
        order = torch.from_numpy(self._rng.permutation(x.numel() if dim is None else x.shape[dim]))
        shuffled: Tensor = (
            x.take(order).view(x.shape) if dim is None else x.index_select(dim, order)
        )
        returned = func(shuffled, *args[1:], **kwargs)
        return order.take(returned) if of_all else (returned[0], order.take(returned[1]))


class DeclaredGradientRounding(DeclaredRounding):
    """One sample in five has noise in the backward pass alone.

    A kernel may get the forward pass exactly right, as with the variance of a constant row. Its
    gradient then rounds at a size that no noisy forward pass comes near.
    """

    def load(self, values: Array) -> Array:
        """With its zeros moved to either side, where a kink has its two slopes."""
        loaded = super().load(values)
        if not holds_floats(values) or self._coherent:
            return loaded
        return np.where(loaded == 0, _ALMOST_ZERO * self._random(loaded), loaded)

    def _random(self, values: Array) -> Array:
        if self._seed % 5 == 4 and torch._C._current_graph_task_id() == -1:
            return np.zeros(values.shape)
        return super()._random(values)
