"""A case's structure: all but its values, built from named choices."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from fuzzer.execute.arrays import NUMPY
from fuzzer.execute.call import buffer_of, cotangent_of, output_names, written_by
from fuzzer.execute.kernel import Kernel
from fuzzer.execute.streams import stream_knobs
from fuzzer.execute.tuning import Knob
from fuzzer.generate.conform import conform, limit_layout, limit_meta, require_limits
from fuzzer.generate.layouts import ALIASING, HUGE, MAX_TWIST, WRITABLE, make_layout
from fuzzer.generate.variant_values import for_variant
from fuzzer.model.case import GRAD_OUTPUT, OUTPUT, THREADS, Direction, Layout, contiguous_strides
from fuzzer.model.limits import SizeLimit
from fuzzer.model.work import Settings
from fuzzer.oracle.reference import name_results, reference_arguments
from fuzzer.refs.calls import Call, make_call, tensor_parameters
from fuzzer.refs.choices import MAX_SIZE, Choice, Choices, Source, replaying
from fuzzer.refs.dtypes import DTYPES, is_float
from fuzzer.refs.errors import Undefined
from fuzzer.refs.ops import Composite, Op, Pointwise
from fuzzer.refs.signature import TensorMeta

DTYPE = "case.dtype"
FORM = "case.form"
THREAD_CHOICE = "case.threads"

LONG_AXIS = 8000  # longer ones are rare and costly

# Judging holds some sixty float64 arrays of the largest tensor's size: inputs, the reference's
# intermediates, their noise and their gradients.
BYTES_PER_ELEMENT = 512
_MOST_DECLARED = 2**22  # elements: so far the default memory grows for the sizes that are declared
_MOST_LISTED = 16  # declared lengths that the plan tries, of a longer list
_WORK_PER_ELEMENT = 32  # a matrix product does more work than its tensors have elements
_ON_ONE_THREAD = 14  # draws, beside one for each other count
_SHAPES_ALONE_FROM = 2**18  # elements: on the meta device the first call takes a second
_SPATIAL = ("spatial", "windows")  # how the catalogue names the sizes after a channel axis
_MOST_HUGE_ELEMENTS = 256  # each may touch a page of its own


@dataclass(frozen=True)
class Space:
    """All the cases that one kernel can be given in one direction."""

    kernel: Kernel
    direction: Direction
    settings: Settings

    @property
    def op(self) -> Op:
        return self.kernel.op

    @cached_property
    def dtypes(self) -> tuple[str, ...]:
        """The floats come first. Only those have gradients."""
        every = self.kernel.dtypes_among(self.settings.dtypes)
        return (*filter(is_float, every), *(t for t in every if self._takes_variant(t)))

    def _takes_variant(self, dtype: str) -> bool:
        return not is_float(dtype) and self.direction == "forward"

    @cached_property
    def usual_dtypes(self) -> tuple[str, ...]:
        """The floats, if it has any. They get most of the cases."""
        return tuple(filter(is_float, self.dtypes)) or self.dtypes

    @property
    def knobs(self) -> tuple[Knob, ...]:
        return self.kernel.knobs + stream_knobs(self.kernel, self.settings.device)

    @cached_property
    def thread_draws(self) -> tuple[int, ...]:
        counts = thread_counts(self.kernel, self.settings)
        return (1,) * (_ON_ONE_THREAD if counts else 1) + counts

    @cached_property
    def tensors(self) -> frozenset[str]:
        return frozenset(tensor_parameters(self.op))

    @cached_property
    def max_elements(self) -> int:
        usual = self.settings.case_memory_bytes // BYTES_PER_ELEMENT
        if self.settings.is_case_memory_firm:
            return usual
        return max(usual, min(2 * self._declared_cost(), _MOST_DECLARED))

    def _declared_cost(self) -> int:
        """Of the least call, or of the least that has one dimension as long as was declared."""
        limits = self.kernel.limits
        spaces, tops = [self], [0]
        for limit in limits.sizes:
            if limit.is_for_every_axis:
                tops += declared_lengths(limit)[-1:]
            elif lengths := declared_lengths(limit):
                sizes = (replace(limit, allowed=(lengths[-1],)), *limits.sizes)
                kernel = replace(self.kernel, limits=replace(limits, sizes=sizes))
                spaces.append(replace(self, kernel=kernel))
        costs = [math.ceil(call_cost(*space.draw_call(replaying({})))) for space in spaces]
        examples = (self.draw_call(replaying(pins)) for pins in self.op.examples)
        for d, call in examples:
            largest = max(math.prod(meta.shape) for meta in call.metas.values())
            costs.append(max(math.ceil(call_cost(d, call)), largest))
        return max(*costs, max(tops) * costs[0])

    def draw_call(self, source: Source) -> tuple[Choices, Call]:
        """The op's own arguments. This is cheap at any size."""
        # A gradient that passes through two dtypes has no one precision to be held to.
        forms = self.kernel.forms - {"mixed"} if self.direction == "backward" else self.kernel.forms
        kernel, dtypes = self.kernel, self.dtypes

        def drawn(source: Source) -> tuple[Choices, Call]:
            d = Choices(source, forms)
            dtype = d.pick(DTYPE, dtypes)
            never = kernel.never
            if variant := self.op.variants.get(dtype):
                d.extras, never = (
                    frozenset(),
                    never | (self.op.defaults.keys() - variant.parameters),
                )
            return d, make_call(self.op, d, dtype, never, kernel.always, kernel.limits.fixed)

        return conform(drawn, source, kernel.limits)


