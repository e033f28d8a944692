"""A kernel: a callable, and which calls it takes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from fuzzer.execute.origin import Origin
from fuzzer.execute.process_state import State
from fuzzer.execute.tuning import Knob
from fuzzer.model.contract import NO_CONTRACT, PrecisionContract
from fuzzer.model.limits import Limits
from fuzzer.refs.formats import CASE_DTYPES
from fuzzer.refs.ops import Op

Backward = Callable[[Sequence[Any], Mapping[str, Any]], Any]
"""From the cotangents, and the call's arguments and `output` by name, to the gradients."""


@dataclass(frozen=True, eq=False)
class Kernel:
    op: Op
    call: Callable[..., Any]  # as torch's function for the op is called
    inplace: Callable[..., Any] | None = None
    forms: frozenset[str] = frozenset()
    never: frozenset[str] = frozenset()  # optional parameters that it lacks
    always: frozenset[str] = frozenset()  # optional parameters that it requires
    is_users: bool = False
    limits: Limits = field(default_factory=Limits)
    contract: PrecisionContract = NO_CONTRACT
    mutates: tuple[str, ...] = ()
    fills: bool = False  # it is always given a buffer for each output
    backward: Backward | None = None  # in place of autograd
    knobs: tuple[Knob, ...] = ()
    compile_s: float = 0  # the most that a new shape may take to compile; 0 if none compiles
    on_host: bool = False  # it takes arrays that only the host has
    any_stream: bool = False  # on CUDA it is also called on a stream other than the default one
    device_modes: Callable[[], AbstractContextManager[None]] = nullcontext  # held off the host
    origin: Origin | None = None  # if `call` is not the library's own function
    narrowings: tuple[str, ...] = ()  # in words, all that keeps a case from being drawn or failed
    uses_dynamo: bool = False
    state: State = field(default_factory=dict)  # of the process, as its file set it on import
    changes: dict[str, Any] = field(default_factory=dict)  # to that state, so far; all undone

    @property
    def extra_s(self) -> float:
        """Beyond the timeout. For a user's kernel the watchdog alone says what is compiling."""
        return 0 if self.is_users else self.compile_s

    def dtypes_among(self, asked: tuple[str, ...]) -> tuple[str, ...]:
        """Few hand-written kernels are meant for float64: most would compute it in float32."""
        if declared := self.limits.dtypes:
            return tuple(t for t in asked or declared if t in declared)
        return asked or tuple(t for t in CASE_DTYPES if t != "float64" or not self.is_users)
