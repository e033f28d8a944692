"""How a function is called: which of its parameters stands for which of the op's."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch

from fuzzer.refs.calls import tensor_parameters
from fuzzer.refs.errors import InputError
from fuzzer.refs.ops import Op

_SYNONYMS = {
    "w": "weight",
    "gamma": "weight",
    "b": "bias",
    "beta": "bias",
    "epsilon": "eps",
    "axis": "dim",
}
_ANYTHING = inspect.signature(lambda *args, **kwargs: None)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature_of(function: Callable[..., Any]) -> Signature:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):  # its `apply`
        has_context = owner.setup_context is torch.autograd.Function.setup_context
        parameters = list(inspect.signature(owner.forward).parameters.values())[has_context:]
        return Signature(
            [p.replace(kind=p.POSITIONAL_ONLY) if p.kind in _POSITIONAL else p for p in parameters]
        )
    try:
        is_module = isinstance(function, torch.nn.Module)
        return inspect.signature(function.forward if is_module else function)  # type: ignore[attr-defined]
    except ValueError:  # a compiled function: take it to be complete
        return _ANYTHING


@dataclass(frozen=True)
class Convention:
    signature: Signature
    names: Mapping[str, str]  # the function's name for each argument that it has one for
    spilled: tuple[str, ...]  # required arguments that go into its `*args`
    lacking: tuple[str, ...]  # required arguments that it does not take

    def takes(self, argument: str) -> bool:
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self.signature.parameters.values())
        return argument not in self.lacking and (argument in self.names or takes_any)

    def requires(self, argument: str) -> bool:
        name = self.names.get(argument)
        return name is not None and self.signature.parameters[name].default is Parameter.empty

    def arrange(self, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments that it takes, by position as far as they go."""
        named = {
            self.names.get(argument, argument): value
            for argument, value in given.items()
            if argument not in self.spilled and self.takes(argument)
        }
        args = []
        for name, p in self.signature.parameters.items():
            if p.kind not in _POSITIONAL or (name not in named and p.kind is not p.POSITIONAL_ONLY):
                break
            args.append(named.pop(name, p.default))
        return args + [given[argument] for argument in self.spilled], named


def read_convention(
    op: Op, signature: Signature, extra: Mapping[str, str], label: str
) -> Convention:
    """`extra` has what else the function is given, as buffers and tuning keywords, and under
    which name. Required arguments are matched by position, and optional ones by name."""
    parameters = {n: p for n, p in signature.parameters.items() if p.kind not in _VARIADIC}
    names = {argument: name for argument, name in extra.items() if name in parameters}
    free = [n for n, p in parameters.items() if p.kind in _POSITIONAL and n not in names.values()]
    has_rest = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    spilled, lacking = [], []
    for argument in (p for p in op.parameters if p not in op.defaults):
        meant = meaning(free[0], op.parameters, parameters) if free else None
        if argument in parameters and parameters[argument].kind is Parameter.KEYWORD_ONLY:
            names[argument] = argument
        elif free and (argument in tensor_parameters(op) or meant in (None, argument)):
            names[argument] = free.pop(0)
        elif has_rest and not free:
            spilled.append(argument)
        else:
            lacking.append(argument)
    for name, p in parameters.items():
        if name in names.values():
            continue
        if argument_ := meaning(name, (*op.defaults, *lacking, "out", "inplace"), parameters):
            names[argument_] = name
        elif p.default is p.empty:
            raise InputError(
                f"{label} cannot be called as {op.signature}: nothing stands for its parameter "
                f"{name!r}; rename it, list it in configs= or fills=, or wrap the function"
            )
    unnamed = tuple(argument for argument in lacking if argument not in names)
    return Convention(signature, names, tuple(spilled), unnamed)


def meaning(name: str, arguments: Collection[str], siblings: Collection[str]) -> str | None:
    """The argument that a parameter of this name stands for, if the name tells."""
    for guess in (name, name.lower(), _SYNONYMS.get(name.lower())):
        if guess in arguments and (guess == name or guess not in siblings):
            return guess
    return None
