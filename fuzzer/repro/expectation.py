"""The expression with which a script judges a result: what is wrong with it, or an empty text."""

import json
import math
import re

import numpy as np

from fuzzer.model.verdict import Mismatch, Verdict
from fuzzer.refs.dtypes import holds_floats, is_float
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import Array, round_to
from fuzzer.repro.excerpt import Excerpt
from fuzzer.repro.lists import Lists
from fuzzer.repro.literals import literal
from fuzzer.repro.tensors import known_dtype
from fuzzer.triage.pattern import wrong_elements

_MOST_ELEMENTS = 8
_SHARES_OFF = 4 * 2.0**-8  # as the oracle allows, for the shares of a gradient in bfloat16
_RMS_LIMIT = 0.7  # as the oracle's


@np.errstate(all="ignore")
def expectation(
    verdict: Verdict, result: str, excerpt: Excerpt, lists: Lists, has_ties: bool
) -> str:
    """`result` is the script's name for it. With ties, a gradient has many right values."""
    name, effect = literal(verdict.output), verdict.effect or verdict.kind
    wanted = re.sub(r"^.*, not ", "", verdict.message)
    if effect == "wrong_shape":
        shape = list(map(int, json.loads(wanted)))
        return f"{excerpt.piece('wrong_shape')}({name}, {result}, {shape})"
    if effect == "wrong_dtype":
        return f"{excerpt.piece('wrong_dtype')}({name}, {result}, {known_dtype(wanted)!r})"
    if effect == "invalid_index":
        if twice := re.search(r" at elements (\d+) and (\d+), which must differ$", verdict.message):
            return f"{excerpt.piece('repeated_index')}({name}, {result}, {twice[1]}, {twice[2]})"
        last = int(verdict.message.rpartition(" ")[2])
        return f"{excerpt.piece('stray_index')}({name}, {result}, {last})"
    if not verdict.mismatch:
        raise ValueError("it has no expected values")
    total = verdict.mismatch.expected.sum()
    allowed_total = _SHARES_OFF * abs(verdict.mismatch.expected).sum()
    if (
        has_ties
        and np.isfinite(total)
        and abs(verdict.mismatch.actual.sum() - total) > 2 * allowed_total > 0
    ):
        return f"{excerpt.piece('wrong_total')}({name}, {result}, {total:.6g}, {allowed_total:.3g})"
    function, at, expected, allowed, extra = _criterion(verdict, verdict.mismatch)
    if not is_float(verdict.mismatch.dtype):
        expected = verdict.mismatch.expected.ravel()[at].astype(np.int64)
    keywords = {
        "at": lists.of(at, "int64"),
        "expected": lists.of(expected, "float64" if holds_floats(expected) else "int64"),
        "ulps" if function == "leaning" else "allowed": lists.of(allowed, "float64"),
        **({"most": f"{extra:.4g}"} if extra else {}),
    }
    given = [name, result, *(f"{key}={text}" for key, text in keywords.items())]
    lines = "".join(f"\n    {text}," for text in given)
    one_line = ", ".join(given)
    return f"{excerpt.piece(function)}({one_line if len(one_line) < 76 else lines + chr(10)})"


def _criterion(verdict: Verdict, mismatch: Mismatch) -> tuple[str, Array, Array, Array, float]:
    got, allowed = mismatch.actual.ravel(), mismatch.allowance.ravel()
    expected = mismatch.expected.ravel().astype(np.float64)
    # Where several answers are right, the kernel's own is stored as the expected one.
    judged = (got != expected) & ~(np.isnan(got) & np.isnan(expected)) & ~np.isinf(allowed)
    if (verdict.effect or verdict.kind) == "bias":
        lean = (np.abs(got) - np.abs(expected)) / (2 * allowed)
        at = np.flatnonzero(judged & (np.abs(lean) <= 1.002))
        at = np.sort(at[np.unique(np.abs(expected[at]), return_index=True)[1]])
        return "leaning", at, expected[at], 2 * allowed[at], abs(lean[at].mean()) / 2
    if not (wrong := wrong_elements(mismatch).ravel()).any():
        at = np.flatnonzero(judged & np.isfinite(got - expected) & (allowed > 0))
        return (
            "too_large",
            at,
            expected[at],
            allowed[at],
            _RMS_LIMIT * math.sqrt(got.size / at.size),
        )
    distance = np.nan_to_num(np.abs(got - expected), nan=np.inf, posinf=np.inf)
    if verdict.kind == "flaky":  # another run may spoil other elements
        at = np.flatnonzero(judged | (np.isfinite(expected) & np.isfinite(allowed) & (allowed > 0)))
    else:
        at = np.flatnonzero(wrong)
        worst = np.ravel_multi_index(mismatch.worst, mismatch.actual.shape) if mismatch.worst else 0
        # Only the worst is sure to be as grave as the finding: the others may be past the range.
        at = at[(at == worst) | np.isfinite(_held(expected[at], mismatch.dtype))]
        at = np.sort(at[np.argsort(at != worst, kind="stable")[:_MOST_ELEMENTS]])
    held = _held(expected[at], mismatch.dtype)
    allowances = [_tidy(a, d) for a, d in zip(allowed[at], distance[at], strict=True)]
    return (
        "wrong_value",
        at,
        np.where(np.isfinite(held), expected[at], held),
        np.array(allowances),
        0,
    )


def _held(values: Array, dtype: str) -> Array:
    return round_to(values, FORMATS[dtype]) if is_float(dtype) else values


def _tidy(allowed: float, error: float) -> float:
    """Rounded up to as few digits as leave the error on its side of it."""
    for digits in range(1, 16):
        shown = float(f"{allowed * (1 + 0.5 * 10.0**-digits):.{digits}e}")
        if shown >= allowed and (shown < error or error <= allowed):
            return shown
    return allowed
