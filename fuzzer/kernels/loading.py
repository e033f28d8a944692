"""From a kernel's name to the kernel."""

import importlib.util
import sys
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from fuzzer.execute.allocations import allocators_replaced
from fuzzer.execute.kernel import Kernel
from fuzzer.execute.process_state import State, for_own_calls, restored
from fuzzer.kernels.backends import backend_kernel
from fuzzer.kernels.binding import Declared, bind, find_op
from fuzzer.kernels.flattened import as_given
from fuzzer.model.failure import USER, KernelRef
from fuzzer.refs.errors import FAILS_ON_IMPORT, InputError, unknown
from fuzzer.refs.ops import Op

DECLARING: ContextVar[list[Declared] | None] = ContextVar("declaring", default=None)
"""Set while a kernel file is imported: a `check` at its top level then only names a kernel."""

_folders: set[Path] = set()  # those of the kernel files so far


@dataclass(frozen=True)
class KernelFile:
    module: ModuleType
    declared: dict[tuple[str, str], Declared]  # by the op's name and the function's
    changes: State  # that importing it made to the process; all undone

    def op(self, name: str) -> Op:
        """An op of the file's own comes before a built-in one."""
        ops = [d.op for d in self.declared.values()] + list(vars(self.module).values())
        own = {op.name: op for op in ops if isinstance(op, Op)}
        return own.get(name) or find_op(name)


@cache
def load_kernel(ref: KernelRef, forms: frozenset[str] = frozenset()) -> Kernel:
    """`forms` are those that the user asked for; a backend knows its own."""
    if ref.backend != USER:
        return backend_kernel(ref.backend, ref.op)
    if ref.problem:
        solution: Kernel = importlib.import_module("fuzzer.verify.binding").stored_kernel(ref)
        return solution
    if not ref.path:
        raise InputError(f"{ref.name} was given to `check` and is in no file; run that check again")
    name, _, function = ref.name.rpartition(":")
    file = import_file(Path(ref.path))
    if (declared := file.declared.get((ref.op, function))) is None:
        functions = [name for name, value in vars(file.module).items() if callable(value)]
        if function not in functions:
            raise unknown("function", function, functions, f"{name} does not define it")
        declared = Declared(getattr(file.module, function), file.op(ref.op), {})
    kernel = bind(declared, ref.name, forms)
    return replace(kernel, state=for_own_calls(file.changes), changes=dict(file.changes))


@cache
def import_file(path: Path) -> KernelFile:
    checked: list[Declared] = []
    changes: dict[str, Any] = {}
    token = DECLARING.set(checked)
    try:
        with restored(changes):
            module = _import(path)
    finally:
        DECLARING.reset(token)
    named = {(v.op.name, n): v for n, v in vars(module).items() if isinstance(v, Declared)}
    declared: dict[tuple[str, str], Declared] = {}
    for entry in checked:
        own = (n for n, v in vars(module).items() if _is(v, entry))
        name = stem = next(own, entry.name)
        while (entry.op.name, name) in declared:  # one function, checked under other limits
            name = f"{stem}#{sum(op == entry.op.name for op, _ in declared) + 1}"
        declared[entry.op.name, name] = entry
    return KernelFile(module, named | declared, changes)


def _is(value: object, entry: Declared) -> bool:
    function = value.function if isinstance(value, Declared) else value
    return as_given(function) is as_given(entry.function)


def _import(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"kernel file {path} does not exist; check the path")
    _forget_namesakes(path.parent)
    # Its siblings may import it by name, but it must not replace another module.
    name = path.stem
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"kernel file {path} is not a Python module; name a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        with allocators_replaced():
            spec.loader.exec_module(module)
    except BaseException as error:
        sys.modules.pop(name, None)
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise InputError(
            f"kernel file {path} {FAILS_ON_IMPORT} with {reason}; run it with python to see where"
        ) from None
    return module


def _forget_namesakes(folder: Path) -> None:
    """Two versions of a kernel may each have a `helpers.py`, and neither must get the other's."""
    _folders.add(folder)
    own = {entry.stem for entry in folder.iterdir()}
    tops = {name: top for name in list(sys.modules) if (top := name.partition(".")[0]) in own}
    taken = {
        top
        for name, top in tops.items()
        if (file := getattr(sys.modules[name], "__file__", None))
        for other in _folders - {folder}
        if Path(file).with_suffix("").is_relative_to(other / top)
    }
    for name, top in tops.items():
        if top in taken:
            del sys.modules[name]
