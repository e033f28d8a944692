"""An op: a signature, a float64 reference, and what the oracle needs to know about it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fuzzer.refs.dtypes import ANY_CASE_DTYPE
from fuzzer.refs.formats import CASE_DTYPES
from fuzzer.refs.signature import Spec, tensor

Function = Callable[..., Any]
Results = dict[str, Any]  # by name

USER_FAMILY = "user"
"""Of the ops that `@op` declares."""


@dataclass(frozen=True)
class Pointwise:
    """The facts about an op that maps element to element.

    Every function here takes the reference's arguments, all by position, with defaults filled in.
    """

    exact: Function
    """The textbook formula on mpmath numbers. It decides disputes in float64, and tests hold the
    reference against it. Outside the domain it may raise or give a complex number."""

    derivative: Function | None = None
    """With respect to each tensor parameter: one array or a tuple, with None for no gradient."""

    ulps: float = 4
    """The budget in float32 and float64. 0 is exact and 0.5 is correctly rounded."""

    cancels: float | Function = 0
    """The size of the terms that the usual formulas subtract, or at which the op saturates. A
    rounding of a number this large is an accuracy matter, not an error."""

    grad_cancels: float | Function = 0
    """The same for the derivative: one value, or a tuple like `derivative`'s."""

    also: Sequence[Function] = ()
    """Other references that are just as right, such as a saturating cast."""

    returns: str | None = None
    """The result's dtype, if it is not the operands'."""

    composition: Function | None = None
    """The default kernel, where torch has no function of this name."""


@dataclass(frozen=True)
class Tiling:
    """How a tile of a result follows from slices of the inputs. A huge case is judged that way."""

    axes: Mapping[str, str]
    """Names for the last axes of each tensor parameter, and of `output`. Any before are a batch."""

    cuts: Mapping[str, str]
    """For each result that can be judged so, the axes that may be sliced."""

    sizes: Sequence[Mapping[str, int]]
    """The sizes at which models call the op, by the names of its choices."""

    varied: Sequence[str] = ()
    """The other choices that are drawn at those sizes."""

    largest_step: str = ""
    """The axes of an intermediate that is larger than any tensor of the call."""

    sliced: Function | None = None
    """`sliced(arguments, cuts, lengths)` gives a tile's arguments, where they differ. A tensor
    among them is a mask."""


@dataclass(frozen=True)
class Composite:
    """The facts about an op whose reference is a few float64 torch primitives."""

    outputs: Sequence[str] = ()
    """Names for the reference's results, if it has several; a result of None is not judged. A
    name that is also a parameter is an input that the kernel updates, and these come last."""

    statistics: Sequence[str] = ()
    """Outputs that have no gradient, and that a kernel may keep in float32."""

    dtypes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For some outputs, the dtypes that a kernel may return besides the case's. If the first is an
    integer or an 8-bit one, it may return only those."""

    also: Sequence[Function] = ()
    """Standard rearrangements of the reference. Their rounding errors count as reasonable."""

    exact_on_integers: bool = False
    """Only adds and multiplies, so small integers give the same result in any order."""

    has_products: bool = False
    """A user's reference calls a matrix product, which a kernel may declare to be in tf32."""

    admits: Function | None = None
    """Where several answers are right: `admits(got, expected, inputs)` gives, for some result
    names, a mask of elements that are right though they differ from `expected`. All three are
    dicts by name, with NumPy arrays for tensors. `inputs` has every argument and `grad_output`;
    a gradient's name is `grad_` and its input's."""

    excuses: Function | None = None
    """The same for elements that have no right answer, such as those of a wholly masked row. They
    are not judged, and no case passes on them."""

    indices: Function | None = None
    """`indices(inputs)` gives, for each result that holds positions, the length that they lie
    below, and the axis along which they are distinct or None. That holds on any values."""

    selects: bool = False
    """Compares its inputs, which no kernel may get wrong, so the oracle does not perturb them."""

    quantizes: bool = False
    """It rounds to codes. Its results that have `dtypes` are then judged as codes and scales."""

    distribution: Function | None = None
    """For an op that samples along the last axis: `distribution(inputs)` gives the least and the
    most probability that each outcome may have."""

    tiling: Tiling | None = None

    examples: Sequence[Mapping[str, int]] = ()
    """The choices that give the user's own calls, for an op that was inferred from those."""

    notes: Sequence[str] = ()
    """What was inferred, in words."""

    composition: Function | None = None
    """The default kernel, where torch has no function of this name."""

    is_for_floats: bool = True
    """Otherwise it has only `Variant`s, and its reference is never run."""


