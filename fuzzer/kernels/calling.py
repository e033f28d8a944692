"""Writes down how a failure's calls are made, as plain data. docs/format.md has the keys."""

import json
import sys
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from fuzzer.execute.call import buffer_of, cotangent_of, gradient_order, output_names
from fuzzer.execute.introspection import names_in, reachable
from fuzzer.execute.kernel import Kernel, Origin, home_of
from fuzzer.execute.streams import wants_other_stream
from fuzzer.kernels.backends import entry_of
from fuzzer.kernels.flat_call import Form
from fuzzer.kernels.flattened import Flattened, as_given
from fuzzer.model.case import DTYPE_ARGUMENTS, GRAD_OUTPUT, OUTPUT, Case
from fuzzer.model.failure import USER, KernelRef
from fuzzer.refs.dtypes import DTYPES
from fuzzer.refs.ops import Composite, Op

_SELECTING = ("ordering", "pooling")  # the families whose gradients only hand out the cotangent


@dataclass(frozen=True)
class _Tensor:
    name: str


def origin_of(kernel: Kernel) -> Origin:
    return kernel.origin or Origin(kernel.call, kernel.inplace)


def calling(
    ref: KernelRef, kernel: Kernel, case: Case, imports: tuple[str, ...], device: str
) -> str:
    op, origin = kernel.op, origin_of(kernel)
    objects = reachable(origin.function, origin.backward)
    code = (value.__code__ for value in objects if isinstance(value, FunctionType))
    names = output_names(op)
    record = {
        "function": _home(ref, origin),
        "declares": "fuzzer.api" in sys.modules,
        "imports": imports,
        "interpreted": kernel.is_interpreted_on(device),
        "allocates": any("empty" in name for each in code for name in names_in(each)),
        "arrays": origin.library and origin.library.name,
        "returns": [name for name in names if name not in op.parameters],
        "mutates": [name for name in kernel.mutates if name != GRAD_OUTPUT],
        "samples": op.samples,
        "ties": _shares_gradient(op, case),
        "form": _plain_form(origin.function.form)
        if isinstance(origin.function, Flattened)
        else None,
        "backward": origin.backward and home_of(origin.backward),
        "calls": [_call(kernel, origin, each) for each in (*case.earlier, case)],
    }
    return json.dumps(record, default=_encoded)


def _plain_form(form: Form) -> dict[str, Any]:
    """With a class as the place where a script finds it, and a constant as its text."""

    def plain(skeleton: Any) -> Any:
        kind, content, *rest = skeleton
        if kind == "value":
            return kind, repr(content)
        if kind == "dict":
            return kind, [(repr(key), plain(each)) for key, each in content], *map(home_of, rest)
        return kind, content if kind == "tensor" else list(map(plain, content))

    return {**form, "calls": list(map(plain, form["calls"]))}


def _shares_gradient(op: Op, case: Case) -> bool:
    selects = isinstance(op.facts, Composite) and op.facts.selects and op.facts.admits
    if not (selects and op.family in _SELECTING and case.direction == "backward"):
        return False
    values = case.tensors[op.parameters[0]].values
    return len(np.unique(values)) < values.size


def _home(ref: KernelRef, origin: Origin) -> dict[str, str]:
    if ref.problem:
        return {}  # its form has a recipe
    if ref.backend != USER:
        entry = entry_of(ref.backend)
        is_ours = entry.module.startswith("fuzzer.")
        return {} if is_ours else {"module": entry.module, "name": entry.attr, "key": ref.op}
    home, name = home_of(as_given(origin.function)), ref.name.rpartition(":")[2].partition("#")[0]
    modules = list(sys.modules.values())
    files = (m for m in modules if getattr(m, "__dict__", {}).get("__file__") == ref.path)
    is_named = ref.path and any(name in vars(module) for module in files)
    # A kernel file that only names a library's function has no part in the bug.
    return {"file": ref.path, "name": name} if is_named and "module" not in home else home


def _call(kernel: Kernel, origin: Origin, case: Case) -> dict[str, Any]:
    op = kernel.op
    given: dict[str, Any] = dict(case.arguments)
    given |= {name: _Tensor(name) for name in case.tensors if not name.startswith(GRAD_OUTPUT)}
    given |= {name: {"dtype": given[name]} for name in DTYPE_ARGUMENTS if given.get(name) in DTYPES}
    plain, tuners = dict(given), {}
    for knob in kernel.knobs:
        label = case.config.get(knob.name, next(iter(knob.settings)))
        if knob.keywords:
            given |= knob.settings[label]
        else:  # an autotuner, named after its function
            function = knob.name.partition("'")[0].rpartition(".")[2]
            tuners[function] = list(knob.settings).index(label)
    if origin.arrange:
        args, keywords = origin.arrange(given | ({"inplace": True} if case.inplace else {}))
    else:
        args, keywords = [given.pop(p) for p in op.parameters if p not in op.defaults], given
    names = output_names(op)
    written = {name: buffer_of(op, name) for name in names} | {p: p for p in op.parameters}
    leaves = [name for name, operand in case.tensors.items() if operand.grad]
    known = op.defaults | plain | {OUTPUT: _Tensor(OUTPUT)}
    return {
        "args": args,
        "keywords": keywords,
        "tuners": tuners,
        "other_stream": wants_other_stream(case),
        "written": {OUTPUT: op.parameters[0]}
        if case.inplace
        else {name: written[name] for name in names if written[name] in case.tensors},
        "cotangents": {
            n: cotangent_of(op, n) for n in names if cotangent_of(op, n) in case.tensors
        },
        "backward_keywords": {k: known[m] for k, m in origin.backward_names.items() if m in known},
        "backward_orders": gradient_order(op, leaves) if origin.backward else (),
    }


def _encoded(value: Any) -> Any:
    return {"tensor": value.name} if isinstance(value, _Tensor) else {"text": repr(value)}
