"""Turns what the user asked for into targets, and refuses what cannot run."""

import hashlib
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from fuzzer.execute.devices import describe_place, local_devices
from fuzzer.execute.kernel import Kernel
from fuzzer.generate.structure import Space, Structure, build
from fuzzer.kernels.backends import backend_versions, table_of
from fuzzer.kernels.binding import find_op
from fuzzer.kernels.loading import import_file, load_kernel
from fuzzer.model.case import Direction
from fuzzer.model.failure import USER, KernelRef, Peer, Target
from fuzzer.model.selection import Selection, Survey
from fuzzer.model.sweep import MOST_INPUT_BITS, SWEPT_DTYPES, Domain
from fuzzer.model.work import Settings
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.errors import InputError, Undefined, concerning
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.ops import Op, Pointwise
from fuzzer.sweep.patterns import count_operands

_TRIES = 200  # plans, in search of one that is within a kernel's limits


def survey(selection: Selection, settings: Settings) -> Survey:
    with concerning("device"):
        groups = [
            (_remote_devices if selection.remote else local_devices)(name)
            for name in selection.devices or [None]
        ]
    # Any worker can also run on its host, so the workers go to the accelerators.
    slots = [device for group in groups for device in group if device != "cpu"]
    devices = list(dict.fromkeys(slots)) or groups[0]
    versions = dict(describe_place(torch.device("cpu")).versions)
    if selection.only_devices:
        return Survey([], devices, {}, {}, "", versions=versions)
    refs = _kernels(selection)
    with concerning("kernel"):
        kernels = {ref: load_kernel(ref, settings.forms) for ref in refs}
    places = list(dict.fromkeys(selection.devices)) if len(groups) > 1 else [""]
    if selection.remote and len(devices) > 1:  # no worker has two kinds: each runs on its own
        places = ["", *(place for place in places if place == "cpu")]
    may_be_off_host = slots or (selection.remote and not devices)
    usable = {ref: k for ref, k in kernels.items() if k.is_users or k.dtypes_among(settings.dtypes)}
    targets = [
        replace(target, device=place)
        for ref, kernel in usable.items()
        for target in targets_of(ref, kernel, selection.directions, settings)
        for place in (["cpu"] if kernel.on_host and may_be_off_host else places)
    ]
    if not targets:
        raise InputError(
            "none of the chosen ops has a gradient; leave out --direction backward"
            if usable
            else "none of the chosen kernels takes these dtypes; leave out --dtypes"
        )
    narrowings = {ref.name: kernel.narrowings for ref, kernel in kernels.items() if kernel.is_users}
    dtypes = {ref: kernel.dtypes_among(settings.dtypes) for ref, kernel in usable.items()}
    targets = _with_peers(targets)
    domains = {
        t: _domains(t.kernel, Space(kernels[t.kernel], t.direction, settings)) for t in targets
    }
    if selection.to_sweep:
        targets = _to_sweep(selection, domains)
        dtypes = {t.kernel: tuple(domain.dtype for domain in domains[t]) for t in targets}
    compiling = frozenset(ref for ref, kernel in usable.items() if kernel.compile_s)
    backends = [backend_versions(b) for b in sorted({ref.backend for ref in refs} - {USER})]
    versions |= {name: version for own in backends for name, version in own.items()}
    revision = _revision(refs, backends)
    return Survey(targets, devices, narrowings, dtypes, revision, domains, compiling, versions)


def _domains(ref: KernelRef, space: Space) -> tuple[Domain, ...]:
    """Few kernels take float8, so only torch's are tried in it without being asked."""
    unasked = ref.backend == "torch" and not space.settings.dtypes
    operands = count_operands(space)
    return tuple(
        Domain(dtype, operands)
        for dtype in SWEPT_DTYPES
        if (unasked or dtype in space.dtypes)
        and 0 < FORMATS[dtype].bits * operands <= MOST_INPUT_BITS
    )


def _to_sweep(selection: Selection, domains: dict[Target, tuple[Domain, ...]]) -> list[Target]:
    """What a pattern or a whole file happens to include is left out; what is named is refused."""
    targets = [target for target, own in domains.items() if own]
    named = {name.lower() for name in selection.ops}
    named |= {text.partition("=")[0].strip().lower() for text in selection.kernels if "=" in text}
    left = {target.kernel.op for target in domains} - {target.kernel.op for target in targets}
    if refused := sorted(left & named if targets else left):
        raise InputError(
            f"{refused[0]} cannot be swept: that takes a built-in pointwise op with one float "
            "tensor of up to 32 bits, or two of up to 16; use `ulpfuzz run`, or other --dtypes"
        )
    return targets


def _revision(refs: list[KernelRef], versions: list[dict[str, str]]) -> str:
    """From the libraries' versions, and the modules that were loaded from the kernels' folders."""
    folders = {Path(ref.path).parent for ref in refs if ref.path}
    files = {
        Path(file)
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and any(_is_imported_from(folder, name, Path(file)) for folder in folders)
    }
    contents = sorted(file.read_bytes() for file in files if file.is_file())
    return hashlib.sha256(repr((torch.__version__, versions, contents)).encode()).hexdigest()


def _is_imported_from(folder: Path, module: str, file: Path) -> bool:
    """A virtual environment may lie in the folder too."""
    return file.parent == folder or file.is_relative_to(folder / module.partition(".")[0])