@dataclass(frozen=True)
class Structure:
    space: Space
    made: dict[str, int]
    asked: dict[str, Choice]
    dtype: str
    result_dtype: str
    metas: dict[str, TensorMeta]  # the op's, then output buffers and cotangents
    layouts: dict[str, Layout]
    arguments: dict[str, Any]
    inplace: bool
    config: dict[str, str]
    cost: float  # in elements

    @cached_property
    def elements(self) -> int:
        return max(math.prod(meta.shape) for meta in self.metas.values())

    @cached_property
    def layout_kind(self) -> str:
        """What coverage counts this as: the first layout that is not contiguous."""
        first = next(iter(self.metas.values())).shape
        if not first or 0 in first:
            return "empty" if first else "0-dim"
        kinds = (layout.kind for layout in self.layouts.values())
        return next((kind for kind in kinds if kind != "contiguous"), "contiguous")

    @property
    def has_gradient(self) -> bool:
        return GRAD_OUTPUT in self.metas and any(meta.grad for meta in self.metas.values())


def build(space: Space, d: Choices, call: Call) -> Structure:
    """Completes a call with the way of calling, the cotangents and the layouts.

    Raises `Undefined` if the call is outside the kernel's limits, or means nothing.
    """
    op, kernel, dtype, backward = space.op, space.kernel, d[DTYPE], space.direction == "backward"
    require_limits(d, call, kernel.limits)
    if kernel.limits.fixed and isinstance(op.facts, Composite):
        _outputs(op, call)  # a fixed axis, say, may be one that these tensors lack
    result_dtype = _result_dtype(op, call, dtype)
    metas = {
        name: limit_meta(name, meta, kernel.limits, backward) for name, meta in call.metas.items()
    }
    if variant := op.variants.get(dtype):
        metas = {
            name: for_variant(meta, dtype, name in variant.nonzero) for name, meta in metas.items()
        }
    is_plain = backward or variant
    form = (
        "out" if kernel.fills else "plain" if is_plain else _draw_form(space, d, call, result_dtype)
    )
    if backward or form == "out":
        statistics = op.facts.statistics if isinstance(op.facts, Composite) else ()
        for name, (shape, has_floats) in _outputs(op, call).items():
            if name in op.parameters:
                continue
            own = (
                op.facts.dtypes[name][0]
                if name in op.codes and isinstance(op.facts, Composite)
                else ""
            )
            usual = result_dtype if has_floats or variant else "int64"
            meta = TensorMeta(shape, own or usual, grad=False)
            if form == "out":
                metas[buffer_of(op, name)] = meta
            if backward and has_floats and name not in statistics:
                within = kernel.limits.values.get(GRAD_OUTPUT)
                metas[cotangent_of(op, name)] = replace(meta, within=within)
    inplace = form == "inplace"
    written = written_by(kernel, inplace)
    layouts = {n: _draw_layout(space, d, n, metas, n in written) for n in metas}
    config = {knob.name: d.pick(knob_choice(knob.name), [*knob.settings]) for knob in space.knobs}
    if (threads := d.pick(THREAD_CHOICE, space.thread_draws)) > 1:
        config[THREADS] = str(threads)
    parts = dtype, result_dtype, metas, layouts, call.arguments, inplace, config
    return Structure(space, d.made, d.asked, *parts, call_cost(d, call))


