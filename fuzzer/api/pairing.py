"""From a kernel, its reference and example inputs, to an op and a kernel for it."""

import copy
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fuzzer.api.examples import MOST_TENSORS, Example, read_examples, read_ties, unreserved
from fuzzer.api.inference import Inference, Inferred
from fuzzer.api.module_state import Around, Matching, match
from fuzzer.api.terms import Terms
from fuzzer.api.trial import Calls, gives_codes, reaches
from fuzzer.execute.buffers import DTYPE_NAMES
from fuzzer.execute.introspection import reachable
from fuzzer.execute.patches import attributes
from fuzzer.kernels.binding import Declared
from fuzzer.kernels.flat_call import flat_call, leaves, nested_call, switch_dropout_off
from fuzzer.kernels.flattened import Flattened
from fuzzer.kernels.limits import Stated
from fuzzer.model.case import OUTPUT
from fuzzer.oracle.declared import Reference, one_line
from fuzzer.oracle.unfusing import VARIANTS
from fuzzer.refs.choices import Choices
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.errors import InputError, Undefined
from fuzzer.refs.ops import USER_FAMILY, Composite, Op
from fuzzer.refs.signature import Spec, TensorMeta

_EXAMPLE = "example"
_NOT_WITH_INPUTS = ("backward", "fills", "configs", "fixed", "rank", "forms")
_MOST_NAMED = 4  # tensors in one line of the summary


def paired(
    fast: Any, reference: Any, inputs: Any, stated: Stated, terms: Terms | None = None
) -> Declared:
    if not callable(reference) or isinstance(reference, Op):
        raise InputError("inputs= goes with a reference function or module, and not with an op")
    if not callable(fast):
        raise InputError(f"the kernel {fast!r} cannot be called; give a function or a module first")
    if odd := next((name for name in _NOT_WITH_INPUTS if name in stated), None):
        raise InputError(f"{odd}= does not go with inputs=; wrap the kernel, or declare an @op")
    sizes = stated.get("sizes")
    ties = {k: v for k, v in sizes.items() if isinstance(v, str)} if isinstance(sizes, dict) else {}
    if ties and isinstance(sizes, dict):
        stated = stated | {"sizes": {k: v for k, v in sizes.items() if k not in ties}}
    with torch.random.fork_rng([]), torch.inference_mode(False):
        pairing = _Pairing(_whole(fast), _whole(reference), inputs, ties, terms)
        op = pairing.op()
    usual: dict[str, Any] = {"arrays": "torch"}
    if pairing.may_change:
        usual["mutates"] = pairing.may_change
    if pairing.main == torch.float64:
        usual["dtypes"] = ("float32", "float64")
    return Declared(pairing.kernel(), op, cast(Stated, usual | dict(stated)))


def _whole(function: Any) -> Any:
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, Module) and function == owner.forward else function


def _own_copy(function: Any) -> Any:
    if not isinstance(function, Module):
        return function
    try:
        return copy.deepcopy(function)
    except Exception as error:
        raise InputError(
            f"{type(function).__name__} cannot be copied ({one_line(error)}), and would be "
            "changed; keep such an attribute outside the module"
        ) from None


@dataclass(frozen=True)
class _FlatReference:
    """It returns the inputs that it updates too."""

    function: Any
    form: Mapping[str, Any]
    updated: tuple[int, ...] = ()

    def __call__(self, *values: Any) -> tuple[Tensor, ...]:
        real = torch.finfo

        def finfo(dtype: torch.dtype = torch.float32) -> Any:
            return real(torch.float32 if dtype == torch.float64 else dtype)  # a kernel's

        with attributes({(torch, "finfo"): finfo}):
            results = flat_call(self.function, self.form, *values)
        return *results, *(values[i] for i in self.updated)


