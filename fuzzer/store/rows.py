"""Between a failure and its Parquet row. Tensors are raw bytes, so they come back bit for bit."""

import json
import math
from datetime import UTC, datetime
from typing import Any

import numpy as np

from fuzzer.model.case import Case, Layout, Operand
from fuzzer.model.failure import Cause, Failure, KernelRef, Place
from fuzzer.model.realism import oddity
from fuzzer.model.report import Cell, Tally
from fuzzer.model.verdict import STATUSES, Mismatch, Verdict
from fuzzer.refs.encoding import bits_dtype, decode, encode
from fuzzer.refs.rounding import Array

Row = dict[str, Any]

_MEASURES = ("max_ulp", "excess", "rel_l1", "rel_l2", "rel_linf")


def failure_row(failure: Failure) -> Row:
    verdict, cause, place = failure.verdict, failure.cause, failure.place
    return {
        "finding": failure.finding,
        "title": as_text(cause.title),
        "kernel": failure.kernel.name,
        "kernel_path": failure.kernel.path,
        "backend": failure.kernel.backend,
        "op": failure.case.op,
        "kind": verdict.kind,
        "severity": verdict.severity,
        "output": verdict.output,
        "message": as_text(verdict.message),
        "trigger": cause.trigger,
        "fingerprint": failure.fingerprint,
        "fault": failure.fault,
        "effect": verdict.effect or verdict.kind,
        "cause": cause.category or None,
        "reason": verdict.reason,
        "source": as_text(verdict.source),
        "function": as_text(failure.kernel.function),
        "posed_problem": failure.kernel.problem or None,
        "family": failure.family,
        "needs": list(map(as_text, cause.needs)) if cause.category else None,
        "severities": list(cause.severities.items()),
        "oddity": oddity(failure.case, verdict.mismatch),
        "calling": failure.calling,
        "numel": failure.case.numel,
        **_call_row(failure.case),
        "earlier_calls": [_call_row(case) for case in failure.case.earlier],
        **(_mismatch_row(verdict.mismatch) if verdict.mismatch else dict.fromkeys(_MEASURES)),
        "passes_when": cause.passes,
        "failing_dtypes": cause.dtypes,
        "limit": cause.limit,
        "passes_on": cause.passes_on,
        "fails_on": cause.fails_on,
        "minimized": failure.minimized,
        "reproduced": failure.reproduced,
        "tries": failure.tries,
        "versions": place.versions,
        "device": place.device,
        "hardware": place.hardware,
        "node": place.node,
        "accelerator": place.accelerator or place.hardware,
        "unit": place.unit or place.device,
        "time": failure.time,
    }


def row_failure(row: Row) -> Failure:
    earlier = tuple(_row_call(row["op"], call) for call in row["earlier_calls"])
    verdict = Verdict(
        "failed",
        row["kind"],
        row["severity"],
        row["output"],
        message=row["message"],
        mismatch=_row_mismatch(row) if row["actual_data"] is not None else None,
        source=row["source"] or "",
        reason=row["reason"] or "",
        effect=row["effect"] if row["effect"] != row["kind"] else "",
    )
    return Failure(
        KernelRef(
            row["op"],
            row["backend"],
            row["kernel"],
            row["kernel_path"],
            row["function"] or "",
            row["posed_problem"] or "",
        ),
        _row_call(row["op"], row, earlier),
        verdict,
        Cause(
            row["trigger"],
            row["title"],
            tuple(row["passes_when"]),
            tuple(row["failing_dtypes"]),
            row["limit"],
            tuple(row["passes_on"]),
            tuple(row["fails_on"]),
            row["cause"] or "",
            tuple(row["needs"] or ()),
            dict(row["severities"] or ()),
        ),
        row["minimized"],
        row["reproduced"],
        row["tries"],
        Place(
            row["device"],
            row["hardware"],
            row["node"],
            dict(row["versions"]),
            row["accelerator"],
            row["unit"],
        ),
        row["time"],
        row["fingerprint"],
        row["calling"],
    )


