"""Whatever a kernel does to its process, the supervisor names the case and carries on."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from fuzzer.model.work import Batch, Settings
from fuzzer.refs.errors import InputError
from fuzzer.supervise.messages import RunCase
from fuzzer.supervise.supervisor import Supervisor
from tests.cli.commands import eventually, is_running
from tests.cli.sample import copy_kernels, target
from tests.store.made import case_of, operand


@pytest.fixture
def supervisor():
    with closing(Supervisor(Settings(dtypes=("float32",), timeout_s=2, shrink_s=1))) as supervisor:
        yield supervisor


def run_source(supervisor, file, source):
    file.write_text(source)
    return supervisor.run_case(RunCase(target("f", file).kernel, case_of(operand([1])), 60))


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        ("raises", "exception", "markup"),
        ("segfaults", "crash", "SIGSEGV"),
        ("exits", "crash", "exit status 3"),
        ("hangs", "hang", "no return within"),
    ],
)
def test_a_fault_is_a_failure_and_the_next_batch_runs(supervisor, function, kind, message):
    reports = (supervisor.run(Batch(target(function), (seed,), 1)) for seed in range(50))
    report = next(report for report in reports if report.failures)
    (failure,) = report.failures
    assert (failure.verdict.kind, report.total.verdicts["failed"]) == (kind, 1)
    assert message in failure.verdict.message
    assert failure.case.numel > 1
    after = supervisor.run(Batch(target("correct"), (0,), 10))
    assert (
        after.total.cases,
        after.failures,
        report.health.own_faults + after.health.own_faults,
    ) == (10, [], [])


@pytest.mark.parametrize(("calls", "earlier"), [(5, 4), (40, 0)])
def test_a_crash_that_needs_earlier_calls_is_given_no_cause_in_its_case(
    supervisor, tmp_path, calls, earlier
):
    (tmp_path / "wears.py").write_text(
        "import itertools, os\n"
        "count = itertools.count(1)\n"
        "def f(x):\n"
        f"    return x.abs() if next(count) < {calls} else os.abort()\n"
    )
    (failure,) = supervisor.run(Batch(target("f", tmp_path / "wears.py"), (0,), 100)).failures
    assert (failure.verdict.kind, failure.cause.passes) == ("stateful", ())
    assert "SIGABRT" in failure.verdict.message
    assert len(failure.case.earlier) >= earlier
    assert bool(failure.reproduced) == bool(earlier)


def test_the_time_to_load_a_kernel_is_told_apart(supervisor, tmp_path):
    (tmp_path / "heavy.py").write_text("import time\ntime.sleep(0.5)\nf = lambda x: x.abs()\n")
    report = supervisor.run(Batch(target("f", tmp_path / "heavy.py"), (0,), 1))
    assert report.times.total_s > report.times.one_off_s >= 0.5


def test_a_kernel_that_cannot_be_loaded_is_a_trouble_and_no_finding(supervisor, tmp_path):
    (tmp_path / "dies.py").write_text("import os; os._exit(1)")
    for name, words in (("gone.py", "does not exist"), ("dies.py", "before it ran a case")):
        report = supervisor.run(Batch(target("f", tmp_path / name), (0,), 10))
        assert (report.total.cases, report.failures) == (0, [])
        assert words in report.health.own_faults[0]


def test_start_refuses_a_device_that_is_not_there():
    with closing(Supervisor(Settings("cuda:99"))) as supervisor, pytest.raises(InputError):
        supervisor.start()


def test_an_interrupt_ends_a_hung_kernel_and_what_it_started(tmp_path):
    (tmp_path / "hang").touch()
    batch = Batch(target("hangs_on_request", copy_kernels(tmp_path)), (0,))
    with closing(Supervisor(Settings(timeout_s=3600))) as supervisor, ThreadPoolExecutor() as pool:
        running = pool.submit(supervisor.run, batch)
        try:
            eventually((tmp_path / "hanging").exists, "the kernel to hang")
            started = filter(is_running, psutil.Process().children(recursive=True))
            (sleeper,) = (p for p in started if "time.sleep(3600)" in "".join(p.cmdline()))
        finally:
            supervisor.interrupt()
        assert running.result().failures == []
    eventually(lambda: not is_running(sleeper), "the kernel's process to end")


def test_a_signal_without_a_name(supervisor, tmp_path):
    source = "import signal\ndef f(x): signal.raise_signal(signal.SIGRTMIN + 3)"
    assert run_source(supervisor, tmp_path / "k.py", source).message.startswith("signal ")


def test_a_kernel_file_may_have_the_name_of_a_loaded_module(supervisor, tmp_path):
    source = "import torch\ndef f(x): return torch.abs(x)"
    assert run_source(supervisor, tmp_path / "torch.py", source).status == "passed"


def test_a_kernel_sees_the_user_s_import_variables(supervisor, tmp_path):
    names, log = ["PYTHONPATH", "PYTHONSAFEPATH"], tmp_path / "log"
    source = f"""