class _Pairing:
    def __init__(
        self, fast: Any, reference: Any, inputs: Any, ties: Mapping[Any, str], terms: Terms | None
    ) -> None:
        self._ties, self._terms = ties, terms
        self._fast, self._own_fast = fast, fast if terms else _own_copy(fast)
        self._reference = reference if terms else _own_copy(reference)
        name = getattr(reference, "__name__", type(reference).__name__).strip("<>")
        self._name = terms.name if terms else name
        self._examples = read_examples(inputs, reference)
        modules = [own for own in (self._own_fast, self._reference) if isinstance(own, Module)]
        had_rates = list(map(switch_dropout_off, modules))
        self._had_dropout = any((*had_rates, *(each.has_dropout for each in self._examples)))
        self._matching = terms.matching if terms else match(self._own_fast, self._reference)
        self._state = self._named_state(self._matching, self._examples[0])
        every = self._examples[0].tensors | self._state_values()
        if len(every) > MOST_TENSORS:
            raise InputError(f"{self._name} has over {MOST_TENSORS:,} tensors; check a part of it")
        floats = [
            name
            for name, tensor in every.items()
            if tensor.is_floating_point() and tensor.itemsize > 1
        ]
        if not floats:
            raise InputError(f"{self._name} has no float input or parameter; give it one")
        self.main = every[floats[0]].dtype
        self._form: dict[str, Any] = {
            "names": [_EXAMPLE] * (len(self._examples) > 1) + list(every),
            "calls": [example.skeleton for example in self._examples],
            "state": {n: (own, list(every[n].shape)) for n, own in self._state.items()},
            "main": (str(self.main), floats[0]),
            "results": [],
            "random": False,
            "fresh": bool(terms),
        }
        self._updated = self._learn_results()
        self.may_change: list[str] = []  # and need not
        if terms:
            self.may_change = [*terms.mutates, *filter(self._is_buffer, self._state)]
            if self._form["results"] and not terms.is_general:
                self.may_change, self._updated = self.may_change + self._updated, []

    @staticmethod
    def _named_state(matching: Matching, example: Example) -> dict[str, str]:
        """The reference's name for each, by the case's."""
        return {
            f"self.{own}" if own in example.tensors else unreserved(own, "self."): own
            for own in matching.tensors
        }

    def _state_values(self) -> dict[str, Tensor]:
        return {name: self._matching.tensors[own].cpu() for name, own in self._state.items()}

    def _values(self, index: int, tensors: Mapping[str, Tensor], wide: torch.dtype) -> list[Any]:
        device = next(iter(tensors.values())).device
        every = (self._state_values() | dict(tensors)).items()
        given = {
            n: t.to(device, wide if t.dtype == self.main else None, copy=True) for n, t in every
        }
        return [given.get(name, index) for name in self._form["names"]]

    def _learn_results(self) -> list[str]:
        """Completes the form, and gives the inputs that the reference updates."""
        updated: dict[str, None] = {}
        for index, example in enumerate(self._examples):
            values, returned = self._try_example(index, example)
            paths = [path for path, _ in leaves(returned)]
            if index and paths != self._form["results"]:
                raise InputError("the examples in inputs= give different results; check each alone")
            self._form["results"] = paths
            before = self._values(index, example.tensors, self.main)
            for name, old, new in zip(self._form["names"], before, values, strict=True):
                # A norm's running statistics change with no new version.
                if isinstance(new, Tensor) and (
                    new._version != old._version or not _same(old, new)
                ):
                    updated[name] = None
        if not (self._form["results"] or updated):
            raise InputError(f"{self._name} returns no tensor and changes none; return its results")
        return list(updated)

    def _try_example(self, index: int, example: Example) -> tuple[list[Any], Any]:
        while True:
            values = self._values(index, example.tensors, self.main)
            before = torch.get_rng_state()
            with _blaming(f"{self._name} fails on the example"), torch.no_grad():
                returned = nested_call(self._reference, self._form, values)
            if torch.equal(before, torch.get_rng_state()):
                return values, returned
            if self._form["random"]:
                raise InputError(
                    f"{self._name} draws random numbers other than for dropout; "
                    "take them as a tensor among the inputs"
                )
            self._form["random"] = self._had_dropout = True

    def kernel(self) -> Flattened:
        partners, adapted = self._matching.partners, self._matching.adapted
        form = {
            "state": {n: partners[own] for n, own in self._state.items() if own in partners},
            "adapted": {n: adapted[own] for n, own in self._state.items() if own in adapted},
        }
        return Flattened(self._fast, self._own_fast, self._form | form)

    def op(self) -> Op:
        names, first = self._form["names"], self._examples[0].tensors | self._state_values()
        flat = _FlatReference(self._reference, self._form, tuple(map(names.index, self._updated)))
        inferred = [self._infer(flat, index) for index in range(len(self._examples))]
        integers = {n: t.dtype for n, t in first.items() if not t.is_floating_point()}
        paths = self._form["results"]
        outputs = (*map(_output_name, paths), *self._updated)
        reference = Reference(flat, integers, count=len(outputs), names=tuple(names))
        differentiable, calls = self._try_wide(reference, inferred[0])
        specs: dict[str, Spec] = {_EXAMPLE: _Index(len(inferred))} if inferred[1:] else {}
        specs |= {
            n: _InputSpec(inferred, n not in self._updated, calls.has_moments)
            for n in self._examples[0].tensors
        }
        arounds = self._arounds(flat, inferred[0])
        specs |= {name: self._state_spec(name, around) for name, around in arounds.items()}
        dtypes = self._own_dtypes(flat, inferred[0], outputs)
        if quantizes := gives_codes(calls, dtypes.values()):
            differentiable = [False] * len(outputs)
        else:
            dtypes = {name: tuple(filter(is_float, own)) for name, own in dtypes.items()}
        facts = Composite(
            outputs=outputs,
            statistics=[n for n, has in zip(outputs, differentiable, strict=True) if not has],
            also=tuple(replace(reference, variant=variant) for variant in range(1, VARIANTS)),
            dtypes=dtypes,
            quantizes=quantizes,
            has_products=calls.has_products,
            examples=[{_EXAMPLE: i, **each.pins} for i, each in enumerate(inferred)],
            notes=tuple(self._notes(inferred)),
        )
        identity = hashlib.sha256(repr((names, facts.notes)).encode()).hexdigest()[:16]
        return Op(self._name, reference, specs, facts, USER_FAMILY, None, identity, tuple(names))

    def _infer(self, flat: _FlatReference, index: int) -> Inferred:
        def run(tensors: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
            return flat(*self._values(index, tensors, torch.float32))

        example = self._examples[index]
        ties = read_ties(self._ties, example)
        return Inference(example.tensors, run, self.main, ties, self._terms).inferred()

    def _arounds(self, flat: _FlatReference, inferred: Inferred) -> dict[str, Around]:
        """Signs change unless that leaves the reference without a value."""
        initial = {name: t.double().numpy() for name, t in self._state_values().items()}
        for keeps_sign in (False, True):
            arounds = {
                name: Around(values, keeps_sign or (self._is_buffer(name) and bool(values.any())))
                for name, values in initial.items()
            }
            drawn = {
                name: torch.from_numpy(around(np.full(around.initial.shape, -2.0))).to(self.main)
                for name, around in arounds.items()
                if around.initial.min() == around.initial.max()
            }
            with torch.no_grad(), _blaming(f"{self._name} fails on other parameters"):
                results = flat(*self._values(0, inferred.small | drawn, torch.float32))
            if all(result.double().isfinite().all() for result in results):
                break
        return arounds

    def _is_buffer(self, name: str) -> bool:
        return self._state[name] not in self._matching.parameters

    def _state_spec(self, name: str, around: Around) -> Spec:
        tensor = self._matching.tensors[self._state[name]]
        is_trained = not self._is_buffer(name) and self._is_trained(self._state[name])
        meta = TensorMeta(
            tuple(tensor.shape),
            None if tensor.dtype == self.main else DTYPE_NAMES[tensor.dtype],
            grad=is_trained and name not in self._updated,
            around=around,
            typical=around.peak,
            example=around.initial,
        )
        return partial(_constant, meta)

    def _is_trained(self, own: str) -> bool:
        return bool(self._reference.get_parameter(own).requires_grad)

    def _try_wide(self, reference: Reference, inferred: Inferred) -> tuple[list[bool], Calls]:
        """Which results have a gradient, and what it calls."""
        values = self._values(0, inferred.small, self.main)
        given = {
            name: value.double().requires_grad_(name not in self._updated and not is_buffer)
            if isinstance(value, Tensor) and value.is_floating_point()
            else value
            for name, value in zip(self._form["names"], values, strict=True)
            for is_buffer in [name in self._state and self._is_buffer(name)]
        }
        wanting = [v for v in given.values() if isinstance(v, Tensor) and v.requires_grad]
        try:
            with torch.set_grad_enabled(not self._terms), Calls() as calls:
                results = reference.run(given)[0][: len(self._form["results"])]
                has = [
                    bool(self._terms or (r is not None and reaches(r, wanting))) for r in results
                ]
        except Undefined as error:
            raise InputError(f"{self._name} cannot be a reference: {error}") from None
        return has + [False] * len(self._updated), calls

    def _own_dtypes(
        self, flat: _FlatReference, inferred: Inferred, outputs: tuple[str, ...]
    ) -> dict[str, tuple[str, ...]]:
        """What it returns as it is written, where that is not the case's dtype."""
        own: dict[str, set[str]] = {name: set() for name in outputs}
        for dtype in (torch.float32, torch.bfloat16):
            with suppress(Exception), torch.no_grad():  # it need not run in this dtype
                results = flat(*self._values(0, inferred.small, dtype))
                for name, result in zip(outputs, results, strict=True):
                    if result.dtype != dtype:
                        own[name].add(DTYPE_NAMES[result.dtype])
        return {name: tuple(sorted(dtypes)) for name, dtypes in own.items()}

    def _notes(self, inferred: list[Inferred]) -> Iterator[str]:
        for line in dict.fromkeys("; ".join(each.describe()) for each in inferred):
            yield f"inferred: {line}"
        if self._state:
            yield f"varied on both sides: {_some(list(self._state))}"
        if ambiguous := self._matching.ambiguous:
            yield (
                f"not varied, as it is ambiguous which of the kernel's they are: "
                f"{_some(ambiguous)}; name them alike"
            )
        if self._updated:
            yield f"judged as updated: {_some(self._updated)}"
        if self._had_dropout:
            yield "dropout is switched off on both sides"
        for function in (self._fast, self._reference):
            hidden = () if isinstance(function, Module) else reachable(function)
            if held := next(
                (m for m in hidden if isinstance(m, Module) and [*m.parameters()]), None
            ):
                yield (
                    f"not varied, nor their gradients judged: the parameters of a "
                    f"{type(held).__name__} inside a function; give the module itself"
                )
                break


def _constant(meta: TensorMeta, d: Choices, name: str) -> TensorMeta:
    return meta


@dataclass(frozen=True)
class _Index:
    count: int

    def __call__(self, d: Choices, name: str) -> int:
        return d.integer(name, 0, self.count - 1)


@dataclass(frozen=True)
class _InputSpec:
    inferred: list[Inferred]
    has_gradient: bool
    centred: bool

    def __call__(self, d: Choices, name: str) -> TensorMeta:
        meta = self.inferred[int(d.parameters.get(_EXAMPLE, 0))].meta(d, name)
        return replace(meta, grad=meta.grad and self.has_gradient, centred=self.centred)


def _output_name(path: str) -> str:
    """As `@op` names them, where it can."""
    return OUTPUT + (path[1:] if path[1:].isdigit() else path)


def _same(one: Tensor, other: Tensor) -> bool:
    return bool(((one == other) | (one != one)).all())


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {rest:,} more" * (rest > 0)


@contextmanager
def _blaming(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{problem}, with {one_line(error)}; mend it, or inputs=") from error