def _call_row(case: Case) -> Row:
    inputs = [
        {
            "name": name,
            "dtype": operand.dtype,
            "shape": operand.shape,
            "strides": operand.layout.strides,
            "offset": operand.layout.offset,
            "layout": operand.layout.kind,
            "data": _bytes(operand.values, operand.dtype),
            "requires_grad": operand.grad,
            "masks": operand.masks,
            "as_scalar": operand.as_scalar,
        }
        for name, operand in case.tensors.items()
    ]
    return {
        "direction": case.direction,
        "dtype": case.dtype,
        "result_dtype": case.result_dtype,
        "inputs": inputs,
        "arguments": json.dumps(case.arguments),
        "inplace": case.inplace,
        "poison": case.poison,
        "config": case.config,
    }


def _row_call(op: str, row: Row, earlier: tuple[Case, ...] = ()) -> Case:
    tensors = {
        t["name"]: Operand(
            t["dtype"],
            _values(t["data"], t["dtype"], t["shape"]),
            Layout(t["layout"], tuple(t["strides"]), t["offset"]),
            t["requires_grad"],
            t["masks"],
            t["as_scalar"],
        )
        for t in row["inputs"]
    }
    loaded = json.loads(row["arguments"])
    arguments = {name: tuple(v) if isinstance(v, list) else v for name, v in loaded.items()}
    plain = {n: row[n] for n in ("direction", "dtype", "result_dtype", "inplace", "poison")}
    config = dict(row["config"])
    return Case(op, tensors=tensors, arguments=arguments, earlier=earlier, config=config, **plain)


def _mismatch_row(mismatch: Mismatch) -> Row:
    measures = {name: getattr(mismatch, name) for name in _MEASURES}
    return {name: None if math.isnan(value) else value for name, value in measures.items()} | {
        "worst_index": mismatch.worst,
        "got": float(mismatch.actual[mismatch.worst]),
        "expected": float(mismatch.expected[mismatch.worst]),
        "output_dtype": mismatch.dtype,
        "output_shape": mismatch.actual.shape,
        "actual_data": _bytes(mismatch.actual, mismatch.dtype),
        "expected_data": _bytes(mismatch.expected, "float64"),
        "allowance_data": _bytes(mismatch.allowance, "float64"),
    }


def _row_mismatch(row: Row) -> Mismatch:
    dtype, shape = row["output_dtype"], row["output_shape"]
    return Mismatch(
        dtype,
        _values(row["actual_data"], dtype, shape),
        _values(row["expected_data"], "float64", shape),
        _values(row["allowance_data"], "float64", shape),
        tuple(row["worst_index"]),
        *(math.nan if row[name] is None else row[name] for name in _MEASURES),
    )


def coverage_row(cell: Cell, tally: Tally) -> Row:
    return {
        **cell._asdict(),
        "cases": tally.cases,
        "elements": tally.elements,
        **{status: tally.verdicts[status] for status in STATUSES},
        "ulp_histogram": tally.ulp_histogram,
        "norm_histogram": tally.norm_histogram,
        "caught": tally.caught if math.isfinite(tally.caught) else None,
    }


def retrial_row(finding: str, accelerator: str, verdict: Verdict) -> Row:
    outcome = {"verdict": verdict.status, "severity": verdict.severity if verdict.failed else None}
    return {"finding": finding, "accelerator": accelerator, **outcome, "time": datetime.now(UTC)}


def as_text(text: str) -> str:
    """An exception's text may hold lone surrogates, which Parquet's UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def _bytes(values: Array, dtype: str) -> bytes:
    return encode(np.asarray(values), dtype).tobytes()


def _values(data: bytes, dtype: str, shape: list[int]) -> Array:
    return decode(np.frombuffer(data, bits_dtype(dtype)), dtype).reshape(shape)
