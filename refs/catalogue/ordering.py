"""Extremes, running extremes and sorting.

NumPy finds the positions, so that no torch kernel is its own reference, and torch only fetches
the values. NaN beats every number in an extreme and is the largest in a sort.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fuzzer.refs.catalogue.reduced_axes import Dim, length, reduced, squeezed
from fuzzer.refs.catalogue.ties import as_rows, distinct, from_rows, point_at, same, shared_fairly
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Composite, Family, Function, Results
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import FLAG, axes, axis, derived, one_of, tensor

ops = Family("ordering")


def _select(x: Tensor, dim: Dim, find: Callable[[Array], Array]) -> tuple[Tensor, Tensor]:
    """The values and the positions that `find` picks from each row. No axis is dropped."""
    positions = find(as_rows(x.numpy(force=True), dim))
    offsets = np.take_along_axis(as_rows(np.arange(x.numel()).reshape(x.shape), dim), positions, 1)
    dims = reduced(dim, x.ndim)
    shape = tuple(positions.shape[1] if i in dims else n for i, n in enumerate(x.shape))
    where, indices = (
        torch.tensor(from_rows(rows, shape, dim).copy(), device=x.device)
        for rows in (offsets, positions)
    )
    return x.take(where), indices


def _first(find: Function, x: Tensor, dim: Dim, keepdim: bool) -> tuple[Tensor, Tensor]:
    values, indices = _select(x, dim, partial(find, axis=1, keepdims=True))
    return squeezed(values, dim, keepdim), squeezed(indices, dim, keepdim)


def _extreme_shared(find: Function, got: Results, expected: Results, inputs: Results) -> Results:
    if "grad_input" not in got:
        return {}
    dim = inputs["dim"]
    x, gradient = as_rows(inputs["input"], dim), as_rows(got["grad_input"], dim)
    head = inputs["grad_output"].reshape(-1, 1)
    fair = shared_fairly(gradient, x, find(x, 1, keepdims=True), head)
    return {"grad_input": from_rows(fair, inputs["input"].shape, dim)}


EXTREME = {"input": tensor(empty=False, masks=True), "dim": axes("input"), "keepdim": FLAG}


@ops.composite(Composite(selects=True, admits=partial(_extreme_shared, np.max)), **EXTREME)
def amax(input: Tensor, dim: Dim = (), keepdim: bool = False) -> Tensor:
    return _first(np.argmax, input, dim, keepdim)[0]


@ops.composite(Composite(selects=True, admits=partial(_extreme_shared, np.min)), **EXTREME)
def amin(input: Tensor, dim: Dim = (), keepdim: bool = False) -> Tensor:
    return _first(np.argmin, input, dim, keepdim)[0]


def _positions(result: str, are_distinct: bool, inputs: Results) -> Results:
    below = length(inputs["input"].shape, inputs["dim"])
    return {result: (below, inputs["dim"] if are_distinct else None)}


# torch documents the first of several extremes, so only one index is right.
FIRST = Composite(selects=True, indices=partial(_positions, "output", False))


@ops.composite(FIRST, **EXTREME | {"dim": axis("input")})
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first(np.argmax, input, dim, keepdim)[1]


@ops.composite(FIRST, **EXTREME | {"dim": axis("input")})
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first(np.argmin, input, dim, keepdim)[1]


def _tied(
    allowed: Callable[[Array], Array], got: Results, expected: Results, inputs: Results
) -> Results:
    """Admits any `allowed` indices of the right values, and any fair share of their gradient."""
    dim, shape = inputs["dim"], expected["values"].shape
    x, values = as_rows(inputs["input"], dim), as_rows(expected["values"], dim)
    indices = as_rows(got["indices"], dim)
    right = {"indices": from_rows(point_at(indices, x, values) & allowed(indices), shape, dim)}
    if "grad_input" in got:
        gradient, head = as_rows(got["grad_input"], dim), as_rows(inputs["grad_output"], dim)
        fair = shared_fairly(gradient, x, values, head)
        right["grad_input"] = from_rows(fair, inputs["input"].shape, dim)
    return right


def _records(running: np.ufunc, rows: Array) -> Array:
    """For each element, the last position so far that holds the running extreme."""
    holds = same(rows, running.accumulate(rows, 1))
    return np.maximum.accumulate(np.where(holds, np.arange(rows.shape[1]), 0), 1)


def _not_ahead(indices: Array) -> Array:
    return indices <= np.arange(indices.shape[1])


PAIR = ("values", "indices")
RANKED = partial(_positions, "indices", True)
RUNNING = Composite(
    outputs=PAIR,
    selects=True,
    admits=partial(_tied, _not_ahead),
    indices=partial(_positions, "indices", False),
)


@ops.composite(RUNNING, input=tensor(masks=True), dim=axis("input"))
def cummax(input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _select(input, dim, partial(_records, np.maximum))


@ops.composite(RUNNING, input=tensor(masks=True), dim=axis("input"))
def cummin(input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _select(input, dim, partial(_records, np.minimum))


def _stable_order(rows: Array, descending: bool) -> Array:
    if not descending:
        return np.argsort(rows, 1, stable=True)
    # Reversing twice keeps equal values in their order. Negating would leave NaN at the end.
    return rows.shape[1] - 1 - np.argsort(rows[:, ::-1], 1, stable=True)[:, ::-1]


def _sort_ties(got: Results, expected: Results, inputs: Results) -> Results:
    return {} if inputs["stable"] else _tied(distinct, got, expected, inputs)


@ops.composite(
    Composite(outputs=PAIR, selects=True, admits=_sort_ties, indices=RANKED),
    input=tensor(masks=True),
    dim=axis("input"),
    descending=FLAG,
    stable=FLAG,
)
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
) -> tuple[Tensor, Tensor]:
    return _select(input, dim, partial(_stable_order, descending=descending))


def _topk_ties(got: Results, expected: Results, inputs: Results) -> Results:
    if inputs["sorted"]:
        return _tied(distinct, got, expected, inputs)
    # Any order will do, so the kernel's own values say which index and gradient belong where.
    dim, right = inputs["dim"], _tied(distinct, got, got, inputs)
    ours, theirs = (np.sort(as_rows(r["values"], dim), 1) for r in (expected, got))
    complete = np.broadcast_to(same(ours, theirs).all(1, keepdims=True), ours.shape)
    right["values"] = from_rows(complete, expected["values"].shape, dim) & right["indices"]
    if "grad_input" in got:
        x = as_rows(inputs["input"], dim)
        indices = as_rows(got["indices"], dim).clip(0, x.shape[1] - 1)
        routed = np.zeros_like(x)
        np.put_along_axis(routed, indices, as_rows(inputs["grad_output"], dim), 1)
        followed = from_rows(routed, inputs["input"].shape, dim) == got["grad_input"]
        right["grad_input"] = right["grad_input"] | followed
    return right


def _k(d: Choices) -> int:
    if d["input"].ndim == 0:
        return 1
    available: int = d["input"].shape[d["dim"]]
    few = d.size("k", 0, available)
    return available - few if d.flag("k.from_the_end") else few


@ops.composite(
    Composite(outputs=PAIR, selects=True, admits=_topk_ties, indices=RANKED),
    input=tensor(masks=True),
    dim=axis("input"),
    k=derived(_k),
    largest=one_of(True, False),
    sorted=one_of(True, False),
)
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    return _select(input, dim, lambda rows: _stable_order(rows, largest)[:, :k])
