"""What a run leaves behind when its driver, a node or the head is killed."""

import pytest

from tests.cli.commands import ULPFUZZ, Command, eventually, rows
from tests.cli.sample import NARROW, copy_kernels, kernel_options
from tests.cluster.own_cluster import node, own_cluster

pytestmark = pytest.mark.slow

RUN = ("run", *NARROW, "--duration", "forever", "--out", "o")
IMPATIENT = {"RAY_gcs_rpc_server_reconnect_timeout_s": "5"}


def assert_ends_in_good_order(command, folder, finding):
    result = command.finish()
    assert (result.status, f"ERROR {finding}" in result.stdout) == (2, True), result.stderr
    assert result.stderr.endswith("all that was found is saved, and the same command resumes\n")
    assert "Traceback" not in result.stderr
    assert max(rows(folder, "runs"), key=lambda run: run["started"])["state"] == "stranded"
    assert f"in {sum(row['cases'] for row in rows(folder, 'coverage')):,} case" in result.stdout
    return result


def test_on_a_cluster(offline, tmp_path):
    kernels = kernel_options("wrong", file=copy_kernels(tmp_path))
    (scratch := tmp_path / "scratch").mkdir()

    def copies():
        return list(scratch.glob("*/ulpfuzz-kernels-*"))

    with own_cluster(offline) as cluster:
        spec = node("A100", cpus=1, env={"TMPDIR": str(scratch)})
        _, other = cluster.add(spec), cluster.add(spec)
        options = (*RUN, *kernels, "--address", cluster.address)
        launch = {"cwd": tmp_path, "env": cluster.env | IMPATIENT, "program": (*offline, *ULPFUZZ)}
        with Command(*options, **launch) as command:
            finding = command.says(r"found (\w+)")[1]
            command.until(lambda: len(copies()) == 2, "both workers")
            cluster.kill(other)
            eventually(lambda: len(copies()) == 1, "the killed node's copy to go")
            command.process.kill()
            eventually(lambda: not copies(), "the other copy to go")
        with Command(*options, **launch) as command:
            command.says("resuming after")
            for pid in cluster.head:
                cluster.kill(pid)
            result = assert_ends_in_good_order(command, tmp_path / "o", finding)
        assert "Ray's head has not answered for 5 s" in result.stderr
        eventually(lambda: not copies(), "the last copy to go")


@pytest.mark.parametrize("victim", ["gcs_server", "raylet"])
def test_on_this_machine(offline, tmp_path, victim):
    options = (*RUN, *kernel_options("wrong"), "--workers", 1)
    with Command(*options, cwd=tmp_path, env=IMPATIENT, program=(*offline, *ULPFUZZ)) as command:
        finding = command.says(r"found (\w+)")[1]
        next(process for process in command.processes() if process.name() == victim).kill()
        assert_ends_in_good_order(command, tmp_path / "o", finding)
