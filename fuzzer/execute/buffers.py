"""Tensors inside larger buffers, whose gaps and ends are poisoned and then checked."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import empty  # the real one, whatever `allocations` puts in its place

from fuzzer.model.case import Layout
from fuzzer.refs.dtypes import COMPLEX_DTYPES, DTYPES, is_float
from fuzzer.refs.encoding import as_bits, bits_dtype, encode
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import Array, round_to

_FRONT = 256  # elements: keeps the allocator's alignment
_BACK = 2048  # elements: an unmasked store overruns by up to a block
_SPARSE_FROM = 2**30  # a span too large to poison
_SHARED_BELOW = 2**16  # a span beside which others may lie
ON_DEVICE_FROM = 2**16  # elements: less is filled and checked sooner by the host than by launches
_ALIGNMENT = 512  # bytes, as from a GPU's allocator
_UNWRITTEN = 0x2D  # a NaN's payload; those below it are for poison
# Elsewhere a storage's pointer may be a handle, as on mps, and no storage can start inside another.
_ADDRESSABLE = ("cpu", "cuda", "xpu")

Damage = Literal["inside", "outside"]

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@cache
def _marker(dtype: str, payload: int) -> int:
    """A quiet NaN that arithmetic does not make, or an unlikely integer."""
    if dtype in COMPLEX_DTYPES:
        return _in_both_parts(_marker(DTYPES[dtype].part, payload), dtype)
    if not is_float(dtype):
        return 1 if dtype == "bool" else 0x50 + payload
    nan = int(encode(np.array([np.nan]), dtype)[0])
    return nan if dtype.startswith("float8") else nan | payload


def _in_both_parts(bits: int, dtype: str) -> int:
    return bits | bits << DTYPES[dtype].bits // 2


def unwritten_bits(dtype: str) -> int:
    """What an output holds before the kernel runs."""
    return _marker(dtype, _UNWRITTEN)


@cache
def poison_bits(dtype: str, poison: int, serial: int = 0) -> int:
    """NaN spreads through sums, but comparisons skip it, so the second poison is a number.

    An unmasked load and store carry one guard's NaN into another, payload and all. So each buffer
    of a call has its own payload, and the NaN is a signalling one, which arithmetic changes.
    """
    if dtype in COMPLEX_DTYPES:
        return _in_both_parts(poison_bits(DTYPES[dtype].part, poison, serial), dtype)
    if poison == 0:
        marker = _marker(dtype, 1 + serial % (_UNWRITTEN - 1))
        has_payload = is_float(dtype) and FORMATS[dtype].bits > 8
        return marker ^ (1 << (FORMATS[dtype].precision - 2)) if has_payload else marker
    if not is_float(dtype):
        return 0
    fmt = FORMATS[dtype]
    return int(encode(round_to(np.array([min(24601.0, fmt.largest)]), fmt), dtype)[0])


def read_bits(tensor: torch.Tensor) -> Array:
    """The elements' bit patterns, on the host."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    plain = plain if plain.is_complex() else plain.view(SAME_WIDTH[tensor.element_size()])
    return plain.numpy(force=True).view(bits_dtype(DTYPE_NAMES[tensor.dtype]))


