"""One call of an op with its shapes and arguments settled, but no layouts or values yet."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from fuzzer.refs.choices import MAX_SIZE, Choice, Choices
from fuzzer.refs.ops import Op
from fuzzer.refs.signature import OMIT, Slot


@dataclass(frozen=True)
class Plan:
    slots: dict[str, Slot]  # each with its dtype filled in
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
        plan_call(op, d, "float32", always=op.parameters)
        return d.asked

    small, large = asked(5, 1), asked(9, 3)
    return frozenset(n for n in op.specs if n in small and small[n] != large.get(n))


def plan_call(
    op: Op,
    d: Choices,
    dtype: str,
    never: Collection[str] = (),
    always: Collection[str] = (),
    fixed: Mapping[str, Any] = {},
) -> Plan:
    """Draws each parameter in turn. An optional one is left out about half of the time."""
    plan = Plan({}, dict(fixed), {})
    d.parameters |= {**fixed, "case.dtype": dtype}
    for name, spec in op.specs.items():
        if name in fixed:
            plan.overruled[name], d.parameters[name] = spec(d, name), fixed[name]
            if (
                name in d.asked
                and d.asked[name].kind == "axis"
                and lack_of_room(d, name, fixed[name])
            ):
                d.parameters[name] = plan.overruled[name]  # so that the plan can be mended
            continue
        required = name in always or name not in op.defaults
        given = required or (name not in never and d.flag(f"{name}.given"))
        value = spec(d, name) if given else OMIT
        if value is OMIT:
            value = op.defaults[name]
            if required:
                plan.arguments[name] = value
        elif isinstance(value, Slot):
            value = plan.slots[name] = replace(value, dtype=value.dtype or dtype)
        else:
            plan.arguments[name] = value
        d.parameters[name] = value
    return plan
