"""How much of a core one driver needs for a large cluster.

    python -m tests.bench.many_actors [--actors 1000] [--seconds 120]

The driver is the real one, with its metrics scraped and its folder written. Each simulated worker
is a call through Ray to an actor that sleeps for the length of the batch, and then answers with a
report of the whole catalogue's size: every dtype in every layout, and now and then a failure.
"""

import argparse
import asyncio
import pickle
import random
import sys
import tempfile
import time
from concurrent.futures import Future
from dataclasses import replace

from prometheus_client import CollectorRegistry, generate_latest

from fuzzer.campaign.events import BatchDone, Tick
from fuzzer.campaign.schedule import Budget
from fuzzer.cluster.metrics import Metrics
from fuzzer.cluster.placement import Request, place
from fuzzer.cluster.session import embedded_ray
from fuzzer.model.report import Cell, Report, Sighting, Times
from fuzzer.model.selection import Selection
from fuzzer.model.verdict import Verdict
from fuzzer.model.work import Batch, Device, Settings
from fuzzer.refs.formats import CASE_DTYPES
from fuzzer.supervise.supervisor import Supervisor
from tests.campaign.harness import Campaign
from tests.store.made import failure

LAYOUTS, TYPES, SCRAPE_EVERY_S = 13, ("A100", "H100"), 15


class Simulator:
    def __init__(self):
        report, self.rng = Report(), random.Random(0)
        for cell in (Cell(dtype, f"layout {i}") for dtype in CASE_DTYPES for i in range(LAYOUTS)):
            for status in ("passed", "failed", "inconclusive"):
                report.coverage[cell].count(Verdict(status, max_ulp=0.5, rel_l2=1e-7), 1000)
        self.usual, self.busy_s = pickle.dumps(report), 0

    def worked_s(self):
        return self.busy_s

    async def run(self, job):
        if not isinstance(job, Batch):
            await asyncio.sleep(3)
            self.busy_s += 3
            return Report(times=Times(3), retried=[Verdict("failed")])
        await asyncio.sleep(seconds := job.max_s * self.rng.uniform(0.9, 1.1))
        report = replace(pickle.loads(self.usual), times=Times(seconds))
        self.busy_s += seconds
        # Half of the targets have a bug, and once in a while it is shrunk again.
        if sum(job.target.kernel.op.encode()) % 2:
            made = replace(failure(numel=self.rng.randrange(1, 99)), kernel=job.target.kernel)
            report.sightings[Sighting("print", made.finding)] = 50
            report.failures = [made] * (not job.known or self.rng.random() < 0.02)
        return report


class Simulated:
    def __init__(self, actor, slot):
        self.actor, self.slot = actor, slot

    def start(self):
        started, slot = Future(), self.slot
        started.set_result(Device("cuda", slot.node_id, f"GPU {slot.index}", slot.accelerator))
        return started

    def submit(self, job):
        return self.actor.run.remote(job).future()

    def interrupt(self):
        pass

    close = interrupt


class Cluster:
    may_grow = True

    def __init__(self, actor, count):
        self.limit, self.actor = count, actor
        kinds = [{"ray.io/accelerator-type": kind} for kind in TYPES]
        self.nodes = [
            {"NodeID": str(i), "Alive": True, "Resources": {"GPU": 8}, "Labels": kinds[i % 2]}
            for i in range(-(-count // 8))
        ]
        self.placement = place(self.nodes, Request())

    def slots(self):
        return self.placement.slots(self.nodes)

    def spawn(self, slot):
        return Simulated(self.actor, slot)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    targets = Supervisor(Settings()).survey(Selection(devices=("cpu",))).targets
    with embedded_ray(["cpu"]), tempfile.TemporaryDirectory() as out:
        import ray

        actor = ray.remote(Simulator).options(max_concurrency=2 * options.actors).remote()
        ray.get(actor.__ray_ready__.remote())
        campaign = Campaign(out, targets, Cluster(actor, options.actors))
        registry = CollectorRegistry()
        registry.register(metrics := Metrics(targets, CASE_DTYPES, campaign.recorder.ledger))
        reports = scrapes = 0
        began, cpu_before = time.monotonic(), time.process_time()

        def listen(event):
            nonlocal reports, scrapes
            if isinstance(event, BatchDone):
                reports += 1
            if isinstance(event, Tick) and time.monotonic() - began > scrapes * SCRAPE_EVERY_S:
                scrapes += bool(generate_latest(registry))

        campaign.run(Budget(options.seconds), [metrics, listen])
        took_s, cpu_s = time.monotonic() - began, time.process_time() - cpu_before
        worked_s = ray.get(actor.worked_s.remote())
    print(f"{options.actors:,} workers, {len(targets)} targets, {took_s:.0f} s")
    findings = len(campaign.recorder.ledger.findings)
    print(f"{reports / took_s:.0f} reports a second, {findings} findings")
    print(f"workers were busy for {worked_s / options.actors / options.seconds:.1%} of the time")
    print(f"the driver took {cpu_s / took_s:.2f} of a core")
    return cpu_s / took_s >= 0.5


if __name__ == "__main__":
    sys.exit(main())
