"""`ulpfuzz sweep`, and the sweeps of an ordinary run."""

import json
import re
import shutil
import signal
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fuzzer.model.sweep import Domain, Span
from fuzzer.model.work import Batch, Settings
from fuzzer.refs.formats import FLOAT16
from fuzzer.refs.rounding import ulp_error
from fuzzer.supervise.supervisor import Supervisor
from tests.cli.commands import ULPFUZZ, Command, rows, run_command
from tests.cli.sample import target

SWEPT = Path(__file__).with_name("swept.py")
HERE = ("--no-ray", "--workers", 1, "--out", "out")
HALF = ("--dtypes", "fp16", "--direction", "forward")


@pytest.fixture
def sweep(cli, tmp_path):
    shutil.copy(SWEPT, tmp_path)
    return lambda *arguments: cli("sweep", *HERE, *arguments)


def test_the_figures_are_those_of_a_plain_loop_over_every_input(sweep, cli):
    result = sweep("--ops", "gelu", *HALF)
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide = torch.from_numpy(x).double()
    expected = torch.where(wide == -np.inf, 0, wide * torch.special.ndtr(wide)).numpy()
    got = torch.nn.functional.gelu(torch.from_numpy(x)).double().numpy()
    ulps = np.where(np.isinf(x), 0, np.abs(ulp_error(got, expected, FLOAT16)))
    (row,) = rows("out", "sweeps")
    assert (row["judged"], row["exhaustive"], result.status) == (2**16, True, 0)
    finite = np.array(row["binade_max_ulp"]).reshape(2, 32)[:, :31]
    np.testing.assert_allclose(finite, ulps.reshape(2, 32, 1024).max(2)[:, :31], atol=1e-6)
    within = np.array(row["binade_histograms"]).reshape(2, 32, -1)[:, :31]
    assert within[..., :2].sum() == (ulps[np.isfinite(x)] <= 0.5).sum()
    assert (
        row["accuracy"]
        == (ulps > 1).sum()
        == sum(i["inputs"] for i in row["intervals"] if i["severity"] == "accuracy")
    )
    assert re.search(r"torch.gelu +output +float16 +all 2\^16 ", result.stdout)
    assert (
        result.stdout.splitlines().count(cli("triage", "out", "--sweeps").stdout.splitlines()[1])
        == 1
    )
    (listed,) = json.loads(cli("triage", "out", "--sweeps", "--json").stdout)
    assert (listed["complete"], float(listed["max_ulp"])) == (True, row["max_ulp"])


