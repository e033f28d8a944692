"""The fork server, the watchdog's excuses, and what a child needs of torch."""

import mmap
import multiprocessing
import os
import re
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

import fuzzer
from fuzzer.model.work import Batch, Settings
from fuzzer.supervise import fork_server
from fuzzer.supervise.forks import Fork
from fuzzer.supervise.private_names import NAMES
from fuzzer.supervise.supervisor import OwnFault, Supervisor
from tests.cli.commands import eventually, is_running, run_command
from tests.cli.sample import target


@pytest.mark.slow
def test_a_fork_server_that_is_killed_starts_again():
    with closing(Supervisor(Settings(dtypes=("float32",)))) as supervisor:
        supervisor.start()
        server = psutil.Process(supervisor._child._process.pid).parent()
        supervisor.close()
        server.kill()
        eventually(lambda: not is_running(server), "its end")
        assert supervisor.run(Batch(target("correct"), (0,), 10)).total.cases == 10


@pytest.mark.slow
def test_a_fork_server_that_is_replaced_leaves_no_process():
    with closing(Supervisor(Settings(dtypes=("float32",)))) as supervisor:
        supervisor.start()
        server = psutil.Process(supervisor._child._process.pid).parent()
        supervisor.close()
        os.unlink(fork_server.lend()["_forkserver_address"])  # as a cleaner of /tmp does
        assert supervisor.run(Batch(target("correct"), (0,), 10)).total.cases == 10
        eventually(lambda: not server.is_running(), "its end, and not as a zombie")


def loading(_):
    """As cuDNN does, it maps more and more of a large file."""
    library = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    with library.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    for at in range(0, 300 * 2**18, 2**18):
        pages[at]
        time.sleep(0.005)
    return "done"


def compiling_elsewhere(_):
    """As for a backward pass on a GPU, on a thread of its own."""
    names = {"__name__": "triton.compiler.compiler", "time": time}
    exec("def compile(): time.sleep(1.5)", names)
    (thread := threading.Thread(target=names["compile"])).start()
    thread.join()
    return "done"


@pytest.mark.parametrize("call", [loading, compiling_elsewhere])
def test_what_is_no_hang(call):
    with closing(Fork(call)) as fork:
        assert fork.ask(None, 1) == "done"


def test_a_fault_of_ulpfuzz_in_a_fork_is_no_crash():
    with closing(Fork(lambda n: 1 / n)) as fork, pytest.raises(OwnFault, match="ZeroDivision"):
        fork.ask(0, 60)


def test_the_private_names_that_are_checked_are_those_in_use():
    folders = (Path(package.__file__).parent for package in (fuzzer, fuzzer.refs))
    text = "".join(file.read_text() for folder in folders for file in folder.rglob("*.py"))
    used = set(re.findall(r"\btorch\.((?:\w+\.)*?_[A-Za-z][\w.]*\w)", text))
    optional = ("_dynamo", "_inductor", "ops.mkldnn", "_C._select_conv", "utils._python_dispatch")
    checked = {name.partition(":")[2] for name in NAMES}
    assert {name for name in used if not name.startswith(optional)} <= checked
    assert "hypothesis.internal" not in text


@pytest.mark.slow
def test_a_torch_that_lacks_one_is_refused_at_the_start(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch\ndel torch.cuda._sleep\n")
    env = {"PYTHONPATH": os.pathsep.join((str(tmp_path), *sys.path))}
    result = run_command("run", "--no-ray", "--ops", "abs", cwd=tmp_path, env=env)
    result.assert_refused("has no torch.cuda._sleep", "install a torch from")


@pytest.mark.slow
def test_children_can_be_spawned_as_on_macos(monkeypatch):
    monkeypatch.setattr(fork_server, "CONTEXT", multiprocessing.get_context("spawn"))
    with closing(Supervisor(Settings(dtypes=("float32",)))) as supervisor:
        assert supervisor.run(Batch(target("correct"), (0,), 10)).total.cases == 10
