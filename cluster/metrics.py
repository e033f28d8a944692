"""A campaign's Prometheus metrics. Every label has a bounded set of values."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from threading import Lock

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fuzzer.campaign.driver import BatchDone
from fuzzer.model.failure import Target
from fuzzer.model.verdict import SEVERITIES, STATUSES, at_least
from fuzzer.model.work import ULP_BOUNDS, Tally
from fuzzer.refs.errors import InputError

_BOUNDS = [floatToGoString(bound) for bound in ULP_BOUNDS]  # type: ignore[no-untyped-call]


class Metrics(Collector):
    def __init__(self, targets: list[Target], dtypes: tuple[str, ...]) -> None:
        self._lock = Lock()
        # Known series start at 0, or `rate` would miss their first step.
        self._by_op = {(target.kernel.op, target.direction): Tally() for target in targets}
        self._by_dtype = defaultdict(Tally, {dtype: Tally() for dtype in dtypes})
        self._failures = Counter(dict.fromkeys(SEVERITIES, 0))
        self._findings: dict[str, str] = {}

    def __call__(self, event: BatchDone) -> None:
        with self._lock:
            for cell, tally in event.report.coverage.items():
                self._by_op[event.target.kernel.op, event.target.direction].add(tally)
                self._by_dtype[cell.dtype].add(tally)
            for failure in event.report.failures:
                severity = failure.verdict.severity
                self._failures[severity] += 1
                if at_least(severity, self._findings.get(failure.finding, severity)):
                    self._findings[failure.finding] = severity

    def collect(self) -> list[Metric]:
        labels = ["op", "direction"]
        cases = CounterMetricFamily("ulpfuzz_cases", "Cases judged.", labels=[*labels, "verdict"])
        elements = CounterMetricFamily("ulpfuzz_elements", "Elements in them.", labels=labels)
        failures = CounterMetricFamily("ulpfuzz_failures", "Failures stored.", labels=["severity"])
        findings = GaugeMetricFamily("ulpfuzz_findings", "Distinct findings.", labels=["severity"])
        ulps = HistogramMetricFamily(
            "ulpfuzz_ulp_error", "Each case's largest error, in ULPs.", labels=["dtype"]
        )
        with self._lock:
            for key, tally in self._by_op.items():
                elements.add_metric(key, tally.elements)
                for status in STATUSES:
                    cases.add_metric([*key, status], tally.verdicts[status])
            for severity in SEVERITIES:
                failures.add_metric([severity], self._failures[severity])
                findings.add_metric([severity], list(self._findings.values()).count(severity))
            for dtype, tally in self._by_dtype.items():
                buckets = zip(_BOUNDS, accumulate(tally.ulp_histogram), strict=True)
                ulps.add_metric([dtype], list(buckets), tally.ulp_sum)
        return [cases, elements, failures, findings, ulps]


@contextmanager
def serving(metrics: Metrics, host: str, port: int) -> Iterator[int]:
    """Gives the port, which is a free one if 0 was asked for."""
    registry = CollectorRegistry()
    registry.register(metrics)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise InputError(
            f"cannot serve metrics on {host}:{port}: {error.strerror or error}; "
            "choose another --metrics-port or --metrics-host"
        ) from None
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
