"""Runs a user's reference as it is written, in the case's dtype: the code that a kernel replaces.

A kernel that does no worse than that has no error.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fuzzer.execute.kernel import Kernel
from fuzzer.execute.run import Outcome, run_case
from fuzzer.model.case import Case, is_buffer
from fuzzer.model.verdict import Verdict, gist
from fuzzer.oracle.compare import Comparison
from fuzzer.oracle.declared import Reference
from fuzzer.oracle.misbehaviour import misbehaviour
from fuzzer.refs.encoding import decode
from fuzzer.refs.ops import Op
from fuzzer.refs.rounding import Array


class Baseline:
    """On the kernel's device and layouts, since those choose which of torch's kernels run."""

    def __init__(self, op: Op, case: Case, device: torch.device) -> None:
        tensors = {name: t for name, t in case.tensors.items() if not is_buffer(name)}
        self._case = replace(case, tensors=tensors, inplace=False, earlier=(), config={})
        self._op, self._device = op, device

    def errors(self, name: str, comparison: Comparison) -> Array | None:
        """Of that result, if the reference gives it in this dtype."""
        result = self._outcome.results.get(name)
        if not result or result.bits is None or result.bits.shape != comparison.got.shape:
            return None
        own = replace(comparison, got=decode(result.bits, result.dtype))
        return np.where(np.isinf(own.got) & (own.distance > 0), np.inf, own.distance)

    def does_the_same(self, verdict: Verdict, outcome: Outcome) -> bool:
        """As the kernel did in that outcome."""
        if verdict.kind in ("exception", "input_modified", "out_of_bounds"):
            own = misbehaviour(self._case, self._run(mutates=()))
            return bool(own and own.failed and gist(own.message) == gist(verdict.message))
        ours, theirs = (o.results.get(verdict.output) for o in (self._outcome, outcome))
        if ours is None or theirs is None or ours.dtype != theirs.dtype:
            return False
        return np.array_equal(np.asarray(ours.bits), np.asarray(theirs.bits))

    @cached_property
    def _outcome(self) -> Outcome:
        return self._run(mutates=tuple(self._case.inputs))

    def _run(self, mutates: tuple[str, ...]) -> Outcome:
        op, reference = self._op, self._op.reference
        assert isinstance(reference, Reference)
        required = [name for name in op.parameters if name not in op.defaults]

        def call(*args: Any, **kwargs: Any) -> Any:
            given = op.defaults | dict(zip(required, args, strict=True)) | kwargs
            return reference.plainly({name: given[name] for name in op.parameters})

        return run_case(Kernel(op, call, mutates=mutates), self._case, self._device)
