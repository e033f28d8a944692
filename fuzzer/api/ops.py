"""`@op`: a new op, declared by its torch reference."""

import hashlib
import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fuzzer.api.specs import IntegerSpec, PublicSpec, TensorSpec
from fuzzer.api.trial import try_out
from fuzzer.generate.strategies import MOST_LENGTH, StrategySpec, is_strategy
from fuzzer.model.case import GRAD_OUTPUT, OUT, OUTPUT, gradient_of
from fuzzer.oracle.declared import Reference
from fuzzer.oracle.unfusing import VARIANTS
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.errors import InputError, Undefined, unknown
from fuzzer.refs.ops import USER_FAMILY, Composite, Function, Op

# A case holds these beside the op's own parameters.
_RESERVED = re.compile(rf"{OUT}|{OUTPUT}\d*|{GRAD_OUTPUT}.*|dtype|inplace|case")
_SPECS = "tensor(), floats(), integers() or one_of(), or give a Hypothesis strategy"


def op(*misplaced: object, **specs: Any) -> Callable[[Function], Op]:
    """Declares an op by its reference: a torch function, with a spec for each parameter.

        @op(x=tensor("... d"), w=tensor("d"), eps=floats(1e-6, 1e-3))
        def rms_norm(x, w, eps):
            return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w

    The reference is evaluated in float64, whatever it casts to. Gradients and tolerances follow
    from it. The result can still be called as the function was.
    """
    if misplaced:
        raise InputError("@op takes a spec for each parameter, by name; write @op(x=tensor())")
    return lambda function: _declare(function, specs)


def _declare(function: Function, given: dict[str, Any]) -> Op:
    function = function.function if isinstance(function, Op) and function.function else function
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        raise InputError(f"@op cannot read the parameters of {name}; wrap it in a def") from None
    specs = {p: StrategySpec(spec) if is_strategy(spec) else spec for p, spec in given.items()}
    _check_parameters(name, dict(parameters), specs)
    _check_dimensions(name, specs)
    _check_strategies(name, list(parameters), specs)
    tensors = {p: spec for p, spec in specs.items() if isinstance(spec, TensorSpec)}
    fixed = {p: s.dtype for p, s in tensors.items() if s.dtype and not is_float(s.dtype)}
    reference = Reference(function, {p: getattr(torch, dtype) for p, dtype in fixed.items()})
    order = sorted((p for p in parameters if p in specs), key=lambda p: _turn(specs[p]))
    draft = Op(name, reference, {p: specs[p] for p in order}, Composite(), USER_FAMILY)
    draft = replace(draft, most_sizes=dict.fromkeys(_strategy_dimensions(specs), MOST_LENGTH))
    try:
        learned = try_out(draft, reference)
    except Undefined as error:
        raise InputError(f"op {name!r} cannot be a reference: {error}") from error.__cause__
    reference, count = learned.reference, len(learned.differentiable)
    outputs = reference.updated or [f"{OUTPUT}{i if count > 1 else ''}" for i in range(count)]
    facts = Composite(
        outputs=tuple(outputs),
        statistics=tuple(n for n, d in zip(outputs, learned.differentiable, strict=True) if not d),
        also=tuple(replace(reference, variant=variant) for variant in range(1, VARIANTS)),
        dtypes=dict(zip(outputs, learned.dtypes, strict=True)),
        has_products=learned.has_products,
        quantizes=learned.quantizes,
    )
    declared = replace(
        draft, reference=reference, facts=facts, function=function, identity=_identity(draft)
    )
    vars(declared).update(__name__=name, __doc__=function.__doc__, __wrapped__=function)
    return declared


def _turn(spec: Any) -> int:
    """Those that keep a dimension long enough come first, and those that may look at any, last."""
    if isinstance(spec, StrategySpec):
        return 3
    return 0 if not isinstance(spec, TensorSpec) else 1 if spec.holds == "distinct" else 2


def _strategy_dimensions(specs: dict[str, Any]) -> list[str]:
    """Those that a strategy takes, by their names or in a tensor's shape."""
    needed = {n for spec in specs.values() if isinstance(spec, StrategySpec) for n in spec.needs}
    tensors = ((p, s) for p, s in specs.items() if isinstance(s, TensorSpec))
    return sorted({d for p, s in tensors for d in s.dimensions if p in needed or d in needed})


def _identity(draft: Op) -> str:
    # The repr of a default may hold its address, which changes from run to run.
    text = re.sub(r" at 0x[0-9a-f]+", "", f"{draft.signature} {draft.specs}")
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _check_parameters(
    name: str, parameters: dict[str, inspect.Parameter], specs: dict[str, Any]
) -> None:
    for p, spec in specs.items():
        if p not in parameters:
            takes = f"op {name!r} takes {', '.join(parameters) or 'none'}"
            raise unknown("parameter", p, parameters, takes)
        if not isinstance(spec, PublicSpec | StrategySpec):
            shown = " ".join(repr(spec).split())[:80]
            raise InputError(f"op {name!r} has {p}={shown}, which is no spec; call {_SPECS}")
    for p, parameter in parameters.items():
        this = f"parameter {p!r} of op {name!r}"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise InputError(f"{this} takes any number of arguments; name each one")
        if _RESERVED.fullmatch(p) or p in map(gradient_of, parameters):
            raise InputError(f"{this} has a name that a case uses for itself; rename it")
        if p not in specs and parameter.default is parameter.empty:
            raise InputError(f"{this} has no spec and no default; give it {_SPECS}")
    required = (p for p, parameter in parameters.items() if parameter.default is parameter.empty)
    if not any(isinstance(specs[p], TensorSpec | StrategySpec) for p in required):
        raise InputError(
            f"op {name!r} requires no tensor; give a parameter tensor() and no default"
        )


def _check_dimensions(name: str, specs: dict[str, Any]) -> None:
    dimensions = {d for s in specs.values() if isinstance(s, TensorSpec) for d in s.dimensions}
    for p, spec in specs.items():
        if p in dimensions and not isinstance(spec, TensorSpec):
            raise InputError(
                f"op {name!r} has {p!r} both as a dimension and as an argument; "
                "rename one, or read the length from a tensor's shape"
            )
        bounds = spec.bounds if isinstance(spec, TensorSpec | IntegerSpec) else set()
        for bound in sorted(bounds - dimensions):
            way_out = f"{p}={spec!r} must name one from a shape of op {name!r}"
            raise unknown("dimension", bound, sorted(dimensions), way_out)


def _check_strategies(name: str, parameters: list[str], specs: dict[str, Any]) -> None:
    dimensions = {d for s in specs.values() if isinstance(s, TensorSpec) for d in s.dimensions}
    for i, p in enumerate(parameters):
        if isinstance(spec := specs.get(p), StrategySpec):
            later = {n for n in parameters[i:] if isinstance(specs.get(n), StrategySpec)}
            known = sorted(dimensions | specs.keys() - later)
            for needed in (needed for needed in spec.needs if needed not in known):
                way_out = f"the strategy for {p} of op {name!r} may take {', '.join(known)}"
                raise unknown("dimension or earlier argument", needed, known, way_out)