def targets_of(
    ref: KernelRef, kernel: Kernel, directions: tuple[Direction, ...], settings: Settings
) -> Iterator[Target]:
    if not kernel.dtypes_among(settings.dtypes):
        raise InputError(
            f"{ref.name} takes only {', '.join(kernel.limits.dtypes)}; ask for one of those dtypes"
        )
    for direction in directions:
        if _has_direction(Space(kernel, direction, settings), ref.name):
            yield Target(ref, direction, _breadth(kernel.op))


def _with_peers(targets: list[Target]) -> list[Target]:
    rivals = defaultdict(list)
    for target in targets:
        # Two files may each have an op of one name, and those need not be the same op.
        scope = "" if _is_built_in(target.kernel) else target.kernel.path
        rivals[target.kernel.op, scope, target.direction].append(target)
    peers = {
        target: tuple(Peer(other.kernel, other.device) for other in group if other is not target)
        for group in rivals.values()
        for target in group
    }
    return [replace(target, peers=peers[target]) for target in targets]


def _is_built_in(ref: KernelRef) -> bool:
    return ref.backend != USER or import_file(Path(ref.path)).op(ref.op) is catalogue().get(ref.op)


def _kernels(selection: Selection) -> list[KernelRef]:
    with concerning("kernel"):
        named = {text: _user_kernels(text, selection) for text in selection.kernels}
    users = list(dict.fromkeys(ref for refs in named.values() for ref in refs))
    own = {ref.op for ref in users}
    if selection.ops:
        with concerning("ops"):
            names = _match_ops(selection.ops, own)
        # A whole file was given, and the ops pick from it.
        whole = {ref for text, refs in named.items() if "=" not in text for ref in refs}
        users = [ref for ref in users if ref.op in names or ref not in whole]
    else:
        names = [ref.op for ref in users] or list(catalogue())
    # A user's kernel takes the place of the default backend's, and runs beside a chosen one's.
    wanted = [name for name in dict.fromkeys(names) if selection.backends or name not in own]
    backends = selection.backends or ("torch",)
    with concerning("backend"):
        refs = [KernelRef(n, b, f"{b}.{n}") for b in backends for n in wanted if n in table_of(b)]
    offered = own | {ref.op for ref in refs}
    lacking = [p for p in selection.ops if not any(fnmatchcase(n, p.lower()) for n in offered)]
    if lacking:
        raise InputError(
            f"backend {', '.join(backends)} has no kernel for {lacking[0]}; "
            f"`ulpfuzz ops --backend {backends[0]}` lists those it has"
        )
    return users + refs


def _remote_devices(name: str | None) -> list[str]:
    if not name:
        return []
    kind, _, index = name.partition(":")  # torch on the head may not know the workers' devices
    if index:
        raise InputError(
            f"device {name!r} has an index, but on a cluster Ray chooses the devices; "
            f"use --device {kind}, and --workers to take fewer"
        )
    return [kind]


def _match_ops(patterns: tuple[str, ...], own: set[str]) -> list[str]:
    names: list[str] = []
    for pattern in patterns:
        known = (*catalogue(), *sorted(own))
        matches = [name for name in known if fnmatchcase(name.lower(), pattern.lower())]
        names += matches or [find_op(pattern).name]
    return list(dict.fromkeys(names))


def _user_kernels(text: str, selection: Selection) -> list[KernelRef]:
    named_op, path, absolute, function = selection.named(text)
    file = import_file(Path(absolute))
    if named_op and function:
        found = [(file.op(named_op).name, function)]
    else:
        found = [key for key in file.declared if function in (None, key[1])]
    if not found:
        what = f"{function} is not" if function else "no kernel is"
        raise InputError(
            f"--kernel {text!r} is incomplete: {what} declared in {path} with @kernel, or with a "
            "check() at its top level; do so, or write it as OP=FILE.py:FUNCTION"
        )
    return [KernelRef(op, USER, f"{path}:{name}", absolute) for op, name in found]


def _breadth(op: Op) -> int:
    return min(len(op.specs), 2) if isinstance(op.facts, Pointwise) else 4


def _has_direction(space: Space, label: str) -> bool:
    backward = space.direction == "backward"
    if not space.dtypes:
        return False
    if backward and isinstance(space.op.facts, Pointwise) and space.op.facts.derivative is None:
        return False
    if backward and space.kernel.limits.gradients == ():
        return False
    if not backward and not space.kernel.is_users:
        return True
    structure = _first_structure(space, label)
    if structure.elements > space.max_elements:
        raise InputError(
            f"the smallest case of {label} has {structure.elements:,} elements in one tensor, and "
            f"the case memory holds {space.max_elements:,}; allow smaller sizes, or more memory"
        )
    return not backward or structure.has_gradient or bool(space.kernel.limits.gradients)


def _first_structure(space: Space, label: str) -> Structure:
    """The simplest, or else any that is within the kernel's limits."""
    rng, reason = random.Random(0), None

    steps: defaultdict[str, int] = defaultdict(lambda: rng.randrange(6) if reason else 0)
    for _ in range(_TRIES):
        steps.clear()
        try:
            return build(space, *space.draw_call(lambda name, c: c.clamp(c.simplest + steps[name])))
        except Undefined as error:
            reason = reason or error
    limits = "; ".join(space.kernel.limits.describe())
    raise InputError(f"no call of {space.op.name} suits {label}: {reason} ({limits}); widen them")


def has_gradient(op: Op) -> bool:
    return _has_direction(Space(Kernel(op, op.reference), "backward", Settings()), op.name)
