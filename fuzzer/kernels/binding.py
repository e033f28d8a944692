"""From a function, and what its author states about it, to a kernel."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from importlib.util import find_spec
from typing import Any, cast

import torch

from fuzzer.execute.arrays import JAX, LIBRARIES, NUMPY, Library, adapt, evident_library
from fuzzer.execute.call import buffer_of, output_names
from fuzzer.execute.introspection import calls_compiled, reachable, uses_triton
from fuzzer.execute.kernel import Backward, Kernel, Origin
from fuzzer.execute.tuning import autotuner_knobs, declared_knobs
from fuzzer.kernels.convention import Convention, meaning, read_convention, signature_of
from fuzzer.kernels.flattened import as_given
from fuzzer.kernels.limits import Reader, Stated, read_contract, refuse_strangers, words
from fuzzer.model.case import GRAD_OUTPUT, OUT, OUTPUT
from fuzzer.model.limits import EVERY, Limits
from fuzzer.model.work import FORMS
from fuzzer.refs.calls import bounded_arguments, tensor_parameters
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.errors import InputError, unknown
from fuzzer.refs.ops import Composite, Function, Op

_DYNAMO_S, _JAX_S = 120, 30  # even without `jit`, JAX compiles each primitive for each shape


def find_op(op: str | Op) -> Op:
    if isinstance(op, Op):
        return op
    if not isinstance(op, str):
        raise InputError(
            f"{getattr(op, '__name__', type(op).__name__)} is no op; name a built-in one, "
            "give inputs= with this reference, or declare it with @op"
        )
    if (name := op.strip().lower()) not in catalogue():
        raise unknown("op", op, catalogue(), "`ulpfuzz ops` lists them")
    return catalogue()[name]


class Declared:
    """A function with its op and its limits. Calling it calls the function."""

    def __init__(self, function: Function, op: str | Op, stated: Stated) -> None:
        refuse_strangers(stated)
        if not callable(function):
            raise InputError(f"the kernel {function!r} cannot be called; give a function first")
        update_wrapper(self, as_given(function), updated=())
        self.op = find_op(op)
        self.function: Function = function
        self.stated: Stated = stated
        if isinstance(function, Declared):
            inherited = function.stated if function.op is self.op else {}
            self.function, self.stated = function.function, cast(Stated, {**inherited, **stated})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return as_given(self.function)(*args, **kwargs)

    @property
    def name(self) -> str:
        function = as_given(self.function)
        function = function.func if isinstance(function, partial) else function
        owner = getattr(function, "__self__", None)
        named = owner if isinstance(owner, type) else function  # a Function's `apply`
        return str(getattr(named, "__name__", type(named).__name__))


def bind(
    declared: Declared, label: str, forms: frozenset[str] = frozenset(), is_users: bool = True
) -> Kernel:
    """`forms` are those that the campaign asks for, besides the kernel's own."""
    op, function = declared.op, declared.function
    signature = signature_of(function)
    objects = reachable(function, declared.stated.get("backward"))
    library = _library(declared.stated.get("arrays"), signature, objects)
    implied = library.implies if library else {}
    stated = cast(Stated, {**implied, **declared.stated})
    knobs = declared_knobs(stated["configs"], objects) if "configs" in stated else []
    knobs += autotuner_knobs(objects)
    buffers = _buffers(op, words(stated.get("fills", ())), signature, label)
    tuning = {keyword: keyword for knob in knobs for keyword in knob.keywords}
    convention = read_convention(op, signature, buffers | tuning, label)
    if refused := [keyword for keyword in tuning if not convention.takes(keyword)]:
        raise InputError(f"{label} has no parameter {refused[0]!r}, which configs= would set")
    if convention.requires(OUT) and not buffers:
        buffers = _buffers(op, [convention.names[OUT]], signature, label)
    reader = Reader(op, convention.names)
    limits = _completed(reader.limits(stated), op, function, convention, label)
    if odd := next((t for t in limits.dtypes if t not in op.dtypes and is_users), None):
        raise InputError(f"{op.name} is not tested in {odd}; choose among {', '.join(op.dtypes)}")
    target = adapt(function, library) if library else function
    required = [p for p in op.parameters if p not in op.defaults]

    def call(*args: Any, **kwargs: Any) -> Any:
        args_, kwargs_ = convention.arrange(dict(zip(required, args, strict=True)) | kwargs)
        return target(*args_, **kwargs_)

    never = {n for n in (*op.defaults, OUT, "inplace") if not convention.takes(n)}
    backward = stated.get("backward")
    meant = _backward_names(backward, op, convention, label) if backward is not None else {}
    typical = tuple((n, meta.typical) for n, meta in tensor_parameters(op).items() if meta.typical)
    uses_dynamo = calls_compiled(objects)
    kernel = Kernel(
        op,
        call,
        inplace=partial(call, inplace=True),
        forms=(forms | _forms(stated)) - never,
        never=frozenset(never - limits.fixed.keys()),
        always=frozenset(name for name in op.defaults if convention.requires(name)),
        is_users=is_users,
        limits=limits,
        contract=replace(read_contract(stated), scales=tuple(_scales(op, limits)), typical=typical),
        mutates=reader.tensors(stated.get("mutates", ()), GRAD_OUTPUT),
        fills=bool(buffers),
        backward=_backward(backward, op, meant, library) if backward else None,
        origin=Origin(function, None, convention.arrange, library, backward, meant),
        knobs=tuple(knobs),
        compile_s=_DYNAMO_S if uses_dynamo else _JAX_S if library is JAX else 0,
        uses_dynamo=uses_dynamo,
        uses_triton=uses_triton(objects) and not library and find_spec("triton") is not None,
        on_host=library is NUMPY,
        any_stream=is_users and not library and not stated.get("default_stream"),
    )
    return replace(kernel, narrowings=tuple(_narrowings(kernel, library)))