@dataclass(frozen=True)
class Variant:
    """An op on integers, bools or complex numbers. It has no gradient and no forms."""

    reference: Function
    """In NumPy, on int64 or on complex numbers. It has only the optional parameters that apply."""

    dtypes: tuple[str, ...]
    returns: str | None = None  # the result's dtype, if it is not the case's; "real" for its part's
    nonzero: tuple[str, ...] = ()  # tensors
    sums: bool = False  # a complex result is a sum of products, and may be far below its terms

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.reference).parameters)


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    name: str
    reference: Function
    specs: Mapping[str, Spec]  # in the order in which they are drawn
    facts: Pointwise | Composite
    family: str = ""
    function: Function | None = None  # a user's reference, as it was written
    identity: str = ""  # changes with a user's declaration: its name, signature or specs
    names: tuple[str, ...] = ()  # of its parameters, where Python's cannot be those
    most_sizes: Mapping[str, int] = field(default_factory=dict)  # by dimension
    variants: Mapping[str, Variant] = field(default_factory=dict)  # by dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.function or self.reference)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<op {self.signature}>"

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """In the order of the call."""
        return self.names or tuple(inspect.signature(self.reference).parameters)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The optional parameters, which a kernel receives by keyword."""
        parameters = inspect.signature(self.reference).parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    @cached_property
    def dtypes(self) -> tuple[str, ...]:
        """Those that a case of it may be in."""
        has_floats = not isinstance(self.facts, Composite) or self.facts.is_for_floats
        return (*CASE_DTYPES * has_floats, *(t for t in ANY_CASE_DTYPE if t in self.variants))

    @cached_property
    def codes(self) -> tuple[str, ...]:
        """The results of an op that quantizes: its codes and its scales."""
        facts = self.facts
        if not (isinstance(facts, Composite) and facts.quantizes):
            return ()
        return tuple(name for name, dtypes in facts.dtypes.items() if dtypes)

    @property
    def samples(self) -> bool:
        return isinstance(self.facts, Composite) and bool(self.facts.distribution)

    @property
    def examples(self) -> Sequence[Mapping[str, int]]:
        return self.facts.examples if isinstance(self.facts, Composite) else ()

    @property
    def needs_outputs(self) -> bool:
        """Whether judging a kernel's gradients takes its outputs too."""
        return isinstance(self.facts, Composite) and bool(self.facts.admits or self.facts.excuses)

    @property
    def signature(self) -> str:
        shown = (f"{p}={self.defaults[p]!r}" if p in self.defaults else p for p in self.parameters)
        return f"{self.name}({', '.join(shown)})"


def declare(
    reference: Function, facts: Pointwise | Composite, specs: Mapping[str, Spec], family: str = ""
) -> Op:
    """The op named after `reference`, less a trailing underscore."""
    op = Op(reference.__name__.removesuffix("_"), reference, specs, facts, family)
    if strangers := [name for name in specs if name not in op.parameters]:
        raise TypeError(f"op {op.name!r} declares {strangers[0]!r}, which its reference lacks")
    if missing := [p for p in op.parameters if p not in specs and p not in op.defaults]:
        raise TypeError(f"op {op.name!r} does not say how to draw its parameter {missing[0]!r}")
    return op


@dataclass
class Family:
    """The ops of one catalogue module. Its decorators return the reference unchanged."""

    name: str
    ops: list[Op] = field(default_factory=list)

    def pointwise(self, facts: Pointwise, /, **specs: Spec) -> Callable[[Function], Function]:
        """Declares a NumPy reference. Its first parameter is any tensor unless stated."""

        def add(reference: Function) -> Function:
            first = next(iter(inspect.signature(reference).parameters))
            drawn = specs if first in specs else {first: tensor(), **specs}
            self.ops.append(declare(reference, facts, drawn, self.name))
            return reference

        return add

    def composite(
        self, facts: Composite | None = None, /, **specs: Spec
    ) -> Callable[[Function], Function]:
        """Declares a torch reference."""

        def add(reference: Function) -> Function:
            self.ops.append(declare(reference, facts or Composite(), specs, self.name))
            return reference

        return add


def by_name(families: Sequence[Family]) -> dict[str, Op]:
    """All the ops. A repeated name is an error: one of the two would never be tested."""
    ops: dict[str, Op] = {}
    for op in (op for family in families for op in family.ops):
        if op.name in ops:
            raise ValueError(
                f"op {op.name!r} is declared twice, in {ops[op.name].family} and in {op.family}"
            )
        ops[op.name] = op
    return ops
