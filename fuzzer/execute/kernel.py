"""A kernel: a callable, and which calls it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fuzzer.refs.formats import CASE_DTYPES
from fuzzer.refs.ops import Op


@dataclass(frozen=True)
class Kernel:
    op: Op
    call: Callable[..., Any]  # as torch's function for the op is called
    inplace: Callable[..., Any] | None = None
    forms: frozenset[str] = frozenset()
    never: frozenset[str] = frozenset()  # optional parameters that it lacks
    always: frozenset[str] = frozenset()  # optional parameters that it requires
    is_users: bool = False

    @property
    def usual_dtypes(self) -> tuple[str, ...]:
        """Few hand-written kernels are meant for float64: most would compute it in float32."""
        return tuple(t for t in CASE_DTYPES if t != "float64" or not self.is_users)
