"""Runs a campaign under Ray and keeps killing its workers.

    python -m tests.bench.soak [--minutes 30] [--kill-every 20]

It fails if a finding is lost, if a kill is taken for a kernel's crash, or if the memory of the
last sixth of the run is a tenth above that at the end of the first sixth.
"""

import argparse
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from fuzzer.campaign.ledger import MOST_ROWS
from fuzzer.store.folder import Folder
from tests.cli.commands import Command, rows
from tests.cli.sample import kernel_options

OPS = "abs,sinh,asinh,gelu,pow,softmax,layer_norm,cumsum,matmul,var"
PLANTED = ("wrong", "raises", "segfaults", "flaky", "wrong_on_nan")


def megabytes(processes):
    """Shared pages are counted once."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def victims(command):
    """Each actor, and the process in which it runs kernels."""
    actors, children = [], []
    for process in command.processes():
        with suppress(psutil.Error):
            if "ray::_Actor" in " ".join(process.cmdline()):
                actors.append(process)
                children += [c for server in process.children() for c in server.children()]
    return actors, children


def watch(command, out, seconds, kill_every_s):
    began, rng = time.monotonic(), random.Random(0)
    samples, kills, met = [], Counter(), set()
    while (now := time.monotonic() - began) < seconds and command.process.poll() is None:
        if now > (kills.total() + 1) * kill_every_s:
            actors, children = victims(command)
            # Just before a kill, when the last one has been made good.
            driver = psutil.Process(command.process.pid).memory_info().rss / 1e6
            samples.append((now, driver, megabytes(command.processes())))
            kind, source = ("child", children) if kills.total() % 3 == 2 else ("actor", actors)
            with suppress(psutil.Error, IndexError):
                rng.choice(source).kill()
                kills[kind] += 1
            stored = Folder.open(str(out)).read("failures", ["finding", "minimized"])
            met |= {row["finding"] for row in stored.to_pylist() if row["minimized"]}
        time.sleep(0.2)
    return samples, kills, met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--kill-every", type=float, default=20, help="seconds")
    options = parser.parse_args()
    seconds = options.minutes * 60
    with tempfile.TemporaryDirectory() as home:
        out = Path(home, "out")
        run = ("run", "--ops", OPS, *kernel_options("correct", *PLANTED), "--workers", 2)
        with Command(*run, "--duration", seconds, "--out", out, cwd=home) as command:
            command.says("fuzzing")
            samples, kills, met = watch(command, out, seconds, options.kill_every)
            result = command.finish()
        failures = rows(out, "failures")
        files = [path.stat().st_size for path in out.rglob("*.parquet")]
        cases = sum(row["cases"] for row in rows(out, "coverage"))
    met |= set(re.findall(r"^found (\w+)  (?!.*not minimized)", result.stderr, re.M))
    per_finding = Counter(row["finding"] for row in failures)
    lost = met - per_finding.keys()
    blamed = {
        row["title"]
        for row in failures
        if "SIGKILL" in row["message"] or "correct" in row["kernel"]
    }
    missed = set(PLANTED) - {row["kernel"].rpartition(":")[2] for row in failures}
    print(f"{cases:,} cases; killed {kills['actor']} actors and {kills['child']} children")
    print(f"{len(per_finding)} findings; lost {sorted(lost)}, false {sorted(blamed)}")
    print(f"{len(failures)} rows, up to {max(per_finding.values())} for one finding")
    print(f"{len(files)} files, {sum(files) / 1e6:.1f} MB; exit status {result.status}")
    growths = []
    for column, name in ((1, "driver"), (2, "all processes")):
        early, late = (
            statistics.median(s[column] for s in samples if low <= s[0] / seconds <= high)
            for low, high in ((4 / 30, 6 / 30), (25 / 30, 1))
        )
        growths.append(late / early - 1)
        print(f"{name}: {early:,.0f} MB, then {late:,.0f} MB ({growths[-1]:+.1%})")
    is_sound = not (lost or blamed or missed or "itself failed" in result.stderr)
    if not is_sound:
        print(result.stderr, file=sys.stderr)
    return not (is_sound and max(growths) < 0.1 and max(per_finding.values()) <= MOST_ROWS)


if __name__ == "__main__":
    sys.exit(main())
