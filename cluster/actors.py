"""Workers that are Ray actors, each pinned to its device."""

import os
import pickle
import tempfile
import time
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from multiprocessing.util import get_temp_dir
from pathlib import Path
from threading import Timer
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fuzzer.cluster.head import INLINE, Head
from fuzzer.cluster.janitor import janitor
from fuzzer.cluster.placement import Slot
from fuzzer.cluster.session import USERS_HOME
from fuzzer.cluster.shipping import Bundle, code_identity, unpack
from fuzzer.model.failure import KernelRef
from fuzzer.model.pairs import Pair
from fuzzer.model.report import Report
from fuzzer.model.selection import Selection, Survey
from fuzzer.model.work import Device, Job, Retrial, Settings
from fuzzer.refs.errors import InputError
from fuzzer.supervise import fork_server
from fuzzer.supervise.supervisor import Supervisor

T = TypeVar("T")

QUIET_S, SILENT_S = 30.0, 60.0  # until a busy actor is called, and until it must have answered
_ANSWER_S = 1


class _Actor:
    def start(self, identity: str, orders: bytes, bundle: bytes) -> Device | str:
        """All that passes is text and bytes, until the code is known to be the driver's."""
        if identity != code_identity():
            return code_identity()
        if home := os.environ.pop(USERS_HOME, None):
            os.environ["HOME"] = home
        settings, slot, server = pickle.loads(orders)
        fork_server.borrow(server)
        if not server:  # its own will leave a socket in this folder
            self._tidying = ExitStack()  # never closed: the janitor acts when this process ends
            self._tidying.enter_context(janitor(get_temp_dir(), ()))
        self._paths = self._unpack(pickle.loads(bundle))
        unit, name = _pin(slot)
        self._supervisor = Supervisor(replace(settings, device=name))
        device = self._supervisor.start()
        named = slot.resource if name == "cpu" and slot.resource != "CPU" else device.accelerator
        return replace(device, unit=unit, accelerator=slot.accelerator or named)

    def _unpack(self, bundle: Bundle) -> dict[str, str]:
        if not bundle.files:
            return {}
        folder = tempfile.mkdtemp(prefix="ulpfuzz-kernels-", dir=get_temp_dir())
        return unpack(bundle, Path(folder))

    def run(self, job: Job) -> Report:
        if isinstance(job, Retrial):
            return self._supervisor.run(replace(job, kernel=self._here(job.kernel)))
        if isinstance(job, Pair):
            return self._judge(job)
        kernel = job.target.kernel
        peers = tuple(replace(peer, kernel=self._here(peer.kernel)) for peer in job.target.peers)
        target = replace(job.target, kernel=self._here(kernel), peers=peers)
        report = self._supervisor.run(replace(job, target=target))
        shipped = self._here(kernel).path.removesuffix(kernel.path) if kernel.path else ""
        report.failures = [
            replace(failure, kernel=kernel, calling=failure.calling.replace(shipped, ""))
            for failure in report.failures
        ]
        return report

    def _judge(self, pair: Pair) -> Report:
        problem, solution = (self._paths.get(path, path) for path in (pair.problem, pair.solution))
        report = self._supervisor.run(replace(pair, problem=problem, solution=solution))
        shipped = solution.removesuffix(pair.solution)
        for i, failure in enumerate(report.failures):
            setup, calling = (
                t.replace(shipped, "") for t in (failure.kernel.problem, failure.calling)
            )
            kernel = replace(failure.kernel, path=pair.solution, problem=setup)
            report.failures[i] = replace(failure, kernel=kernel, calling=calling)
        return report

    def survey(self, selection: Selection) -> Survey:
        """With the kernels' paths as the driver has them."""
        named = selection.resolved.items()
        resolved = {
            text: own._replace(path=self._paths.get(own.path, own.path)) for text, own in named
        }
        survey = self._supervisor.survey(replace(selection, resolved=resolved))
        return survey.with_paths({here: there for there, here in self._paths.items()})

    def _here(self, kernel: KernelRef) -> KernelRef:
        return replace(kernel, path=self._paths.get(kernel.path, kernel.path))

    def interrupt(self) -> None:
        self._supervisor.interrupt()

    def ping(self) -> None:
        pass

    def leave(self) -> None:
        """Once it has answered."""
        Timer(_ANSWER_S, os._exit, [0]).start()


