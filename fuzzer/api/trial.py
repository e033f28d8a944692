"""Tries a new op's reference on a small case, to learn its results or refuse it."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuzzer.execute.patches import Patch, attributes
from fuzzer.generate.structure import BYTES_PER_ELEMENT
from fuzzer.oracle.declared import Reference, one_line
from fuzzer.oracle.widening import Unwidenable
from fuzzer.refs.calls import Call, make_call
from fuzzer.refs.choices import Choice, Choices
from fuzzer.refs.dtypes import DTYPES, PACKED_FP4, is_code, is_float
from fuzzer.refs.errors import Undefined
from fuzzer.refs.ops import Op
from fuzzer.refs.signature import TensorMeta

# The size of every dimension and the rank of `...`. A convolution has no value on the simplest.
_TRIES = ((1, 0), (2, 1), (4, 2), (8, 1), (16, 1), (64, 0))
_MOST_ELEMENTS = 2**22
_WORTH_A_LOOK = 2**24  # the operands' sizes, multiplied: the meta device takes a second to load
_PRODUCT = re.compile(r"matmul|einsum|linear$|dot$|^conv\w*d$|mv$|outer$|attention|^(lstm|gru|rnn)")
_ROUNDING = re.compile(r"(round|floor|ceil|trunc)_?|bucketize|searchsorted|argmin")
_MOMENTS = re.compile(r"(layer|group|batch|instance)_norm|(var|std)(_mean)?")


@dataclass(frozen=True)
class Learned:
    reference: Reference
    differentiable: tuple[bool, ...]  # for each result
    dtypes: tuple[tuple[str, ...], ...]  # the fixed float dtypes in which it gives each
    has_products: bool = False
    quantizes: bool = False


def try_out(op: Op, reference: Reference) -> Learned:
    """Raises `Undefined` with the reason if the reference cannot serve."""
    errors: list[Undefined] = []
    for size, rank in _TRIES:
        call = _call(op, size, rank)
        elements = max((math.prod(meta.shape) for meta in call.metas.values()), default=0)
        try:
            if elements <= _MOST_ELEMENTS:
                try:
                    with _NothingLarge():
                        return _try(op, reference, size, rank, is_abstract=False)
                except _Large as large:
                    elements = large.args[0]
            if not errors:
                return _try_large(op, reference, size, rank, elements)
        except Unwidenable:
            raise
        except Undefined as error:
            errors.append(error)
    raise errors[0]


def _try_large(op: Op, reference: Reference, size: int, rank: int, elements: int) -> Learned:
    try:
        return _try(op, reference, size, rank, is_abstract=True)
    except (Undefined, RuntimeError) as error:  # it may only need values
        without = " ".join(str(error).split())[:200]
    if elements > (most := psutil.virtual_memory().total // BYTES_PER_ELEMENT):
        raise Undefined(
            f"its smallest case has {elements:,} elements in one tensor, and this machine has the "
            f"memory to judge {most:,}; give smaller lengths, or name them "
            f"(tried without values: {without})"
        )
    return _try(op, reference, size, rank, is_abstract=False)


def _try(op: Op, reference: Reference, size: int, rank: int, is_abstract: bool) -> Learned:
    """Abstract tensors are on torch's meta device, and take no memory."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        _repeatable(),
        _dtype_blind(),
        Calls() as calls,
    ):
        learned = _learn(op, reference, _call(op, size, rank), is_abstract)
    dtypes = _own_dtypes(op, learned.reference, size, rank, is_abstract)
    learned = replace(learned, dtypes=dtypes, has_products=calls.has_products)
    if gives_codes(calls, dtypes):
        return replace(learned, quantizes=True, differentiable=(False,) * len(dtypes))
    return replace(learned, dtypes=tuple(tuple(filter(is_float, own)) for own in dtypes))


def gives_codes(calls: "Calls", dtypes: Iterable[tuple[str, ...]]) -> bool:
    """`dtypes` are those that its results have of their own."""
    every = [dtype for own in dtypes for dtype in own]
    return any(map(is_code, every)) or (calls.has_rounding and bool({*every} & {"int8", "uint8"}))


def _call(op: Op, size: int, rank: int, dtype: str = "float64") -> Call:
    def source(name: str, choice: Choice) -> int:
        return choice.clamp({"size": size, "rank": rank}.get(choice.kind, choice.simplest))

    return make_call(op, Choices(source), dtype, always=op.specs)


def _arguments(op: Op, call: Call, wide: bool, is_abstract: bool) -> dict[str, Any]:
    def filled(meta: TensorMeta) -> Tensor:
        has_floats = is_float(meta.dtype)
        value = np.clip(1 if has_floats or meta.dtype == "bool" else 0, *meta.within or (0, 1))
        values = np.full(() if is_abstract else meta.shape, value, DTYPES[str(meta.dtype)].wide)
        values = np.asarray(meta.repair(values) if meta.repair and not is_abstract else values)
        tensor = torch.from_numpy(values.copy())
        tensor = tensor.new_empty(meta.shape, device="meta") if is_abstract else tensor
        if wide:
            return tensor.requires_grad_(has_floats and meta.grad and not is_code(meta.dtype))
        if meta.dtype == PACKED_FP4:
            return tensor.to(torch.uint8).view(torch.float4_e2m1fn_x2)
        return tensor.to(getattr(torch, str(meta.dtype)))

    given = op.defaults | call.arguments | {name: filled(s) for name, s in call.metas.items()}
    return {name: given[name] for name in op.parameters}


