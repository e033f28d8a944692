"""A Ray cluster on loopback whose accelerators do not exist, and the program that keeps it."""

import json
import os
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from fuzzer.cluster.session import loopback_environment


def node(kind, cpus=0, gpus=0, env=None, labels=None, **resources):
    """A kernel on it can read `kind` from FAKE_TYPE."""
    return {
        "num_cpus": cpus,
        "num_gpus": gpus,
        "resources": {f"accelerator_type:{kind}": 1, **resources},
        "labels": {"ray.io/accelerator-type": kind, **(labels or {})},
        "env": {"FAKE_TYPE": kind, **(env or {})},
    }


class OwnCluster:
    def __init__(self, home, keeper):
        self.home, self.keeper, self._orders = home, keeper, count(1)
        self.address, self.dashboard, self.env, self.head = self._answer(0)

    def add(self, spec):
        """Gives the process id of the node's raylet."""
        number = next(self._orders)
        _write(self.home / f"order-{number}", spec)
        return self._answer(number)

    def kill(self, raylet):
        """As when a machine is taken away: nothing on it has time to tidy up."""
        with suppress(psutil.NoSuchProcess):
            top = psutil.Process(raylet)
            for process in [top, *top.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def actors(self):
        """Each with what it has started."""
        found = {}
        for process in self.keeper.processes():
            with suppress(psutil.Error):
                if "ray::_Actor" in " ".join(process.cmdline()):
                    found[process] = process.children(recursive=True)
        return found

    def _answer(self, number):
        file = self.home / f"answer-{number}"
        self.keeper.until(file.exists, "the cluster")
        return json.loads(file.read_text())


@contextmanager
def own_cluster(prefix, *nodes, dashboard=False):
    from tests.cli.commands import Command

    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        program = (*prefix, sys.executable, "-P", __file__)
        with Command(home, "dashboard" * dashboard, cwd=home, program=program) as keeper:
            cluster = OwnCluster(Path(home), keeper)
            for spec in nodes:
                cluster.add(spec)
            yield cluster


def _write(file, content):
    file.with_suffix(".tmp").write_text(json.dumps(content))
    file.with_suffix(".tmp").rename(file)


def _keep(home, dashboard):
    # With its own folder it does not become the cluster that others' "auto" finds.
    variables = loopback_environment(home) | {"RAY_TMPDIR": str(home)}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ.update(variables, HOME=str(home), PATH=path)
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 80 * 2**20}
    head = {"num_cpus": 0, "include_dashboard": dashboard, **small}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    pids = [each.process.pid for own in cluster.head_node.all_processes.values() for each in own]
    _write(home / "answer-0", [cluster.address, cluster.webui_url, variables, pids])
    usual = dict(os.environ)
    for number in count(1):
        while not (order := home / f"order-{number}").exists():
            time.sleep(0.05)
        spec = json.loads(order.read_text())
        os.environ.update(spec.pop("env"))
        added = cluster.add_node(wait=False, include_dashboard=False, **spec, **small)
        os.environ.clear()
        os.environ.update(usual)
        _write(home / f"answer-{number}", added.all_processes["raylet"][0].process.pid)


if __name__ == "__main__":
    _keep(Path(sys.argv[1]), bool(sys.argv[2]))
