"""Rearranges formulas that a user's reference spells out, as the catalogue does for fused calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fuzzer.refs.annotations import blurred, exactly, slip, wide

_SUBTRACTIONS = {"sub", "subtract", "__sub__"}
_MULTIPLICATIONS = {"mul", "multiply", "__mul__", "__rmul__"}
_DIVISIONS = {"div", "divide", "true_divide", "__truediv__"}
_POWERS = {"pow", "__pow__"}
_PRODUCTS = {"matmul", "__matmul__", "bmm", "mm", "einsum"}
_CASTS = {"to", "type_as", "double", "contiguous", "clone"}


@dataclass(frozen=True)
class _Centred:
    """`x - centre`, where the centre is one number for each row."""

    x: Tensor
    centre: Tensor


@dataclass(frozen=True)
class _Terms:
    """A sum of these may be off by one rounding of the sum of `sizes`."""

    sizes: Tensor


@dataclass(frozen=True)
class _Probabilities:
    logits: Tensor
    dim: int


def carrier(x: Tensor) -> Tensor:
    """Zeros with a slope of 1 in `x`: a multiple of them changes a gradient and no value."""
    with wide():
        return (x - x.detach()).nan_to_num(0)


class Idioms:
    """Remembers what some tensors of one run are, and changes the calls that use them."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if not (_is_float(result) and args and _is_float(x := args[0]) and x.numel()):
            return
        what, known = None, self._what(x)
        if name in _CASTS:
            what = known
        elif name in _SUBTRACTIONS and len(args) == 2 and not kwargs and _is_float(args[1]):
            what = _Centred(x, args[1]) if args[1].numel() < x.numel() else None
        elif name == "softmax" and (dim := kwargs.get("dim", (*args, None)[1])) is not None:
            what = _Probabilities(x, dim)
        elif isinstance(known, _Centred):
            with exactly():
                centre = known.centre.detach().abs()
                if name == "exp":  # a softmax through the logsumexp rounds at the peak's size
                    what = _Terms(result.detach() * centre)
                elif _squares(name, args):  # Welford's running mean drifts by sqrt(n) roundings
                    count = x.numel() / centre.numel()
                    what = _Terms(x.detach().abs() * centre * count**0.5)
        if what:
            versions = [t._version for t in (result, *vars(what).values()) if _is_float(t)]
            self._known[result] = what, versions

    def rearranged(
        self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> tuple[Tensor] | None:
        """The result by another formula, if the call is part of an idiom."""
        if name in _PRODUCTS:
            return self._attended(func, args, kwargs)
        first = self._what(args[0]) if args else None
        if name in ("sum", "mean") and isinstance(first, _Terms):
            with exactly():
                sizes = func(first.sizes, *args[1:], **kwargs)
            return (
                blurred(func(*args, **kwargs), sizes, is_variance=True),
            )  # or a sum of exponentials
        if len(args) != 2 or kwargs or not all(map(_is_float, args)) or args[0] is args[1]:
            return None
        orders = (args, args[::-1]) if name in _MULTIPLICATIONS else (args,) * (name in _DIVISIONS)
        for tensor, factor in orders:
            if isinstance(centred := self._what(tensor), _Centred):  # a norm folded to a*x + b
                with wide():
                    a = factor if name in _MULTIPLICATIONS else factor.reciprocal()
                    return (a * centred.x - a * centred.centre,)
        return None

    def _attended(
        self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> tuple[Tensor] | None:
        """Flash attention's backward pass takes each row's `sum(p * dp)` from the rounded output.

        That is off by a rounding of each `output * grad_output`, and reaches the logits in
        proportion to `p`, as the gradient of their logsumexp does.
        """
        for p in args:
            if isinstance(known := self._what(p), _Probabilities) and p.requires_grad:
                with wide():
                    peak = known.logits.detach().amax(known.dim, keepdim=True)
                    weights = p.detach() * carrier((known.logits - peak).logsumexp(known.dim, True))
                    constants = (a.detach() if _is_float(a) else a for a in args)
                    zeros = func(
                        *(weights if a is p else c for a, c in zip(args, constants, strict=True))
                    )
                    errors = zeros.nan_to_num(0) * slip(torch.ones_like(zeros))
                return (func(*args, **kwargs) + errors,)
        return None

    def _what(self, value: Any) -> Any:
        """What the tensor is, unless it or its parts have been overwritten since."""
        if not isinstance(value, Tensor) or value not in self._known:
            return None
        what, versions = self._known[value]
        now = [t._version for t in (value, *vars(what).values()) if _is_float(t)]
        return what if now == versions else None


def with_ties_open(returned: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """A selection whose gradient may go to any element that ties for a selected place."""
    values = returned[0] if isinstance(returned, tuple) else returned
    x, others = args[0] if args else None, args[1 + (name in ("topk", "kthvalue")) :]
    dim = kwargs.get("dim", others[0] if others else None)
    if not _is_float(x) or not x.requires_grad or x.numel() < 2 or isinstance(dim, Tensor):
        return returned
    if dim is None or dim in ((), []):
        dim = -1 if name in ("topk", "kthvalue", "sort") else tuple(range(x.ndim))
    dims = [dim] if isinstance(dim, int) else list(dim)

    def rows(tensor: Tensor) -> Tensor:
        return tensor.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))

    chosen = rows(values) if values.ndim == x.ndim else values[..., None]
    if chosen.shape[:-1] != rows(x).shape[:-1]:
        return returned
    reach, signs = 2 * slip(rows(x)).abs(), slip(torch.ones_like(chosen)).sign()
    with exactly(), torch.no_grad():
        ordered, order = rows(x).sort(-1)
        near = ordered.diff(dim=-1) <= reach.gather(-1, order)[..., 1:]
        beside = torch.nn.functional.pad(near, (0, 1)) | torch.nn.functional.pad(near, (1, 0))
        tied = beside.scatter(-1, order, beside)
        tied &= rows(x) + reach >= chosen.amin(-1, keepdim=True)
        tied &= rows(x) - reach <= chosen.amax(-1, keepdim=True)
    if not tied.any():
        return returned
    zeros = (carrier(rows(x)) * tied).sum(-1, keepdim=True) * signs
    moved = zeros.movedim(-1, dims[0]) if len(dims) == 1 and values.ndim == x.ndim else zeros
    values = values + moved.reshape(values.shape)
    return type(returned)((values, returned[1])) if isinstance(returned, tuple) else values


def _is_float(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype == torch.float64


def _squares(name: str, args: Any) -> bool:
    if name in _POWERS:
        return len(args) == 2 and not isinstance(args[1], Tensor) and args[1] == 2
    return name == "square" or (name in _MULTIPLICATIONS and args[0] is args[-1])
