"""A sweep's inputs: the plainest call of a pointwise kernel, and every bit pattern in chunks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fuzzer.execute.buffers import TORCH_DTYPES
from fuzzer.generate.structure import DTYPE, Space, Structure, build
from fuzzer.model.sweep import Domain
from fuzzer.refs.choices import Choice
from fuzzer.refs.encoding import bits_dtype
from fuzzer.refs.errors import Undefined
from fuzzer.refs.ops import Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import Range

_SMALL = 2**16  # a domain that is one chunk


def flat_structure(space: Space, dtype: str, elements: int) -> Structure:
    """Contiguous tensors of one shape, as near to that many elements as the kernel's limits allow.

    Raises `Undefined` if the op has no such call.
    """
    if dtype not in space.dtypes:
        space = replace(space, settings=replace(space.settings, dtypes=(*space.dtypes, dtype)))

    def built(last: int, rows: int) -> Structure:
        def source(name: str, choice: Choice) -> int:
            if choice.kind == "size":
                return choice.clamp(
                    last if name.endswith("[-1]") else rows if name.endswith("[-2]") else 1
                )
            wanted = space.dtypes.index(dtype) if name == DTYPE else int(choice.kind == "rank")
            return choice.clamp(wanted) if wanted else choice.simplest

        return build(space, *space.draw_call(source))

    structure = built(elements, 1)
    if 2 * structure.elements <= elements:
        structure = built(structure.elements, elements // structure.elements)
    metas = [structure.metas[name] for name in operand_names(structure)]
    if len({meta.shape for meta in metas}) > 1 or any(s.dtype != dtype or s.repair for s in metas):
        raise Undefined("its tensors are not alike")
    return structure


def operand_names(structure: Structure) -> list[str]:
    return [name for name in structure.space.op.parameters if name in structure.metas]


def count_operands(space: Space) -> int:
    """Of a kernel that can be swept; else 0."""
    if not isinstance(space.op.facts, Pointwise):
        return 0
    try:
        count = len(operand_names(flat_structure(space, space.dtypes[0], 1)))
    except Undefined:
        return 0
    return count * (count <= 2)


class Chunk(NamedTuple):
    start: int  # its place among the domain's inputs
    operands: list[torch.Tensor]  # flat, on the device
    binade: int | None  # of the first operand, if all lie in one


class Patterns:
    """Leaves out what the kernel does not take, and NaN and infinity where a gradient is judged."""

    def __init__(
        self,
        domain: Domain,
        structure: Structure,
        device: torch.device,
        size: int,
        left_out: Sequence[range] = (),
    ) -> None:
        """`size` is a power of two, and no more than a binade has inputs."""
        self._domain, self._device, self._left_out = domain, device, left_out
        self._dtype, self._signed = TORCH_DTYPES[domain.dtype], np.dtype(f"i{domain.fmt.bits // 8}")
        top = domain.fmt.largest
        finite = (-top, top) if structure.space.direction == "backward" else None
        own = [structure.metas[name].within for name in operand_names(structure)]
        self._ranges = [_common(within, finite) for within in own]
        self._per_first = 2 ** (domain.fmt.bits * (domain.operands - 1))
        self.size = domain.size if domain.size <= _SMALL else max(size, self._per_first)
        if domain.operands == 2:
            self._seconds = self._sent(self._taken(np.arange(self._per_first), 1))
        elif domain.size > _SMALL:
            self._offsets = torch.arange(self.size, dtype=torch.int32, device=device)

    def starts(self, shard: int) -> range:
        length = self._domain.size // self._domain.shards
        return range(shard * length, (shard + 1) * length, self.size)

    def chunks(self, shard: int) -> Iterator[Chunk]:
        return (c for c in map(self.chunk, self.starts(shard)) if c.operands[0].numel())

    def chunk(self, start: int) -> Chunk:
        domain, first = self._domain, start // self._per_first
        binade = first >> (domain.fmt.precision - 1) if domain.size > _SMALL else None
        if domain.operands == 1 and binade is not None:
            low, high = self._run(start)
            offsets = self._offsets[: high - low]
            for gap in (gap for gap in self._left_out if gap.start < high and gap.stop > low):
                before, past = max(gap.start, low) - low, min(gap.stop, high) - low
                offsets = offsets[(offsets < before) | (offsets >= past)]
            operands = [offsets + ((low ^ 2**31) - 2**31)]
        else:
            patterns = np.arange(first, first + self.size // self._per_first) * domain.step
            for gap in self._left_out:
                patterns = patterns[(patterns < gap.start) | (patterns >= gap.stop)]
            operands = [firsts := self._sent(self._taken(patterns, 0))]
            if domain.operands == 2:
                pairs = torch.meshgrid(firsts, self._seconds, indexing="ij")
                operands = [each.contiguous().view(-1).clone() for each in pairs]
        return Chunk(start, [bits.view(self._dtype) for bits in operands], binade)

    def _taken(self, patterns: Array, position: int) -> Array:
        if (bounds := self._ranges[position]) is None:
            return patterns
        values = self._domain.values(patterns)
        return np.asarray(patterns[(values >= bounds[0]) & (values <= bounds[1])])

    def _sent(self, patterns: Array) -> torch.Tensor:
        bits = patterns.astype(bits_dtype(self._domain.dtype)).view(self._signed)
        return torch.from_numpy(bits).to(self._device)

    def _run(self, start: int) -> tuple[int, int]:
        """The patterns that are taken. Within a binade, a value grows with its pattern."""
        every = range(start, start + self.size)
        if (bounds := self._ranges[0]) is None or len(
            self._taken(np.array([start, every[-1]]), 0)
        ) == 2:
            return start, every.stop
        low, high = (-bounds[1], -bounds[0]) if start >= 2**31 else bounds

        def size(pattern: int) -> float:
            return abs(float(self._domain.values(np.array(pattern))))

        first = bisect_left(every, True, key=lambda pattern: not size(pattern) < low)
        past = bisect_left(every, True, key=lambda pattern: not size(pattern) <= high)
        return start + first, start + max(past, first)


def _common(one: Range | None, other: Range | None) -> Range | None:
    return (max(one[0], other[0]), min(one[1], other[1])) if one and other else one or other
