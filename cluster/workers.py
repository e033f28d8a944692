"""A Ray cluster as a source of workers."""

import pickle
import time
from concurrent.futures import Future, wait
from contextlib import closing
from typing import Any

import psutil
import ray

from fuzzer.campaign.workers import with_memory_share
from fuzzer.cluster.actors import RayWorker
from fuzzer.cluster.head import Head
from fuzzer.cluster.placement import Placement, Request, Slot, place
from fuzzer.cluster.shipping import Bundle
from fuzzer.model.selection import Selection, Survey
from fuzzer.model.work import MAX_WORKERS, Settings
from fuzzer.refs.errors import InputError
from fuzzer.supervise import fork_server

_RELEASE_S = 15  # for the actors of a driver that has just been killed to give their devices back
_LOOK_S = 1
_LEAVE_S = 5
_MOST_INLINE = 2**22  # bytes of kernel files: each worker gets a copy from the driver
_ANSWER_S = 0.5  # after which the nodes are taken to be as they were


def await_placement(head: Head, request: Request) -> Placement:
    began = time.monotonic()
    while True:
        nodes = head.call(ray.nodes)
        try:
            placement = place(nodes, request)
        except InputError:
            if time.monotonic() - began >= request.wait_s:
                raise
        else:
            slots, free = placement.slots(nodes), head.call(ray.available_resources)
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
        self, head: Head, settings: Settings, placement: Placement, bundle: Bundle, may_grow: bool
    ) -> None:
        self.limit, self.may_grow = placement.request.workers or MAX_WORKERS, may_grow
        self._settings, self._placement = settings, placement
        packed = pickle.dumps(bundle)
        self._bundle = ray.put(packed) if len(packed) > _MOST_INLINE else packed
        self._workers: list[RayWorker] = []
        self._head, self._nodes = head, head.call(ray.nodes)
        self._asked: Future[list[Any]] | None = None

    def slots(self) -> list[Slot]:
        self._workers = [worker for worker in self._workers if not worker.is_closed]
        for worker in self._workers:
            worker.watch()
        if not self._asked:
            wait([asked := self._head.submit(ray.nodes)], _ANSWER_S)
            self._asked = asked
        if self._asked.done():
            self._nodes, self._asked = self._asked.result(), None
        self._head.require()
        return self._placement.slots(self._nodes)

    def spawn(self, slot: Slot) -> RayWorker:
        node_bytes = slot.node_bytes or psutil.virtual_memory().total
        settings = with_memory_share(self._settings, node_bytes, min(slot.neighbours, self.limit))
        server = {} if self.may_grow else fork_server.lend()  # so that torch is imported once
        self._workers.append(RayWorker(self._head, settings, slot, self._bundle, server))
        return self._workers[-1]

    def close(self) -> None:
        """A head ends a driver's actors. Without one they would stay, and hold their devices."""
        if self.may_grow and not self._head.answers(ray.nodes):
            wait([worker.leave() for worker in self._workers], _LEAVE_S)

    def survey(self, selection: Selection) -> Survey:
        """On a worker, for a kernel file that needs a device in order to be imported."""
        with closing(self.spawn(self.slots()[0])) as worker:
            worker.start().result()
            return worker.survey(selection).result()
