"""Runs a campaign on the cluster whose head this is, for Ray's launcher:

    ray submit cluster.yaml deploy/submit.py --tmux -- --config campaign/campaign.toml

The arguments are those of `ulpfuzz run`, or `sweep` and its own. Paths start from the head's home
folder. `ray submit` passes them through a shell unquoted, so keep globs in the campaign file.
"""

import os
import sys

if __name__ == "__main__":
    arguments = sys.argv[1:]
    command = arguments.pop(0) if arguments[:1] in (["run"], ["sweep"]) else "run"
    os.chdir(os.path.dirname(os.path.abspath(__file__)))  # where `ray submit` has put it
    # `ray submit` does not say where the cluster is. A later --address wins over this one.
    words = [sys.executable, "-P", "-m", "fuzzer", command, "--address", "auto", *arguments]
    os.execv(sys.executable, words)
