"""Cases too large for the host. Their tensors are made and checked on the device."""

import math
import time

import numpy as np
import torch
from torch import Tensor

from fuzzer.execute.buffers import ON_DEVICE_FROM, SAME_WIDTH, upload
from fuzzer.execute.devices import memory_of, release_memory
from fuzzer.execute.run import lacking_dtype
from fuzzer.generate.large import STEPS, Ladder
from fuzzer.generate.structure import Space, Structure
from fuzzer.generate.values import Draft, blank, period_of
from fuzzer.model.case import is_buffer
from fuzzer.model.verdict import Verdict
from fuzzer.model.work import NO_CHOICES, TOO_SLOW, Recipe
from fuzzer.oracle.device_screen import DeviceScreen, can_screen_on
from fuzzer.oracle.judge import Judge
from fuzzer.oracle.misbehaviour import misbehaviour
from fuzzer.oracle.sample_budget import QUICK, QUICK_ERRORS_ONLY
from fuzzer.oracle.tiles import tiles_of
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.encoding import encode
from fuzzer.refs.ops import Composite
from fuzzer.search.deduplicator import Deduplicator
from fuzzer.search.runner import PACE_SHARE

_MOST_USUAL, _MOST_MODEL = 2**23, 2**26  # elements
_BYTES_PER_ELEMENT = 256  # of a device's memory: the reference holds dozens of float64 arrays
_SHARERS = 16, 4  # workers that may each hold such a case at once: as usual, and at model sizes
_HOST_BYTES_PER_ELEMENT = 64  # of the case memory
_MOST_FOR_ORACLE = 2**22  # elements
_MODEL_SHARE = 0.5  # of the timeout: what a step may be expected to take
_RADIX = 64  # of the three numbers that a recipe has in its `fill`
_FILLS = 3  # of the last step, in a timed run

_SUSPECT = Verdict("failed")
_UNJUDGED = Verdict("inconclusive", message="a large case that the device's screen cannot judge")
_TOO_LARGE = "a suspect that is too large for the oracle; raise the case memory to judge it"


def has_large_cases(space: Space) -> bool:
    """Without being asked for model sizes."""
    kernel, settings = space.kernel, space.settings
    return settings.device != "cpu" and not (kernel.compile_s or settings.is_case_memory_firm)


