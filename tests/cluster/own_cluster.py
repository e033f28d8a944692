"""A program: keeps a Ray cluster on loopback until it is killed.

A head with no cores, and two nodes that each have a core and two GPUs that do not exist. It writes
to the file it is given what a client needs in order to join.
"""

import json
import os
import signal
import sys
from pathlib import Path

from fuzzer.cluster.session import loopback_environment


def main(home, ready):
    # With its own folder it does not become the cluster that others' "auto" finds.
    variables = loopback_environment(home) | {"RAY_TMPDIR": str(home)}
    os.environ.update(variables, HOME=str(home))
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 80 * 2**20, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **small})
    for _ in range(2):
        cluster.add_node(num_cpus=1, num_gpus=2, **small)
    ready.with_suffix(".tmp").write_text(json.dumps([cluster.address, variables]))
    ready.with_suffix(".tmp").rename(ready)
    signal.pause()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
