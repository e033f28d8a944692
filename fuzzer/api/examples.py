"""Reads `inputs=`: each example as a skeleton, and its tensors by name."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuzzer.execute.run import is_readable
from fuzzer.kernels.convention import signature_of
from fuzzer.kernels.limits import AXIS
from fuzzer.refs.choices import MAX_RANK
from fuzzer.refs.errors import InputError

MOST_EXAMPLES, MOST_TENSORS = 64, 2048

# A case uses these for itself.
_RESERVED = re.compile(r"(out|output\d*|dtype|inplace|case|config|example|n\d+)(\..*)?|grad_.*")


class Example(NamedTuple):
    skeleton: Any
    tensors: dict[str, Tensor]  # on the host
    has_dropout: bool  # a rate among its arguments, which is 0 in the skeleton


def unreserved(name: str, prefix: str) -> str:
    return prefix + name if _RESERVED.fullmatch(name) else name


def read_examples(inputs: Any, reference: Callable[..., Any]) -> list[Example]:
    signature = signature_of(reference)
    every = inputs if isinstance(inputs, list) and not _is_one_call(inputs, signature) else [inputs]
    if not 0 < len(every) <= MOST_EXAMPLES:
        raise InputError(f"inputs= has {len(every)} examples; give 1 to {MOST_EXAMPLES}")
    examples = [_read(example, signature) for example in every]
    if len({tuple(example.tensors) for example in examples}) > 1:
        raise InputError("the examples in inputs= have different tensors; check each by itself")
    return examples


def read_ties(sizes: Mapping[Any, str], example: Example) -> dict[tuple[str, int], tuple[str, int]]:
    """From `{"k[0]": "q[0]"}`."""

    def axis(text: Any) -> tuple[str, int]:
        match = AXIS.fullmatch(str(text).strip())
        rank = example.tensors[match[1]].ndim if match and match[1] in example.tensors else 0
        if not (match and -rank <= int(match[2]) < rank):
            names = ", ".join(example.tensors)
            raise InputError(f"sizes has {text!r}, which is no axis; write one of {names} with [i]")
        return match[1], int(match[2]) % rank

    ties = {axis(own): axis(other) for own, other in sizes.items()}
    for (own, other), texts in zip(ties.items(), sizes.items(), strict=False):
        if other in ties or len({example.tensors[name].shape[i] for name, i in (own, other)}) > 1:
            raise InputError(
                "sizes ties {} to {}, which differs in the example or is tied itself; "
                "name an axis of the same length".format(*texts)
            )
    return ties


def _is_one_call(items: list[Any], signature: inspect.Signature) -> bool:
    """As KernelBench writes its arguments."""
    if all(isinstance(item, tuple | Mapping) for item in items):
        return False
    return not (all(isinstance(item, Tensor) for item in items) and _binds(signature, items[:1]))


def _binds(signature: inspect.Signature, args: list[Any]) -> bool:
    try:
        return bool(signature.bind(*args))
    except TypeError:
        return False


def _read(example: Any, signature: inspect.Signature) -> Example:
    keywords = dict(example) if isinstance(example, Mapping) else {}
    is_several = type(example) in (tuple, list)
    args = list(example) if is_several else [] if isinstance(example, Mapping) else [example]
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        raise InputError(
            f"inputs= does not fit the reference ({error}); give a tuple of its arguments, "
            "a dict of its keywords, or a list of those"
        ) from None
    every = signature.parameters.values()
    named = [p.name for p in every if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [*named[: len(args)], *(f"arg{i}" for i in range(len(named), len(args)))]
    reader = _Reader()
    given = [reader.skeleton(v, unreserved(n, "_")) for n, v in zip(names, args, strict=True)]
    by_key = [(key, reader.skeleton(v, unreserved(key, "_"))) for key, v in keywords.items()]
    if not reader.tensors:
        raise InputError("inputs= has no tensor; give the arguments of one call")
    return Example(("tuple", [("list", given), ("dict", by_key)]), reader.tensors, reader.had_rate)


class _Reader:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}
        self.had_rate = False

    def skeleton(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            # One tensor that is given twice, as to self-attention, stays one.
            self._take(value, own := self._names.setdefault(id(value), name))
            return "tensor", own
        if type(value) in (tuple, list):
            items = [self.skeleton(item, f"{name}.{i}") for i, item in enumerate(value)]
            return type(value).__name__, items
        if (fields := _fields(value)) is not None:
            pairs = [(key, self.skeleton(item, f"{name}.{key}")) for key, item in fields.items()]
            return ("dict", pairs) if isinstance(value, Mapping) else ("dict", pairs, type(value))
        if type(value) is float and 0 < value < 1 and "drop" in name.lower():
            value, self.had_rate = 0.0, True
        return "value", value

    def _take(self, tensor: Tensor, name: str) -> None:
        is_odd = tensor.is_complex() or tensor.dtype == torch.float4_e2m1fn_x2
        if not is_readable(tensor) or is_odd or tensor.ndim > MAX_RANK or not tensor.numel():
            raise InputError(
                f"input {name} is {tensor.dtype} {list(tensor.shape)}, {tensor.layout}; give a "
                f"real dense tensor with elements, at most {MAX_RANK} axes, and fp4 as uint8"
            )
        if len(self.tensors) >= MOST_TENSORS:
            raise InputError(f"inputs= has over {MOST_TENSORS:,} tensors; check a smaller part")
        self.tensors[name] = tensor.detach().to(torch.device("cpu"), copy=True)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    return None