import json, os, pathlib
pathlib.Path({str(log)!r}).write_text(json.dumps([os.environ.get(name) for name in {names}]))
def f(x): return x.abs()
"""
    run_source(supervisor, tmp_path / "k.py", source)
    assert json.loads(log.read_text()) == [os.environ.get(name) for name in names]


@pytest.mark.parametrize(
    ("function", "message"), [("eats_memory", "over 512 MiB"), ("asks_too_much", "allocate")]
)
@pytest.mark.slow
def test_running_out_of_memory_is_pinned_on_its_case(function, message):
    settings = Settings(dtypes=("float32",), worker_memory_bytes=2**29, shrink_s=0.5)
    with closing(Supervisor(settings)) as supervisor:
        report = supervisor.run(Batch(target(function), (0,), 50))
    (failure,) = report.failures
    assert (failure.verdict.kind, report.health.restarts) == ("out_of_memory", {"out_of_memory": 1})
    assert message in failure.verdict.message
    assert failure.case.numel > 1


ONCE = """
import os, pathlib, signal, time
def f(x):
    if (flag := pathlib.Path(__file__).with_name("flag")).exists():
        flag.unlink()
        {}
    return x.abs()
"""


@pytest.mark.parametrize(
    ("cause", "statement"),
    [
        ("killed", "signal.raise_signal(signal.SIGKILL)"),
        ("hang", "time.sleep(60)"),
        ("out_of_memory", "raise MemoryError"),
    ],
)
def test_what_a_busy_node_could_do_is_no_finding_unless_it_repeats(
    supervisor, tmp_path, cause, statement
):
    (tmp_path / "k.py").write_text(ONCE.format(statement))
    (tmp_path / "flag").touch()
    report = supervisor.run(Batch(target("f", tmp_path / "k.py"), (0,), 10))
    assert (report.failures, report.health.own_faults, report.health.restarts) == (
        [],
        [],
        {cause: 1},
    )
    assert report.total.verdicts == {"inconclusive": 1}


@pytest.mark.slow
def test_a_rare_hang_counts_when_it_keeps_coming_back(tmp_path):
    (tmp_path / "k.py").write_text(ONCE.format("time.sleep(60)"))
    with closing(Supervisor(Settings(timeout_s=1, shrink_s=0.2))) as supervisor:
        for seed in range(3):
            (tmp_path / "flag").touch()
            report = supervisor.run(Batch(target("f", tmp_path / "k.py"), (seed,), 10))
    (failure,) = report.failures
    assert ("no return" in failure.verdict.message, failure.reproduced) == (True, 0)


DECAYING = """
import pathlib, torch
mul = torch.Tensor.__mul__
def decayed(a, b):
    return mul(a, b) + pathlib.Path(__file__).with_name("decayed").exists()
torch.Tensor.__mul__ = decayed
"""


def test_a_device_that_stops_passing_its_self_tests_is_blamed(tmp_path, monkeypatch):
    (tmp_path / "decaying.py").write_text(DECAYING)
    monkeypatch.syspath_prepend(tmp_path)
    batch = Batch(target("wrong"), (0,), 20)
    with closing(Supervisor(Settings(imports=("decaying",), shrink_s=0.2))) as supervisor:
        supervisor.start()
        before = supervisor.run(batch)
        (tmp_path / "decayed").touch()
        after = supervisor.run(batch)
    assert (bool(before.failures), before.health.diagnosis) == (True, "")
    assert after.health.diagnosis.endswith("self-tests that it passed: mul")


def test_a_kernel_that_spoils_only_its_own_process_does_not_get_the_device_blamed(
    supervisor, tmp_path
):
    (tmp_path / "k.py").write_text(
        "import torch\ndef f(x):\n    torch.Tensor.__matmul__ = None\n    return -x"
    )
    supervisor.start()
    report = supervisor.run(Batch(target("f", tmp_path / "k.py"), (0,), 20))
    assert (bool(report.failures), report.health.diagnosis) == (True, "")