def call_cost(d: Choices, call: Call) -> float:
    """In elements. A size of 0 counts as 1: the other tensors, or the result, may be large."""
    sizes = (d.made[name] or 1 for name, choice in d.asked.items() if choice.kind == "size")
    shapes = (
        meta.shape for meta in call.metas.values() if not meta.around
    )  # those stay as they are
    largest = max(math.prod(n or 1 for n in shape) for shape in shapes)
    return max(largest, d.result_elements, math.prod(sizes) / _WORK_PER_ELEMENT)


def declared_lengths(limit: SizeLimit) -> list[int]:
    """Those that the user named: the numbers of a list, or the ends of a range."""
    allowed = limit.allowed
    if isinstance(allowed, range) and len(allowed) > _MOST_LISTED:
        is_open = allowed[-1] + allowed.step > MAX_SIZE  # `multiple_of` alone names no length
        return [] if is_open else [n for n in (allowed[0], allowed[-1]) if n]
    return [n for n in allowed[:: -math.ceil(len(allowed) / _MOST_LISTED)][::-1] if n]


def has_integer_output(structure: Structure) -> bool:
    op = structure.space.op
    inputs = {name: meta for name, meta in structure.metas.items() if name in op.parameters}
    try:
        outputs = _outputs(op, Call(inputs, structure.arguments, {}))
    except Undefined:
        return False
    return not all(has_floats for _, has_floats in outputs.values())


def knob_choice(knob: str) -> str:
    return f"config.{knob}"


def _draw_form(space: Space, d: Choices, call: Call, result_dtype: str) -> str:
    forms = space.kernel.forms
    if not forms & {"out", "inplace"} or len(output_names(space.op)) > 1:
        return "plain"
    form = d.pick(FORM, ("plain", "plain", "plain", "out", "inplace"))
    # Some of torch's overloads take `out=` only beside `dim`.
    if form == "out" and "dim" in space.op.defaults and "dim" not in call.arguments:
        return "plain"
    if form == "inplace":
        first, outputs = call.metas.get(space.op.parameters[0]), _outputs(space.op, call)
        fits = first and (first.shape, first.dtype) == (outputs[OUTPUT][0], result_dtype)
        if not fits or (first and first.as_scalar):
            return "plain"
    return form if form in forms else "plain"


def _draw_layout(
    space: Space, d: Choices, name: str, metas: dict[str, TensorMeta], written: bool
) -> Layout:
    meta = metas[name]
    if meta.as_scalar or meta.around:
        return make_layout("contiguous", 0, meta.shape)
    kinds: tuple[str, ...] = WRITABLE + (HUGE,) * 4 * space.settings.huge_offsets
    kinds += () if written or meta.repair else ALIASING
    # Kernels for images and volumes often have a second implementation, for channels-last.
    is_image = meta.ndim in (4, 5) and any(choice.startswith(_SPATIAL) for choice in d.asked)
    favourite = kinds.index("channels_last") if is_image else None
    if meta.buffer and meta.ndim:
        kinds, favourite = (*kinds, "sliced"), len(kinds)
    kind = kinds[d.integer(f"{name}.layout", 0, len(kinds) - 1, "layout", favourite)]
    if kind == HUGE and math.prod(meta.shape) > _MOST_HUGE_ELEMENTS:
        kind = "contiguous"
    twist = 0 if kind == "contiguous" else d.integer(f"{name}.twist", 0, MAX_TWIST)
    limit = space.kernel.limits.layout_of(name)
    layout = _sliced(metas, name) if kind == "sliced" else make_layout(kind, twist, meta.shape)
    return limit_layout(layout, twist, meta.shape, limit)


