"""Speed beside the peers, each figure a ratio of two that are measured in this one run.

    python -m tests.bench.speed [ROW...]

It needs two idle cores, and starts Ray: see "Ray" in docs/usage.md.
"""

import compileall
import os
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections import Counter
from contextlib import closing, contextmanager, suppress
from itertools import islice
from statistics import geometric_mean, median

import psutil
import torch

import fuzzer.cluster
from fuzzer.execute.heap import keep_freed_memory
from fuzzer.execute.run import run_case
from fuzzer.generate.structure import Space, build
from fuzzer.generate.values import filled
from fuzzer.kernels.backends import backend_kernel
from fuzzer.model.failure import KernelRef, Target
from fuzzer.model.report import Report
from fuzzer.model.sweep import SWEEP, Domain, Span
from fuzzer.model.work import Batch, Settings
from fuzzer.oracle.judge import judge
from fuzzer.oracle.sample_budget import QUICK
from fuzzer.refs.choices import replaying
from fuzzer.store.folder import Folder
from fuzzer.supervise.supervisor import Supervisor
from tests.bench import peers

CORES = sorted(os.sched_getaffinity(0))[:2]
UP_TO_4096 = Settings(dtypes=("float32",), case_memory_bytes=4096 * 512, shrink_s=0.2)
ROUNDS = 5  # the two sides take turns, so that a drift in the machine's speed meets both

# Ray as it comes, but for the switches that keep it on loopback, and with no dashboard.
BARE_RAY = """
import os, pathlib, tempfile, torch
from fuzzer.cluster.session import loopback_environment
with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
    os.environ.update(loopback_environment(pathlib.Path(home)), HOME=home)
    import ray
    small = {"num_cpus": 1, "object_store_memory": 2**28}
    ray.init("local", include_dashboard=False, _temp_dir=home, **small)
    print("up", flush=True)
    ray.shutdown()
"""


