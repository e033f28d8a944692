"""A user's function as the reference of an op."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fuzzer.oracle.unfusing import Unfusing
from fuzzer.oracle.widening import widen, widened
from fuzzer.refs.annotations import rounding_mode
from fuzzer.refs.errors import Undefined
from fuzzer.refs.ops import Function


@dataclass(frozen=True, eq=False)
class Reference:
    """Takes every argument by position, as the engine passes them, and raises only `Undefined`."""

    function: Function
    integers: Mapping[str, torch.dtype] = field(default_factory=dict)  # the engine passes int64
    updated: tuple[str, ...] = ()  # the inputs that are its results, if it returns nothing
    count: int | None = None  # of its results
    variant: int = 0  # which rearrangement of the standard formulas it follows
    names: tuple[str, ...] = ()  # of its parameters, if it takes them as `*values`

    @cached_property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(self, *values: Any) -> tuple[Tensor | None, ...]:
        return self.run(
            dict(zip(self.names or self.__signature__.parameters, values, strict=True))
        )[0]

    def run(self, given: dict[str, Any]) -> tuple[tuple[Tensor | None, ...], dict[str, Any]]:
        """Its results, and its own copies of the arguments as it left them."""
        own = {
            name: _as(value, self.integers.get(name, value.dtype))
            if isinstance(value, Tensor)
            else value
            for name, value in given.items()
        }
        # The expected values are the function's own. Only the allowance looks inside its calls.
        unfusing = Unfusing(self.variant) if self.variant or rounding_mode() else nullcontext()
        # Saving copies lets the function overwrite what its gradient needs.
        copying = saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)
        device = next(
            (v.device for v in own.values() if isinstance(v, Tensor)), torch.device("cpu")
        )
        try:
            with copying, unfusing, widened(device):
                returned = self.plainly(own)
            results = widen(self.results(returned, own), device)
            return tuple(map(_unpacked, results)), own
        except Undefined:
            raise
        except Exception as error:
            raise Undefined(f"it raises {one_line(error)}") from error

    def plainly(self, given: dict[str, Any]) -> Any:
        """Calls the function as it is."""
        parameters = self.__signature__.parameters.values()
        keywords = {p.name: given[p.name] for p in parameters if p.kind is p.KEYWORD_ONLY}
        return self.function(*(v for n, v in given.items() if n not in keywords), **keywords)

    def results(self, returned: Any, given: dict[str, Any]) -> tuple[Tensor | None, ...]:
        if self.updated:
            return tuple(given[name] for name in self.updated)
        results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        for result in results:
            if result is not None and (not isinstance(result, Tensor) or result.is_complex()):
                kind = result.dtype if isinstance(result, Tensor) else type(result).__name__
                raise Undefined(f"it returns a {kind}; return real tensors, one or a tuple")
        if self.count not in (None, len(results)):
            raise Undefined(
                f"it returns {len(results)} results here and {self.count} elsewhere; "
                "return None for one that is left out"
            )
        return results


def _as(value: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float4_e2m1fn_x2:
        return value.to(torch.uint8, copy=True).view(dtype)
    return value.to(dtype, copy=True)


def _unpacked(result: Tensor | None) -> Tensor | None:
    is_packed = result is not None and result.dtype == torch.float4_e2m1fn_x2
    return result.view(torch.uint8) if result is not None and is_packed else result


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
