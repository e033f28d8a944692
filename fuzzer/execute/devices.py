"""The device that a worker runs on."""

import importlib
import platform
import socket
import sys
from functools import cache
from importlib.metadata import version

import torch

from fuzzer.model.failure import Place
from fuzzer.model.version import VERSION
from fuzzer.refs.errors import InputError


@cache
def import_modules(names: tuple[str, ...]) -> None:
    """An out-of-tree device exists only once its module has registered it with torch."""
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            raise InputError(
                f"--import {name} fails with {reason}; install it, or put it on PYTHONPATH"
            ) from None


def parse_device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise InputError(
            f"unknown device {name!r}; use a torch device such as cpu, cuda, cuda:1 or xpu, "
            "or --import the module that adds it"
        ) from None


def local_devices(name: str | None) -> list[str]:
    """The devices of this machine that `name` stands for: by default its accelerators, if any."""
    present = torch.accelerator.current_accelerator(check_available=True)
    device = parse_device(name) if name else present or torch.device("cpu")
    if device.type == "cpu":
        return ["cpu"]
    count = torch.accelerator.device_count() if present and present.type == device.type else 0
    if (device.index or 0) >= count:
        raise InputError(
            f"device {name!r} is not available: torch {torch.__version__} sees {count} "
            f"{device.type} devices on {socket.gethostname()}; choose another --device, such as cpu"
        )
    indices = range(count) if device.index is None else [device.index]
    return [f"{device.type}:{index}" for index in indices]


@cache
def select_device(name: str) -> None:
    """Makes it the current one, on which a kernel's launches land."""
    if (first := local_devices(name)[0]) != "cpu":
        torch.accelerator.set_device_index(first)


def synchronize(device: torch.device) -> None:
    """Launches are asynchronous: without this the next case takes the blame."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@cache
def describe_place(device: torch.device) -> Place:
    if device.type == "cpu":
        hardware = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    else:
        name_of = getattr(torch.get_device_module(device), "get_device_name", str)
        hardware = name_of(device)
    versions = {name: version(name) for name in ("torch", "numpy", "scipy")}
    versions |= {"ulpfuzz": VERSION, "python": platform.python_version()}
    return Place(str(device), hardware, socket.gethostname(), versions)


def loaded_versions() -> dict[str, str]:
    """Of the libraries that users' kernels are written in."""
    return {
        name: sys.modules[name].__version__ for name in ("triton", "jax") if name in sys.modules
    }
