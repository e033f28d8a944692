"""Starts Ray on loopback, or joins a cluster.

Ray's defaults reach outside the machine, and the switches that stop it lean on its internals. They
are all here, and a test watches every connection that a run makes.
"""

import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from fuzzer.cluster.head import FOR_THE_DRIVER, Head
from fuzzer.cluster.janitor import descendants, janitor
from fuzzer.refs.errors import InputError
from fuzzer.supervise.fork_server import environment

USERS_HOME = "ULPFUZZ_HOME"
"""For an actor to take as HOME. A runtime environment would cost it a new process."""

_CONNECT_S = 10
_SERVICES = ("start_monitor", "start_log_monitor", "start_api_server")
_GPU_MASKS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # ROCm heeds the first that is set
# For a port that is open but is no head's: one short attempt in place of twenty long ones.
_JOINING = {"RAY_gcs_server_port_wait_time_s": "1", "RAY_py_gcs_connect_timeout_s": str(_CONNECT_S)}


def loopback_environment(home: Path) -> dict[str, str]:
    """Fills `home`, which must be the head's HOME while it starts, and gives the variables."""
    # Without this file a head asks the cloud metadata services where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "token").write_text(secrets.token_hex(32))
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        # Otherwise Ray looks up a route to a public DNS server and binds the LAN address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # At Ray's default of 15, any other busy program leaves a worker 3% of a core.
        "RAY_worker_niceness": "0",
        # Nothing reads these without a dashboard, and they take a worker's time.
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "REPORTER_UPDATE_INTERVAL_MS": "3600000",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
    }


def _offered(devices: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Ray's resources and the masks for these devices. Ray's own detection differs from torch's.

    A CUDA or ROCm device is a `GPU`, of those that the masks name. Any other is a resource named
    after it, since Ray would count an Apple GPU as a `GPU`, and an Intel one not at all.
    """
    indices = [int(device[5:]) for device in devices if device.startswith("cuda:")]
    others = {
        resource_of(device): 1 for device in devices if not device.startswith(("cuda", "cpu"))
    }
    mask = next(filter(None, map(os.environ.get, _GPU_MASKS)), "")
    names = ",".join(mask.split(",")[i] if mask else str(i) for i in indices)
    masks = dict.fromkeys(_GPU_MASKS, names) if names else {}
    return {"num_gpus": len(indices), "resources": others}, masks


def resource_of(device: str) -> str:
    return device.replace(":", " ")


@contextmanager
def embedded_ray(devices: list[str], cores: int | None = None) -> Iterator[Head]:
    """`devices` are torch's names for those of this machine that Ray may give out.

    Left to count the cores, Ray heeds a container's quota but not `taskset`.
    """
    resources, masks = _offered(devices)
    assert "ray" not in sys.modules, "Ray reads its switches on import"
    head = Head()
    # Not under TMPDIR, which may be long: the path of a socket ends at 107 bytes.
    with (
        tempfile.TemporaryDirectory(prefix="ulp", dir="/tmp", ignore_cleanup_errors=True) as home,
        environment(loopback_environment(Path(home)) | masks | FOR_THE_DRIVER),
        ExitStack() as stack,
    ):
        import ray

        ours = descendants()
        try:
            with environment({"HOME": home, USERS_HOME: str(Path.home())}), _without_services():
                ray.init(
                    address="local",
                    num_cpus=cores,
                    include_dashboard=False,
                    object_store_memory=2**28,  # only reports pass through it
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    _temp_dir=home,
                    **resources,
                )
            stack.enter_context(janitor(home, descendants() - ours))
            yield head
        finally:
            _leave(head)


@contextmanager
def _without_services() -> Iterator[None]:
    """One machine needs no autoscaler, log relay or job server. They take half of Ray's start."""
    nothing: dict[str, Any] = dict.fromkeys(_SERVICES, lambda *_, **__: None)
    with patch.multiple("ray._private.node.Node", create=True, **nothing):
        yield


def _leave(head: Head) -> None:
    """Saying goodbye to a head that is gone would never end. The entry point then exits at once."""
    import ray

    if not ray.is_initialized() or head.answers(ray.nodes):
        ray.shutdown()


def is_ray_job() -> bool:
    """Whether `ray job submit` started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def out_of_job_folder(path: str) -> str:
    """Ray deletes its copy of a job's working folder when the job ends."""
    here, there = Path.cwd(), Path(path).absolute()
    is_doomed = is_ray_job() and "runtime_resources" in here.parts and there.is_relative_to(here)
    return str(Path.home() / there.relative_to(here)) if is_doomed else path


@contextmanager
def joined_ray(address: str) -> Iterator[Head]:
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address != "auto":
        _knock(address)
    head, joining = Head(), {name: os.environ.get(name, value) for name, value in _JOINING.items()}
    with environment(joining | FOR_THE_DRIVER):
        import ray

        try:
            try:
                with _without_stderr():
                    ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
            except Exception as error:  # Ray has no one type for this
                raise _cannot_join(address, str(error).strip().partition("\n")[0]) from None
            yield head
        finally:
            _leave(head)


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Ray's C++ logs each failure that it is about to raise."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _knock(address: str) -> None:
    """Ray retries a closed port for minutes, and takes "local" as leave to start a head."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not host or not port or url.scheme not in ("", "ray"):
        raise InputError(f"{address!r} is not a Ray address; give --address auto or HOST:PORT")
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        raise _cannot_join(address, str(error)) from None


def _cannot_join(address: str, reason: str) -> InputError:
    return InputError(
        f"cannot join Ray at {address!r}: {reason.rstrip('.')}; "
        "leave out --address to run on this machine"
    )
