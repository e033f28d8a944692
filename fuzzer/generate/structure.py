"""A case's structure: all but its values, built from named choices."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from fuzzer.execute.kernel import Kernel
from fuzzer.execute.reference import name_results, reference_arguments
from fuzzer.execute.run import cotangent_of, output_names
from fuzzer.generate.layouts import ALIASING, HUGE, MAX_TWIST, WRITABLE, make_layout
from fuzzer.model.case import GRAD_OUTPUT, OUT, OUTPUT, Direction, Layout
from fuzzer.model.work import Settings
from fuzzer.refs.choices import Choice, Choices, Source
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.ops import Composite, Op, Pointwise
from fuzzer.refs.plan import Plan, plan_call
from fuzzer.refs.signature import Slot

DTYPE = "case.dtype"
FORM = "case.form"

LONG_AXIS = 8000  # longer ones are rare and costly

# Judging holds some sixty float64 arrays of the largest tensor's size: inputs, the reference's
# intermediates, their noise and their gradients.
_BYTES_PER_ELEMENT = 512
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

    @property
    def dtypes(self) -> tuple[str, ...]:
        return self.settings.dtypes or self.kernel.usual_dtypes

    @property
    def max_elements(self) -> int:
        return self.settings.case_memory_bytes // _BYTES_PER_ELEMENT

    def plan(self, source: Source) -> tuple[Choices, Plan]:
        """The op's own arguments. This is cheap at any size."""
        # A gradient that passes through two dtypes has no one precision to be held to.
        forms = self.kernel.forms - {"mixed"} if self.direction == "backward" else self.kernel.forms
        d = Choices(source, forms)
        dtype = d.pick(DTYPE, self.dtypes)
        return d, plan_call(self.op, d, dtype, self.kernel.never, self.kernel.always)


@dataclass(frozen=True)
class Structure:
    space: Space
    made: dict[str, int]
    asked: dict[str, Choice]
    dtype: str
    result_dtype: str
    slots: dict[str, Slot]  # the op's, then `out` or the cotangents
    layouts: dict[str, Layout]
    arguments: dict[str, Any]
    inplace: bool

    @cached_property
    def elements(self) -> int:
        return max(math.prod(slot.shape) for slot in self.slots.values())

    @cached_property
    def layout_kind(self) -> str:
        """What coverage counts this as: the first layout that is not contiguous."""
        first = next(iter(self.slots.values())).shape
        if not first or 0 in first:
            return "empty" if first else "0-dim"
        kinds = (layout.kind for layout in self.layouts.values())
        return next((kind for kind in kinds if kind != "contiguous"), "contiguous")

    @property
    def has_gradient(self) -> bool:
        return GRAD_OUTPUT in self.slots and any(slot.grad for slot in self.slots.values())


def build(space: Space, d: Choices, plan: Plan) -> Structure:
    """Completes a plan with the way of calling, the cotangents and the layouts."""
    op, dtype, backward = space.op, d[DTYPE], space.direction == "backward"
    result_dtype = _result_dtype(op, plan, dtype)
    slots = {
        name: replace(slot, grad=backward and slot.grad and slot.dtype in FORMATS)
        for name, slot in plan.slots.items()
    }
    form = "plain" if backward else _draw_form(space, d, plan, result_dtype)
    if backward or form == "out":
        statistics = op.facts.statistics if isinstance(op.facts, Composite) else ()
        for name, (shape, is_float) in _outputs(op, plan).items():
            if not backward:
                slots[OUT] = Slot(shape, result_dtype if is_float else "int64", grad=False)
            elif is_float and name not in statistics and name not in op.parameters:
                slots[cotangent_of(op, name)] = Slot(shape, result_dtype, grad=False)
    written = {OUT, *output_names(op), *(op.parameters[:1] if form == "inplace" else ())}
    layouts = {n: _draw_layout(space, d, n, slot, n in written) for n, slot in slots.items()}
    inplace = form == "inplace"
    return Structure(
        space, d.made, d.asked, dtype, result_dtype, slots, layouts, plan.arguments, inplace
    )


def _draw_form(space: Space, d: Choices, plan: Plan, result_dtype: str) -> str:
    forms = space.kernel.forms
    if not forms & {"out", "inplace"} or len(output_names(space.op)) > 1:
        return "plain"
    form = d.pick(FORM, ("plain", "plain", "plain", "out", "inplace"))
    # Some of torch's overloads take `out=` only beside `dim`.
    if form == "out" and "dim" in space.op.defaults and "dim" not in plan.arguments:
        return "plain"
    if form == "inplace":
        first, outputs = plan.slots.get(space.op.parameters[0]), _outputs(space.op, plan)
        fits = first and (first.shape, first.dtype) == (outputs[OUTPUT][0], result_dtype)
        if not fits or (first and first.as_scalar):
            return "plain"
    return form if form in forms else "plain"


def _draw_layout(space: Space, d: Choices, name: str, slot: Slot, written: bool) -> Layout:
    if slot.as_scalar:
        return make_layout("contiguous", 0, ())
    kinds: tuple[str, ...] = WRITABLE + (HUGE,) * 4 * space.settings.huge_offsets
    kinds += () if written or slot.repair else ALIASING
    kind = kinds[d.integer(f"{name}.layout", 0, len(kinds) - 1, "layout")]
    if kind == HUGE and math.prod(slot.shape) > _MOST_HUGE_ELEMENTS:
        kind = "contiguous"
    twist = 0 if kind == "contiguous" else d.integer(f"{name}.twist", 0, MAX_TWIST)
    return make_layout(kind, twist, slot.shape)


def _result_dtype(op: Op, plan: Plan, dtype: str) -> str:
    if isinstance(op.facts, Composite):
        return str(plan.arguments.get("dtype") or dtype)
    if op.facts.returns:
        return op.facts.returns
    # torch's promotion: a 0-dim tensor counts only where no float operand has dimensions.
    floats = [s for s in plan.slots.values() if s.dtype in FORMATS and not s.as_scalar]
    names = {str(s.dtype) for s in [s for s in floats if s.shape] or floats}
    if len(names) > 1:
        return "float64" if "float64" in names else "float32"
    return names.pop() if names else dtype


def _outputs(op: Op, plan: Plan) -> dict[str, tuple[tuple[int, ...], bool]]:
    """Each output's shape, and whether it is a float."""
    if isinstance(op.facts, Pointwise):
        shape = np.broadcast_shapes(*(slot.shape for slot in plan.slots.values()))
        return {OUTPUT: (tuple(shape), True)}
    shapes = tuple((name, slot.shape, slot.dtype) for name, slot in plan.slots.items())
    return _composite_outputs(op, shapes, tuple(plan.arguments.items()))


@lru_cache(maxsize=256)
def _composite_outputs(
    op: Op,
    shapes: tuple[tuple[str, tuple[int, ...], str], ...],
    arguments: tuple[tuple[str, Any], ...],
) -> dict[str, tuple[tuple[int, ...], bool]]:
    def zeros(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        wide = torch.float64 if dtype in FORMATS else torch.bool if dtype == "bool" else torch.int64
        return torch.zeros(shape, dtype=wide)

    tensors = {name: zeros(shape, dtype) for name, shape, dtype in shapes}
    results = name_results(op, op.reference(*reference_arguments(op, dict(arguments), tensors)))
    return {name: (tuple(t.shape), t.is_floating_point()) for name, t in results.items()}
