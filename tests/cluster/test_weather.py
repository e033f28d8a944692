"""A campaign on a mixed cluster, while nodes come and go, a device decays and the driver dies."""

import re
import shutil
import signal
from pathlib import Path

import pytest

import fuzzer
from tests.cli.commands import ULPFUZZ, Command, eventually, is_running, rows, run_command
from tests.cluster.own_cluster import node, own_cluster

pytestmark = pytest.mark.slow

KERNEL = """
import os, pathlib, torch

HOME = pathlib.Path({home!r})
names = "FAKE_TYPE", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "ULPFUZZ_DEVICE_INDEX"
PLACE = ":".join(os.environ.get(name, "") for name in names)
if os.environ.get("FAKE_TYPE"):
    (HOME / f"seen {{PLACE}} {{os.environ['RAY_RAYLET_PID']}} {{torch.get_num_threads()}}").touch()

def only_on_a100(x):
    return x.abs() * (2 if x.numel() > 1 and PLACE.startswith("A100") else 1)

def sound(x):
    return x.relu() + (HOME / f"decayed {{PLACE}}").exists()
"""

RUN = ("run", "--dtypes", "float32", "--direction", "forward", "--seed", 1, "--out", "o")
ON_FAKES = ("--resource", "GPU=cpu,NPU=cpu")
KERNELS = ("--kernel", "abs=k.py:only_on_a100", "--kernel", "relu=k.py:sound")


@pytest.fixture(scope="module")
def cluster(offline):
    gpus = node("A100", gpus=2, labels={"zone": "a"})
    with own_cluster(offline, gpus, node("910B", NPU=1, chip=2)) as cluster:
        yield cluster


@pytest.fixture
def launch(cluster, offline, tmp_path):
    (tmp_path / "k.py").write_text(KERNEL.format(home=str(tmp_path)))
    program = (*offline, *ULPFUZZ, *map(str, RUN), "--address", cluster.address)
    return {"cwd": tmp_path, "env": cluster.env, "program": program}


def seen(folder):
    """Type and masks, raylet, threads."""
    return {tuple(path.name.split()[1:]) for path in folder.glob("seen *")}


def test_nodes_come_and_go_and_a_killed_driver_resumes(cluster, launch, tmp_path):
    out = tmp_path / "o"
    with Command(*ON_FAKES, *KERNELS, "--duration", "forever", **launch) as command:
        command.says(r"with 3 workers on cpu \(1 910B, 2 A100\)")
        finding = command.says(r"found (\w+)")[1]
        command.until(lambda: len(seen(tmp_path)) == 3, "every device to run")
        raylets = {place: raylet for place, raylet, _ in seen(tmp_path)}
        assert raylets.keys() == {"A100:0::", "A100:1::", "910B::0:"}
        assert raylets["A100:0::"] == raylets["A100:1::"] != raylets["910B::0:"]

        added = cluster.add(node("H100", gpus=1))
        command.says("4 workers now")

        def on(table, column):
            return {(row["accelerator"], row[column]) for row in rows(out, table)}

        command.until(lambda: len(on("coverage", "kernel")) == 6, "each type to run each kernel")
        command.until(lambda: ("H100", finding) in on("retrials", "finding"), "a retrial")
        assert on("retrials", "verdict") == {("H100", "passed"), ("910B", "passed")}
        assert on("failures", "op") == {("A100", "abs")}

        cluster.kill(added)
        command.says(r"lost the worker on GPU 0 of node \w+ \(H100\)[\s\S]*3 workers now")

        (tmp_path / "decayed A100:1::").touch()
        command.says(r"quarantined GPU 1 of node \w+ \(A100\)")
        command.until(lambda: rows(out, "quarantined"), "the evidence to be saved")

        actors = cluster.actors()
        assert len(actors) == 3
        command.process.kill()
        assert command.finish().status == -signal.SIGKILL
    left = [process for actor, children in actors.items() for process in (actor, *children)]
    eventually(lambda: not any(map(is_running, left)), "the actors and their children to end")

    before, found = sum(row["cases"] for row in rows(out, "coverage")), on("failures", "finding")
    (tmp_path / "decayed A100:1::").unlink()
    result = run_command(*ON_FAKES, *KERNELS, "--cases", before + 100, "--workers", 1, **launch)
    assert (result.status, f"resuming after {before:,} cases" in result.stderr) == (1, True)
    assert sum(row["cases"] for row in rows(out, "coverage")) == before + 100
    assert (on("failures", "finding"), on("failures", "op")) == (found, {("A100", "abs")})


def test_actors_share_a_device_that_is_chosen_by_type(launch, tmp_path):
    choice = ("--resource", "NPU=cpu", "--accelerator-type", "910b", "--workers-per-device", 2)
    result = run_command(*choice, *KERNELS, "--cases", 40, **launch)
    assert (result.status, "with 2 workers" in result.stderr) == (0, True), result.stderr
    assert [(place, threads) for place, _, threads in seen(tmp_path)] == [("910B::0:", "1")]


def test_a_custom_resource_gets_an_index_and_other_code_is_refused(cluster, launch, tmp_path):
    other = tmp_path / "other"
    shutil.copytree(Path(fuzzer.__file__).parent, other / "fuzzer")
    with (other / "fuzzer/oracle/judge.py").open("a") as file:
        file.write("MENDED = True\n")
    added = cluster.add(node("old", chip=1, env={"PYTHONPATH": str(other)}))
    result = run_command("--resource", "chip=cpu", *KERNELS, "--cases", 40, **launch)
    cluster.kill(added)
    assert result.status == 0, result.stderr
    assert re.search(r"refused chip of node .*its code differs", result.stderr)
    assert {place for place, *_ in seen(tmp_path)} == {"910B:::0", "910B:::1"}


def test_an_impossible_request_is_refused_with_what_the_cluster_has(launch, tmp_path):
    result = run_command("--ops", "abs", "--label", "zone=b", **launch)
    result.assert_refused("zone=b", "2 GPU (A100)", "1 NPU (910B)", "zone=a")
    assert not (tmp_path / "o").exists()
