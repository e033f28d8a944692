"""The statements that rebuild a case's tensors, in the kernel's own library."""

import math
from dataclasses import dataclass

import numpy as np

from fuzzer.model.case import Case, Operand, contiguous_strides, is_buffer
from fuzzer.refs.dtypes import DTYPES, PACKED_FP4, is_float
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import round_to
from fuzzer.repro.excerpt import Excerpt
from fuzzer.repro.lists import MOST_LISTED, Lists
from fuzzer.repro.literals import literal, number

_SPARSE_FROM = 2**30
_FRONT = 256
_TELLTALE = "[101, -103, 107]"  # no kernel leaves these as they are by chance


@dataclass(frozen=True)
class Library:
    imports: str
    array: str  # a format, of a list and a dtype's name
    setup: tuple[str, ...] = ()


LIBRARIES = {
    "torch": Library("torch", "torch.tensor({}, dtype=torch.{})", ("torch.set_num_threads(1)",)),
    "numpy": Library("numpy as np", "np.array({}, '{}')"),
    "jax": Library("jax.numpy as jnp", "jnp.array({}, '{}')"),
    "paddle": Library("paddle", "paddle.to_tensor({}, 'float64').astype('{}')"),
    "mindspore": Library("mindspore", "mindspore.Tensor({}, mindspore.{})"),
}


def known_dtype(name: str) -> str:
    if name not in DTYPES:
        raise ValueError(f"{name!r} is no dtype")
    return name


class Tensors:
    def __init__(self, library: str, device: str, excerpt: Excerpt, lists: Lists) -> None:
        self._library, self._device, self._excerpt, self._lists = library, device, excerpt, lists
        self.pads = False  # there is to be poison after a strided tensor
        self.pads_all = False  # and after any other

    def statements(self, variable: str, name: str, case: Case, watched: bool) -> list[str]:
        """A watched tensor leaves a function `change`, which tells of a write around it."""
        operand = case.tensors[name]
        if operand.as_scalar:
            return [f"{variable} = {literal(float(operand.values))}"]
        dtype, shape, layout = known_dtype(operand.dtype), operand.shape, operand.layout
        values = operand.values
        if is_buffer(name):
            values = np.full(shape, math.nan if is_float(dtype) else 125)
        strides, offset = tuple(map(int, layout.strides)), int(layout.offset) + _FRONT * watched
        is_plain = (strides, offset) == (contiguous_strides(shape), 0) and not self.pads_all
        if is_plain or self._library == "jax" or layout.span(shape) >= _SPARSE_FROM:
            dense = self._array(self._lists.of(values, dtype), dtype)
            dense += f".reshape({shape})" if len(shape) != 1 else ""
            if not is_plain and self._library == "torch":
                dense = f"{self._excerpt.piece('far_apart')}({dense}, {strides}, {layout.offset})"
            return [f"{variable} = {dense}", *["change = str"] * watched]
        place = f"{shape}, {strides}, {offset}"
        gap = _gap(dtype, case.poison)
        if layout.span(shape) <= MOST_LISTED and not watched:
            text = self._in_full(operand, values, gap)
        else:
            gaps = _TELLTALE if watched else f"[{number(gap, dtype)}]"
            listed = self._lists.of(values, dtype)
            text = f"{self._excerpt.piece('laid_out')}({listed}, {place}, {gaps})"
        lines = [
            f"memory = {self._array(text, dtype)}",
            f"{variable} = {self._view(operand, offset)}",
        ]
        if watched:
            inside = f"{self._excerpt.piece('positions')}({place})"
            label = literal(f"memory around {name}")
            lines.append(f"change = {self._excerpt.piece('watch')}({label}, memory, {inside})")
        return lines

    def _array(self, values: str, dtype: str) -> str:
        if dtype == PACKED_FP4:
            return f"{self._array(values, 'uint8')}.view(torch.{dtype})"
        text = LIBRARIES[self._library].array.format(values, dtype)
        is_off_host = self._library == "torch" and self._device != "cpu"
        return f"{text[:-1]}, device={self._device!a})" if is_off_host else text

    def _in_full(self, operand: Operand, values: np.ndarray, gap: float) -> str:
        layout = operand.layout
        memory = np.full(layout.span(operand.shape), gap, values.dtype)
        steps = [stride * memory.itemsize for stride in layout.strides]
        np.lib.stride_tricks.as_strided(memory[layout.offset :], operand.shape, steps)[...] = values
        tail = f" + [{number(gap, operand.dtype)}] * 2048" if self.pads else ""
        return self._lists.of(memory, operand.dtype) + tail

    def _view(self, operand: Operand, offset: int) -> str:
        shape, strides = operand.shape, tuple(map(int, operand.layout.strides))
        if self._library == "torch":
            return f"memory.as_strided({shape}, {strides}{f', {offset}' * bool(offset)})"
        if self._library != "numpy":  # these two make a transpose in another way than other views
            from fuzzer.backends.views import as_transpose

            if transpose := as_transpose(shape, strides, offset):
                base, axes = map(tuple, transpose)
                return f"memory[:{math.prod(shape)}].reshape({base}).transpose({axes})"
        return f"{self._excerpt.piece('view')}(memory, {shape}, {strides}, {offset})"


def _gap(dtype: str, poison: int) -> float:
    if not is_float(dtype):
        return 0 if poison else 1 if dtype == "bool" else 81
    fmt = FORMATS[dtype]
    return float(round_to(np.array(min(24601.0, fmt.largest)), fmt)) if poison else math.nan