def _learn(op: Op, reference: Reference, call: Call, is_abstract: bool) -> Learned:
    given = _arguments(op, call, wide=True, is_abstract=is_abstract)
    results, left = reference.run(given)
    if all(result is None for result in results):
        updated = tuple(name for name in call.metas if left[name]._version)
        if not updated:
            raise Undefined("it returns no tensor and changes none; return its results")
        count = len(updated)
        return Learned(replace(reference, updated=updated, count=count), (False,) * count, ())
    leaves = [given[name] for name in call.metas if given[name].requires_grad]
    # A result that is None here may be a tensor in another case.
    differentiable = tuple(result is None or reaches(result, leaves) for result in results)
    return Learned(replace(reference, count=len(results)), differentiable, ())


def reaches(result: Tensor, leaves: list[Tensor]) -> bool:
    """Whether the result has a gradient for one of the leaves."""
    if not leaves or not result.requires_grad:
        return False
    for node in _nodes(result):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            _watch(node)
    try:
        head = torch.ones_like(result)
        gradients = torch.autograd.grad(result, leaves, head, retain_graph=True, allow_unused=True)
    except Undefined:
        raise
    except Exception as error:
        raise Undefined(
            f"its gradient raises {one_line(error)}; mend it, or give its tensors grad=False"
        ) from error
    return any(gradient is not None for gradient in gradients)


def _nodes(result: Tensor) -> set[Any]:
    seen: set[Any] = set()
    waiting: list[Any] = [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def _watch(node: Any) -> None:
    """A hand-written backward pass runs after the reference has returned, so it is not widened."""
    backward = node.apply

    def watched(*heads: Any) -> Any:
        with _NothingNarrow():
            return backward(*heads)

    node.apply = watched


class Calls(TorchFunctionMode):
    def __init__(self) -> None:
        self.has_products = self.has_moments = self.has_rounding = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.has_products |= bool(_PRODUCT.search(name))
        self.has_moments |= bool(_MOMENTS.fullmatch(name))
        self.has_rounding |= bool(_ROUNDING.fullmatch(name))
        return func(*args, **(kwargs or {}))


class _Large(BaseException):
    """With the elements of a tensor that was about to be made."""


class _NothingLarge(TorchFunctionMode):
    """Small operands can give a huge result, as in an outer product."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if math.prod(a.numel() for a in args if isinstance(a, Tensor)) > _WORTH_A_LOOK:
            with suppress(Exception):  # it may need values
                abstract = (a.detach().to("meta") if isinstance(a, Tensor) else a for a in args)
                if (elements := func(*abstract, **kwargs).numel()) > _MOST_ELEMENTS:
                    raise _Large(elements)
        return func(*args, **kwargs)


class _NothingNarrow(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point() and result.itemsize < 8:
            raise Unwidenable(
                f"the backward pass of its autograd.Function drops to {result.dtype}; "
                "remove the cast, or leave the gradient to autograd"
            )
        return result


def _own_dtypes(
    op: Op, reference: Reference, size: int, rank: int, is_abstract: bool
) -> tuple[tuple[str, ...], ...]:
    """What the function returns as it is written, where that is not the case's dtype."""
    own: list[set[str]] = [set() for _ in range(reference.count or 0)]
    for dtype in ("float32", "bfloat16"):
        given = _arguments(op, _call(op, size, rank, dtype), wide=False, is_abstract=is_abstract)
        # It need not run in this dtype at all: only float64 is asked of it.
        with suppress(Exception), torch.no_grad():
            results = reference.results(reference.plainly(given), given)
            for dtypes, result in zip(own, results, strict=True):
                if result is not None:
                    dtypes |= {str(result.dtype).removeprefix("torch.")} - {dtype}
    return tuple(tuple(sorted(dtypes)) for dtypes in own)


@contextmanager
def _repeatable() -> Iterator[None]:
    before = torch.get_rng_state()
    yield
    if not torch.equal(before, torch.get_rng_state()):
        torch.set_rng_state(before)
        raise Unwidenable("it draws random numbers; take them as a tensor parameter")


def _dtype_blind() -> Patch:
    """`torch.finfo(x.dtype)` would give float64's constants, and so another function."""
    real = torch.finfo

    def finfo(dtype: torch.dtype = torch.float32) -> Any:
        if dtype == torch.float64:
            raise Unwidenable(
                "it asks torch.finfo about an input's dtype, which is always float64 here; "
                "write the number, or -math.inf for a mask"
            )
        return real(dtype)

    return attributes({(torch, "finfo"): finfo})
