"""A Ray cluster as a source of workers."""

import pickle
import time

import psutil
import ray

from fuzzer.campaign.workers import with_memory_share
from fuzzer.cluster.actors import RayWorker
from fuzzer.cluster.placement import Placement, Request, Slot, place
from fuzzer.cluster.shipping import Bundle
from fuzzer.model.work import MAX_WORKERS, Settings
from fuzzer.refs.errors import InputError

_RELEASE_S = 15  # for the actors of a driver that has just been killed to give their devices back
_LOOK_S = 1


def await_placement(request: Request) -> Placement:
    began = time.monotonic()
    while True:
        try:
            placement = place(ray.nodes(), request)
        except InputError:
            if time.monotonic() - began >= request.wait_s:
                raise
        else:
            slots, free = placement.slots(ray.nodes()), ray.available_resources()
            if any(free.get(slot.resource, 0) >= slot.amount for slot in slots):
                return placement
            if time.monotonic() - began >= max(request.wait_s, _RELEASE_S):
                held = " and ".join(sorted({slot.resource for slot in slots}))
                raise InputError(
                    f"other jobs hold every {held} of the cluster; end one, or give --wait a time"
                )
        time.sleep(_LOOK_S)


class RayWorkers:
    def __init__(
        self, settings: Settings, placement: Placement, bundle: Bundle, may_grow: bool
    ) -> None:
        self.limit, self.may_grow = placement.request.workers or MAX_WORKERS, may_grow
        self._settings, self._placement = settings, placement
        self._bundle = ray.put(pickle.dumps(bundle))
        self._workers: list[RayWorker] = []

    def slots(self) -> list[Slot]:
        self._workers = [worker for worker in self._workers if not worker.is_closed]
        for worker in self._workers:
            worker.watch()
        return self._placement.slots(ray.nodes())

    def spawn(self, slot: Slot) -> RayWorker:
        node_bytes = slot.node_bytes or psutil.virtual_memory().total
        settings = with_memory_share(self._settings, node_bytes, min(slot.neighbours, self.limit))
        self._workers.append(RayWorker(settings, slot, self._bundle))
        return self._workers[-1]
