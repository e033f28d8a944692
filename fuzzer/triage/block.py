"""A finding as plain text."""

import math
import sys
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fuzzer.model.case import Case, Operand, contiguous_strides, is_buffer
from fuzzer.model.causes import CAUSES
from fuzzer.model.failure import Failure
from fuzzer.model.verdict import SEVERITIES, Mismatch
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.rounding import Array, shortest
from fuzzer.triage.findings import Finding
from fuzzer.triage.pattern import describe_pattern, wrong_elements

_SHOWN_VALUES = 8
_SHOWN_REASONS = 4


def printable(text: str) -> str:
    """Text from a kernel or a file, with nothing left in it that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:300]


def headline(finding: Finding) -> str:
    label = f"{finding.severity.upper()} {finding.finding}"
    return printable(f"{label}  {finding.title}  ({dtypes_of(finding)})")


def dtypes_of(finding: Finding) -> str:
    dtypes = [", ".join(finding.dtypes)]
    for severity in SEVERITIES[SEVERITIES.index(finding.severity) + 1 :]:
        lesser = [dtype for dtype, own in finding.severities.items() if own == severity]
        dtypes += [f"{severity} in {', '.join(lesser)}"] if lesser else []
    return "; ".join(dtypes)


def details(finding: Finding, failure: Failure) -> list[str]:
    """The lines under the headline."""
    return [printable(f"  {label:<10}{text}") for label, text in detail_entries(finding, failure)]


def detail_entries(finding: Finding, failure: Failure) -> list[tuple[str, str]]:
    """Labels and texts. One without a label goes on from the one before."""
    case, verdict = failure.case, failure.verdict
    entries = [("kernel", f"{failure.kernel.name}, {case.direction}")]
    entries += [("after", "; ".join(call_lines(earlier))) for earlier in case.earlier]
    label = "smallest" if failure.minimized else "case"
    entries += [("" if i else label, part) for i, part in enumerate(call_lines(case))]
    if verdict.mismatch:
        entries.append(("worst", describe_worst(verdict.output, verdict.mismatch)))
        if verdict.mismatch.actual.size > 1:
            entries.append(("wrong", describe_pattern(wrong_elements(verdict.mismatch))))
    if verdict.message:
        entries.append(("message", first_line(verdict.message)))
    if verdict.source:
        entries.append(("source", verdict.source))
    if verdict.reason:
        entries.append(("no error", f"since {verdict.reason}"))
    if failure.cause.category:
        entries.append(("cause", f"{finding.cause}: {CAUSES.get(finding.cause, '')}"))
    if failure.cause.passes:
        entries.append(("passes", "when " + ", or ".join(failure.cause.passes)))
    if limit := failure.cause.limit:
        entries.append(("limit", _advice(verdict.kind, limit)))
    for label, peers in (
        ("right in", failure.cause.passes_on),
        ("wrong in", failure.cause.fails_on),
    ):
        entries += [(label, ", ".join(peers))] if peers else []
    times = "once" if finding.seen == 1 else f"{finding.seen:,} times"
    rate = f"{failure.reproduced}/{failure.tries}"
    entries.append(("seen", f"{times}; reproduces {rate} on {failure.place.device}"))
    return entries


def narrowing_lines(narrowings: Sequence[str], unjudged: Counter[str]) -> list[str]:
    """What a run of one kernel says nothing about."""
    reasons = [f"{count:,} x {reason}" for reason, count in unjudged.most_common(_SHOWN_REASONS)]
    return [
        printable(f"  {'' if i else label:<10}{text}")
        for label, texts in (("narrowed", narrowings), ("unjudged", reasons))
        for i, text in enumerate(texts)
    ]


def _advice(kind: str, limit: str) -> str:
    if kind == "exception":
        return f"the kernel rejects this input; if it is meant to, declare {limit}"
    if limit.startswith("layout"):
        return (
            f"the kernel takes this input silently; if it need not, reject it and declare {limit}"
        )
    return f"if the kernel is meant to be this coarse, declare {limit}"


def describe_worst(output: str, mismatch: Mismatch) -> str:
    at = f"[{', '.join(map(str, mismatch.worst))}]" if mismatch.worst else ""
    got, expected = mismatch.actual[mismatch.worst], mismatch.expected[mismatch.worst]
    digits = {"float64": 17, "float32": 9}.get(mismatch.dtype, 5)
    shown = f"{expected:.{digits}g}" if is_float(mismatch.dtype) else f"{int(expected)}"
    text = f"{output}{at} = {shortest(got, mismatch.dtype)}, expected {shown}"
    if math.isfinite(mismatch.max_ulp) and math.isfinite(got):
        ulps, excess = roughly(mismatch.max_ulp), roughly(mismatch.excess)
        text += f" ({ulps} ULP, {excess}x what rounding explains)"
    return text


def roughly(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"


def dump(failure: Failure) -> list[str]:
    """Every input, expected and actual value."""
    case, mismatch = failure.case, failure.verdict.mismatch
    calls = [(f"call {i + 1}: ", c) for i, c in enumerate(case.earlier)] + [("", case)]
    arrays = [
        (f"{prefix}{name}", operand.values, operand.dtype)
        for prefix, call in calls
        for name, operand in call.tensors.items()
        if not is_buffer(name)
    ]
    if mismatch:
        output = failure.verdict.output
        arrays.append((f"expected {output}", mismatch.expected, "float64"))
        arrays.append((f"actual {output}", mismatch.actual, mismatch.dtype))
    return [f"{printable(name)} =\n{_in_full(values, dtype)}" for name, values, dtype in arrays]


def _in_full(values: Array, dtype: str) -> str:
    return np.array2string(
        values,
        max_line_width=100,
        separator=", ",
        threshold=sys.maxsize,
        formatter={"float_kind": lambda value: shortest(float(value), dtype)},
    )


def call_lines(case: Case) -> list[str]:
    parts = [f"{name} = {_operand(name, operand)}" for name, operand in case.tensors.items()]
    arguments = [f"{name}={value!r}" for name, value in case.arguments.items()]
    arguments += ["in place"] if case.inplace else []
    arguments += [f"{knob} is {label}" for knob, label in case.config.items()]
    return parts + ([", ".join(arguments)] if arguments else [])


def _operand(name: str, operand: Operand) -> str:
    values, layout = operand.values.ravel(), operand.layout
    if operand.as_scalar:
        return f"the Python number {values[0]:.17g}"
    text = f"{operand.dtype}{list(operand.shape)}"
    text += (
        f", strides {layout.strides}" if layout.strides != contiguous_strides(operand.shape) else ""
    )
    text += f", offset {layout.offset}" if layout.offset else ""
    if is_buffer(name) or not values.size:
        return text
    same = (values == values[0]) & (np.signbit(values.real) == np.signbit(values[0].real))
    if values.size > 1 and same.all():
        return f"{text}: all {shortest(values[0], operand.dtype)}"
    shown = ", ".join(shortest(value, operand.dtype) for value in values[:_SHOWN_VALUES])
    return f"{text}: {shown}{', ...' if values.size > _SHOWN_VALUES else ''}"
