"""`check`: a short campaign on one kernel, in the caller's process."""

import math
import os
import secrets
import shlex
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

import torch

from fuzzer.api.budget import Spending
from fuzzer.api.in_process import InProcess
from fuzzer.api.memory import folder_of, recall, remember
from fuzzer.api.pairing import paired
from fuzzer.api.summary import (
    FORWARD_ONLY,
    Summary,
    block,
    caveats,
    judged_counts,
    plan_figures,
    ranked,
)
from fuzzer.campaign.regressions import FIXED, Replayed, as_replayed, dtypes_to_replay, known_lines
from fuzzer.execute.devices import describe_place, local_devices, made_current
from fuzzer.execute.kernel import home_of
from fuzzer.execute.patches import on_threads, own_graphs
from fuzzer.generate.draw import hypothesis_files_elsewhere
from fuzzer.kernels.binding import Declared, bind
from fuzzer.kernels.flattened import as_given
from fuzzer.kernels.identity import identity_of
from fuzzer.kernels.limits import Stated, refuse_strangers
from fuzzer.kernels.loading import DECLARING
from fuzzer.model.case import DIRECTIONS, Direction
from fuzzer.model.causes import evident_cause
from fuzzer.model.failure import USER, Cause, Failure, KernelRef
from fuzzer.model.quantities import size_in_bytes
from fuzzer.model.report import Report, shortfall
from fuzzer.model.verdict import KINDS, SEVERITIES, VALUE_KINDS, at_least
from fuzzer.model.work import Settings
from fuzzer.refs.errors import InputError, known_word
from fuzzer.refs.ops import Op
from fuzzer.search.runner import DeviceLost, Runner
from fuzzer.supervise.survey import targets_of
from fuzzer.triage.block import call_lines, headline, printable
from fuzzer.triage.findings import finding_of
from fuzzer.triage.known import Issue, read_known

_ALL_ZERO = ", since the reference gives nothing but zeros"
_TOO_DEEP = (
    ", since rounding alone can change the whole result. The model is too deep for a verdict"
)
_BLOCKS, _FLAKY_RUNS = 4, 96
_OPTIONS = (
    "inputs",
    "device",
    "cases",
    "duration",
    "seed",
    "direction",
    "fail_on",
    "timeout",
    "case_memory",
    "out",
    "known",
)


def kernel(
    op: str | Op | Callable[..., Any], *, inputs: Any = None, **limits: Unpack[Stated]
) -> Callable[[Callable[..., Any]], Declared]:
    """Declares a function as a kernel for an op, for `check` and for `ulpfuzz run --kernel`.

    With example `inputs`, `op` is a reference function or module.
    """
    if inputs is not None:
        return lambda function: paired(function, op, inputs, limits)
    if not isinstance(op, str | Op):
        raise InputError('@kernel needs the op; write it like @kernel("softmax")')
    return lambda function: Declared(function, op, limits)


