"""Monte Carlo arithmetic: runs a float64 reference with a random rounding error on each step."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fuzzer.oracle.accumulation import (
    ACCUMULATING,
    MATRIX_PRODUCTS,
    PRODUCTS,
    SUMS,
    accumulation_bounds,
    is_float,
    product_overflows,
    sums_of_sizes,
)
from fuzzer.refs.dtypes import holds_floats
from fuzzer.refs.formats import FLOAT16, Format
from fuzzer.refs.rounding import Array, round_to

aten = torch.ops.aten

_EXACT = {
    getattr(aten, name)
    for name in """
    _to_copy _unsafe_view abs amax amin cat ceil clamp clamp_max clamp_min clone constant_pad_nd
    copy copy_ cummax cummin embedding empty empty_like eye fill fill_ flip floor full full_like
    gather index index_select masked_fill masked_fill_ max maximum min minimum nan_to_num neg
    new_empty new_full new_ones new_zeros ones ones_like relu repeat roll round scalar_tensor
    scatter select_backward sgn sign slice_backward sort stack threshold_backward topk tril triu
    where zero_ zeros zeros_like arange take diagonal_backward
    """.split()  # noqa: SIM905
}
_STATISTICS = SUMS | PRODUCTS | {aten.cumsum}
Bounds = dict[Hashable, list[Array]]
_POOL = np.random.default_rng(0).uniform(-1, 1, 2**19)  # slicing it is quicker than drawing


@dataclass(frozen=True)
class Noise:
    """The sizes of the errors."""

    relative: float  # of one step
    underflow: float  # absolute, of one step
    accumulated: float  # the factor on an accumulation's bound
    compute: Format
    storage: Format | None = None  # of activations, if it is narrower than `compute`
    slip: float = 0  # relative, where a poor but usual formula cancels
    tf32: float = 0  # relative, of each term of a matrix product
    tf32_products: bool = False  # a plain product may be a matrix product of one term
    accumulator: float = 0  # the factor on a matrix product's bound, if it is above `accumulated`
    flushed: float = 0  # an input or activation below this may become zero
    gain: float = 1  # on the error of each step
    lucky: bool = False  # inputs and statistics get none
    unfused: bool = False
    """Logits are stored like other activations, and so are partial sums. Scalars are rounded, and
    a transform spreads each input's error over all its elements."""


