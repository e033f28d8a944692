"""Calls a pointwise kernel on a chunk of any length, in pieces of one shape."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.execute.buffers import DTYPE_NAMES, SAME_WIDTH, TORCH_DTYPES
from fuzzer.execute.call import prepared
from fuzzer.execute.run import is_readable
from fuzzer.generate.structure import Structure
from fuzzer.generate.values import Draft, legal
from fuzzer.model.case import is_buffer
from fuzzer.refs.rounding import Array
from fuzzer.sweep.patterns import operand_names


class FailedCall(Exception):
    """A call raised, or did not give tensors of the right shape and dtype."""

    def __init__(self, offset: int, cause: BaseException | None = None) -> None:
        self.offset, self.cause = offset, cause


def flat_draft(structure: Structure, inputs: Sequence[Array]) -> Draft:
    """With these operands, repeated to fit, and a cotangent of 1."""
    given = dict(zip(operand_names(structure), inputs, strict=True))
    values = {}
    for name, meta in structure.metas.items():
        flat = given.get(name, np.array([float(not is_buffer(name))]))
        values[name] = legal(np.resize(flat, meta.shape), meta, structure.layouts[name])
    return Draft(structure, values)


class ChunkRunner:
    """Its tensors have no guards: a guarded call of the same shape comes first."""

    def __init__(self, draft: Draft, results: Sequence[str], device: torch.device) -> None:
        blank = {n: np.broadcast_to(v.flat[0], v.shape) for n, v in draft.values.items()}
        self._case = Draft(draft.structure, blank).case  # it is kept long, and takes no memory
        self.structure, self._device = draft.structure, device
        self._kernel, self._names = self.structure.space.kernel, operand_names(self.structure)
        self._shape, self.elements = draft.values[self._names[0]].shape, self.structure.elements
        is_backward = self._case.direction == "backward"
        self._dtype = self._case.dtype if is_backward else self._case.result_dtype
        self._results = results
        self._others = {n: t for n, t in self._case.tensors.items() if n not in self._names}

    def call(
        self, operands: Sequence[Tensor], calling: Callable[[int], AbstractContextManager[None]]
    ) -> dict[str, Tensor]:
        """Flat results. `calling` goes around each call, and gets the offset of its piece."""
        count, pieces = operands[0].shape[0], []
        for offset in range(0, count, self.elements):
            given = self._given(operands, offset)
            try:
                with calling(offset), prepared(self._kernel, self._case, self._device) as call:
                    results = call(given)
            except (Exception, SystemExit) as error:
                raise FailedCall(offset, error) from None
            if not self._are_sound(results):
                raise FailedCall(offset)
            flat = [results[name].detach().resolve_neg().reshape(-1) for name in self._results]
            pieces.append(flat if count <= self.elements else [t.clone() for t in flat])
        whole = pieces[0] if len(pieces) == 1 else map(torch.cat, zip(*pieces, strict=True))
        return {name: t[:count] for name, t in zip(self._results, whole, strict=True)}

    def _given(self, operands: Sequence[Tensor], offset: int) -> dict[str, Tensor]:
        given = {}
        for name, operand in zip(self._names, operands, strict=True):
            piece = operand if operand.shape[0] == self.elements else self._piece(operand, offset)
            given[name] = (piece.clone() if self._kernel.mutates else piece.detach()).view(
                self._shape
            )
        for name, t in self._others.items():
            value = np.nan if is_buffer(name) else 1
            kind = TORCH_DTYPES[t.dtype]
            given[name] = torch.full(self._shape, value, dtype=kind, device=self._device)
        return given

    def _piece(self, operand: Tensor, offset: int) -> Tensor:
        """The last is filled up with its first value."""
        bits = operand.view(SAME_WIDTH[operand.element_size()])[offset : offset + self.elements]
        return torch.cat([bits, bits[:1].expand(self.elements - len(bits))]).view(operand.dtype)

    def _are_sound(self, results: Mapping[str, Any]) -> bool:
        return all(
            is_readable(value := results.get(name))
            and isinstance(value, Tensor)
            and (value.shape, DTYPE_NAMES[value.dtype]) == (self._shape, self._dtype)
            for name in self._results
        )
