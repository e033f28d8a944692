"""A Ray cluster as a pool of workers."""

import pickle
import time

import psutil
import ray

from fuzzer.campaign.pool import with_memory_share
from fuzzer.cluster.actors import RayWorker
from fuzzer.cluster.placement import Placement, Seat, Wish, place
from fuzzer.cluster.shipping import Parcel
from fuzzer.model.work import MAX_WORKERS, Settings
from fuzzer.refs.errors import InputError

_RELEASE_S = 15  # for the actors of a driver that has just been killed to give their devices back
_LOOK_S = 1


def await_placement(wish: Wish) -> Placement:
    began = time.monotonic()
    while True:
        try:
            placement = place(ray.nodes(), wish)
        except InputError:
            if time.monotonic() - began >= wish.wait_s:
                raise
        else:
            seats, free = placement.seats(ray.nodes()), ray.available_resources()
            if any(free.get(seat.resource, 0) >= seat.amount for seat in seats):
                return placement
            if time.monotonic() - began >= max(wish.wait_s, _RELEASE_S):
                held = " and ".join(sorted({seat.resource for seat in seats}))
                raise InputError(
                    f"other jobs hold every {held} of the cluster; end one, or give --wait a time"
                )
        time.sleep(_LOOK_S)


class RayPool:
    def __init__(
        self, settings: Settings, placement: Placement, parcel: Parcel, may_grow: bool
    ) -> None:
        self.limit, self.may_grow = placement.wish.workers or MAX_WORKERS, may_grow
        self._settings, self._placement = settings, placement
        self._parcel = ray.put(pickle.dumps(parcel))
        self._workers: list[RayWorker] = []

    def seats(self) -> list[Seat]:
        self._workers = [worker for worker in self._workers if not worker.is_closed]
        for worker in self._workers:
            worker.watch()
        return self._placement.seats(ray.nodes())

    def hire(self, seat: Seat) -> RayWorker:
        node_bytes = seat.node_bytes or psutil.virtual_memory().total
        settings = with_memory_share(self._settings, node_bytes, min(seat.neighbours, self.limit))
        self._workers.append(RayWorker(settings, seat, self._parcel))
        return self._workers[-1]