class Rounding(TorchDispatchMode):
    """One sample. `bounds` carries the accumulation bounds between samples of one computation.

    In a coherent sample equal values get equal errors, as they do from real rounding; errors then
    add up along a constant row instead of averaging out.
    """

    accumulating = ACCUMULATING

    def __init__(self, noise: Noise, seed: int, coherent: bool, bounds: Bounds) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._noise, self._coherent, self._bounds = noise, coherent, bounds
        self._rng = np.random.default_rng(seed)
        self._seed = seed
        self._accumulations = 0
        self._paused = False
        self.keep_wide = self.has_variants = False
        self.overflowed = False  # some step left the compute format's range
        self.peak = 0.0  # the largest finite result of a step, if they are in float16

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in here, and importing torch._dynamo takes a second

    def load(self, values: Array) -> Array:
        """An input, with one rounding error."""
        if not holds_floats(values) or self._noise.lucky:
            return values
        loaded = values.copy()
        self._round(loaded, None)
        self._flush(loaded, self._noise.flushed)
        if self._noise.unfused and not self._coherent:
            sizes = np.abs(loaded)
            reach = (
                self._noise.gain * self._noise.relative * sizes.max(initial=0, where=sizes < np.inf)
            )
            return np.asarray(np.copysign(np.abs(sizes + reach * self._random(loaded)), loaded))
        return loaded

    def load_scalars(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """As C floats, in one sample of three. `1 - beta` magnifies that rounding."""
        if not self._noise.unfused or self._seed % 3 != 1:
            return arguments
        fmt = self._noise.compute.compute
        floats = {n: v for n, v in arguments.items() if isinstance(v, float)}
        return arguments | {n: float(round_to(np.asarray(v), fmt)) for n, v in floats.items()}

    def store(self, value: Tensor) -> Tensor:
        return self.round(value, self._noise.storage) if self._noise.storage else value

    def round(self, value: Tensor, fmt: Format) -> Tensor:
        narrow: Tensor = _Stored.apply(value, self, fmt)  # type: ignore[no-untyped-call]
        return narrow

    def slip(self, magnitude: Tensor) -> Tensor:
        self._paused = True
        sizes = np.nan_to_num(magnitude.numpy(force=True), posinf=0)
        error = torch.from_numpy(np.asarray(self._noise.slip * sizes * self._random(sizes)))
        self._paused = False
        return error

    def blur(self, value: Tensor, magnitude: Tensor, is_variance: bool) -> Tensor:
        self._paused = True
        sizes = np.nan_to_num(magnitude.numpy(force=True))
        error = self._noise.accumulated * sizes * self._random(sizes)
        if is_variance:  # it stays positive, and one that rounding can take whole may come out as 0
            whole = np.abs(np.nan_to_num(value.numpy(force=True)))
            is_lost = self._noise.lucky & (3 * self._noise.compute.unit_roundoff * sizes > whole)
            error = np.where(is_lost, -whole, np.maximum(error, -whole))
        result = value + torch.from_numpy(np.asarray(error))
        self._paused = False
        return _marked(result, True)

    def narrowed(self, value: Tensor, fmt: Format) -> Tensor:
        """A copy as it would come back from that format."""
        self._paused = True
        values = value.numpy(force=True).copy()
        self._round(values, fmt)
        self._flush(values, self._noise.flushed)
        values[np.abs(values) > fmt.largest] *= np.inf
        result = torch.from_numpy(values)
        self._paused = False
        return result

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        returned = self._call(func, args, kwargs)
        every = returned if isinstance(returned, tuple | list) else (returned,)
        results = [result for result in every if is_float(result)]
        packet = func.overloadpacket
        # A statistic is the result of a reduction, or is computed from statistics alone.
        operands = [a for a in args if is_float(a)]
        statistic = packet in _STATISTICS or all(hasattr(a, "_statistic") for a in operands)
        for result in results:
            _marked(result, statistic)
        is_exact = func.is_view or packet in _EXACT
        if self._noise.unfused and self._noise.storage:
            self._reload(packet, operands, results, is_exact, statistic)
            self._store_epilogue(packet, operands, results, is_exact)
        if not results or is_exact:
            return returned
        if self._noise.tf32:
            self._truncate(packet, operands, results[0])
        if packet in self.accumulating:
            self._accumulate(func, args, kwargs, results)
        if statistic and self._noise.lucky:
            return returned
        wide = statistic or self.keep_wide
        for result in results:
            values = result.numpy(force=True)
            if self._noise.unfused and self._noise.storage and wide and not statistic:
                # In the storage's precision, but not its range: a square in float16 is a bug.
                values *= 1 + self._noise.gain * self._storage_roundoff * self._random(values)
            self._round(values, None if wide else self._noise.storage)
            if self._noise.flushed:
                self._flush(
                    values, self._noise.compute.smallest_normal if wide else self._noise.flushed
                )
        return returned

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _reload(
        self,
        packet: Any,
        operands: list[Tensor],
        results: list[Tensor],
        is_exact: bool,
        statistic: bool,
    ) -> None:
        """An activation may be read back rounded, while what is subtracted from it was not."""
        stored = [operand for operand in operands if hasattr(operand, "_activation")]
        for result in results:
            if not statistic and (stored or not is_exact):
                result._activation = True  # type: ignore[attr-defined]
            if packet is aten.sub and stored:
                values = result.numpy(force=True)
                sizes = np.abs(np.nan_to_num(stored[0].numpy(force=True), posinf=0, neginf=0))
                values += self._noise.gain * self._storage_roundoff * sizes * self._random(values)

    def _store_epilogue(
        self, packet: Any, operands: list[Tensor], results: list[Tensor], is_exact: bool
    ) -> None:
        """A matrix product that is scaled by a number, or has a term added, may overflow too."""
        is_scaling = packet in (aten.mul, aten.div) and len(operands) == 1
        follows = any(hasattr(operand, "_product") for operand in operands)
        is_epilogue = follows and (is_scaling or packet is aten.add)
        if not (packet in MATRIX_PRODUCTS or is_epilogue or (follows and is_exact)):
            return
        assert self._noise.storage
        for result in results:
            result._product = True  # type: ignore[attr-defined]
            if is_epilogue:
                sizes = np.abs(result.numpy(force=True))
                peak = sizes.max(initial=0, where=sizes < np.inf)
                self.overflowed |= bool(peak > self._noise.storage.largest)

    def _truncate(self, packet: Any, operands: list[Tensor], result: Tensor) -> None:
        """tf32: each term is off by a fraction, so the sum by that fraction of their sizes.

        Truncation also makes all terms fall short, which later sums do not average out.
        """
        # torch multiplies where the inner length is 1, and for the gradient beside a vector.
        plain = packet is aten.mul and len(operands) == 2 and self._noise.tf32_products
        if packet not in MATRIX_PRODUCTS and not plain:
            return
        values = result.numpy(force=True)
        if self._seed % 3 == 2:
            values *= 1 - self._noise.tf32
            return
        a, b = (factor.abs().nan_to_num(0, 0) for factor in operands[-2:])
        sizes = (a * b if plain else a @ b).numpy(force=True)
        values += self._noise.tf32 * sizes * np.sign(self._random(values))

    def _flush(self, values: Array, below: float) -> None:
        """In place: all that are small enough in a coherent sample, and otherwise half of them."""
        if below and (tiny := np.abs(values) < below).any():
            values *= ~(tiny & (self._coherent | (self._random(values) < 0)))

    def _accumulate(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Tensor]
    ) -> None:
        self._accumulations += 1
        # A sample may take a step that another does not, as where it meets a tie.
        step = self._accumulations, func, results[0].shape
        if step not in self._bounds:
            bounds = accumulation_bounds(func, args, kwargs, results)
            self._bounds[step] = [bound.numpy(force=True) for bound in bounds]
            if func.overloadpacket in PRODUCTS:
                dim = args[1] if len(args) > 1 else None
                self.overflowed |= product_overflows(args[0], dim, self._noise.compute.largest)
            elif self._noise.compute.bits == 16:
                reach = sums_of_sizes(func, args, kwargs).numpy(force=True).max(initial=0)
                self.overflowed |= bool(2 * reach > self._noise.compute.largest)
        if func.overloadpacket in MATRIX_PRODUCTS and self._loses_terms:
            values = results[0].numpy(force=True)  # each term may underflow before it is added
            values += args[-2].shape[-1] * self._loses_terms * self._random(values)
        is_product = func.overloadpacket in MATRIX_PRODUCTS
        factor = max(self._noise.accumulated, self._noise.accumulator * is_product)
        for result, bound in zip(results, self._bounds[step], strict=True):
            values = result.numpy(force=True)
            values += factor * bound * self._random(values)
        if self._noise.unfused and self._noise.storage:
            self._store_partial_sums(func, args, kwargs, results[0].numpy(force=True))

    def _store_partial_sums(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], values: Array
    ) -> None:
        """Each term is rounded once more, in whichever part it falls. A norm's moments are not."""
        packet = func.overloadpacket
        if packet in PRODUCTS or (packet in _STATISTICS and self.keep_wide):
            return
        if (step := ("terms", self._accumulations, func, values.shape)) not in self._bounds:
            sizes = sums_of_sizes(func, args, kwargs).numpy(force=True)
            count = args[0].numel() / max(values.size, 1) if packet is aten.mean else 1
            self._bounds[step] = [sizes / max(count, 1)]
            assert self._noise.storage
            # A statistic that is itself too large must be kept wide. A part of one need not be.
            top = self._noise.storage.largest
            is_stored = packet not in _STATISTICS or np.abs(values) * count <= top
            self.overflowed |= bool(np.any(is_stored & (sizes > top)))
        (sizes,) = self._bounds[step]
        values += self._storage_roundoff * sizes * np.sign(self._random(values))

    @property
    def _storage_roundoff(self) -> float:
        return self._noise.storage.unit_roundoff if self._noise.storage else 0

    @property
    def _loses_terms(self) -> float:
        declared = self._noise.flushed or self._noise.compute.bits == 16
        return self._noise.underflow if declared else 0

    def _round(self, values: Array, storage: Format | None) -> None:
        """In place. An error never changes a sign, and leaves zeros and infinities alone."""
        relative, underflow = self._noise.relative, self._noise.underflow
        if storage:
            relative = max(relative, storage.unit_roundoff)
            underflow = max(underflow, storage.smallest_subnormal / 2)
        relative *= self._noise.gain
        size = np.abs(values)
        if self._noise.compute is FLOAT16:
            self.peak = max(self.peak, size.max(initial=0, where=np.isfinite(size)))
        # Not max and min, for which one NaN would hide all the other elements.
        if np.fmax.reduce(size, axis=None, initial=0) > self._noise.compute.largest:
            self.overflowed |= bool(
                (np.isfinite(size) & (size > self._noise.compute.largest)).any()
            )
        error = self._random(values)
        if np.fmin.reduce(size, axis=None, initial=np.inf) * relative < underflow:
            error = error * np.fmax(relative, np.minimum(underflow / size, 1))
            if self._coherent:
                error = np.where(size < underflow, -1, error)
        else:
            error = error * relative
        values *= 1 + error

    def _random(self, values: Array) -> Array:
        """Uniform from -1 to 1."""
        if not self._coherent:
            if (room := len(_POOL) - values.size) <= 0:
                return np.asarray(self._rng.uniform(-1, 1, values.shape))
            start = self._rng.bit_generator.random_raw() % room
            return _POOL[start : start + values.size].reshape(values.shape)
        bits = np.asarray(values).view(np.int64)
        odd = np.int64(self._rng.bit_generator.random_raw() >> 1 | 1)
        return np.asarray((((bits ^ (bits >> 32)) + odd) * odd) * 2.0**-63)


class _Stored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, rounding: Rounding, fmt: Format) -> Tensor:
        ctx.rounding, ctx.fmt = rounding, fmt
        return rounding.narrowed(value, fmt)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.rounding.narrowed(gradient, ctx.fmt), None, None


def _marked(tensor: Tensor, statistic: bool) -> Tensor:
    if statistic:
        tensor._statistic = True  # type: ignore[attr-defined]
    return tensor
