"""A kernel: a callable, and which calls it takes."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from fuzzer.execute.introspection import is_installed
from fuzzer.execute.process_state import State
from fuzzer.execute.tuning import Knob
from fuzzer.model.contract import NO_CONTRACT, PrecisionContract
from fuzzer.model.limits import Limits
from fuzzer.refs.dtypes import is_code, is_float
from fuzzer.refs.ops import Function, Op

Backward = Callable[[Sequence[Any], Mapping[str, Any]], Any]
"""From the cotangents, and the call's arguments and `output` by name, to the gradients."""

Arrange = Callable[[Mapping[str, Any]], tuple[list[Any], dict[str, Any]]]


@dataclass(frozen=True)
class Origin:
    """The function behind a kernel, for a script that calls it without ulpfuzz."""

    function: Function
    inplace: Function | None = None  # if it is another function
    arrange: Arrange | None = None  # from the op's arguments to the function's; None if alike
    library: Any = None  # the `Library` whose arrays it takes
    backward: Function | None = None
    backward_names: Mapping[str, str] = field(default_factory=dict)  # its keywords' meanings
    is_compiled: bool = False  # by `torch.compile`, or by `jax.jit`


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
    has_all_dtypes: bool = False  # it gets integers and complex numbers without being asked
    uses_dynamo: bool = False
    uses_triton: bool = False  # on the host it then runs in the interpreter
    state: State = field(default_factory=dict)  # of the process, as its file set it on import
    changes: dict[str, Any] = field(default_factory=dict)  # to that state, so far; all undone

    def is_interpreted_on(self, device: str) -> bool:
        return self.uses_triton and device == "cpu"

    @property
    def extra_s(self) -> float:
        """Beyond the timeout. For a user's kernel the watchdog alone says what is compiling."""
        return 0 if self.is_users else self.compile_s

    @property
    def may_use_dynamo(self) -> bool:
        """Its code need not show it. Once anything has been compiled, every user's kernel may."""
        has_compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
        return self.uses_dynamo or (self.is_users and bool(has_compiled))

    def dtypes_among(self, asked: tuple[str, ...]) -> tuple[str, ...]:
        """Few hand-written kernels are meant for float64: most would compute it in float32."""
        possible = self.op.dtypes
        if declared := self.limits.dtypes:
            return tuple(t for t in asked or declared if t in declared and t in possible)
        if asked or self.has_all_dtypes:
            # A sweep may ask for an 8-bit float, which no drawn case has.
            return tuple(t for t in asked or possible if t in possible or is_code(t))
        usual = [t for t in possible if is_float(t) and (t != "float64" or not self.is_users)]
        return tuple(usual or possible[:1])


def by_position(op: Op) -> Arrange:
    """For a function that is given all of the op's arguments, defaults too."""
    return lambda given: ([{**op.defaults, **given}[name] for name in op.parameters], {})


def home_of(function: Function) -> dict[str, str]:
    """The file or installed module, and the name, under which a script can find a function."""
    named = getattr(function, "func", getattr(function, "__self__", function))
    own = sys.modules.get(getattr(inspect.unwrap(named), "__module__", None) or "")
    if not (own and getattr(own, "__file__", None)):
        return {}
    place = {"module": own.__name__} if is_installed(own) else {"file": str(own.__file__)}
    for name, value in vars(own).items():
        if function is value or function is getattr(value, "__dict__", {}).get("function"):
            return place | {"name": name}
        if inspect.ismethod(function) and function.__self__ is value:  # a Function's `apply`
            return place | {"name": f"{name}.{function.__name__}"}
    return {}
