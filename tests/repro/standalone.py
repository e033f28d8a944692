"""Runs scripts in processes that cannot import ulpfuzz."""

import os
import subprocess
import sys
from pathlib import Path

from fuzzer.repro.script import script_for
from fuzzer.store.folder import Folder
from fuzzer.triage.findings import read_failures, read_findings

# One import of torch serves all: each script runs in a copy of this process.
_SERVER = """
import os, runpy, sys, torch, torch.fx.experimental.symbolic_shapes
for line in sys.stdin:
    if not (pid := os.fork()):
        sys.argv = [line.strip()]
        log = os.open(sys.argv[0] + ".log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1), os.dup2(log, 2)
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


def without_ulpfuzz(home):
    """The environment for such a process."""
    (blocker := Path(home, "blocker")).mkdir(parents=True, exist_ok=True)
    for name in ("fuzzer.py", "ulpfuzz.py"):
        (blocker / name).write_text("raise ImportError('ulpfuzz is not installed here')\n")
    return os.environ | {"PYTHONPATH": str(blocker), "PYTHONDONTWRITEBYTECODE": "1"}


class Runner:
    def __init__(self, home):
        self.home = Path(home)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen(
            [sys.executable, "-c", _SERVER], cwd=home, env=without_ulpfuzz(home), **pipes
        )

    def run(self, text, name="bug"):
        """The script's exit status, and all that it printed."""
        (script := self.home / f"{name}.py").write_text(text)
        print(script, file=self._server.stdin, flush=True)
        return int(self._server.stdout.readline()), Path(f"{script}.log").read_text()

    def shows(self, failure):
        """Whether the script fails for the finding's own reason, and what it printed."""
        status, printed = self.run(script_for(failure).text, f"bug_{failure.finding}")
        effect = failure.verdict.effect or failure.verdict.kind
        if effect == "exception":
            return status == 1 and failure.verdict.output in printed, printed
        may_raise = effect == "out_of_memory"
        return status == 1 and (may_raise or "Traceback" not in printed), printed

    def close(self):
        self._server.communicate()


def clearest_failures(location):
    folder = Folder.open(str(location))
    return list(read_failures(folder, [f.failure for f in read_findings(folder)]).values())
