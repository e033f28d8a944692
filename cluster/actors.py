"""Workers that are Ray actors, each pinned to its device."""

import tempfile
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fuzzer.cluster.placement import Seat, seats
from fuzzer.cluster.shipping import Parcel, unpack
from fuzzer.model.failure import KernelRef
from fuzzer.model.work import Batch, Report, Settings
from fuzzer.supervise.supervisor import Supervisor

T = TypeVar("T")


class _Actor:
    def __init__(self, settings: Settings, parcel: Parcel) -> None:
        self._supervisor = Supervisor(settings)
        self._files = (
            tempfile.TemporaryDirectory(prefix="ulpfuzz-kernels-") if parcel.files else None
        )
        self._paths = unpack(parcel, Path(self._files.name)) if self._files else {}

    def start(self) -> None:
        self._supervisor.start()

    def run(self, batch: Batch) -> Report:
        kernel = batch.target.kernel
        peers = tuple(replace(peer, kernel=self._here(peer.kernel)) for peer in batch.target.peers)
        target = replace(batch.target, kernel=self._here(kernel), peers=peers)
        report = self._supervisor.run(replace(batch, target=target))
        report.failures = [replace(failure, kernel=kernel) for failure in report.failures]
        return report

    def _here(self, kernel: KernelRef) -> KernelRef:
        return replace(kernel, path=self._paths.get(kernel.path, kernel.path))

    def interrupt(self) -> None:
        self._supervisor.interrupt()

    def close(self) -> None:
        self._supervisor.close()
        if self._files:
            self._files.cleanup()


class RayWorker:
    def __init__(self, settings: Settings, seat: Seat, parcel: Any) -> None:
        self.device = seat.device
        resources = {"CPU": 0.0, "GPU": 0.0, seat.resource: seat.amount}
        self._actor: Any = (
            ray.remote(_Actor)
            .options(
                num_cpus=resources.pop("CPU"),
                num_gpus=resources.pop("GPU"),
                resources=resources,
                max_concurrency=2,  # `interrupt` comes while `run` is busy
                scheduling_strategy=NodeAffinitySchedulingStrategy(seat.node_id, soft=False),
            )
            .remote(replace(settings, device=seat.device), parcel)
        )

    def start(self) -> "Future[None]":
        return _relayed(self._actor.start.remote().future())

    def submit(self, batch: Batch) -> "Future[Report]":
        return _relayed(self._actor.run.remote(batch).future())

    def interrupt(self) -> None:
        self._actor.interrupt.remote()

    def close(self) -> None:
        try:
            ray.get(self._actor.close.remote(), timeout=2)
        except RayError:
            pass  # it is gone, or never came: either way there is nothing to tidy
        finally:
            ray.kill(self._actor)


def _relayed(call: "Future[T]") -> "Future[T]":
    """With Ray's errors turned into those that a worker without Ray would give."""
    result: Future[T] = Future()

    def relay(_: object) -> None:
        error = call.exception()
        if isinstance(error, RayTaskError):
            result.set_exception(error.cause)
        elif isinstance(error, RayError):  # the actor died, or its node did
            lines = str(error).strip().splitlines() or [type(error).__name__]
            result.set_exception(ConnectionError(lines[-1]))
        elif error:
            result.set_exception(error)
        else:
            result.set_result(call.result())

    call.add_done_callback(relay)
    return result


def ray_workers(
    settings: Settings, device: str | None, count: int | None, parcel: Parcel
) -> list[RayWorker]:
    shared = ray.put(parcel)
    return [RayWorker(settings, seat, shared) for seat in seats(ray.nodes(), device, count)]
