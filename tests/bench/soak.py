"""Runs a campaign on two Ray nodes, and keeps killing its parts at random.

    python -m tests.bench.soak [--minutes 30] [--kill-every 20] [--home DIR]

A node that is killed is replaced, and a driver is started again with the same command. Drivers are
killed in the first half only, so that the last one lives long enough to show a leak.

It fails if anything that was stored is lost or counted twice, if a kill is taken for a kernel's
crash, or if memory grows by a tenth.
"""

import argparse
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from fuzzer.campaign.ledger import MOST_ROWS
from fuzzer.store.folder import Folder
from tests.cli.commands import Command, is_running, rows
from tests.cli.sample import copy_kernels, kernel_options
from tests.cluster.own_cluster import node, own_cluster

OPS = "abs,sinh,asinh,gelu,pow,softmax,layer_norm,cumsum,matmul,var"
PLANTED = ("wrong", "raises", "segfaults", "flaky", "wrong_on_nan")
VICTIMS = {"actor": 3, "child": 3, "fork server": 3, "node": 1, "driver": 1}  # of each round


def megabytes(processes):
    """By name. Shared pages count once, and libraries not at all: other programs share those."""
    sizes = Counter()
    for process in processes:
        with suppress(psutil.Error, OSError, TypeError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            sizes[process.name()] += int(re.search(r"Pss_Anon: +(\d+)", rollup)[1]) / 1e3
    return sizes


class Soak:
    def __init__(self, stack, home, seconds):
        self.stack, self.home, self.out, self.seconds = stack, home, home / "out", seconds
        self.cluster = stack.enter_context(own_cluster(()))
        (home / "scratch").mkdir()
        self.spec = node("CPU", cpus=1, env={"TMPDIR": str(home / "scratch")})
        self.raylets = [self.cluster.add(self.spec) for _ in range(2)]
        self.kernels = kernel_options("correct", *PLANTED, file=copy_kernels(home))
        self.rng, self.kills, self.samples = random.Random(0), Counter(), []
        self.met, self.cases, self.faults, self.logs = set(), 0, [], ""
        self.start()

    def start(self):
        words = ("run", "--ops", OPS, *self.kernels, "--duration", self.seconds, "--out", "out")
        command = Command(
            *words, "--address", self.cluster.address, cwd=self.home, env=self.cluster.env
        )
        self.command = self.stack.enter_context(command)
        command.says("fuzzing")

    def look(self):
        """Gives the seconds of the campaign so far."""
        folder = Folder.open(str(self.out))
        stored = folder.read("failures", ["finding", "minimized"]).to_pylist()
        findings = {row["finding"] for row in stored if row["minimized"]}
        cases = sum(folder.read("coverage", ["cases"])["cases"].to_pylist())
        self.expect(cases >= self.cases, f"{self.cases:,} cases became {cases:,}")
        self.expect(findings >= self.met, f"lost {sorted(self.met - findings)}")
        self.met, self.cases = findings, cases
        return sum(folder.read("runs", ["seconds"])["seconds"].to_pylist())

    def expect(self, holds, otherwise):
        self.faults += [] if holds else [otherwise]

    def kill(self, kind):
        actors = self.cluster.actors()
        own = (p for actor in actors for p in actor.children() if is_running(p))
        servers = [p for p in own if "forkserver" in " ".join(p.cmdline())]
        if kind == "driver":
            self.command.process.kill()
            self.logs += self.command.finish().stderr
            self.look()
            self.start()
            resumed = self.command.says(r"resuming after ([\d,]+) case")[1]
            self.expect(resumed == f"{self.cases:,}", f"resumed at {resumed}, not {self.cases:,}")
        elif kind == "node":
            self.cluster.kill(self.raylets.pop(self.rng.randrange(2)))
            self.raylets.append(self.cluster.add(self.spec))
        else:
            children = [child for server in servers for child in server.children()]
            among = {"actor": list(actors), "fork server": servers, "child": children}
            self.rng.choice(among[kind]).kill()
        self.kills[kind] += 1

    def run(self, kill_every_s):
        turns = []
        while self.command.process.poll() is None:
            time.sleep(self.rng.uniform(0.5, 1.5) * kill_every_s)
            done = self.look() / self.seconds
            if not turns:
                turns = self.rng.sample(
                    list(VICTIMS), sum(VICTIMS.values()), counts=VICTIMS.values()
                )
            with suppress(psutil.Error, IndexError):
                # Just before a kill, when the last one has been made good.
                driver = psutil.Process(self.command.process.pid).memory_info().rss / 1e6
                every = megabytes({*self.command.processes(), *self.cluster.keeper.processes()})
                self.samples.append((done, driver, every.total(), every))
                if (kind := turns.pop()) != "driver" or done < 0.5:
                    self.kill(kind)
        result = self.command.finish()
        self.logs += result.stderr
        self.look()
        tries = self.seconds / kill_every_s
        self.expect(
            self.kills.total() > tries / 2, f"only {self.kills.total()} kills found a victim"
        )
        self.expect(result.status == 1, f"exit status {result.status}")
        self.expect(f"in {self.cases:,} cases" in result.stdout, "the summary has other counts")

    def check_folder(self):
        failures, runs = rows(self.out, "failures"), rows(self.out, "runs")
        per_finding = Counter(row["finding"] for row in failures)
        told = set(re.findall(r"^found (\w+)  (?!.*not minimized)", self.logs, re.M))
        self.expect(told <= per_finding.keys(), f"lost {sorted(told - per_finding.keys())}")
        self.expect(len({row["id"] for row in failures}) == len(failures), "a failure is doubled")
        self.expect(max(per_finding.values()) <= MOST_ROWS, "a finding has too many rows")
        self.expect(len({run["campaign"] for run in runs}) == 1, "it began a new campaign")
        shards = defaultdict(Counter)
        for row in rows(self.out, "sweeps"):
            names = ("kernel", "direction", "dtype", "output", "exhaustive")
            shards[tuple(row[name] for name in names)].update(row["shards"])
        self.expect(
            all(n == 1 for own in shards.values() for n in own.values()), "a shard is doubled"
        )
        for row in failures:
            is_kill = row["effect"] == "hang" or re.match("SIGKILL|exit status", row["message"])
            self.expect(not (is_kill or "correct" in row["kernel"]), f"false: {row['title']}")
        missed = set(PLANTED) - {row["kernel"].rpartition(":")[2] for row in failures}
        self.expect(not missed, f"missed {sorted(missed)}")
        self.expect("itself failed" not in self.logs, "ulpfuzz itself failed")
        own = [
            row for row in rows(self.out, "incidents") if row["kind"] in ("own_fault", "quarantine")
        ]
        self.expect(not own, "\n".join(row["message"] for row in own))
        time.sleep(5)  # for the actors to end
        self.expect(not list(self.home.glob("scratch/pymp-*")), "kernel folders stay")
        files = [path.stat().st_size for path in self.out.rglob("*.parquet")]
        print("killed " + ", ".join(f"{kind}: {count}" for kind, count in self.kills.items()))
        print(f"{self.cases:,} cases in {sum(run['seconds'] for run in runs):,.0f} s")
        print(f"{len(per_finding)} findings; {sum(own.total() for own in shards.values())} shards")
        print(f"{len(files)} files, {sum(files) / 1e6:.1f} MB")

    def check_memory(self):
        for column, name, first in ((1, "the last driver", 0.6), (2, "all processes", 0.1)):
            early, late = (
                statistics.median(s[column] for s in self.samples if low <= s[0] <= low + 0.15)
                for low in (first, 0.85)
            )
            print(f"{name}: {early:,.0f} MB, then {late:,.0f} MB ({late / early - 1:+.1%})")
            self.expect(late < 1.1 * early, f"the memory of {name} grows")
        if self.faults:
            print(
                *((f"{s[0]:.2f}", {n: round(m) for n, m in s[3].items()}) for s in self.samples),
                sep="\n",
                file=sys.stderr,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--kill-every", type=float, default=20, help="seconds, on average")
    parser.add_argument("--home", help="an empty folder in which to keep the campaign")
    options = parser.parse_args()
    with ExitStack() as stack:
        home = Path(options.home or stack.enter_context(tempfile.TemporaryDirectory())).absolute()
        soak = Soak(stack, home, options.minutes * 60)
        soak.run(options.kill_every)
        soak.check_folder()
        soak.check_memory()
    if soak.faults:
        print(soak.logs, *soak.faults, sep="\n", file=sys.stderr)
    return bool(soak.faults)


if __name__ == "__main__":
    sys.exit(main())
