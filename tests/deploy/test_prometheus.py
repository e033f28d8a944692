"""A real Prometheus, with the shipped configuration, scrapes a running campaign."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.commands import ULPFUZZ, Command, require
from tests.cli.sample import NARROW, kernel_options

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
FETCH = (
    "import sys, http.client; web = http.client.HTTPConnection('127.0.0.1', 9464);"
    "web.request('GET', '/metrics'); sys.stdout.buffer.write(web.getresponse().read())"
)


def test_every_query_of_the_dashboard_has_data_and_a_new_error_alerts(offline, tmp_path):
    require("prometheus", "promtool")
    config = shutil.copytree(DEPLOY / "prometheus", tmp_path / "config") / "prometheus.yml"
    config.write_text(config.read_text().replace("15s", "1s").replace("30s", "1s"))
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries = [q.replace("$instance", ".*").replace("$__rate_interval", "1m") for q in queries]

    def values(query):
        ask = (*offline, "promtool", "query", "instant", "-o", "json", "http://127.0.0.1:9090")
        answer = subprocess.run([*ask, query], capture_output=True, text=True)
        numbers = (float(series["value"][1]) for series in json.loads(answer.stdout or "[]"))
        return [number for number in numbers if not math.isnan(number)]

    server = (f"--config.file={config}", "--web.listen-address=127.0.0.1:9090")
    server += (f"--storage.tsdb.path={tmp_path}/data",)
    run = ("run", "--no-ray", "--workers", 1, *NARROW, "--duration", "forever")
    run += ("--metrics-port", 9464, *kernel_options("wrong", "segfaults", "correct"))
    with (
        Command(*server, cwd=tmp_path, program=(*offline, "prometheus")),
        Command(*run, cwd=tmp_path, program=(*offline, *ULPFUZZ)) as campaign,
    ):
        campaign.says("found")
        for query in (
            *queries,
            'ALERTS{alertname="UlpfuzzNewError", alertstate="firing"}',
            'ulpfuzz_restarts_total{cause="crash"} > 0',
            *(f'ulpfuzz_work_seconds_total{{stage="{s}"}} > 0' for s in ("kernel", "shrinking")),
            'ulpfuzz_norm_error_bucket{le="0.0"} > 0',
            'ulpfuzz_workers{state="busy"} == 1',
        ):
            campaign.until(lambda query=query: values(query), query)
        assert not values('ALERTS{alertname=~".*(Stalled|Quarantined|Gone|CannotWrite)"}')
        page = subprocess.check_output([*offline, sys.executable, "-c", FETCH])
    linted = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True)
    assert (linted.returncode, b"ulpfuzz_cases_total" in page) == (0, True), linted.stderr
