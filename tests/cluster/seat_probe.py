"""A program: runs a kernel once on each actor of a cluster whose GPUs are faked."""

import sys
from dataclasses import replace
from pathlib import Path

from fuzzer.cluster.placement import seats
from fuzzer.cluster.session import joined_ray
from fuzzer.cluster.shipping import pack
from fuzzer.model.failure import USER, KernelRef, Target
from fuzzer.model.work import Batch, Settings


def main(address, file):
    with joined_ray(address):
        import ray

        from fuzzer.cluster.actors import RayWorker

        # Each actor holds a GPU of Ray's, and computes on the only device that torch has.
        places = [replace(seat, device="cpu") for seat in seats(ray.nodes(), None, None)]
        workers = [RayWorker(Settings(), seat, pack([file])) for seat in places]
        batch = Batch(
            Target(KernelRef("abs", USER, f"{Path(file).name}:f", file), "forward"), (0,), 1
        )
        for report in [future.result() for future in [w.submit(batch) for w in workers]]:
            assert report.total.cases == 1, report
        ray.kill(workers[0]._actor)
        while not (error := workers[0].submit(batch).exception()):
            pass
        print(type(error).__name__)
        for worker in workers:
            worker.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