def check(
    kernel: Callable[..., Any],
    op: str | Op | Callable[..., Any] | None = None,
    *,
    inputs: Any = None,
    device: str | torch.device | None = None,
    cases: int | None = None,
    duration: float | None = None,
    seed: int | None = None,
    direction: str | None = None,
    fail_on: str = "error",
    timeout: float = 10,
    case_memory: int | str | None = None,
    out: str | os.PathLike[str] | None = ".ulpfuzz",
    known: str | os.PathLike[str] | None = None,
    **limits: Unpack[Stated],
) -> Summary:
    """Fuzzes a kernel against the float64 reference of an op, and returns what was covered.

    With example `inputs`, `op` is a torch function or a module, and the kernel is one too.

    Raises `AssertionError` with the smallest failing case, and `ValueError` if it cannot test.
    Failures are kept under `out` and tried first the next time. Those in the file `known`, or else
    in an `ulpfuzz-known.toml` here, do not fail it. docs/python.md lists the limits.
    """
    __tracebackhide__ = True
    refuse_strangers(limits, _OPTIONS)
    if op is None and not isinstance(kernel, Declared):
        raise InputError('check needs the op; write it like check(my_kernel, "softmax")')
    if inputs is not None:
        declared = paired(kernel, op, inputs, limits)
    else:
        declared = Declared(kernel, kernel.op if op is None else op, limits)  # type: ignore[attr-defined,arg-type]
    for name, value in (("cases", cases), ("duration", duration), ("timeout", timeout)):
        if value is not None and not (isinstance(value, Real) and 0 < value < math.inf):
            raise InputError(f"{name}={value!r} is no number above zero; give one")
    if seed is not None and not (isinstance(seed, int) and seed >= 0):
        raise InputError(f"seed={seed!r} is no whole number from 0 up; give one")
    directions = (known_word("direction", direction, DIRECTIONS),) if direction else DIRECTIONS
    bound = bind(declared, declared.name)
    seed = secrets.randbelow(10**9) if seed is None else seed
    if (declaring := DECLARING.get()) is not None:
        declaring.append(declared)
        return Summary(declared.name, bound.op.name, "", seed, 0, {}, {}, (), (), (), {}, {}, {})
    place = str(device).strip().lower() if device else "cpu" if bound.on_host else None
    bar = known_word("severity", fail_on, SEVERITIES)
    settings = Settings(
        local_devices(place)[0],
        timeout_s=timeout,
        case_memory_bytes=_bytes_of(case_memory),
        is_case_memory_firm=case_memory is not None,
        shown_from=bar,
        screens=bar != "accuracy",
        threads=torch.get_num_threads(),
    )
    ref = KernelRef(
        bound.op.name, USER, declared.name, function=identity_of(as_given(declared.function))
    )
    if not (targets := list(targets_of(ref, bound, directions, settings))):
        raise InputError(f"{ref.op} has no gradient; leave out direction='backward'")
    folder = folder_of(Path(out).expanduser(), declared, bound) if out else None
    issues = read_known(known, or_default=True)
    located = replace(ref, path=home_of(as_given(declared.function)).get("file", ""))
    kept = recall(folder, ref) if folder else []  # here its warnings are not yet silenced

    def counts(failure: Failure) -> bool:
        is_known = issues.covering(replace(failure, kernel=located))
        return at_least(failure.verdict.severity, bar) and not is_known

    with (
        as_in_a_worker(settings, bound.may_use_dynamo),
        closing(InProcess(declared, bound, ref, settings, counts)) as host,
    ):
        runner = Runner(ref, bound, settings, host)
        try:
            replayed = _replay(
                runner, [i for i in issues.issues if i.is_about(located)], directions
            )
            issues = as_replayed(issues, replayed)
            stored = list(filter(counts, kept))
            old = _still_failing(runner, stored, directions, bar)
            host.stopping = any(failure.verdict.kind == "hang" for failure in old)
            (spending := Spending(runner, host, cases, duration)).search(targets, seed)
        except DeviceLost as lost:
            raise AssertionError(_lost_device(ref, str(lost), host)) from None
    failures = (failure for report in spending.reports.values() for failure in report.failures)
    met = [finding_of(replace(failure, kernel=located)) for failure in failures]
    remarks = tuple(map(printable, known_lines(replayed, met)))
    for remark in remarks:
        if remark.startswith(FIXED):
            warnings.warn(remark, stacklevel=2)
    if host.unguarded:
        caveat = f"a crash or a hang would have ended this process, as {host.unguarded}"
        runner.kernel = replace(bound, narrowings=(*bound.narrowings, caveat))
    summary = _conclude(runner, old, spending, seed, counts, remarks, folder, cases or math.inf)
    for caveat in caveats(summary):
        _warn(caveat, may_raise=cases is None)
    return summary


def _bytes_of(case_memory: object) -> int:
    if case_memory is None:
        return Settings.case_memory_bytes
    amount = f"{case_memory:.0f}b" if isinstance(case_memory, Real) else str(case_memory)
    if (size := size_in_bytes("case_memory", amount)) < 2**20:
        raise InputError(f"case_memory={case_memory!r} is under 1 MiB; write it like '2GiB'")
    return size


def _warn(text: str, may_raise: bool) -> None:
    """A test that asks for few cases and makes errors of warnings must go on passing."""
    try:
        warnings.warn(text, stacklevel=3)
    except UserWarning:
        if may_raise:
            raise
        with warnings.catch_warnings(action="always"):
            warnings.warn(text, stacklevel=3)


@contextmanager
def as_in_a_worker(settings: Settings, may_use_dynamo: bool) -> Iterator[None]:
    """Whatever modes and warning filters the caller has set."""
    device = torch.device(settings.device)
    with (
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.enable_grad(),
        nullcontext() if device.type == "cpu" else made_current(device),
        hypothesis_files_elsewhere(),
        on_threads(1),
        own_graphs() if may_use_dynamo else nullcontext(),
    ):
        yield


def _replay(runner: Runner, issues: list[Issue], directions: Sequence[Direction]) -> list[Replayed]:
    replayed, hardware = [], describe_place(runner.device).hardware
    for issue in (issue for issue in issues if issue.case.direction in directions):
        for dtype in dtypes_to_replay(issue, runner.kernel.dtypes_among(())):
            for _ in range(_FLAKY_RUNS if issue.is_flaky else 1):
                if (verdict := runner.run_foreign(issue.case.in_dtype(dtype), True)).failed:
                    break
            replayed.append(Replayed(issue, runner.ref, hardware, dtype, verdict))
    return replayed


