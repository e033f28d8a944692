"""From a problem, a solution and some sizes, to a kernel that the search can run."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch
from torch.nn import Module

from fuzzer.api.module_state import Matching, state_of
from fuzzer.api.pairing import paired
from fuzzer.api.terms import Terms
from fuzzer.execute.allocations import allocators_replaced
from fuzzer.execute.buffers import DTYPE_NAMES
from fuzzer.execute.interpreter.launches import interpreting
from fuzzer.execute.kernel import Kernel
from fuzzer.execute.process_state import for_own_calls, restored
from fuzzer.kernels.binding import Declared, bind
from fuzzer.kernels.flat_call import leaves
from fuzzer.kernels.flattened import Flattened
from fuzzer.kernels.limits import Stated
from fuzzer.model.failure import USER, KernelRef
from fuzzer.model.sources import sources_of
from fuzzer.oracle.declared import one_line
from fuzzer.refs.errors import InputError
from fuzzer.verify.flashinfer import Definition
from fuzzer.verify.kernelbench import KernelBench
from fuzzer.verify.parameters import Partners, must_vary, tensors_of
from fuzzer.verify.problem import Problem, Sizes, Untestable
from fuzzer.verify.solutions import build_solution, hold, import_solution
from fuzzer.verify.source import mentions
from fuzzer.verify.tampering import replacements_in

Timed = Callable[[], AbstractContextManager[None]]

_MOST_VARIED = 2**18  # elements, over all the parameters of a case


@dataclass(frozen=True)
class Setup:
    """All that a stored failure needs, beside the two files, to be run again."""

    sizes: Sizes
    training: bool = True
    partners: Partners | None = field(default_factory=dict)  # None: parameters keep their values
    dtypes: tuple[str, ...] = ()  # none: the problem's
    is_general: bool = False
    twice: bool = False


def load_problem(path: str) -> Problem:
    file = Path(path)
    with blaming("problem", f"the problem {file.name} does not load"):
        return Definition(file) if file.suffix.lower() == ".json" else KernelBench(file)


@contextmanager
def blaming(cause: str, what: str) -> Iterator[None]:
    try:
        yield
    except Untestable:
        raise
    except (Exception, SystemExit) as error:
        raise Untestable(cause, f"{what}: {one_line(error)}") from error


class Solution:
    def __init__(self, path: str, name: str, device: str, timed: Timed = nullcontext) -> None:
        """Imports it."""
        self.path, self.name, self.device, self._timed = path, name, device, timed
        self.changes: dict[str, Any] = {}
        with blaming("import", "it does not import"):
            self.sources = _sources(Path(path))
            self.is_for_gpu = mentions(self.sources, "triton|cuda") and bool(find_spec("triton"))
            with self.running():
                self._module = import_solution(path)[0]
        self.refuse_tampering()
        # Triton's `dot` takes TF32 unless told otherwise, as cuDNN does for the reference.
        self.may_use_tf32 = device != "cpu" or mentions(self.sources, r"\.dot\b|tf32")

    def refuse_tampering(self) -> None:
        if replaced := next(replacements_in(self._module), None):
            raise Untestable("tampering", f"it replaces {replaced}, which the reference may call")

    @contextmanager
    def running(self, is_timed: bool = True) -> Iterator[None]:
        """Around its code, outside a case."""
        timed = self._timed() if is_timed else nullcontext()
        pretence: AbstractContextManager[None] = nullcontext()
        if self.is_for_gpu and self.device == "cpu":
            pretence = interpreting()
        with restored(self.changes), allocators_replaced(), pretence, timed:
            yield


def _sources(path: Path) -> dict[str, bytes]:
    if path.suffix.lower() != ".json":
        return sources_of(path)
    return {s["path"]: s["content"].encode() for s in json.loads(path.read_bytes())["sources"]}


class Instance:
    """Both sides, built for some sizes."""

    def __init__(self, path: str, problem: Problem, solution: Solution, sizes: Sizes) -> None:
        self._path, self._problem, self._solution = path, problem, solution
        self.device = solution.device
        with blaming("problem", "the problem cannot be built"):
            posed = problem.posed(sizes)
        self.reference, self.inputs = posed.reference, posed.inputs
        self._recipe = posed.recipe | {"file": solution.path}
        if tensors_of(self.reference).keys() - state_of(self.reference).keys():
            _register_random(self.reference, problem.posed(sizes, seed=1).reference)
        with blaming("build", "it cannot be built"), solution.running():
            self.fast = build_solution(self._recipe)
        solution.refuse_tampering()
        self._held: dict[str, list[float]] = {}
        self._holding: dict[str, list[Any]] = {}  # in the solution

    @property
    def has_modes(self) -> bool:
        return any("running_mean" in name for name in state_of(self.reference))

    @cached_property
    def dtype(self) -> str:
        every = (*(t for _, t in leaves(self.inputs)), *state_of(self.reference).values())
        return next((DTYPE_NAMES.get(t.dtype, "") for t in every if t.is_floating_point()), "")

    def matching(self, setup: Setup) -> Matching:
        """Puts both sides in the setup's mode, and gives them the same large parameters."""
        reference, matching = self.reference, Matching()
        if not isinstance(reference, Module):
            return matching
        for module in (reference, self.fast):
            module.train(setup.training)
        if setup.partners is None:
            return matching
        ours, theirs, left = state_of(reference), tensors_of(self.fast), _MOST_VARIED
        trained = {name for name, _ in reference.named_parameters()}
        varied = [name for name in ours if name in setup.partners or must_vary(reference, name)]
        for name in sorted(varied, key=lambda name: ours[name].numel()):
            if (left := left - ours[name].numel()) < 0 and name in trained:
                self._hold(name, ours[name].detach(), setup.partners.get(name))
        for name in (name for name in varied if name not in self._held):
            matching.tensors[name] = tensor = ours[name].detach()
            matching.parameters |= {name} & trained
            if partner := setup.partners.get(name):
                own, is_swapped = theirs[partner[0]], partner[1]
                matching.partners[name] = partner[0], list(own.shape)
                if is_swapped or own.dtype != tensor.dtype or not own.is_contiguous():
                    matching.adapted[name] = is_swapped
        return matching

    def fits(self, partners: Partners | None) -> bool:
        """Whether those that were chosen at other sizes can be taken at these."""
        ours, theirs = state_of(self.reference), tensors_of(self.fast)
        return all(
            name in ours and own in theirs and ours[name].numel() == theirs[own].numel()
            for name, (own, _) in (partners or {}).items()
        )

    def _hold(self, name: str, tensor: torch.Tensor, partner: tuple[str, bool] | None) -> None:
        shape = list(tensor.shape)
        if name not in self._held:
            self._held[name] = [len(self._held), float(tensor.mean()), float(tensor.std()) or 0.25]
            hold(self.reference, name, shape, False, self._held[name])
        how: list[Any] = [shape, partner and partner[1], self._held[name]]
        if partner and self._holding.get(partner[0]) != how:
            hold(self.fast, partner[0], *how)
            self._holding[partner[0]] = how

    def notes(self, setup: Setup) -> Iterator[str]:
        if self._held:
            yield f"{len(self._held)} large parameters have the same random values in every case"
        if setup.partners is None:
            yield "parameters keep their first values, since it holds tensors derived from them"
            return
        ours = state_of(self.reference)
        if lacking := [n for n in ours if n not in setup.partners and must_vary(self.reference, n)]:
            yield f"it has nothing in the place of the reference's {', '.join(lacking[:4])}"

    def declared(self, setup: Setup) -> Declared:
        problem, stated = self._problem, dict[str, Any]()
        if not setup.is_general:
            stated |= {"layout": "aligned", "dtypes": setup.dtypes or self.dtype or None}
        elif setup.dtypes or problem.keeps_integers:  # a definition states its dtypes
            stated["dtypes"] = setup.dtypes or self.dtype
        if self._solution.may_use_tf32:
            stated["precision"] = "tf32"
        terms = Terms(
            problem.name,
            self.matching(setup),
            setup.is_general,
            problem.keeps_integers,
            problem.mutates,
        )
        with blaming("problem", "the problem cannot be a reference"):
            return paired(self.fast, self.reference, self.inputs, cast(Stated, stated), terms)

    def kernel(self, setup: Setup, declared: Declared | None = None) -> tuple[KernelRef, Kernel]:
        """`declared` is one for a setup that differs at most in `twice`."""
        declared, solution = declared or self.declared(setup), self._solution
        flat = cast(Flattened, declared.function)
        recipe = self._recipe | {"training": setup.training, "held": self._holding}
        form = {**flat.form, "twice": setup.twice, "recipe": repr(recipe)}
        name = solution.name
        kernel = bind(Declared(replace(flat, form=form), declared.op, declared.stated), name)
        stored = json.dumps({"problem": self._path, **asdict(setup)})
        return KernelRef(declared.op.name, USER, name, solution.path, problem=stored), replace(
            kernel,
            uses_triton=kernel.uses_triton or solution.is_for_gpu,
            state=for_own_calls(solution.changes),
        )


def _register_random(reference: Any, other: Any) -> None:
    """A tensor that changes with the seed is state, though the module does not say so."""
    others = tensors_of(other)
    for name in tensors_of(reference).keys() - state_of(reference).keys():
        owner, _, own = name.rpartition(".")
        module = reference.get_submodule(owner)
        if not torch.equal(tensor := getattr(module, own), others[name]):
            delattr(module, own)
            module.register_buffer(own, tensor)


def stored_kernel(ref: KernelRef) -> Kernel:
    """For a failure that `verify` has stored."""
    stored = json.loads(ref.problem)
    path, device = stored.pop("problem"), "cuda" if torch.accelerator.is_available() else "cpu"
    setup = Setup(**stored | {"dtypes": tuple(stored["dtypes"])})
    try:
        solution = Solution(ref.path, ref.name, device)
        instance = Instance(path, load_problem(path), solution, setup.sizes)
        if not instance.fits(setup.partners):
            raise Untestable("parameters", "its parameters have changed")
        return instance.kernel(setup)[1]
    except Untestable as reason:
        raise InputError(f"{reason}; run `ulpfuzz verify` on it") from None
