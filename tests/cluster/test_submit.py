"""Ray's two ways of submitting, each for real."""

import getpass
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.cli.commands import Command, eventually, is_running, missing, require, rows, run_command
from tests.cli.sample import copy_kernels
from tests.cluster.own_cluster import node, own_cluster

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
BIN = Path(sys.executable).parent

CAMPAIGN = """
kernel = "abs=kernels.py:wrong"
dtypes = "float32"
direction = "forward"
seed = 1
cases = 40
"""


@pytest.fixture(scope="module")
def cluster(offline):
    with own_cluster(offline, node("none", cpus=1), dashboard=True) as cluster:
        yield cluster


@pytest.fixture
def campaign(tmp_path):
    (folder := tmp_path / "campaign").mkdir()
    copy_kernels(folder)
    (folder / "campaign.toml").write_text(CAMPAIGN)
    return folder


@pytest.fixture
def ray(cluster, offline, tmp_path):
    env = cluster.env | {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    return {"cwd": tmp_path, "env": env, "program": (*offline, BIN / "ray")}


def cases_in(folder):
    return sum(row["cases"] for row in rows(folder, "coverage"))


def test_a_job_is_stopped_and_submitted_again(cluster, campaign, ray):
    where = ("--address", f"http://{cluster.dashboard}")
    submit = ("job", "submit", *where, "--working-dir", campaign)
    run = ("--", "ulpfuzz", "run", "--config", "campaign.toml", "--out", "job out")
    out = cluster.home / "job out"  # not in the copy of the working folder, which Ray deletes
    with Command(*submit, "--submission-id", "first", *run, "--cases", 10**9, **ray) as job:
        finding = job.says(r"found (\w+)", "stdout")[1]
        ((actor, children),) = cluster.actors().items()
        assert run_command("job", "stop", *where, "first", **ray).status == 0
        job.finish()
    eventually(lambda: not any(map(is_running, (actor, *children))), "the worker to end")
    assert [row["state"] for row in rows(out, "runs")] == ["interrupted"]
    before = cases_in(out)
    result = run_command(*submit, *run, "--cases", before + 40, **ray)
    assert f"resuming after {before:,} cases" in result.stdout
    assert (result.status, f"ERROR {finding}" in result.stdout) == (1, True)
    assert cases_in(out) == before + 40


@pytest.fixture
def head(cluster, offline, tmp_path):
    """An sshd of this test's own, on port 22 of the namespace. Gives the head's home folder."""
    require("ssh", "ssh-keygen", "rsync")
    if not (sshd := shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")) or os.geteuid():
        missing("sshd, and root to run it as")
    (home := tmp_path / "head").mkdir()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    exports = "".join(f"export {name}={value}\n" for name, value in cluster.env.items())
    (home / ".bashrc").write_text(f"{exports}export PATH={BIN}:$PATH\n")
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1\nHostKey {tmp_path}/host\n"
        f"AuthorizedKeysFile {tmp_path}/user.pub\n"
        f"SetEnv HOME={home}\nStrictModes no\nPidFile none\nPasswordAuthentication no\nUsePAM yes\n"
        # Or a relative path would start from the account's real home.
        'ForceCommand cd && eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    os.makedirs("/run/sshd", exist_ok=True)
    with Command(
        "-De", "-f", tmp_path / "sshd_config", cwd=home, program=(*offline, sshd)
    ) as server:
        server.says("listening")
        yield home


def test_the_launcher_submits_a_campaign(cluster, campaign, head, ray, tmp_path):
    config = yaml.safe_load((DEPLOY / "launcher/local.yaml").read_text())
    config["provider"] |= {"head_ip": "127.0.0.1", "worker_ips": []}
    config["auth"] = {"ssh_user": getpass.getuser(), "ssh_private_key": str(tmp_path / "user")}
    config["file_mounts"] = {"~/campaign": str(campaign)}
    # The cluster is running, and the usual commands would end every Ray on this machine.
    harmless = ("setup_commands", "head_start_ray_commands", "worker_start_ray_commands")
    config |= {key: ["true"] for key in harmless}
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
    submit = ("submit", "cluster.yaml", DEPLOY / "submit.py", "--start", "--no-config-cache")
    with Command(*submit, "--", "--config", "campaign/campaign.toml", **ray) as command:
        command.says(r"next: ulpfuzz show", "stdout")
        assert command.process.wait() == 1
    out = head / "ulpfuzz-out/campaign"
    assert cases_in(out) == 40
    assert {(row["kernel"], row["unit"][:11]) for row in rows(out, "failures")} == {
        ("kernels.py:wrong", "CPU of node")
    }
