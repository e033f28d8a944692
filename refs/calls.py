"""One call of an op with its shapes and arguments chosen, but no layouts or values yet."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from fuzzer.refs.choices import MAX_SIZE, Choice, Choices
from fuzzer.refs.ops import Op
from fuzzer.refs.signature import OMIT, TensorMeta


@dataclass(frozen=True)
class Call:
    metas: dict[str, TensorMeta]  # each with its dtype filled in
    arguments: dict[str, Any]  # all that is passed and is not a tensor
    overruled: dict[str, Any]  # what was drawn for each fixed argument


def lack_of_room(d: Choices, name: str, value: Any) -> int:
    """How far the value is outside the range that this argument is drawn from."""
    numbers = [n for n in (value if isinstance(value, tuple) else (value,)) if type(n) is int]
    if not numbers:
        return 0
    if (choice := d.asked.get(name)) is None:  # a 0-dim tensor, say, leaves no choice
        return MAX_SIZE + 1
    if choice.kind == "axis":
        numbers = [max(n, -1 - n) for n in numbers]
    return max(max(numbers) - choice.high, choice.low - min(numbers), 0)


@cache
def bounded_arguments(op: Op) -> frozenset[str]:
    """Those whose range follows a size or a rank, as `k` of `topk` does, and any axis."""

    def asked(size: int, rank: int) -> dict[str, Choice]:
        d = Choices(lambda _, c: c.clamp({"size": size, "rank": rank}.get(c.kind, c.simplest)))
        make_call(op, d, "float32", always=op.parameters)
        return d.asked

    small, large = asked(5, 1), asked(9, 3)
    return frozenset(n for n in op.specs if n in small and small[n] != large.get(n))


def make_call(
    op: Op,
    d: Choices,
    dtype: str,
    never: Collection[str] = (),
    always: Collection[str] = (),
    fixed: Mapping[str, Any] = {},
) -> Call:
    """Draws each parameter in turn. An optional one is left out about half of the time."""
    call = Call({}, dict(fixed), {})
    d.parameters |= {**fixed, "case.dtype": dtype}
    for dimension, most in op.most_sizes.items():
        d.size(dimension, most=most)
    for name, spec in op.specs.items():
        if name in fixed:
            call.overruled[name], d.parameters[name] = spec(d, name), fixed[name]
            is_axis = name in d.asked and d.asked[name].kind == "axis"
            if is_axis and lack_of_room(d, name, fixed[name]):
                d.parameters[name] = call.overruled[name]  # so that the plan can be mended
            continue
        required = name in always or name not in op.defaults
        given = required or (name not in never and d.flag(f"{name}.given"))
        value = spec(d, name) if given else OMIT
        if value is OMIT:
            value = op.defaults[name]
            if required:
                call.arguments[name] = value
        elif isinstance(value, TensorMeta):
            value = call.metas[name] = replace(value, dtype=value.dtype or dtype)
        else:
            call.arguments[name] = value
        d.parameters[name] = value
    return call


@cache
def tensor_parameters(op: Op, dtype: str = "float32") -> dict[str, TensorMeta]:
    """In the order of the call. Some are tensors only beside certain other arguments."""

    def last_option(_: str, choice: Choice) -> int:
        return choice.high if choice.kind == "option" else choice.simplest

    metas: dict[str, TensorMeta] = {}
    for source in (last_option, lambda _, choice: choice.simplest):
        metas |= make_call(op, Choices(source), dtype, always=op.parameters).metas
    return {name: metas[name] for name in op.parameters if name in metas}
