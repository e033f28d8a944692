"""Judges a case in an integer, bool or complex dtype."""

from typing import Any

import numpy as np

from fuzzer.execute.buffers import unwritten_bits
from fuzzer.execute.run import Outcome, Result
from fuzzer.model.case import OUTPUT, Case
from fuzzer.model.verdict import UNUSUAL, Mismatch, Verdict, fault
from fuzzer.oracle.compare import Comparison, describe, worst_element
from fuzzer.oracle.decisive import GROSS, SLIGHT, UNREALISTIC, least_error
from fuzzer.refs.dtypes import DTYPES
from fuzzer.refs.encoding import decode
from fuzzer.refs.formats import FORMATS, Format
from fuzzer.refs.ops import Op, Variant
from fuzzer.refs.rounding import Array, held_by

_ROUNDINGS = 16  # of the result's modulus, and of each input's parts
_MOST_REALISTIC = 2.0**20  # of a modulus, and of its reciprocal
_ON_A_CUT = "an input has a part of -0, whose sign chooses the side of a branch cut"


def judge_variant(op: Op, case: Case, outcome: Outcome) -> Verdict:
    variant, result = op.variants[case.dtype], outcome.results.get(OUTPUT, Result("nothing"))
    is_complex = DTYPES[case.dtype].kind == "complex"
    wide = np.clongdouble if is_complex else np.int64
    inputs = {
        n: t.values.astype(wide) if t.dtype == case.dtype else t.values
        for n, t in case.inputs.items()
    }
    expected = _evaluate(variant, case, inputs)
    if result.bits is None or result.dtype != case.result_dtype:
        return fault(
            case, "wrong_dtype", f"{OUTPUT} is {result.dtype}, not {case.result_dtype}", OUTPUT
        )
    if result.bits.shape != expected.shape:
        shapes = f"{list(result.bits.shape)}, not {list(expected.shape)}"
        return fault(case, "wrong_shape", f"{OUTPUT} has shape {shapes}", OUTPUT)
    got = decode(result.bits, result.dtype)
    if is_complex:
        return _of_complex(variant, case, inputs, got, expected)
    right = held_by(expected, result.dtype)
    if not (wrong := np.asarray(got != right)).any():
        return Verdict("passed", max_ulp=0, rel_l2=0)
    is_unwritten = (
        result.dtype != "bool" and (result.bits[wrong] == unwritten_bits(result.dtype)).all()
    )
    kind = "unwritten" if is_unwritten and wrong.sum() > 1 else "wrong_value"
    return Verdict(
        "failed", kind, "error", OUTPUT, mismatch=exact_mismatch(result.dtype, got, right, wrong)
    )


def exact_mismatch(
    dtype: str, got: Array, right: Array, wrong: Array, allowance: Any = 0.0
) -> Mismatch:
    worst, nan = worst_element(np.asarray(wrong * 2.0), np.asarray(True)), float("nan")
    allowances = np.broadcast_to(allowance, got.shape)
    return Mismatch(dtype, got, right, allowances, worst, nan, np.inf, nan, nan, nan)


def _evaluate(variant: Variant, case: Case, inputs: dict[str, Array]) -> Array:
    arguments = {name: v for name, v in case.arguments.items() if name in variant.parameters}
    return np.asarray(variant.reference(**inputs, **arguments))