@contextmanager
def pinned(cores):
    os.sched_setaffinity(0, CORES[:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES[:1])


def target(op):
    return Target(KernelRef(op, "torch", f"torch.{op}"), "forward")


@contextmanager
def worker(settings):
    with closing(Supervisor(settings)) as supervisor:
        supervisor.start()
        yield supervisor


def search(supervisor, op, seconds, batches=1):
    """After a batch that warms up, and meets the commonest findings."""
    known, total = {}, Report()
    for seed in range(batches + 1):
        report = supervisor.run(Batch(target(op), (seed,), max_s=seconds / batches, known=known))
        assert not report.health.own_faults, report.health.own_faults
        known |= dict(report.sightings.keys())
        if seed:
            total.add(report)
    return total


def campaign(*words, cores=1):
    """The cases, the elements in cases and in sweeps, and the seconds of a whole command."""
    with tempfile.TemporaryDirectory() as out, pinned(cores):
        command = [sys.executable, "-m", "fuzzer", "run", "--out", out, "--seed", "1", *words]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        sizes = []
        while process.poll() is None:
            time.sleep(1)
            sizes.append(_memory(process))
        assert process.returncode in (0, 1), command
        folder, figures = Folder.open(out), Counter(usual=median(sizes), peak=max(sizes))
        for row in folder.read("coverage").to_pylist():
            figures["cases"] += row["cases"]
            figures["swept" if row["layout"] == SWEEP else "elements"] += row["elements"]
        figures["seconds"] = folder.read("runs")["seconds"][0].as_py()
        return figures


def _memory(process):
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            total += each.memory_info().rss
    return total


def show(measure, ours, theirs, unit, aim):
    print(
        f"{measure}: {ours:,.4g} against {theirs:,.4g} {unit}: {ours / theirs:.3g}x (aim: {aim})",
        flush=True,
    )


def pointwise():
    ours, theirs = [], []
    with worker(UP_TO_4096) as supervisor:
        for _ in range(ROUNDS):
            report = search(supervisor, "tanh", 6, batches=12)
            ours.append(report.total.cases / report.times.total_s)
            theirs.append(peers.hypothesis_test()[0])
    show("pointwise", median(ours), median(theirs), "cases/s", "30x")


def default_run():
    run = campaign("--ops", "tanh")
    theirs, per_s = peers.hypothesis_test()[1], 1 / run["seconds"]
    show("default run", (run["elements"] + run["swept"]) * per_s, theirs, "elements/s", "300x")
    bare = max(peers.bare_sweep("tanh", range(3, 256, 16), 2**bits) for bits in (15, 16))
    show("  the kernel and the reference alone", bare, theirs, "elements/s", "none")
    show("  without its sweeps' elements", run["elements"] * per_s, theirs, "elements/s", "none")


def composite():
    ours, theirs, unseeded, stages = [], [], [], Counter()
    with worker(UP_TO_4096) as supervisor:
        for op, info in peers.op_infos().items():
            report = search(supervisor, op, 0.5)
            took_s = report.times.total_s - report.times.one_off_s
            ours.append((report.total.cases / took_s, report.total.elements / took_s))
            theirs.append(peers.op_info_test(info, 0.2, reseeds=True))
            unseeded.append(peers.op_info_test(info, 0.2, reseeds=False))
            stages.update(report.times.stages, all=report.times.total_s)
    for i, (unit, aim) in enumerate((("cases/s", "2x"), ("elements/s", "none"))):
        means = (geometric_mean(rates[i] for rates in side) for side in (ours, theirs))
        show(f"{len(ours)} composite ops, geometric mean", *means, unit, aim)
    means = (geometric_mean(rates[0] for rates in side) for side in (ours, unseeded))
    show("  if OpInfo does not seed each sample", *means, "cases/s", "none")
    whole = stages.pop("all")
    stages["drawing and filling"] = whole - stages.total()
    print("  " + ", ".join(f"{stage} {took_s / whole:.0%}" for stage, took_s in stages.items()))


def sweep():
    shards = tuple(range(3, 256, 16))
    with worker(Settings()) as supervisor:
        for op in ("tanh", "exp", "erf"):
            ours, theirs = [], []
            for _ in range(ROUNDS):
                report = supervisor.run(
                    Batch(target(op), (0,), span=Span(Domain("float32"), shards))
                )
                ours.append(report.total.elements / report.times.total_s)
                theirs.append(max(peers.bare_sweep(op, shards, 2**bits) for bits in (15, 16)))
            show(f"float32 sweep of {op}", max(ours), max(theirs), "inputs/s", "0.8x")


def workers():
    def rate(*words, cores):
        ops = ("--ops", "softmax,sum,mul", "--direction", "forward")
        run = campaign(*ops, "--duration", "15s", *words, cores=cores)
        return run["cases"] / run["seconds"]

    sides = [(("--workers", str(n), *more), n) for n in (1, 2) for more in (["--no-ray"], [])]
    rounds = [[rate(*words, cores=cores) for words, cores in sides] for _ in range(ROUNDS)]
    local, one, two_local, two = map(median, zip(*rounds, strict=True))
    show("one worker under Ray", one, local, "cases/s", "0.95x")
    show("two workers under Ray", two, two_local, "cases/s", "0.95x")
    show("two workers on two cores", two, one, "cases/s", "1.8x")


def size():
    for op in ("tanh", "softmax"):
        (small_s, small), (large_s, large) = (one_case(op, n) for n in (50_000, 500_000))
        show(f"{op} at ten times the size", large_s * 1000, small_s * 1000, "ms", "12x")
        show("  its memory", large / 2**20, small / 2**20, "MiB", "12x")


def one_case(op, elements):
    """The seconds and the peak of NumPy's memory for filling, running and judging one case."""
    kernel = backend_kernel("torch", op)
    space = Space(kernel, "forward", Settings())
    structure = build(
        space,
        *space.draw_call(replaying({"....rank": 2, "...[-1]": 500, "...[-2]": elements // 500})),
    )
    assert structure.elements == elements

    def run():
        for draft in islice(filled(structure, 0), 24):
            judge(kernel.op, draft.case, run_case(kernel, draft.case, torch.device("cpu")), QUICK)

    took_s = min(timeit.repeat(run, number=1, repeat=ROUNDS)) / 24
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return took_s, peak


def duration():
    short, long = (
        campaign("--ops", "softmax,mul", "--no-ray", "--duration", t) for t in ("15s", "150s")
    )
    show("ten times the duration", long["cases"], short["cases"], "cases", "10x")
    for which, aim in (("usual", "1x"), ("peak", "none")):
        show(f"  its {which} memory", long[which] / 2**20, short[which] / 2**20, "MiB", aim)


def start():
    def timed(*words):
        """Until it says that Ray is up, or that its one case has been judged."""
        started = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *words], stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as process:
            assert any("1 case" in line or line == "up\n" for line in process.stdout), (
                process.stderr.read()
            )
            took_s = time.perf_counter() - started
            process.communicate()
        return took_s

    # As pip has done for torch and Ray, and does for all but an editable install.
    for package in (fuzzer, fuzzer.cluster, fuzzer.refs):
        compileall.compile_dir(*package.__path__, quiet=1)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as out:
            ours.append(timed("-m", "fuzzer", "run", "--ops", "tanh", "--cases", "1", "--out", out))
        theirs.append(timed("-c", BARE_RAY))
    show("to the first judged case", median(ours), median(theirs), "s", "1.3x")


ROWS = (pointwise, default_run, composite, sweep, workers, size, duration, start)

if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()  # as a worker does, and for the peers too
    os.sched_setaffinity(0, CORES[:1])
    for row in ROWS:
        if row.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            row()
