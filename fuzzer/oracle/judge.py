"""Judges an outcome, cheapest check first."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.execute.buffers import TORCH_DTYPES, unwritten_bits
from fuzzer.execute.run import Outcome, Result, is_readable
from fuzzer.model.case import OUTPUT, Case, gradient_of
from fuzzer.model.contract import NO_CONTRACT, PrecisionContract
from fuzzer.model.realism import is_realistic
from fuzzer.model.verdict import UNUSUAL, Verdict, fault
from fuzzer.model.work import Settings
from fuzzer.oracle.baseline import Baseline
from fuzzer.oracle.bias import bias
from fuzzer.oracle.codes import wrong_codes
from fuzzer.oracle.compare import Breach, Comparison, Within, describe, worst_element
from fuzzer.oracle.composite import CompositeOracle
from fuzzer.oracle.composite_answers import Answers, expected_results
from fuzzer.oracle.contract import narrow_format
from fuzzer.oracle.decisive import UNDEFINED, UNREALISTIC
from fuzzer.oracle.indices import invalid_index
from fuzzer.oracle.misbehaviour import misbehaviour
from fuzzer.oracle.pointwise import PointwiseOracle
from fuzzer.oracle.sample_budget import CONFIRMING, DEEP_TENSORS, QUICK_ERRORS_ONLY, SampleBudget
from fuzzer.oracle.sampling import judge_samples
from fuzzer.oracle.tiles import Cuts, Tiles, tiles_of
from fuzzer.oracle.unread import without_unread_nan
from fuzzer.oracle.variants import exact_mismatch, judge_variant
from fuzzer.refs.dtypes import holds_floats, is_code, is_float
from fuzzer.refs.encoding import decode
from fuzzer.refs.errors import Undefined
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.ops import USER_FAMILY, Composite, Op
from fuzzer.refs.rounding import Array

_HOST = torch.device("cpu")
_UNREAD = "every NaN in the inputs is where the reference does not read"


@np.errstate(all="ignore")
def judge(
    op: Op,
    case: Case,
    outcome: Outcome,
    sampling: SampleBudget = CONFIRMING,
    contract: PrecisionContract = NO_CONTRACT,
    device: torch.device = _HOST,
) -> Verdict:
    """`device` is the one that gave the outcome."""
    baseline = Baseline(op, case, device) if op.family == USER_FAMILY else None
    if baseline and len(case.tensors) > DEEP_TENSORS:
        sampling = QUICK_ERRORS_ONLY
    try:
        verdict = _misbehaved(op, case, outcome)
        if case.dtype in op.variants:
            return verdict or judge_variant(op, case, outcome)
        verdict = verdict or Judge(op, sampling, contract, baseline).of(case, outcome)
        if verdict.reason == UNUSUAL and (plain := without_unread_nan(op, case)):
            again = judge(op, plain, outcome, sampling, contract, device)
            return replace(again, message=again.message or _UNREAD) if again.is_error else verdict
    except Undefined as error:
        return Verdict("inconclusive", message=f"the reference has no value here: {error}")
    if baseline and verdict.is_error and baseline.does_the_same(verdict, outcome):
        reason = f"the reference, run as it is in {case.dtype}, does the same"
        return replace(verdict, severity="edge", reason=reason)
    return verdict


def _misbehaved(op: Op, case: Case, outcome: Outcome) -> Verdict | None:
    verdict = misbehaviour(case, outcome)
    if verdict and verdict.failed and op.family == USER_FAMILY:
        expected_results(op, case)  # a kernel may do anything where the op has no value
    if verdict and verdict.kind == "exception" and _is_wholly_masked(op, case):
        return replace(verdict, severity="edge", reason=UNDEFINED)
    return verdict


@dataclass
class Judge:
    op: Op
    sampling: SampleBudget
    contract: PrecisionContract
    baseline: Baseline | None = None

    @np.errstate(all="ignore")
    def of_tiles(
        self, tiles: Tiles, tensors: Mapping[str, Tensor], results: Mapping[str, Any], memory: int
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
                verdict = replace(self._results(*small), position=position)
                if verdict.is_error:
                    return verdict, cuts
                judged.append((verdict, cuts))
        return max(judged, key=lambda each: (each[0].failed, each[0].status == "passed"))

    def of(self, case: Case, outcome: Outcome) -> Verdict:
        if not (tiles := tiles_of(self.op, case)):
            return self._results(case, outcome)
        tensors = {name: torch.from_numpy(operand.values) for name, operand in case.tensors.items()}
        results = {
            name: torch.from_numpy(result.bits).view(TORCH_DTYPES[result.dtype])
            for name, result in outcome.results.items()
            if result.bits is not None
        }
        verdict, cuts = self.of_tiles(tiles, tensors, results, Settings.case_memory_bytes)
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

    def _results(self, case: Case, outcome: Outcome) -> Verdict:
        op, sampling, contract = self.op, self.sampling, self.contract
        oracle: Answers | PointwiseOracle
        if isinstance(op.facts, Composite):
            oracle = Answers(op, op.facts, case, contract)
        else:
            oracle = PointwiseOracle(op, op.facts, case, sampling, contract)
        got, dtypes = {}, {}
        wanted = oracle.outputs if isinstance(oracle, Answers) and op.needs_outputs else {}
        for name, expected in (wanted | oracle.expected).items():
            result = outcome.results.get(name, Result("nothing"))
            allowed = result_dtypes(op, case, name, expected)
            if result.bits is None or result.dtype not in allowed:
                return fault(
                    case, "wrong_dtype", f"{name} is {result.dtype}, not {allowed[0]}", name
                )
            if result.bits.shape != expected.shape:
                shapes = f"{list(result.bits.shape)}, not {list(expected.shape)}"
                return fault(case, "wrong_shape", f"{name} has shape {shapes}", name)
            got[name], dtypes[name] = decode(result.bits, result.dtype), result.dtype
        if isinstance(oracle, Answers):
            if op.samples:
                return _if_realistic(
                    judge_samples(op, case, got[OUTPUT], dtypes[OUTPUT]), case, contract
                )
            admitted = oracle.admit(got)
            if any(name in admitted for name in op.codes):
                if verdict := wrong_codes(oracle, got, dtypes, 2 * sampling.most):
                    return _if_realistic(verdict, case, contract)
                admitted = {name: v for name, v in admitted.items() if name not in op.codes}
                if not admitted:
                    return Verdict("passed" if any(map(np.any, got.values())) else "inconclusive")
            assessment = CompositeOracle(oracle, sampling, contract, self.baseline).assess(
                got, dtypes, admitted
            )
            is_error = isinstance(assessment, Breach) and assessment.severity == "error"
            if not is_error and any(not is_float(dtypes[name]) for name in admitted):
                right = oracle.admit_integers(got, admitted, 2 * sampling.most)
                verdict = _wrong_integers(case, got, right, contract)
                if not (verdict and verdict.is_error):
                    verdict = invalid_index(op, case, got, oracle.expected) or verdict
                if verdict and (verdict.is_error or isinstance(assessment, Within)):
                    return verdict
        else:
            assessment = oracle.assess(got, dtypes)
        if isinstance(assessment, Breach):
            return _failed(assessment, outcome, list(got).index(assessment.name))
        # Only where the last rounding is the whole error does a lean say how that was done.
        truncates = contract.precision == "tf32" and isinstance(op.facts, Composite)
        may_lean = truncates or narrow_format(contract, case.dtype) or (contract.ulps or 0) > 0.5
        return (None if may_lean else _biased(case, assessment, contract)) or Verdict(
            "passed" if assessment.conclusive else "inconclusive",
            max_ulp=max((c.max_ulp for c in assessment.comparisons.values()), default=0),
            rel_l2=max((c.rel_l2 for c in assessment.comparisons.values()), default=0),
            closeness=assessment.closeness,
        )


def _is_wholly_masked(op: Op, case: Case) -> bool:
    """Whether masks leave some result without a value, as for a softmax of nothing but -inf."""
    masked = any(t.masks and np.isneginf(t.values).any() for t in case.tensors.values())
    if not (masked and isinstance(op.facts, Composite)):
        return False
    return any(np.isnan(output).any() for output in expected_results(op, case)[0].values())


def result_dtypes(op: Op, case: Case, name: str, expected: Array) -> tuple[str, ...]:
    """Those that a result may have, the usual one first."""
    for parameter, operand in case.tensors.items():
        if name == gradient_of(parameter) or (name == parameter and name in op.parameters):
            return (operand.dtype,)
    own = tuple(op.facts.dtypes.get(name, ())) if isinstance(op.facts, Composite) else ()
    if own and (is_code(own[0]) or not is_float(own[0])):
        return own
    if not holds_floats(expected):
        return (expected.dtype.name,)
    if not isinstance(op.facts, Composite):
        return (case.result_dtype,)
    wide = (FORMATS[case.result_dtype].compute.name,) if name in op.facts.statistics else ()
    return case.result_dtype, *wide, *own


def _failed(breach: Breach, outcome: Outcome, position: int) -> Verdict:
    comparison, result = breach.comparison, outcome.results[breach.name]
    kind = _kind(comparison, breach.worst)
    if breach.reason or breach.severity == "error":
        assert result.bits is not None
        marked = comparison.fmt.bits > 8 and result.bits == unwritten_bits(result.dtype)
        if (unwritten := marked & (comparison.ratios(breach.allowance) > 1)).any():
            # A memory fault is no matter of rounding, whatever the inputs.
            worst, kind = worst_element(unwritten * 2.0, unwritten), "unwritten"
            breach = replace(breach, worst=worst, severity="error", reason="", grossness=np.inf)
    return Verdict(
        "failed",
        kind,
        breach.severity,
        breach.name,
        position,
        mismatch=describe(comparison, breach.allowance, breach.worst),
        max_ulp=comparison.max_ulp,
        rel_l2=comparison.rel_l2,
        reason=breach.reason,
        grossness=breach.grossness,
    )


def _kind(comparison: Comparison, worst: tuple[int, ...]) -> str:
    got = comparison.got[worst]
    if not np.isfinite(got):
        return "nan" if np.isnan(got) else "infinity"
    return "wrong_value" if comparison.holdable[worst] else "finite"


def _if_realistic(verdict: Verdict, case: Case, contract: PrecisionContract) -> Verdict:
    """For an error that has no size to be gross by."""
    if verdict.is_error and not (case.is_ordinary and is_realistic(case, contract)):
        return replace(
            verdict, severity="edge", reason=UNREALISTIC if case.is_ordinary else UNUSUAL
        )
    return verdict


def _wrong_integers(
    case: Case, got: dict[str, Array], expected: dict[str, Array], contract: PrecisionContract
) -> Verdict | None:
    for position, (name, right) in enumerate(expected.items()):
        if not holds_floats(right) and (wrong := got[name] != right).any():
            mismatch = exact_mismatch(right.dtype.name, got[name], right, wrong)
            verdict = Verdict("failed", "wrong_value", "error", name, position, mismatch=mismatch)
            return _if_realistic(verdict, case, contract)
    return None


def _biased(case: Case, within: Within, contract: PrecisionContract) -> Verdict | None:
    for position, (name, comparison) in enumerate(within.comparisons.items()):
        if name in within.fitted:  # what is left of the errors lies on one side by construction
            continue
        if found := bias(comparison, (t.values for t in case.tensors.values())):
            severity, message = found
            half_ulp = comparison.gap / 2
            worst = worst_element(comparison.ratios(half_ulp), np.abs(comparison.ulps) <= 1)
            mismatch = describe(comparison, half_ulp, worst)
            errors = comparison.max_ulp, comparison.rel_l2
            verdict = Verdict(
                "failed", "bias", severity, name, position, message, mismatch, *errors
            )
            return _if_realistic(verdict, case, contract)
    return None