class LargeCase:
    def __init__(self, dedup: Deduplicator, seed: int, is_model: bool) -> None:
        facts, self._space = dedup.space.op.facts, dedup.space
        self._dedup, self._runner, self._seed = dedup, dedup.runner, seed
        self._is_model = is_model
        self._is_tiled = is_model and isinstance(facts, Composite) and bool(facts.tiling)

    def run(self) -> bool:
        """Grows to the full size, unless the kernel is so slow that it would seem to hang.

        Says whether any large case came of it: a kernel's limits may allow none.
        """
        space, runner, most = self._space, self._runner, self._most_elements()
        if not is_float(space.dtypes[0]):
            return False
        ladder = Ladder(space, self._seed, most, self._is_tiled)
        if not (top := ladder.step(STEPS - 1)) or top.cost < ON_DEVICE_FROM:
            return False
        cases, share = self._dedup.cases, _MODEL_SHARE if self._is_model else PACE_SHARE
        most_s = space.settings.timeout_s * share + space.kernel.compile_s
        fill, last = 0, STEPS - 1 + (_FILLS - 1) * (self._dedup.is_timed and not self._is_model)
        while fill <= last and not runner.host.stopping:
            structure = ladder.step(min(fill, STEPS - 1))
            if not structure or not self._can_run(structure, most):
                break
            runner.host.note(self._recipe(fill, most))
            verdict, took_s = self._try(structure, fill)
            if 8 * took_s > most_s and verdict.status == "passed":  # it may have loaded or compiled
                verdict, took_s = self._try(structure, fill)
            if verdict.failed:
                self._pursue(ladder, structure, fill)
                break
            if structure.cost >= ON_DEVICE_FROM or verdict.status == "unsupported":
                self._dedup.count(structure, verdict)
            if verdict.message:  # it says why there is no verdict
                break
            if 8 * took_s > most_s:
                self._dedup.report.unjudged[TOO_SLOW] += fill < STEPS - 1
                break
            # On a budget of cases the steps must not follow the clock.
            leap = int(math.log(most_s / took_s, 16)) if self._dedup.is_timed else 1
            fill = max(min(fill + leap, STEPS - 1), fill + 1)
        if self._is_model:
            release_memory(runner.device)
        return self._dedup.cases > cases

    @classmethod
    def draft_of(cls, dedup: Deduplicator, recipe: Recipe) -> Draft:
        """Without the device, which this process may be unable to open."""
        rest, fill = divmod(recipe.fill, _RADIX)
        is_model, bits = divmod(rest, _RADIX)
        case = cls(dedup, recipe.fill_seed, bool(is_model))
        ladder = Ladder(dedup.space, recipe.fill_seed, 2**bits, case._is_tiled)
        structure = ladder.step(min(fill, STEPS - 1))
        assert structure
        return case._on_host(structure, fill)

    def _recipe(self, fill: int, most: int) -> Recipe:
        packed = (self._is_model * _RADIX + most.bit_length() - 1) * _RADIX + fill
        return Recipe(NO_CHOICES, self._seed, packed)

    def _most_elements(self) -> int:
        """A power of two."""
        room = self._space.settings.case_memory_bytes // _HOST_BYTES_PER_ELEMENT
        if memory := memory_of(self._runner.device):
            room = memory // _BYTES_PER_ELEMENT // _SHARERS[self._is_model]
        return min(1 << room.bit_length() - 1, _MOST_MODEL if self._is_model else _MOST_USUAL)

    def _can_run(self, structure: Structure, most: int) -> bool:
        case, device, op = blank(structure).case, self._runner.device, self._space.op
        if self._runner.compiles_too_long(case):
            return False
        if self._is_tiled:
            return not lacking_dtype(case, device) and bool(tiles_of(op, case, least=1))
        return structure.cost <= most and (self._is_model or can_screen_on(device, op, case))

    def _pursue(self, ladder: Ladder, suspect: Structure, fill: int) -> None:
        """The host gets it only once each axis has been cut as far as it plainly can be."""
        structure = suspect
        for name in ladder.sizes_of(suspect):
            length = 1
            while length < (sizes := ladder.sizes_of(structure)).get(name, 0):
                smaller = ladder.sized(sizes | {name: length})
                if smaller and self._try(smaller, fill)[0].failed:
                    structure = smaller
                    break
                length = max(4 * length - 3, 17)
        if structure.cost > max(_MOST_FOR_ORACLE, self._space.max_elements) and not self._is_tiled:
            self._dedup.count(suspect, Verdict("inconclusive", message=_TOO_LARGE))
            return
        self._runner.forget_runs()
        draft = self._on_host(structure, fill)
        if (verdict := self._runner.run_within(draft.case, QUICK_ERRORS_ONLY)).failed:
            self._dedup.failed(draft, verdict)
        else:
            self._dedup.count(structure, verdict)

    def _on_host(self, structure: Structure, fill: int) -> Draft:
        periods = {n: period_of(structure, n, (self._seed, fill)) for n in structure.metas}
        values = {n: np.resize(p, structure.metas[n].shape) for n, p in periods.items()}
        return Draft(structure, values)

    def _on_device(self, structure: Structure, fill: int) -> dict[str, Tensor | np.ndarray]:
        values: dict[str, Tensor | np.ndarray] = {}
        for name, meta in structure.metas.items():
            period, count = period_of(structure, name, (self._seed, fill)), math.prod(meta.shape)
            if meta.as_scalar or is_buffer(name):
                values[name] = period[:1]
                continue
            bits = torch.from_numpy(encode(period, str(meta.dtype)))
            bits = upload(bits.view(SAME_WIDTH[bits.element_size()]), self._runner.device)
            values[name] = bits.repeat(-(-count // len(bits)))[:count].view(1, *meta.shape)
        return values

    def _try(self, structure: Structure, fill: int) -> tuple[Verdict, float]:
        """With the kernel's seconds. Any misbehaviour is left for the host to name."""
        runner, kernel, case = self._runner, self._space.kernel, blank(structure).case
        began = time.perf_counter()
        if not runner.host.is_expendable and runner.dry_run(self._on_host(structure, fill).case):
            return _SUSPECT, 0
        screen, judged = DeviceScreen(kernel.op, case, kernel.contract), []

        def by_tiles(inputs: dict[str, Tensor], results: dict[str, Tensor]) -> None:
            tiles, memory = tiles_of(kernel.op, case, 1), self._space.settings.case_memory_bytes
            assert tiles
            own = ({name: t[0] for name, t in stacks.items()} for stacks in (inputs, results))
            judge = Judge(kernel.op, QUICK, kernel.contract)
            judged.append(judge.of_tiles(tiles, next(own), next(own), memory)[0])

        is_there = can_screen_on(runner.device, kernel.op, case)
        measure = by_tiles if self._is_tiled else screen.measure if is_there else lambda *_: None
        batch = runner.call_batch(case, self._on_device(structure, fill), [0], measure)
        runner.note_first_call(case, time.perf_counter() - began)
        if batch.odd:
            verdict = misbehaviour(case, batch.odd)
            is_declined = verdict and not verdict.failed
            return verdict if verdict and is_declined else _SUSPECT, batch.kernel_s
        if batch.figures is not None:
            return screen.verdicts(batch.figures)[0] or _SUSPECT, batch.kernel_s
        if judged:
            return judged[0], batch.kernel_s
        if screen.has_met_odd_results:
            return _SUSPECT, batch.kernel_s
        if not self._is_model or structure.cost > _MOST_FOR_ORACLE:
            return _UNJUDGED, batch.kernel_s
        whole = self._on_host(structure, fill).case  # its reference needs the host
        return runner.screened(whole, batch.outcome(0)) or _SUSPECT, batch.kernel_s