def _sliced(metas: dict[str, TensorMeta], name: str) -> Layout:
    """Its rows lie side by side with those of the other tensors of its buffer."""
    meta = metas[name]
    rows = {n: math.prod(m.shape[1:]) for n, m in metas.items() if m.buffer == meta.buffer}
    before = sum([*rows.values()][: [*rows].index(name)])
    return Layout("sliced", (sum(rows.values()), *contiguous_strides(meta.shape[1:])), before)


def _result_dtype(op: Op, call: Call, dtype: str) -> str:
    if variant := op.variants.get(dtype):
        return DTYPES[dtype].part if variant.returns == "real" else variant.returns or dtype
    if isinstance(op.facts, Composite):
        return str(call.arguments.get("dtype") or dtype)
    if op.facts.returns:
        return op.facts.returns
    # torch's promotion: a 0-dim tensor counts only where no float operand has dimensions.
    floats = [s for s in call.metas.values() if is_float(s.dtype) and not s.as_scalar]
    names = {str(s.dtype) for s in [s for s in floats if s.shape] or floats}
    if len(names) > 1:
        return "float64" if "float64" in names else "float32"
    return names.pop() if names else dtype


def _outputs(op: Op, call: Call) -> dict[str, tuple[tuple[int, ...], bool]]:
    """Each output's shape, and whether it is a float."""
    if isinstance(op.facts, Pointwise):
        shape = np.broadcast_shapes(*(meta.shape for meta in call.metas.values()))
        return {OUTPUT: (tuple(shape), True)}
    dtype = next(iter(call.metas.values())).dtype
    if variant := op.variants.get(str(dtype)):
        zeros = {n: np.zeros(m.shape, DTYPES[str(m.dtype)].wide) for n, m in call.metas.items()}
        with np.errstate(all="ignore"):
            return {OUTPUT: (np.shape(variant.reference(**zeros, **call.arguments)), False)}
    shapes = tuple((name, meta.shape, meta.dtype) for name, meta in call.metas.items())
    try:
        return _composite_outputs(op, shapes, tuple(call.arguments.items()))
    except (IndexError, RuntimeError, ValueError, ArithmeticError, TypeError) as error:
        if not call.overruled:
            raise
        raise Undefined(f"{op.name} refuses the fixed arguments: {error}") from error


@lru_cache(maxsize=256)
def _composite_outputs(
    op: Op,
    shapes: tuple[tuple[str, tuple[int, ...], str], ...],
    arguments: tuple[tuple[str, Any], ...],
) -> dict[str, tuple[tuple[int, ...], bool]]:
    def zeros(shape: tuple[int, ...], dtype: str, device: str) -> torch.Tensor:
        wide = torch.float64 if is_float(dtype) else torch.bool if dtype == "bool" else torch.int64
        return torch.zeros(shape, dtype=wide, device=device)

    def on(device: str) -> dict[str, tuple[tuple[int, ...], bool]]:
        tensors = {name: zeros(shape, dtype, device) for name, shape, dtype in shapes}
        results = name_results(op, op.reference(*reference_arguments(op, dict(arguments), tensors)))
        return {name: (tuple(t.shape), t.is_floating_point()) for name, t in results.items()}

    is_tiled = isinstance(op.facts, Composite) and op.facts.tiling
    if max(math.prod(shape) for _, shape, _ in shapes) > _SHAPES_ALONE_FROM * (
        1 if is_tiled else 2
    ):
        with suppress(RuntimeError, TypeError, Undefined):  # it may look at values
            return on("meta")
    return on("cpu")


def thread_counts(kernel: Kernel, settings: Settings) -> tuple[int, ...]:
    """Besides one. Other libraries size their pools once, and take no orders from torch."""
    library = kernel.origin and kernel.origin.library
    if settings.device != "cpu" or library not in (None, NUMPY):
        return ()
    return tuple(n for n in dict.fromkeys((settings.threads, 2, 3)) if n > 1)
