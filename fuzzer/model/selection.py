"""What a user asks to have tested, and what that comes to."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from fuzzer.model.case import DIRECTIONS, Direction
from fuzzer.model.failure import KernelRef, Target
from fuzzer.model.sweep import Domain
from fuzzer.refs.errors import InputError

_KERNEL = re.compile(r"(?:(?P<op>\w+)\s*=)?\s*(?P<file>.+?)(?:\s*:\s*(?P<function>[^:/\\]+))?")


class Named(NamedTuple):
    """`OP=FILE:FUNCTION`. A file that declares its kernels needs neither name."""

    op: str | None
    file: Path  # as it was typed
    path: str  # absolute
    function: str | None


@dataclass(frozen=True)
class Selection:
    ops: tuple[str, ...] = ()  # names or globs
    kernels: tuple[str, ...] = ()  # each OP=FILE.py:FUNC, or a file that declares its kernels
    backends: tuple[str, ...] = ()  # none: torch, for the ops that have no kernel of the user's
    directions: tuple[Direction, ...] = DIRECTIONS
    devices: tuple[str, ...] = ()
    remote: bool = False  # the devices are a cluster's, not this machine's
    to_sweep: bool = False  # only what can be swept
    only_devices: bool = False  # no kernel is wanted
    base: str = ""  # the folder from which the kernels' paths start, if not the working one
    resolved: Mapping[str, Named] = field(default_factory=dict)  # `kernels`, for another machine

    def named(self, text: str) -> Named:
        if text in self.resolved:
            return self.resolved[text]
        match = _KERNEL.fullmatch(text.strip())
        if not match or (match["op"] and not match["function"]) or match["file"][-1] in ":=":
            raise InputError(f"--kernel {text!r} is incomplete; write it as OP=FILE.py:FUNCTION")
        file = Path(os.path.expanduser(match["file"]))
        return Named(match["op"], file, str(Path(self.base, file).resolve()), match["function"])


@dataclass(frozen=True)
class Survey:
    targets: list[Target]
    devices: list[str]  # those that get a worker
    narrowings: dict[str, tuple[str, ...]]  # of each of the user's kernels
    dtypes: dict[KernelRef, tuple[str, ...]]  # those that each kernel will be given
    revision: str  # changes with the code under test
    domains: dict[Target, tuple[Domain, ...]] = field(default_factory=dict)  # that can be swept
    compiling: frozenset[KernelRef] = frozenset()  # each new shape takes these seconds
    versions: dict[str, str] = field(default_factory=dict)  # of the libraries, where it was made

    def with_paths(self, paths: Mapping[str, str]) -> "Survey":
        def ref(kernel: KernelRef) -> KernelRef:
            return replace(kernel, path=paths.get(kernel.path, kernel.path))

        def target(own: Target) -> Target:
            peers = tuple(replace(peer, kernel=ref(peer.kernel)) for peer in own.peers)
            return replace(own, kernel=ref(own.kernel), peers=peers)

        return replace(
            self,
            targets=list(map(target, self.targets)),
            dtypes={ref(kernel): dtypes for kernel, dtypes in self.dtypes.items()},
            domains={target(own): domains for own, domains in self.domains.items()},
            compiling=frozenset(map(ref, self.compiling)),
        )
