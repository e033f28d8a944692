"""Failures made by hand."""

from datetime import UTC, datetime

import numpy as np

from fuzzer.model.case import Case, Layout, Operand, contiguous_strides
from fuzzer.model.failure import Cause, Failure, KernelRef, Place
from fuzzer.model.verdict import Mismatch, Verdict


def operand(values, dtype="float32", **options):
    values = np.asarray(values, float)
    return Operand(dtype, values, Layout("contiguous", contiguous_strides(values.shape)), **options)


def case_of(x, dtype="float32", **options):
    return Case(
        "abs", "forward", dtype, dtype, {"input": x}, options.pop("arguments", {}), **options
    )


def failure(trigger="", severity="error", numel=3, dtype="float32", case=None, minimized=True):
    expected = np.arange(1.0, numel + 1)
    mismatch = Mismatch(
        dtype, -expected, expected, expected / 64, (0,), 512.0, 128.0, 2.0, 2.0, 2.0
    )
    return Failure(
        KernelRef("abs", "user", "k.py:f", "/somewhere/k.py"),
        case or case_of(operand(-expected, dtype), dtype),
        Verdict("failed", "wrong_value", severity, "output", mismatch=mismatch),
        Cause(trigger, f"abs: wrong values {trigger}", ("input is contiguous",), (dtype,)),
        minimized,
        9,
        10,
        Place("cpu", "x86_64", "node", {"torch": "2.13.0"}, "x86_64", "cpu"),
        datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC),
    )