@pytest.mark.parametrize(
    ("kernel", "direction", "kind"),
    [
        ("abs=swept.py:one_input", "forward", "wrong_value"),
        ("neg=swept.py:one_gradient", "backward", "wrong_value"),
        ("abs=swept.py:one_exception", "forward", "exception"),
        pytest.param("abs=swept.py:one_crash", "forward", "crash", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_one_bad_input_becomes_a_finding_of_one_element(sweep, cli, kernel, direction, kind):
    result = sweep("--kernel", kernel, "--dtypes", "fp16", "--direction", direction)
    assert result.status == 1, result.stderr
    (failure,), (row,) = rows("out", "failures"), rows("out", "sweeps")
    assert (failure["kind"], failure["numel"]) == (kind, 1)
    assert np.frombuffer(failure["inputs"][0]["data"], np.float16) == 1234
    if kind == "wrong_value":
        assert (row["error"], row["worst_inputs"]) == (1, [1234])
        assert "error: 1 in 1234" in result.stdout
    else:
        assert (row["shards"], row["judged"], bool(row["problem"])) == ([0], 2**16 - 1, True)
        assert "65,535 of 2^16" in result.stdout
        assert not json.loads(cli("triage", "out", "--sweeps", "--json").stdout)[0]["complete"]
    assert cli("replay", "out").status == 1


@pytest.mark.slow
@pytest.mark.parametrize(("function", "binades"), [("no_nan", 2), ("not_below", 11)])
def test_a_kernel_that_stops_on_a_range_is_swept_on_the_other_binades(sweep, function, binades):
    sweep("--kernel", f"abs=swept.py:{function}", *HALF)
    (row,) = rows("out", "sweeps")
    assert (row["judged"], "raises" in row["problem"]) == (2**16 - binades * 2**10, True)


@pytest.mark.slow
def test_the_rest_of_a_float32_shard_is_swept_after_a_crash():
    batch = Batch(target("one_crash", SWEPT), (0,), span=Span(Domain("float32"), (0x44,)))
    with closing(Supervisor(Settings(shrink_s=0.2))) as supervisor:
        culprit = supervisor.run(batch).stuck_on
        report = supervisor.run(replace(batch, span=replace(batch.span, left_out=(culprit,))))
    assert list(culprit) == [np.float32(1234).view(np.uint32)]
    assert [(s.shards, s.judged) for s in report.swept.values()] == [({0x44}, 2**24 - 1)]


@pytest.mark.slow
def test_every_pair_of_float8_values_is_swept(sweep, cli):
    result = sweep(
        "--kernel", "maximum=swept.py:one_pair", "--dtypes", "e4m3,E5M2", "--direction", "forward"
    )
    assert [(r["judged"], r["error"]) for r in rows("out", "sweeps")] == [(2**16, 1)] * 2
    assert result.stdout.count("error: 1 in 3 with -20") == 2
    assert (result.status, cli("replay", "out").status) == (1, 1)
    assert "float8" in cli("repro", "out", rows("out", "failures")[0]["finding"]).stdout


def test_a_float32_sweep_begins_near_1_and_ends_with_infinity():
    order = Domain("float32").shards_by_interest()
    assert ({*order[:4]} >= {0x3F, 0xBF}, {*order[-2:]}) == (True, {0x7F, 0xFF})


def test_a_kernel_gets_only_what_its_limits_admit(sweep):
    assert sweep("--kernel", "swept.py:limited", *HALF).status == 0
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert rows("out", "sweeps")[0]["judged"] == ((x >= -3) & (x <= 1000)).sum()


@pytest.mark.parametrize(
    ("op", "function", "domain", "shard", "judged", "worst"),
    [
        ("abs", "one_input", Domain("float32"), 0x44, 2**24, (1234,)),
        ("maximum", "one_pair", Domain("bfloat16", 2), 0x40, 2**24, (3, -20)),
        ("abs", "limited", Domain("float32"), 0xC0, 2**22 + 1, None),
    ],
)
@pytest.mark.slow
def test_a_shard_of_a_large_domain(op, function, domain, shard, judged, worst):
    supervisor = Supervisor(Settings(shrink_s=1))
    report = supervisor.run(Batch(target(function, SWEPT, op), (0,), span=Span(domain, (shard,))))
    supervisor.close()
    (swept,) = report.swept.values()
    assert (report.health.own_faults, swept.shards, swept.judged, swept.problem) == (
        [],
        {shard},
        judged,
        "",
    )
    assert swept.correctly_rounded == judged - bool(worst)
    assert [f.case.numel for f in report.failures] == [1] * bool(worst)
    assert worst in (None, swept.worst.inputs)


def test_an_ordinary_run_sweeps_sixteen_bits_and_samples_float32(cli, tmp_path):
    shutil.copy(SWEPT, tmp_path)
    result = cli(
        "run", *HERE, "--kernel", "abs=swept.py:one_input", "--direction", "forward", "--cases", 600
    )
    swept = {row["dtype"]: (row["exhaustive"], row["judged"]) for row in rows("out", "sweeps")}
    assert swept == {"float16": (True, 2**16), "bfloat16": (True, 2**16), "float32": (False, 2**16)}
    assert (result.status, sum(row["cases"] for row in rows("out", "coverage"))) == (1, 600)
    assert "2 sweeps of every input: ulpfuzz triage out --sweeps" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (("--ops", "tanh,softmax"), "softmax cannot be swept"),
        (("--ops", "add", "--dtypes", "float32"), "add cannot be swept"),
        (("--ops", "tanh", "--dtypes", "float64"), "float64"),
    ],
)
def test_what_cannot_be_swept_is_refused(sweep, arguments, word):
    sweep(*arguments).assert_refused(word)


@pytest.mark.slow
def test_a_float32_sweep_on_ray_resumes_and_counts_each_input_once(tmp_path, offline):
    words = ("sweep", "--ops", "reciprocal", "--dtypes", "fp32", "--direction", "forward")
    words += ("--out", "out")
    program = (*offline, *ULPFUZZ)
    with Command(*words, "--workers", 1, cwd=tmp_path, program=program) as first:
        first.says(r"\d% swept, about 0:\d\d:\d\d left")
        first.signal_group(signal.SIGINT)
        assert first.finish().status == 130
    second = run_command(*words, "--workers", 2, cwd=tmp_path, program=program)
    assert (second.status, "resuming after" in second.stderr) == (0, True)
    parts = rows(tmp_path / "out", "sweeps")
    assert sorted(shard for part in parts for shard in part["shards"]) == list(range(256))
    assert (len(parts), sum(part["judged"] for part in parts)) == (2, 2**32)
    assert re.search(r"float32 +all 2\^32 +0\.5", second.stdout)
