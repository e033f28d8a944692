"""Where a command's workers come from: threads, a Ray of its own, or a cluster."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

from fuzzer.campaign.pool import WorkerPool
from fuzzer.campaign.workers import LocalWorkers, WorkerSource
from fuzzer.cli.options import Options
from fuzzer.cli.signals import Signals
from fuzzer.cluster.head import Head
from fuzzer.cluster.session import embedded_ray, joined_ray, resource_of
from fuzzer.cluster.shipping import Bundle, pack
from fuzzer.model.work import sharing_for
from fuzzer.refs.errors import concerning
from fuzzer.store.lease import Lease
from fuzzer.store.writer import Writer

_UNSHARED = {"cpu", "xla", "hpu"}  # a core has a worker to itself, and those admit one process


def join_cluster(stack: ExitStack, options: Options, signals: Signals) -> Head:
    assert options.address
    with concerning("address"):
        head = stack.enter_context(joined_ray(options.address))
    signals.install()  # Ray has put in a SIGTERM handler of its own
    return head


def worker_source(
    stack: ExitStack,
    options: Options,
    devices: list[str],
    paths: list[str],
    signals: Signals,
    join: Callable[[], Head],
) -> WorkerSource:
    """`paths` has an entry for each target: its file, if it has one."""
    request = options.request
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    usual = (cores if devices == ["cpu"] else len(devices)) or 1
    kinds = tuple(dict.fromkeys(device.partition(":")[0] for device in devices))
    if not (options.address or request.workers or request.per_device or _UNSHARED & set(kinds)):
        request = replace(request, per_device=sharing_for(cores or 1, usual))
    count = request.workers or usual * (request.per_device or 1)
    # Shrinking one failure may take half of a target's share of the time.
    share_s = options.budget.duration_s * count / len(paths)
    settings = replace(options.settings, shrink_s=min(max(share_s / 2, 1), 5))
    if options.no_ray:
        return LocalWorkers(settings, devices, count)
    bundle = pack(paths) if options.address else Bundle()
    if options.address:
        head = join()
    else:
        with signals.held():
            head = stack.enter_context(
                embedded_ray(devices, cores if cores != os.cpu_count() else None)
            )
        signals.install()
        if not {"cpu", "cuda"}.issuperset(kinds):
            claims = (("GPU", "cuda") if d[:4] == "cuda" else (resource_of(d), d) for d in devices)
            request = replace(request, resources=tuple(dict.fromkeys(claims)))
    from fuzzer.cluster.workers import RayWorkers, await_placement  # imports Ray, so only now

    placement = await_placement(head, replace(request, devices=kinds))
    workers = RayWorkers(head, settings, placement, bundle, may_grow=bool(options.address))
    return stack.enter_context(closing(workers))


def why_stopped(state: str, lease: Lease, writer: Writer, pool: WorkerPool) -> str:
    """For a run that has not finished."""
    if lease.is_lost:
        return "ulpfuzz: another driver has taken over the folder"
    cause = writer.fatal or pool.fatal or "no worker is left that can be used"
    return f"ulpfuzz: {cause}" if state == "stranded" else "interrupted"
