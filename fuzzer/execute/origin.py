"""The function behind a kernel, for a script that calls it without ulpfuzz."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fuzzer.refs.ops import Op

Function = Callable[..., Any]
Arrange = Callable[[Mapping[str, Any]], tuple[list[Any], dict[str, Any]]]


@dataclass(frozen=True)
class Origin:
    function: Function
    inplace: Function | None = None  # if it is another function
    arrange: Arrange | None = None  # from the op's arguments to the function's; None if alike
    library: Any = None  # the `Library` whose arrays it takes
    backward: Function | None = None
    backward_names: Mapping[str, str] = field(default_factory=dict)  # its keywords' meanings
    is_compiled: bool = False  # by `torch.compile`, or by `jax.jit`


def by_position(op: Op) -> Arrange:
    """For a function that is given all of the op's arguments, defaults too."""
    return lambda given: ([{**op.defaults, **given}[name] for name in op.parameters], {})


def home_of(function: Function) -> dict[str, str]:
    """The file and the name under which a script can find a user's function, if there are any."""
    named = getattr(function, "func", getattr(function, "__self__", function))
    own = sys.modules.get(getattr(inspect.unwrap(named), "__module__", None) or "")
    for name, value in vars(own).items() if own and getattr(own, "__file__", None) else ():
        if function is value or function is getattr(value, "__dict__", {}).get("function"):
            return {"file": str(own and own.__file__), "name": name}
        if inspect.ismethod(function) and function.__self__ is value:  # a Function's `apply`
            return {"file": str(own and own.__file__), "name": f"{name}.{function.__name__}"}
    return {}
