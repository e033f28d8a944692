"""Judges an outcome, cheapest check first."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.execute.buffers import TORCH_DTYPES, unwritten_bits
from fuzzer.execute.run import Outcome, Result, is_readable
from fuzzer.judge.bias import bias
from fuzzer.judge.compare import Breach, Comparison, Within, describe, worst_element
from fuzzer.judge.composite import CompositeOracle, expected_results
from fuzzer.judge.concessions import narrow_format
from fuzzer.judge.misbehaviour import misbehaviour
from fuzzer.judge.pointwise import PointwiseOracle
from fuzzer.judge.rigor import CONFIRMING, Rigor
from fuzzer.judge.tiles import Cuts, Tiles, tiles_of
from fuzzer.model.case import Case, gradient_of
from fuzzer.model.leeway import NO_LEEWAY, Leeway
from fuzzer.model.verdict import Mismatch, Severity, Verdict, fault
from fuzzer.model.work import Settings
from fuzzer.refs.encoding import decode
from fuzzer.refs.errors import Undefined
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.ops import USER_FAMILY, Composite, Op
from fuzzer.refs.rounding import Array


@np.errstate(all="ignore")
def judge(
    op: Op, case: Case, outcome: Outcome, rigor: Rigor = CONFIRMING, leeway: Leeway = NO_LEEWAY
) -> Verdict:
    verdict = misbehaviour(case, outcome)
    try:
        if verdict and verdict.failed and op.family == USER_FAMILY:
            expected_results(op, case)  # a kernel may do anything where the op has no value
        if verdict and verdict.kind == "exception" and _is_wholly_masked(op, case):
            return replace(verdict, severity="edge")
        if verdict:
            return verdict
        if tiles := tiles_of(op, case):
            return _judge_huge(op, tiles, case, outcome, rigor, leeway)
        return _judge_results(op, case, outcome, rigor, leeway)
    except Undefined as error:
        return Verdict("inconclusive", message=f"the reference has no value here: {error}")


@np.errstate(all="ignore")
def judge_tiles(
    op: Op,
    tiles: Tiles,
    tensors: Mapping[str, Tensor],
    results: Mapping[str, Any],
    rigor: Rigor,
    leeway: Leeway,
    memory: int = Settings.case_memory_bytes,
) -> tuple[Verdict, Cuts]:
    """The gravest verdict on a tile, and that tile."""
    for name in (*tiles.results, *results):
        if not is_readable(results.get(name)):
            return fault(tiles.case, "wrong_dtype", f"{name} is no dense tensor", name), {}
        if (shape := list(results[name].shape)) != list(tiles.shapes[name]):
            message = f"{name} has shape {shape}, not {list(tiles.shapes[name])}"
            return fault(tiles.case, "wrong_shape", message, name), {}
    judged = [(Verdict("inconclusive"), Cuts())]
    for position, name in enumerate(tiles.results):
        for cuts in tiles.worst(name, tensors, results[name], memory):
            small = tiles.small_case(name, tensors, results, cuts)
            verdict = replace(_judge_results(op, *small, rigor, leeway), position=position)
            if verdict.failed and verdict.severity == "error":
                return verdict, cuts
            judged.append((verdict, cuts))
    return max(judged, key=lambda each: (each[0].failed, each[0].status == "passed"))


def _judge_huge(
    op: Op, tiles: Tiles, case: Case, outcome: Outcome, rigor: Rigor, leeway: Leeway
) -> Verdict:
    tensors = {name: torch.from_numpy(operand.values) for name, operand in case.tensors.items()}
    results = {
        name: torch.from_numpy(result.bits).view(TORCH_DTYPES[result.dtype])
        for name, result in outcome.results.items()
        if result.bits is not None
    }
    verdict, cuts = judge_tiles(op, tiles, tensors, results, rigor, leeway)
    if not (tile := verdict.mismatch):
        return verdict
    # Outside the tile nothing is claimed.
    actual = results[verdict.output].double().numpy()
    index = tiles.index(verdict.output, actual.shape, cuts)
    expected, allowance = actual.copy(), np.full(actual.shape, np.inf)
    expected[index], allowance[index] = tile.expected, tile.allowance
    worst = tuple((cut.start or 0) + at for cut, at in zip(index, tile.worst, strict=True))
    whole = replace(tile, actual=actual, expected=expected, allowance=allowance, worst=worst)
    return replace(verdict, mismatch=whole)


def _is_wholly_masked(op: Op, case: Case) -> bool:
    """Whether masks leave some result without a value, as for a softmax of nothing but -inf."""
    masked = any(t.masks and np.isneginf(t.values).any() for t in case.tensors.values())
    if not (masked and isinstance(op.facts, Composite)):
        return False
    return any(np.isnan(output).any() for output in expected_results(op, case)[0].values())


def _judge_results(op: Op, case: Case, outcome: Outcome, rigor: Rigor, leeway: Leeway) -> Verdict:
    oracle = (
        CompositeOracle(op, op.facts, case, rigor, leeway)
        if isinstance(op.facts, Composite)
        else PointwiseOracle(op, op.facts, case, rigor, leeway)
    )
    got, dtypes = {}, {}
    wanted = oracle.outputs if isinstance(oracle, CompositeOracle) and oracle.facts.admits else {}
    for name, expected in (wanted | oracle.expected).items():
        result = outcome.results.get(name, Result("nothing"))
        allowed = result_dtypes(op, case, name, expected)
        if result.bits is None or result.dtype not in allowed:
            return fault(case, "wrong_dtype", f"{name} is {result.dtype}, not {allowed[0]}", name)
        if result.bits.shape != expected.shape:
            shapes = f"{list(result.bits.shape)}, not {list(expected.shape)}"
            return fault(case, "wrong_shape", f"{name} has shape {shapes}", name)
        got[name], dtypes[name] = decode(result.bits, result.dtype), result.dtype
    if isinstance(oracle, CompositeOracle):
        admitted = oracle.admit(got)
        assessment = oracle.assess(got, dtypes, admitted)
        if isinstance(assessment, Within) and len(admitted) > len(assessment.comparisons):
            admitted = oracle.admit_integers(got, admitted)
            if verdict := _wrong_integers(case, got, admitted):
                return verdict
    else:
        assessment = oracle.assess(got, dtypes)
    if isinstance(assessment, Breach):
        return _failed(case, assessment, outcome, list(got).index(assessment.name))
    # Only where the last rounding is the whole error does a lean say how that was done.
    truncates = leeway.precision == "tf32" and isinstance(op.facts, Composite)
    may_lean = truncates or narrow_format(leeway, case.dtype) or (leeway.ulps or 0) > 0.5
    return (None if may_lean else _biased(case, assessment)) or Verdict(
        "passed" if assessment.conclusive else "inconclusive",
        max_ulp=max((c.max_ulp for c in assessment.comparisons.values()), default=0),
        rel_l2=max((c.rel_l2 for c in assessment.comparisons.values()), default=0),
        closeness=assessment.closeness,
    )


def result_dtypes(op: Op, case: Case, name: str, expected: Array) -> tuple[str, ...]:
    """Those that a result may have, the usual one first."""
    for parameter, operand in case.tensors.items():
        if name == gradient_of(parameter) or (name == parameter and name in op.parameters):
            return (operand.dtype,)
    if expected.dtype != np.float64:
        return (expected.dtype.name,)
    if not isinstance(op.facts, Composite):
        return (case.result_dtype,)
    wide = (FORMATS[case.result_dtype].compute.name,) if name in op.facts.statistics else ()
    return case.result_dtype, *wide, *op.facts.dtypes.get(name, ())


def _failed(case: Case, breach: Breach, outcome: Outcome, position: int) -> Verdict:
    comparison = breach.comparison
    representable = comparison.holdable & breach.in_range
    # A mask may pass through to its own place in the result. A wholly masked reduction is an edge.
    if any(t.masks and t.shape == comparison.got.shape for t in case.tensors.values()):
        representable |= (comparison.expected == -np.inf) & breach.in_range
    worst = worst_element(comparison.ratios(breach.allowance), representable)
    severity: Severity = "accuracy"
    if breach.lenient:
        severity = "error" if representable[worst] and case.is_ordinary else "edge"
    return Verdict(
        "failed",
        _kind(comparison, outcome.results[breach.name], worst),
        severity,
        breach.name,
        position,
        mismatch=describe(comparison, breach.allowance, worst),
        max_ulp=comparison.max_ulp,
        rel_l2=comparison.rel_l2,
    )


def _kind(comparison: Comparison, result: Result, worst: tuple[int, ...]) -> str:
    assert result.bits is not None
    got = comparison.got[worst]
    if np.isnan(got):
        marked = comparison.fmt.bits > 8 and result.bits[worst] == unwritten_bits(result.dtype)
        return "unwritten" if marked else "nan"
    if np.isinf(got):
        return "infinity"
    return "wrong_value" if comparison.holdable[worst] else "finite"


def _wrong_integers(
    case: Case, got: dict[str, Array], expected: dict[str, Array]
) -> Verdict | None:
    for position, (name, right) in enumerate(expected.items()):
        if right.dtype != np.float64 and (wrong := got[name] != right).any():
            worst = worst_element(np.asarray(wrong * 2.0), np.asarray(True))
            nan = float("nan")
            none = np.zeros(right.shape)
            mismatch = Mismatch(
                right.dtype.name, got[name], right, none, worst, nan, np.inf, nan, nan, nan
            )
            severity: Severity = "error" if case.is_ordinary else "edge"
            return Verdict("failed", "wrong_value", severity, name, position, mismatch=mismatch)
    return None


def _biased(case: Case, within: Within) -> Verdict | None:
    for position, (name, comparison) in enumerate(within.comparisons.items()):
        if name in within.fitted:  # what is left of the errors lies on one side by construction
            continue
        if found := bias(comparison, (t.values for t in case.tensors.values())):
            severity, message = found
            if severity == "error" and not case.is_ordinary:
                severity = "edge"
            half_ulp = comparison.gap / 2
            worst = worst_element(comparison.ratios(half_ulp), np.abs(comparison.ulps) <= 1)
            mismatch = describe(comparison, half_ulp, worst)
            errors = comparison.max_ulp, comparison.rel_l2
            return Verdict("failed", "bias", severity, name, position, message, mismatch, *errors)
    return None
