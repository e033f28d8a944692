"""Reading and accumulating at given indices."""

import torch
from torch import Tensor

from fuzzer.refs.choices import MAX_RANK, Choices
from fuzzer.refs.ops import Composite, Family
from fuzzer.refs.signature import axis, indices, integers, one_of, tensor

ops = Family("indexing")

INDEX_DTYPES = ("int64", "int32")

# A copy has no rounding to excuse, though its gradient is a sum.
COPIES = Composite(selects=True, exact_on_integers=True)
ADDS = Composite(exact_on_integers=True)


def _extent(d: Choices) -> int:
    return d["input"].shape[d["dim"]]


def _picks(d: Choices) -> tuple[int]:
    return (d.size("picks", least=0),)


def _slices(d: Choices) -> tuple[int, ...]:
    """The input's shape, with one slice along `dim` for each pick."""
    shape = list(d["input"].shape)
    (shape[d["dim"]],) = _picks(d)
    return tuple(shape)


def _corner(d: Choices) -> tuple[int, ...]:
    """The same, at times short of the input on the other axes too."""
    if not d.flag("index.short"):
        return _slices(d)
    rank = d["input"].ndim
    return tuple(
        n if i % rank == d["dim"] % rank else max(n - d.flag(f"index.short[{i}]"), 1)
        for i, n in enumerate(_slices(d), -rank)
    )


ALONG = {"input": tensor(rank=(1, MAX_RANK), empty=False), "dim": axis("input")}
PER_SLICE = tensor(_picks, dtypes=INDEX_DTYPES, within=lambda d: (0, _extent(d) - 1))
PER_ELEMENT = indices(_corner, below=_extent)


def _coordinates(index: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Where each element of `index` points: its own position, but for its value along `dim`."""
    ranges = [torch.arange(n, device=index.device) for n in index.shape]
    coordinates = list(torch.meshgrid(*ranges, indexing="ij"))
    coordinates[dim] = index
    return tuple(coordinates)


@ops.composite(COPIES, **ALONG, index=PER_ELEMENT)
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return input[_coordinates(index, dim)]


@ops.composite(COPIES, **ALONG, index=PER_SLICE)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return input.movedim(dim, 0)[index].movedim(0, dim)


@ops.composite(ADDS, **ALONG, index=PER_ELEMENT, src=tensor(_corner))
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return input.index_put(_coordinates(index, dim), src, accumulate=True)


# A power of two for `alpha` keeps sums of small integers exact.
@ops.composite(
    ADDS, **ALONG, index=PER_SLICE, source=tensor(_slices), alpha=one_of(1, 2, -1, 0.5, -0.25)
)
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    terms = (source if alpha == 1 else alpha * source).movedim(dim, 0)
    return input.movedim(dim, 0).index_put((index,), terms, accumulate=True).movedim(0, dim)


@ops.composite(
    COPIES,
    weight=tensor("rows d"),
    input=tensor(rank=(0, 3), dtypes=INDEX_DTYPES, within=lambda d: (0, d.size("rows") - 1)),
    padding_idx=integers(lambda d: -d.size("rows"), lambda d: d.size("rows") - 1),
)
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    rows = weight[input.flatten()].reshape(*input.shape, weight.shape[1])
    if padding_idx is None:
        return rows
    # The padding row is read like any other, but never trained.
    return torch.where((input == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)
