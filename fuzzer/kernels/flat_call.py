"""Calls a function or a module on a flat list of tensors. Reproducers carry a copy of this.

A form is plain data that says how:

    names    of the values, in order; the first is `example` if there are several
    calls    for each example, a skeleton of its arguments and keywords
    state    for a value that is a module's parameter or buffer, its name and shape there
    main     the example's float dtype, and a value that has the case's in its place
    results  the path of each result that is judged
    random   whether the call draws random numbers for dropout
    adapted  the state that the module holds in another dtype or layout, and whether transposed
    fresh    whether the module's attributes are put back after a call, as if it were made anew
    twice    whether a call on other values comes first, in the same tensors
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

Form = Mapping[str, Any]


def rebuild(skeleton: Any, tensors: Mapping[str, Any]) -> Any:
    kind, content, *rest = skeleton
    if kind == "tensor":
        return tensors[content]
    if kind == "value":
        return content
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(rebuild(each, tensors) for each in content)
    fields = {key: rebuild(each, tensors) for key, each in content}
    return rest[0](**fields) if rest else fields


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors in a result. A tuple and a list are alike, and so are a dict and a dataclass."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, (tuple, list, Mapping)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}.{key}")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{path}.{field.name}")


def switch_dropout_off(module: Any) -> bool:
    """Whether it had any. A fused kernel reads its rate from such an attribute too."""
    rates = [
        (owner, name)
        for owner in module.modules()
        for name, value in vars(owner).items()
        if type(value) is float
        and 0 < value < 1
        and "drop" in (type(owner).__name__ if name == "p" else name).lower()
    ]
    for owner, name in rates:
        setattr(owner, name, 0.0)
    return bool(rates)


class WithoutDropout(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if "dropout" in name and not name.startswith("native"):
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention":
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs.pop("dropout_p", None)
        if name == "rrelu":
            kwargs["training"] = False
        return func(*args, **kwargs)


class ResultOverwritten(Exception):
    """A kernel has returned one buffer twice."""


@contextlib.contextmanager
def attributes_kept(function: Any) -> Iterator[None]:
    """A module may cache what it derives from its parameters, and those change between calls."""
    owners = function.modules() if isinstance(function, torch.nn.Module) else ()
    saved = [
        (own, {n: copy.copy(v) if isinstance(v, (dict, list, set)) else v for n, v in own.items()})
        for own in map(vars, owners)
    ]
    try:
        yield
    finally:
        for own, before in saved:
            own.clear()
            own.update(before)


def adapted(tensor: Any, module: Any, own: str, is_swapped: bool, main: str) -> Any:
    like: Any = functools.reduce(getattr, own.split("."), module)
    dtype = tensor.dtype if str(like.dtype) == main else like.dtype
    values = tensor.transpose(0, 1) if is_swapped else tensor
    empty = torch.zeros_like(like, dtype=dtype, device=tensor.device)
    return empty.copy_(values.reshape(like.shape))


def nested_call(function: Any, form: Form, values: Sequence[Any]) -> Any:
    with attributes_kept(function if form.get("fresh") else None):
        return (second_call if form.get("twice") else one_call)(function, form, values)


def second_call(function: Any, form: Form, values: Sequence[Any]) -> Any:
    tensors = {n: v for n, v in zip(form["names"], values, strict=True) if torch.is_tensor(v)}
    kept = {name: tensor.clone() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and name not in form["state"]:
            tensor.copy_(tensor * tensor / 2)  # with the same zeros and symmetries
    firsts = [(result, result.clone()) for _, result in leaves(one_call(function, form, values))]
    for name, tensor in tensors.items():
        tensor.copy_(kept[name])
    firsts = [pair for pair in firsts if is_unchanged(*pair)]  # the others are views of inputs
    returned = one_call(function, form, values)
    if not all(is_unchanged(*pair) for pair in firsts):
        raise ResultOverwritten("it reuses its output buffer: a second call changes the result")
    return returned


def is_unchanged(now: Any, then: Any) -> bool:
    return torch.equal(now.nan_to_num(), then.nan_to_num())


def one_call(function: Any, form: Form, values: Sequence[Any]) -> Any:
    given = dict(zip(form["names"], values, strict=True))
    args, keywords = rebuild(form["calls"][given["example"] if form["calls"][1:] else 0], given)
    with WithoutDropout() if form["random"] else contextlib.nullcontext():
        if not isinstance(function, torch.nn.Module):
            return function(*args, **keywords)
        main, leader = form["main"][0], given[form["main"][1]]
        state, passed, swaps = {}, {}, form.get("adapted", {})
        for name, (own, shape) in form["state"].items():
            if name in swaps:
                passed[own] = adapted(given[name], function, own, swaps[name], main)
            else:
                is_alike = list(given[name].shape) == shape
                passed[own] = given[name] if is_alike else given[name].view(shape)
        for name, own in (*function.named_parameters(), *function.named_buffers()):
            dtype = leader.dtype if str(own.dtype) == main else own.dtype
            if name not in passed:
                state[name] = own.detach().to(leader.device, dtype, copy=own.numel() == 1)
        state.update(passed)
        returned = torch.func.functional_call(function, state, tuple(args), keywords)
        for own, tensor in passed.items():
            if state[own] is not tensor:  # the module has put a new buffer in its place
                tensor.copy_(state[own].detach())
        return returned


def flat_call(function: Any, form: Form, *values: Any) -> tuple[Any, ...]:
    found = dict(leaves(nested_call(function, form, values)))
    return tuple(found.get(path) for path in form["results"])
