"""Turns what the user asked for into targets, and refuses what cannot run."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from fuzzer.execute.devices import local_devices, parse_device
from fuzzer.execute.loading import find_op, load_kernel
from fuzzer.generate.structure import Space, build
from fuzzer.model.failure import USER, KernelRef, Target
from fuzzer.model.selection import Selection, Survey
from fuzzer.model.work import Settings
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.choices import replaying
from fuzzer.refs.errors import InputError
from fuzzer.refs.ops import Op, Pointwise


def survey(selection: Selection, settings: Settings) -> Survey:
    devices = (_remote_devices if selection.remote else local_devices)(selection.device)
    users = list(dict.fromkeys(map(_user_kernel, selection.kernels)))
    names = _match_ops(selection.ops) if selection.ops else [] if users else list(catalogue())
    replaced = {ref.op for ref in users}
    backend = selection.backend
    refs = users + [KernelRef(n, backend, f"{backend}.{n}") for n in names if n not in replaced]
    targets = [
        Target(ref, direction, _breadth(find_op(ref.op)))
        for ref in refs
        for direction in selection.directions
        if _has_direction(Space(load_kernel(ref, settings.forms), direction, settings))
    ]
    if not targets:
        raise InputError("none of the chosen ops has a gradient; leave out --direction backward")
    return Survey(targets, devices)


def _remote_devices(name: str | None) -> list[str]:
    if not name:
        return []
    device = parse_device(name)
    if device.index is not None:
        raise InputError(
            f"device {name!r} has an index, but on a cluster Ray chooses the devices; "
            f"use --device {device.type}, and --workers to take fewer"
        )
    return [device.type]


def _match_ops(patterns: tuple[str, ...]) -> list[str]:
    names: list[str] = []
    for pattern in patterns:
        matches = [name for name in catalogue() if fnmatchcase(name, pattern.lower())]
        names += matches or [find_op(pattern).name]
    return list(dict.fromkeys(names))


def _user_kernel(text: str) -> KernelRef:
    op, equals, location = (part.strip() for part in text.partition("="))
    file, colon, function = location.rpartition(":")
    if not (equals and colon and file and function):
        raise InputError(f"--kernel {text!r} is incomplete; write it as OP=FILE.py:FUNCTION")
    path = Path(os.path.expanduser(file))
    return KernelRef(find_op(op.lower()).name, USER, f"{path}:{function}", str(path.resolve()))


def _breadth(op: Op) -> int:
    return min(len(op.specs), 2) if isinstance(op.facts, Pointwise) else 4


def _has_direction(space: Space) -> bool:
    if space.direction == "forward":
        return True
    if isinstance(space.op.facts, Pointwise) and space.op.facts.derivative is None:
        return False
    return build(space, *space.plan(replaying({}))).has_gradient


def has_gradient(op: Op) -> bool:
    kernel = load_kernel(KernelRef(op.name, "torch", ""))
    return _has_direction(Space(kernel, "backward", Settings()))