def _library(arrays: Any, signature: inspect.Signature, objects: list[Any]) -> Library | None:
    if arrays is None:
        return evident_library(signature, objects)
    if isinstance(arrays, Library):
        return arrays
    name = str(getattr(arrays, "__name__", arrays)).strip().lower().partition(".")[0]
    if name not in LIBRARIES:
        raise unknown("kind of arrays", name, LIBRARIES)
    return LIBRARIES[name]


def _forms(stated: Stated) -> frozenset[str]:
    forms = frozenset(word.lower() for word in words(stated.get("forms", ())))
    for form in forms.difference(FORMS):
        raise unknown("form", form, FORMS)
    return forms


def _buffers(
    op: Op, fills: Sequence[str], signature: inspect.Signature, label: str
) -> dict[str, str]:
    outputs = [name for name in output_names(op) if name not in op.parameters]
    if fills and len(fills) != len(outputs):
        raise InputError(
            f"{label} fills {len(fills)} of the {len(outputs)} outputs of {op.name}; "
            "name a parameter for each in fills=, or allocate the rest in a wrapper"
        )
    for name in fills:
        if name not in signature.parameters:
            raise unknown(f"parameter of {label}:", name, signature.parameters)
    return {buffer_of(op, output): name for output, name in zip(outputs, fills, strict=False)}


def _completed(
    limits: Limits, op: Op, function: Function, convention: Convention, label: str
) -> Limits:
    """With what the function's shape implies. One without an axis works along the last."""
    fixed, ranks = dict(limits.fixed), dict(limits.ranks)
    bound = function.keywords if isinstance(function, partial) else {}
    for argument in op.parameters:
        name = convention.names.get(argument, argument)
        if name in bound and argument not in tensor_parameters(op):
            fixed.setdefault(argument, bound[name])
    for argument in convention.lacking:
        if argument == "dim":
            fixed.setdefault(argument, -1)
        elif argument == "normalized_shape" and argument not in fixed:
            ranks[argument] = (1,)
        elif argument not in fixed:
            way_out = f'state its value, as in fixed={{"{argument}": ...}}'
            raise InputError(
                f"{label} cannot be called as {op.signature}: it does not take {argument}; "
                + (
                    "wrap it in a function that can"
                    if argument in tensor_parameters(op)
                    else way_out
                )
            )
    bounded = tuple(name for name in fixed if name in bounded_arguments(op))
    return replace(limits, fixed=fixed, ranks=ranks, bounded=bounded)


