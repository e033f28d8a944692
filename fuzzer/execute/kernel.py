"""A kernel: a callable, and which calls it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fuzzer.refs.ops import Op


@dataclass(frozen=True)
class Kernel:
    op: Op
    call: Callable[..., Any]  # as torch's function for the op is called
    inplace: Callable[..., Any] | None = None
    forms: frozenset[str] = frozenset()
    never: frozenset[str] = frozenset()  # optional parameters that it lacks
    always: frozenset[str] = frozenset()  # optional parameters that it requires
    allocates_in_python: bool = False
