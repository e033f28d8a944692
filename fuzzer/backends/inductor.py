"""torch's table of kernels, each compiled by Inductor.

Shapes are static, so that the code for a case depends on that case alone and a failure repeats in
a fresh process. Dynamic shapes would save little: rank, dtype, stride order and every axis of
length 1 each take a graph of their own as well.
"""

import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.exc import Unsupported
from torch._inductor.compile_fx import compile_fx
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.exc import GPUTooOldForTriton, InvalidCxxCompiler, TritonMissing

from fuzzer.backends import eager
from fuzzer.execute.kernel import Kernel, Origin
from fuzzer.model.case import OUT
from fuzzer.model.limits import Limits
from fuzzer.refs.errors import InputError
from fuzzer.refs.ops import Function

MOST_GRAPHS = 64  # held at once: a call tries the guards of each in turn
_COMPILE_S = 300  # the first graph on a machine also probes the compiler and builds a header


@dataclass
class _Counts:
    graphs: int = 0
    runs: int = 0


_counts = _Counts()


def _counting_inductor(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Function:
    _counts.graphs += 1
    # There is a worker for each core already, so a pool of compilers would only take memory.
    compiled: Any = compile_fx(graph, inputs, config_patches={"compile_threads": 1})

    def run(*args: Any) -> Any:
        _counts.runs += 1
        return compiled(*args)

    return run


@torch.compile(backend=_counting_inductor, fullgraph=True, dynamic=False)
def _apply(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def call_compiled(function: Function, *args: Any, **kwargs: Any) -> Any:
    """What Inductor's code returns. Where that did not run, the call is unsupported."""
    if _counts.graphs >= MOST_GRAPHS:
        torch.compiler.reset()
        _counts.graphs = 0
    runs, limit = _counts.runs, 2 * MOST_GRAPHS
    try:
        with torch._dynamo.config.patch(recompile_limit=limit, accumulated_recompile_limit=limit):
            result = _apply(function, args, kwargs)
    except (Unsupported, TritonMissing, GPUTooOldForTriton) as error:
        reason = str(error).strip().partition("\n")[0]
        raise NotImplementedError(f"torch.compile would fall back to eager: {reason}") from error
    except Exception:
        function(*args, **kwargs)  # a call that torch itself refuses is not the compiler's fault
        raise
    if _counts.runs == runs:
        raise NotImplementedError("torch.compile ran the call in eager mode; is it switched off?")
    return result


def _compiled(kernel: Kernel) -> Kernel:
    return replace(
        kernel,
        call=partial(call_compiled, kernel.call),
        inplace=kernel.inplace and partial(call_compiled, kernel.inplace),
        forms=kernel.forms - {"scalar"},  # it is a constant of the graph: each value would compile
        # Dynamo leaves any other to eager.
        limits=kernel.limits.narrowed(Limits(layouts={OUT: "contiguous"})),
        compile_s=_COMPILE_S,
        origin=Origin(kernel.call, kernel.inplace, is_compiled=True),
    )


def _require_toolchain() -> None:
    """Without it every graph fails to build, and each failure would pass for a finding."""
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        raise InputError(
            "backend 'compile' needs a C++ compiler; install g++, or name another in CXX"
        ) from None
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise InputError("backend 'compile' needs Python's headers; install python3-dev")


_require_toolchain()

KERNELS = {name: _compiled(kernel) for name, kernel in eager.KERNELS.items()}