def upload(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without a wait on CUDA, which copies pageable memory aside before it returns."""
    return host.to(device, non_blocking=device.type == "cuda")


def fetch(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """The bytes of contiguous tensors. The host waits only once for each device."""
    flat = [tensor.reshape(-1).view(torch.uint8) for tensor in tensors]
    fetched: dict[int, Array] = {}
    for device in {tensor.device for tensor in flat}:
        own = {i: tensor for i, tensor in enumerate(flat) if tensor.device == device}
        joined = torch.cat(list(own.values())).numpy(force=True)
        ends = pairwise([0, *accumulate(tensor.shape[0] for tensor in own.values())])
        fetched |= {i: joined[start:end] for i, (start, end) in zip(own, ends, strict=True)}
    return [fetched[i] for i in range(len(flat))]


def is_addressable(device: torch.device) -> bool:
    return device.type in _ADDRESSABLE


def is_small(layout: Layout, shape: tuple[int, ...]) -> bool:
    return layout.span(shape) < _SHARED_BELOW


def can_poison(layout: Layout, shape: tuple[int, ...]) -> bool:
    return layout.span(shape) < _SPARSE_FROM


class Guarded:
    """A tensor that can tell what was written to its buffer.

    With a list of poisons it is one for each, side by side, and `bits` has a leading axis.
    """

    def __init__(
        self,
        bits: Array | int | torch.Tensor,
        shape: tuple[int, ...],
        dtype: str,
        layout: Layout,
        poison: int | list[int],
        device: torch.device,
        serial: int = 0,
    ) -> None:
        poisons = poison if isinstance(poison, list) else [poison]
        self._shape, self._layout, self._bits = (len(poisons), *shape), layout, bits_dtype(dtype)
        span, width = layout.span(shape), self._bits.itemsize
        self.is_poisoned = span < _SPARSE_FROM
        self._front = _FRONT if device.type in _ADDRESSABLE else 0
        pitch = -(-(self._front + span + _BACK) * width // _ALIGNMENT) * _ALIGNMENT
        size = pitch * len(poisons)
        if self.is_poisoned:
            patterns = (as_bits(poison_bits(dtype, p, serial), self._bits) for p in poisons)
            marks = np.array([[pattern] for pattern in patterns], self._bits)
            self.memory = self._filled(size, marks, bits, device)
        else:
            self.memory = empty(size, dtype=torch.uint8, device=device)
        if self._front:  # it lies outside the storage, so that a plain tensor has offset 0
            whole, kind = self.memory.untyped_storage(), TORCH_DTYPES[dtype]
            self.tensors = [
                empty(0, dtype=kind, device=device).set_(
                    whole[at + self._front * width : at + pitch],
                    layout.offset,
                    shape,
                    layout.strides,
                )
                for at in range(0, size, pitch)
            ]
        else:
            flat = self.memory.view(TORCH_DTYPES[dtype])
            self.tensors = [flat.as_strided(shape, layout.strides, layout.offset).detach()]
        self.tensor = self.tensors[0]
        if not self.is_poisoned:
            values = np.full(shape, bits, self._bits)
            raw = torch.from_numpy(values.reshape(-1).view(np.uint8))
            self.tensor.copy_(raw.view(self.tensor.dtype).view(shape))
            self._before = values.tobytes()

    def _filled(self, size: int, marks: Array, bits: Any, device: torch.device) -> torch.Tensor:
        host = self._filled_on_host(size, marks, bits)
        self._before = host.numpy().tobytes()
        return upload(host, device)

    def _filled_on_host(self, size: int, marks: Array, bits: Array | int) -> torch.Tensor:
        host = empty(size, dtype=torch.uint8, device="cpu")
        memory = host.numpy().view(self._bits).reshape(len(marks), -1)
        memory[...] = marks
        self._elements(memory)[...] = as_bits(bits, self._bits) if isinstance(bits, int) else bits
        return host

    def evidence(self) -> torch.Tensor:
        """What the host must fetch for `damages`."""
        return self.memory

    def damage(self) -> Damage | None:
        """Where the buffer has changed. A change outside the tensor is the graver."""
        if not self.is_poisoned:
            return None if read_bits(self.tensor).tobytes() == self._before else "inside"
        return self.damages(self.evidence().numpy(force=True)).get(0)

    def damages(self, fetched: Array) -> dict[int, Damage]:
        """The same for each of the tensors, from the bytes of `evidence`."""
        if fetched.tobytes() == self._before:
            return {}
        changed = fetched.view(self._bits) != np.frombuffer(self._before, self._bits)
        changed = changed.reshape(self._shape[0], -1)
        anywhere = np.flatnonzero(changed.any(1)).tolist()
        self._elements(changed)[...] = False
        outside = changed.any(1)
        return {i: "outside" if outside[i] else "inside" for i in anywhere}

    def _elements(self, memory: Array) -> Array:
        width = memory.itemsize
        strides = [memory.strides[0], *(stride * width for stride in self._layout.strides)]
        start = (self._front + self._layout.offset) * width
        return np.ndarray(self._shape, memory.dtype, memory, start, strides)


class GuardedOnDevice(Guarded):
    """One tensor whose buffer is compared where it is, so that the host fetches two bytes.

    Its `bits` may be on the device already, if no two of its elements share their memory.
    """

    def _filled(self, size: int, marks: Array, bits: Any, device: torch.device) -> torch.Tensor:
        self._integers = SAME_WIDTH[self._bits.itemsize]
        if isinstance(bits, np.ndarray):
            memory = upload(self._filled_on_host(size, marks, bits), device)
        else:
            memory = empty(size, dtype=torch.uint8, device=device)
            inside = self._inside(memory.view(self._integers).fill_(self._signed(marks.item())))
            inside.fill_(self._signed(bits)) if isinstance(bits, int) else inside.copy_(bits)
        self._kept = memory.view(self._integers).clone()
        return memory

    @property
    def original(self) -> torch.Tensor:
        """The tensor as it was before the call."""
        return self._inside(self._kept.view(self.tensor.dtype))

    def evidence(self) -> torch.Tensor:
        changed = self.memory.view(self._integers) != self._kept
        anywhere = changed.any()
        self._inside(changed).fill_(False)
        return torch.stack([anywhere, changed.any()])

    def damages(self, fetched: Array) -> dict[int, Damage]:
        anywhere, outside = fetched
        return {0: "outside" if outside else "inside"} if anywhere else {}

    def _inside(self, flat: torch.Tensor) -> torch.Tensor:
        start = self._front + self._layout.offset
        return flat.as_strided(self._shape[1:], self._layout.strides, start)

    def _signed(self, bits: int) -> int:
        return int(torch.from_numpy(np.array([bits], self._bits)).view(self._integers))
