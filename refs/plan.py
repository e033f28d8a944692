"""One call of an op with its shapes and arguments settled, but no layouts or values yet."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Op
from fuzzer.refs.signature import OMIT, Slot


@dataclass(frozen=True)
class Plan:
    slots: dict[str, Slot]  # each with its dtype filled in
    arguments: dict[str, Any]  # all that is passed and is not a tensor
    overruled: dict[str, Any]  # what was drawn for each fixed argument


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
    d.parameters["case.dtype"] = dtype
    for name, spec in op.specs.items():
        if name in fixed:
            plan.overruled[name], d.parameters[name] = spec(d, name), fixed[name]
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
