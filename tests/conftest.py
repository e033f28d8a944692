import os
import subprocess
import sys

import pytest

from fuzzer.cli.app import main
from fuzzer.model.work import Settings
from fuzzer.supervise import fork_server
from fuzzer.supervise.template import SEARCH

pytest.register_assert_rewrite("tests.cli.commands")

from tests.cli.commands import Result, missing, require  # noqa: E402

# Several test processes share few cores, and each would start a thread on every one.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _full_fork_server():
    """Else the first test would choose it, and every later child might import what it lacks."""
    fork_server._servers[:] = [fork_server._Server(SEARCH, Settings(has_users_kernels=True))]


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, in `tmp_path`. Its children share one import of torch."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ulpfuzz", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Result(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def offline():
    """The prefix that runs a program in a network namespace with only loopback. All Ray runs so."""
    require("unshare", "nsenter", "ip")
    is_root = os.geteuid() == 0
    unshare = ["unshare", "--net", *([] if is_root else ["--map-root-user"])]
    hold = ["sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(unshare + hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            missing("the right to make a network namespace")
        as_user = [] if is_root else ["--user", "--preserve-credentials"]
        yield ("nsenter", "--target", str(holder.pid), "--net", *as_user)
