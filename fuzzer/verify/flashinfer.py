"""A FlashInfer-Bench definition: named axes, typed tensors, and a reference in torch."""

import ast
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fuzzer.verify.problem import Posed, Sizes, Untestable

_VARIABLE = 1021  # the most that an axis of any length gets: a prime, so that no block divides it
_OFFSETS = re.compile(r"indptr|cu_seq|offsets")
_LENGTHS = re.compile(r"len(gth)?s?$|seq_?lens")
_POOLS = re.compile(r"pages|pool|blocks|experts")
_SCALARS = ((r"eps", 1e-6), (r"theta", 1e4), (r"sm_scale|softmax_scale", 0.125))


class Definition:
    keeps_integers = True
    full: Sizes

    def __init__(self, path: Path) -> None:
        self._definition = definition = json.loads(path.read_bytes())
        keys = ("axes", "inputs", "outputs", "reference")
        if lacking := [key for key in keys if key not in definition]:
            raise Untestable("problem", f"{path.name} has no {' or '.join(map(repr, lacking))}")
        self.name = path.stem
        self._run = _reference_in(definition["reference"], f"{path.name}:reference")
        self._inputs = dict(self._taken(definition["inputs"]))
        self.mutates = tuple(name for name in definition["outputs"] if name in self._inputs)
        axes, self._constraints = definition["axes"], definition.get("constraints") or []
        self._fixed = {name: axis["value"] for name, axis in axes.items() if "value" in axis}
        self._derived = dict(filter(None, (_derivation(text, axes) for text in self._constraints)))
        self.full = {n: self._fixed.get(n, _VARIABLE) for n in axes if n not in self._derived}
        self.widths = frozenset(self._fixed.keys() & self.full.keys())

    def _taken(self, inputs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """They are passed by position, and an optional one at the end may be unknown to `run`."""
        parameters = list(inspect.signature(self._run).parameters.values())
        has_rest = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        by_position = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        for index, (name, spec) in enumerate(inputs.items()):
            is_default = (
                index >= len(by_position)
                or by_position[index].default is not inspect.Parameter.empty
            )
            if spec.get("optional") and is_default and not has_rest:
                return
            yield name, spec

    def posed(self, sizes: Sizes, seed: int = 0) -> Posed:
        torch.manual_seed(seed)
        axes = dict(sizes)
        for name, expression in self._derived.items():
            axes[name] = int(eval(expression, dict(axes)))
        inputs = {name: self._input(name, spec, axes) for name, spec in self._inputs.items()}
        if torch.get_default_device().type != "meta":
            for text in self._constraints:
                if not _holds(text, axes | inputs):
                    raise Untestable("problem", f"no inputs were found for which {text}")
        outputs = [
            ([axes[axis] for axis in spec["shape"] or ()], _dtype_name(spec, ""))
            for spec in self._definition["outputs"].values()
        ]
        recipe = {"entry": "run", "outputs": outputs, "inputs": len(inputs)}
        return Posed(_typed(self._run, outputs), tuple(inputs.values()), recipe)

    def _input(self, name: str, spec: dict[str, Any], axes: Sizes) -> Any:
        dtype = getattr(torch, _dtype_name(spec, "int32"))
        if spec["shape"] is None:
            usual = next((value for words, value in _SCALARS if re.search(words, name)), 0.75)
            return usual if dtype.is_floating_point else dtype != torch.bool and 1
        shape = [axes[axis] for axis in spec["shape"]]
        if dtype.is_floating_point:
            return torch.randn(shape).to(dtype)
        if dtype == torch.bool:
            return torch.rand(shape) < 0.75
        if _OFFSETS.search(name) and len(shape) == 1:
            total = self._total_of(name, axes) or 2 * shape[0]
            return (torch.linspace(0, 1, shape[0]) ** 1.5 * total).ceil().to(dtype)
        if _LENGTHS.search(name):
            return torch.ones(shape, dtype=dtype)
        pools = [n for axis, n in axes.items() if _POOLS.search(axis) and axis not in spec["shape"]]
        count = torch.Size(shape).numel()
        return (torch.randperm(count) % min(pools, default=count)).view(shape).to(dtype)

    def _total_of(self, offsets: str, axes: Sizes) -> int:
        """From a constraint such as `total_q == qo_indptr[-1].item()`."""
        for text in self._constraints:
            if re.search(rf"\b{re.escape(offsets)}\[-1\]", text):
                return next((axes[word] for word in re.findall(r"\w+", text) if word in axes), 0)
        return 0


def _dtype_name(spec: dict[str, Any], otherwise: str) -> str:
    name = str(spec["dtype"]).lower()
    if name.startswith("float4"):
        raise Untestable("problem", f"it has a {name} tensor, which cannot be drawn")
    return name if isinstance(getattr(torch, name, None), torch.dtype) else otherwise


def _reference_in(source: str, label: str) -> Callable[..., Any]:
    """`run`, or else the last function: FlashInfer's own traces name it after the op."""
    tree, names = ast.parse(source, label), dict[str, Any](__name__="problem", torch=torch)
    exec(compile(tree, label, "exec"), names)
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    if not functions:
        raise Untestable("problem", "its reference defines no function")
    function: Callable[..., Any] = names["run" if "run" in functions else functions[-1]]
    return function


def _derivation(constraint: str, axes: dict[str, Any]) -> tuple[str, str] | None:
    """From `len_indptr == batch_size + 1`."""
    name, _, expression = (part.strip() for part in constraint.partition("=="))
    words = re.findall(r"[A-Za-z_]\w*", expression)
    is_derived = name in axes and words and name not in words and set(words) <= axes.keys()
    return (name, expression) if is_derived else None


def _holds(constraint: str, names: dict[str, Any]) -> bool:
    try:
        return bool(eval(constraint, names))
    except (NameError, SyntaxError):  # it is prose, or about an input that is left out
        return True


def _typed(run: Callable[..., Any], outputs: list[tuple[Any, str]]) -> Callable[..., Any]:
    """With a tuple of results, in the dtypes that are declared."""

    @functools.wraps(run)
    def reference(*inputs: Any) -> tuple[Any, ...]:
        returned = run(*inputs)
        results = returned if isinstance(returned, tuple | list) else (returned,)
        pairs = zip(results, outputs, strict=False)
        return tuple(r.to(getattr(torch, t)) if t and r is not None else r for r, (_, t) in pairs)

    return reference
