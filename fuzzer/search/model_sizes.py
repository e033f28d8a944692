"""One case at the size of a real model's. Its tensors are made and checked on the device."""

import math
import random
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fuzzer.execute.buffers import SAME_WIDTH, TORCH_DTYPES
from fuzzer.execute.call import prepared, written_by
from fuzzer.execute.run import lacking_dtype
from fuzzer.generate.layouts import WRITABLE
from fuzzer.generate.structure import DTYPE, Structure, build
from fuzzer.generate.values import Draft, blank, legal
from fuzzer.model.case import Layout, is_buffer
from fuzzer.model.verdict import Verdict
from fuzzer.model.work import NO_CHOICES, TOO_SLOW, Recipe
from fuzzer.oracle.judge import Judge
from fuzzer.oracle.sample_budget import QUICK
from fuzzer.oracle.tiles import tiles_of
from fuzzer.refs.choices import replaying
from fuzzer.refs.errors import Undefined
from fuzzer.refs.ops import Composite
from fuzzer.refs.rounding import Array
from fuzzer.search.deduplicator import Deduplicator

_PERIOD = 8191  # of the values: a prime, so that it lines up with no row and no block
_STEPS = (8, 4, 2, 1)  # the divisors of the sizes, on the way up
_CALL_SHARE = 0.5  # of the timeout: what the next step may be expected to take
_MARGIN = 4096  # elements of guard
_CUT_TO = (1, 65, 1025)

_SUSPECT = Verdict("failed")


class ModelCase:
    def __init__(self, dedup: Deduplicator, seed: int) -> None:
        facts, rng = dedup.space.op.facts, random.Random(seed)
        assert isinstance(facts, Composite) and facts.tiling
        self._dedup, self._runner, self._seed = dedup, dedup.runner, seed
        self._space = replace(
            dedup.space, settings=replace(dedup.space.settings, case_memory_bytes=2**60)
        )
        self._sizes = rng.choice(facts.tiling.sizes)
        self._options = {name: rng.randrange(4) for name in facts.tiling.varied}
        self._options[DTYPE] = rng.randrange(len(self._space.dtypes))
        for name in facts.tiling.axes:
            self._options[f"{name}.layout"] = WRITABLE.index("transposed") * (rng.random() < 0.25)
        self._is_exact = facts.exact_on_integers and rng.random() < 0.5

    def run(self) -> None:
        """Grows to the full size, unless the kernel is so slow that it would seem to hang."""
        for step in range(len(_STEPS)):
            if not (structure := self._structure(self._at(step))) or self._runner.host.stopping:
                continue
            self._runner.host.note(Recipe(NO_CHOICES, self._seed, step))
            verdict, took_s = self._try(structure)
            if verdict.failed:
                self._pursue(structure)
                return
            self._dedup.count(structure, verdict)
            most_s = self._space.settings.timeout_s * _CALL_SHARE + self._space.kernel.compile_s
            if 8 * took_s > most_s and _STEPS[step] > 1:
                self._dedup.report.unjudged[TOO_SLOW] += 1
                return

    def draft(self, step: int) -> Draft:
        structure = self._structure(self._at(step))
        assert structure
        return self._on_host(structure)

    def _at(self, step: int) -> dict[str, int]:
        return {name: n // _STEPS[step] if n > 128 else n for name, n in self._sizes.items()}

    def _structure(self, sizes: Mapping[str, int]) -> Structure | None:
        try:
            return build(
                self._space, *self._space.draw_call(replaying(self._options | dict(sizes)))
            )
        except Undefined:
            return None

    def _pursue(self, structure: Structure) -> None:
        """The host gets it only once each axis has been cut as far as it plainly can be."""
        for name in self._sizes:
            sizes = {own: structure.made[own] for own in self._sizes if own in structure.made}
            for length in (n for n in _CUT_TO if n < sizes.get(name, 0)):
                if (smaller := self._structure(sizes | {name: length})) and self._try(smaller)[
                    0
                ].failed:
                    structure = smaller
                    break
        self._runner.forget_runs()
        draft = self._on_host(structure)
        if (verdict := self._runner.run(draft.case, thorough=False)).failed:
            self._dedup.failed(draft, verdict)
        else:
            self._dedup.count(structure, verdict)

    def _period(self, structure: Structure, name: str) -> Array:
        rng = np.random.default_rng([self._seed, *name.encode()])
        values = (
            rng.integers(-1, 2, _PERIOD) * 1.0 if self._is_exact else rng.standard_normal(_PERIOD)
        )
        return legal(values, structure.metas[name], Layout("contiguous", (1,)))

    def _on_host(self, structure: Structure) -> Draft:
        metas = structure.metas.items()
        return Draft(
            structure, {n: np.resize(self._period(structure, n), s.shape) for n, s in metas}
        )

    def _try(self, structure: Structure) -> tuple[Verdict, float]:
        """With the kernel's seconds. Any misbehaviour is left for the host to name."""
        runner, kernel, metas = self._runner, self._space.kernel, structure.metas
        case = blank(structure).case
        if lacking_dtype(case, runner.device) or not (tiles := tiles_of(kernel.op, case, least=1)):
            return Verdict("unsupported"), 0
        placed = {name: self._place(structure, name) for name in metas}
        tensors, started = {name: tensor for name, (_, tensor) in placed.items()}, time.monotonic()
        try:
            with (
                runner.host.in_kernel(kernel.extra_s),
                prepared(kernel, case, runner.device) as call,
            ):
                results = call(tensors)
        except (Exception, SystemExit) as error:
            runner.survive(error)
            return _SUSPECT, 0
        took_s, written = time.monotonic() - started, written_by(kernel, False)
        for name, (memory, tensor) in placed.items():
            fresh, values = self._place(structure, name)
            if name in written:
                values.copy_(tensor.detach())
            if not torch.equal(*(m.view(SAME_WIDTH[m.element_size()]) for m in (memory, fresh))):
                return _SUSPECT, took_s
            tensors[name] = self._place(structure, name)[1] if name in kernel.mutates else tensor
        limit = self._dedup.space.settings.case_memory_bytes
        verdict = Judge(kernel.op, QUICK, kernel.contract).of_tiles(tiles, tensors, results, limit)[
            0
        ]
        runner.spend("kernel", took_s)
        runner.spend("reference", time.monotonic() - started - took_s)
        return verdict, took_s

    def _place(self, structure: Structure, name: str) -> tuple[Tensor, Tensor]:
        """A buffer of NaN, and the tensor inside it."""
        meta, layout, device = structure.metas[name], structure.layouts[name], self._runner.device
        dtype, count = TORCH_DTYPES[str(meta.dtype)], math.prod(meta.shape)
        memory = torch.full(
            (layout.span(meta.shape) + _MARGIN,), math.nan, dtype=dtype, device=device
        )
        tensor = memory.as_strided(meta.shape, layout.strides, layout.offset).detach()
        if not is_buffer(name):
            period = torch.from_numpy(self._period(structure, name)).to(dtype).to(device)
            tensor.copy_(period.repeat(count // _PERIOD + 1)[:count].view(meta.shape))
        return memory, tensor