def _scales(op: Op, limits: Limits) -> Iterator[tuple[str, float]]:
    anything = (-math.inf, math.inf)
    every = limits.values.get(EVERY, anything)
    ranges = {
        name: (meta.within or anything, limits.values.get(name, every))
        for name, meta in tensor_parameters(op).items()
    } | {GRAD_OUTPUT: (anything, limits.values.get(GRAD_OUTPUT, anything))}
    for name, (own, stated) in ranges.items():
        low, high = max(own[0], stated[0]), min(own[1], stated[1])
        if (scale := min(max(1, low, -high), max(-low, high))) not in (0, 1):
            yield name, scale


def _backward_names(function: Function, op: Op, forward: Convention, label: str) -> dict[str, str]:
    """Its first parameters take the cotangents, and the others what they are named after."""
    if not callable(function):
        raise InputError(f"backward={function!r} cannot be called; give the backward kernel")
    own = {name: argument for argument, name in forward.names.items()}
    parameters = signature_of(function).parameters
    known = (*op.parameters, OUTPUT, *own)
    meant = {n: own.get(m, m) for n in parameters if (m := meaning(n, known, parameters))}
    meant |= {name: OUTPUT for name in ("y", OUT) if name in parameters and name not in meant}
    heads = [n for n, p in parameters.items() if n not in meant and p.default is p.empty]
    if not 0 < len(heads) <= len(output_names(op)) or heads != list(parameters)[: len(heads)]:
        raise InputError(
            f"the backward of {label} cannot be called: it takes ({', '.join(parameters)}); it "
            f"should take grad_output first, then any of {', '.join(dict.fromkeys(known))}"
        )
    return meant


def _backward(
    function: Function, op: Op, meant: Mapping[str, str], library: Library | None
) -> Backward:
    target = adapt(function, replace(library, vjp=None)) if library else function

    def call(cotangents: Sequence[Any], given: Mapping[str, Any]) -> Any:
        values = op.defaults | dict(given)
        return target(*cotangents, **{n: values[m] for n, m in meant.items() if m in values})

    return call


def _narrowings(kernel: Kernel, library: Library | None) -> Iterator[str]:
    if kernel.uses_triton and not torch.accelerator.is_available():
        yield "runs in Triton's interpreter, which tells it that the host is a GPU"
    if library:
        yield f"takes {library.name} arrays"
    yield from kernel.op.facts.notes if isinstance(kernel.op.facts, Composite) else ()
    yield from kernel.limits.describe()
    drawn = [name for name in kernel.op.defaults if name in kernel.op.specs and name != "dtype"]
    if never := [name for name in drawn if name in kernel.never]:
        yield f"never given, as the kernel has no such parameter: {', '.join(never)}"
    if always := [name for name in drawn if name in kernel.always]:
        yield f"always given: {', '.join(always)}"
    if kernel.mutates:
        yield f"mutates: {', '.join(kernel.mutates)}"
    if kernel.fills:
        yield "fills the output buffer that it is given"
    if kernel.backward:
        yield "gradients come from a separate backward kernel"
    if kernel.is_users and not library and not kernel.any_stream:
        yield "called only on the default stream"
    if kernel.contract.precision:
        yield f"precision: {kernel.contract.precision}"
    if bits := kernel.contract.accumulator_bits:
        yield f"products accumulate in {bits} bits"
    if kernel.contract.flush_to_zero:
        yield "may flush subnormals to zero"
    if kernel.contract.ulps is not None:
        yield f"budget: {kernel.contract.ulps:g} ULP"