def _still_failing(
    runner: Runner, stored: Sequence[Failure], directions: Sequence[Direction], bar: str
) -> list[Failure]:
    failing = []
    for failure in stored:
        case, dtypes = failure.case, runner.kernel.dtypes_among(())
        if case.direction not in directions or case.dtype not in dtypes:
            continue
        for _ in range(failure.tries if failure.reproduced < failure.tries else 1):
            verdict = runner.run_foreign(case, thorough=True)
            if verdict.failed and at_least(verdict.severity, bar):
                if verdict.symptom == failure.verdict.symptom:
                    verdict, cause = replace(verdict, kind=failure.verdict.kind), failure.cause
                else:
                    cause = Cause(
                        "",
                        f"{case.op}: {KINDS[verdict.kind]}",
                        category=evident_cause(verdict.kind),
                    )
                failing.append(replace(failure, verdict=verdict, cause=cause))
                break
    return failing


def _conclude(
    runner: Runner,
    old: list[Failure],
    spending: Spending,
    seed: int,
    counts: Callable[[Failure], bool],
    remarks: tuple[str, ...],
    folder: Path | None,
    asked: float,
) -> Summary:
    __tracebackhide__ = True
    reports, bar = spending.reports, runner.settings.shown_from
    whole, seen = Report(), Counter[str]()
    for report in reports.values():
        whole.add(report)
    for sighting, count in whole.sightings.items():
        seen[sighting.finding] += count
    found = ranked([*old, *whole.failures], seen)
    grave = [pair for pair in found if counts(pair[1])]
    total, ref = whole.total, runner.ref
    summary = Summary(
        ref.name,
        ref.op,
        runner.settings.device,
        seed,
        total.cases,
        dict(total.verdicts.most_common()),
        dict(whole.unjudged),
        runner.kernel.narrowings + (FORWARD_ONLY,) * spending.is_forward_only,
        tuple(headline(finding) for finding, _ in found if not at_least(finding.severity, bar)),
        remarks,
        *judged_counts(reports),
        *plan_figures(reports),
        tuple(runner.kernel.changes),
    )
    if grave:
        parts = [block(*pair) for pair in grave[:_BLOCKS]]
        parts += [headline(finding) for finding, _ in grave[_BLOCKS:]]
        if kept := list(dict.fromkeys(failure.finding for failure in old)):
            parts.append(
                printable(f"Found by an earlier check, and kept in {folder}: {', '.join(kept)}")
            )
        parts.append(str(summary) + _store(folder, [f for _, f in grave], whole.failures, kept))
        raise AssertionError("\n\n".join(parts))
    refused = Counter[str]()
    for finding, _ in found:
        refused[finding.direction] += seen[finding.finding] * (finding.kind not in VALUE_KINDS)
    totals = {str(direction): report.total for direction, report in reports.items()}
    if lack := shortfall(totals, refused, asked, whole.unjudged):
        if runner.kernel.op.examples and total.verdicts["inconclusive"] > total.cases / 2:
            is_exact = total.ulp_histogram[0] > total.cases / 2
            lack += "" if whole.unjudged else _ALL_ZERO if is_exact else _TOO_DEEP
        raise InputError(f"could not test: {lack}; see why below\n{summary}")
    return summary


def _store(folder: Path | None, shown: list[Failure], met: list[Failure], kept: list[str]) -> str:
    """With each finding's failures in other dtypes, so that `accept` covers those too."""
    if not folder:
        return ""
    try:
        news = {failure.finding for failure in shown}.difference(kept)
        remember(folder, [failure for failure in met if failure.finding in news])
    except (InputError, OSError) as error:
        return "\n" + printable(f"  not kept  {error}")
    words = ("ulpfuzz", "show", str(folder), shown[0].finding, "--full")
    return "\n" + printable(f"  next      {shlex.join(words)}")


def _lost_device(ref: KernelRef, message: str, host: InProcess) -> str:
    lines = [
        f"ERROR  {ref.op}: {ref.name} faults the device, which this process cannot use again",
        *(f"  {part}" for part in (call_lines(host.last_case) if host.last_case else ())),
        f"  message   {message.strip()[:300]}",
        f"  next      ulpfuzz run --kernel {ref.op}=FILE.py:{ref.name}, which minimizes it",
    ]
    return "\n".join(map(printable, lines))
