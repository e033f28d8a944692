"""Whether a solution launches any kernel of its own, or leaves all the work to torch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from fuzzer.execute.introspection import package_of, reachable

_OF_TORCH = {"torch", "numpy", "fuzzer", "solution", "problem", "triton", "einops", "ml_dtypes"}
_OF_TORCH |= sys.stdlib_module_names - {"ctypes", "_ctypes"}
_LAUNCHERS = ("triton.runtime.", "torch._inductor.", "torch._dynamo.eval_frame")


class Launches:
    def __init__(self) -> None:
        self.seen: bool | None = None  # None until a call has been watched to its end

    @contextmanager
    def watching(self) -> Iterator[None]:
        """It stops at the first launch, since a profiler slows the interpreter down."""
        if self.seen:
            yield
            return
        sys.setprofile(self._note)
        try:
            yield
            self.seen = bool(self.seen)
        finally:
            sys.setprofile(None)

    def _note(self, frame: FrameType, event: str, called: Any) -> None:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if event == "c_call":  # of an extension
            is_launch = (
                module == "solution"
                and (called.__module__ or "torch").partition(".")[0] not in _OF_TORCH
            )
        elif module == "torch._ops" and name == "__call__":  # of an op that it has registered
            is_launch = not str(frame.f_locals.get("self")).startswith(("aten.", "prim"))
        else:
            is_launch = module.startswith(_LAUNCHERS) and name in ("run", "_fn", "compile_wrapper")
        if is_launch:
            self.seen = True
            sys.setprofile(None)


def may_launch_unseen(function: Any) -> bool:
    """Through ctypes, say, or a library that is not known here."""
    return any(package_of(value) not in _OF_TORCH for value in reachable(function))