def _of_complex(
    variant: Variant, case: Case, inputs: dict[str, Array], got: Array, exact: Array
) -> Verdict:
    """An error counts against the modulus: no algorithm gets a small part right by itself."""
    fmt = FORMATS[DTYPES[case.dtype].part]
    allowance = _allowance(variant, case, inputs, exact, fmt)
    is_judged = np.isfinite(allowance) & (np.abs(exact) < fmt.largest)
    comparison = Comparison(_parts(got), _parts(exact), fmt).excusing(~is_judged[..., None])
    allowances = np.where(is_judged, allowance, np.inf)[..., None]
    if not np.iscomplexobj(got):
        comparison = Comparison(got, exact.astype(float), fmt).excusing(~is_judged)
        allowances = allowances[..., 0]
    ratios = comparison.ratios(allowances)
    measures = {
        "rel_l2": comparison.rel_l2,
        "max_ulp": float(ratios.max(initial=0)) * _ROUNDINGS / 2,
    }
    if not (ratios > 1).any():
        proves = comparison.proves_something(allowances)
        return Verdict("passed" if proves else "inconclusive", **measures)  # type: ignore[arg-type]
    # Many libraries reach an inverse function through a logarithm, which loses all below u.
    size = (
        np.abs(exact).max(initial=1, where=is_judged)
        if variant.sums
        else np.maximum(np.abs(exact), 1)
    )
    bar = np.maximum(
        GROSS * allowances,
        np.reshape(least_error(fmt) * size, allowances.shape if np.ndim(size) else ()),
    )
    gross = comparison.ratios(bar.astype(float)) >= 1
    reason = _why_indecisive(case, exact, is_judged) if gross.any() else SLIGHT
    worst = worst_element(ratios, gross)
    kind = (
        "wrong_value"
        if np.isfinite(comparison.got[worst])
        else "nan"
        if np.isnan(comparison.got[worst])
        else "infinity"
    )
    severity: Any = "accuracy" if reason == SLIGHT else "edge" if reason else "error"
    mismatch = describe(comparison, np.broadcast_to(allowances, ratios.shape), worst)
    return Verdict("failed", kind, severity, OUTPUT, mismatch=mismatch, reason=reason, **measures)  # type: ignore[arg-type]


def _why_indecisive(case: Case, exact: Array, is_judged: Array) -> str:
    values = [t.values for t in case.inputs.values() if t.dtype == case.dtype]
    if not case.is_ordinary:
        return UNUSUAL
    if any((np.signbit(parts := _parts(v)) & (parts == 0)).any() for v in values):
        return _ON_A_CUT
    sizes = [np.abs(v) for v in (*values, exact[is_judged])]
    is_realistic = all(((s == 0) | (np.maximum(s, 1 / s) < _MOST_REALISTIC)).all() for s in sizes)
    return "" if is_realistic else UNREALISTIC


def _parts(values: Array) -> Array:
    return np.stack([values.real, values.imag], -1).astype(float)


def _allowance(
    variant: Variant, case: Case, inputs: dict[str, Array], exact: Array, fmt: Format
) -> Array:
    unit, own = _ROUNDINGS * fmt.unit_roundoff, [n for n, v in inputs.items() if np.iscomplexobj(v)]
    if variant.sums:
        return np.asarray(
            unit * _sum_bound(variant, case, inputs, exact) + fmt.smallest_normal, float
        )
    moves = np.zeros(exact.shape, np.longdouble)
    # Scaling a part keeps its sign, and so stays on the same side of any cut.
    for name in own:
        for real, imaginary in ((unit, 0), (-unit, 0), (0, unit), (0, -unit)):
            moved = inputs[name].copy()
            moved.real, moved.imag = moved.real * (1 + real), moved.imag * (1 + imaginary)
            moves += np.abs(_evaluate(variant, case, inputs | {name: moved}) - exact) / 2
    return np.asarray(moves + unit * np.abs(exact) + fmt.smallest_normal, float)


def _sum_bound(variant: Variant, case: Case, inputs: dict[str, Array], exact: Array) -> Array:
    """As for real sums, in roundings. A transform spreads its error over its whole row."""
    sizes = np.abs(_evaluate(variant, case, {name: np.abs(v) for name, v in inputs.items()}))
    count = max(max(values.shape, default=1) for values in inputs.values())
    if "norm" in variant.parameters:
        peaks = sizes.max(case.arguments.get("dim", -1), keepdims=True)
        return np.asarray(np.broadcast_to(peaks, exact.shape) * (1 + np.log2(count)) / 4)
    count = max(count, next(iter(inputs.values())).size // max(exact.size, 1))
    return np.asarray(sizes * (1 + np.sqrt(count)) / 4 + np.abs(exact) * count / _ROUNDINGS)