def _pin(slot: Slot) -> tuple[str, str]:
    """A name for the device that this actor holds, and torch's name for it here."""
    node = f"node {slot.node_id[:8]}"
    if slot.resource == "CPU":
        return f"CPU of {node}", slot.device
    # Ray masks only the kind that it has handed out.
    if slot.resource != "GPU" and not slot.device.startswith("cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if ":" in slot.device:
        return f"{slot.device} of {node}", slot.device
    if held := ray.get_runtime_context().get_accelerator_ids().get(slot.resource):
        return f"{slot.resource} {held[0]} of {node}", slot.device
    # Ray only counts a custom resource, so the slot says which one is meant.
    os.environ["ULPFUZZ_DEVICE_INDEX"] = str(slot.index)
    device = slot.device if slot.device == "cpu" else f"{slot.device}:{slot.index}"
    return f"{slot.resource} {slot.index} of {node}", device


@cache
def _remote_class() -> Any:
    return ray.remote(_Actor)


class RayWorker:
    def __init__(
        self, head: Head, settings: Settings, slot: Slot, bundle: Any, server: dict[str, Any]
    ) -> None:
        """`server` is the driver's fork server, if the actor is on the same machine."""
        self._orders, self._bundle = pickle.dumps((settings, slot, server)), bundle
        self._head = head
        resources = {"CPU": 0.0, "GPU": 0.0, slot.resource: slot.amount}
        self._actor = (
            _remote_class()
            .options(
                num_cpus=resources.pop("CPU"),
                num_gpus=resources.pop("GPU"),
                resources=resources,
                # An embedded Ray's processes have these already, and one of them is waiting.
                runtime_env=None if server else {"env_vars": INLINE},
                max_concurrency=2,  # `interrupt` and `ping` come while `run` is busy
                scheduling_strategy=NodeAffinitySchedulingStrategy(slot.node_id, soft=False),
            )
            .remote()
        )
        self._heard: float | None = None  # not before it has started: it may wait for its device
        self._ping: Future[None] | None = None
        self.is_closed = self._is_foreign = False

    def start(self) -> "Future[Device]":
        return self._relayed(self._actor.start.remote(code_identity(), self._orders, self._bundle))

    def submit(self, job: Job) -> "Future[Report]":
        return self._relayed(self._actor.run.remote(job))

    def survey(self, selection: Selection) -> "Future[Survey]":
        return self._relayed(self._actor.survey.remote(selection))

    def interrupt(self) -> None:
        self._actor.interrupt.remote()

    def close(self) -> None:
        """Its children end with it."""
        if not self.is_closed:
            self.is_closed = True
            self._head.submit(partial(ray.kill, self._actor))

    def leave(self) -> "Future[None]":
        """For when the head is lost: `ray.kill` goes through it, and a call does not."""
        return self._relayed(self._actor.leave.remote())

    def watch(self) -> None:
        """Ray notices a frozen node, but not a frozen actor on a sound one."""
        if self._is_foreign:
            self.close()
        if self._heard is None or (quiet_s := time.monotonic() - self._heard) < QUIET_S:
            return
        if not self._ping or self._ping.done():
            self._heard, self._ping = time.monotonic(), self._relayed(self._actor.ping.remote())
        elif quiet_s > SILENT_S:
            self.close()

    def _relayed(self, call: Any) -> "Future[T]":
        """With Ray's errors turned into those that a worker without Ray would give."""
        result: Future[T] = Future()

        def relay(done: "Future[T]") -> None:
            self._heard, error = time.monotonic(), done.exception()
            if isinstance(error, RayTaskError):
                result.set_exception(error.cause)
            elif isinstance(error, RayError):  # the actor died, or its node did
                lines = str(error).strip().splitlines() or [type(error).__name__]
                result.set_exception(ConnectionError(lines[-1][:300]))
            elif error:
                result.set_exception(error)
            elif isinstance(theirs := done.result(), str):
                self._is_foreign = True  # calling Ray from its own thread would deadlock
                result.set_exception(_foreign(theirs))
            else:
                result.set_result(done.result())

        call.future().add_done_callback(relay)
        return result


def _foreign(theirs: str) -> InputError:
    return InputError(
        f"its code differs from the driver's: it has ulpfuzz {theirs}, and the driver "
        f"{code_identity()}; install the same on every node"
    )
