"""A Hypothesis strategy as the spec of a parameter.

One choice, a seed, gives the bytes from which the strategy draws. Hypothesis shrinks from the same
bytes, and the value that it ends on takes the seed's place.
"""

import inspect
import json
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis.database import ExampleDatabase, InMemoryExampleDatabase
from hypothesis.errors import Flaky
from hypothesis.strategies import SearchStrategy

from fuzzer.execute.buffers import DTYPE_NAMES
from fuzzer.generate.draw import hypothesis_files_elsewhere
from fuzzer.refs.choices import Choices
from fuzzer.refs.errors import InputError, Undefined
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import TensorMeta

MOST_LENGTH = 130
"""Of a dimension that a strategy takes. Hypothesis draws each element by itself, and slowly."""

_SEEDS = 2**16
_BYTES, _TRIES = 2**13, 16
_MOST_KEPT = 256  # values


class Shrunk(int):
    """A seed, with the value that it was shrunk to. That holds while its `inputs` stay the same."""

    value: Any
    inputs: str


class _Fails(Exception):
    pass


def is_strategy(spec: Any) -> bool:
    """Or a function that gives one."""
    return isinstance(spec, SearchStrategy) or (
        inspect.isfunction(spec) and spec.__module__.partition(".")[0] != "fuzzer"
    )


@dataclass(frozen=True, eq=False)
class StrategySpec:
    strategy: Any  # or a function from dimensions and earlier arguments, by their names
    _drawn: dict[tuple[int, str], list[Any]] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"strategy of {', '.join(self.needs)}" if self.needs else "strategy"

    @property
    def needs(self) -> tuple[str, ...]:
        is_plain = isinstance(self.strategy, SearchStrategy)
        return () if is_plain else tuple(inspect.signature(self.strategy).parameters)

    def __call__(self, d: Choices, name: str) -> Any:
        inputs, seed = self._inputs(d), d.integer(name, 0, _SEEDS - 1)
        if isinstance(seed, Shrunk) and seed.inputs == _key(inputs):
            return _as_parameter(seed.value, name)
        if len(self._drawn) > _MOST_KEPT:
            self._drawn.clear()
        if (key := (int(seed), _key(inputs))) not in self._drawn:
            found: list[Any] = []
            self._fuzz(inputs, seed, found.append, None, name)
            self._drawn[key] = found
        if not (drawn := self._drawn[key]):
            raise Undefined(f"the strategy for {name} gives no value here")
        return _as_parameter(drawn[0], name)

    def shrink(self, d: Choices, name: str, fails: Callable[[Shrunk], bool]) -> None:
        """Calls `fails` on ever simpler values, as Hypothesis finds them."""
        inputs, seed = self._inputs(d), d.made[name]

        def body(value: Any) -> None:
            shrunk = Shrunk(seed)
            shrunk.value, shrunk.inputs = value, _key(inputs)
            if fails(shrunk):
                raise _Fails

        with suppress(_Fails, Flaky):
            self._fuzz(inputs, seed, body, InMemoryExampleDatabase(), name)

    def _inputs(self, d: Choices) -> dict[str, Any]:
        """A tensor that the search fills later has only its shape, on the meta device."""

        def value(name: str) -> Any:
            if not isinstance(own := d.parameters.get(name, d.made.get(name)), TensorMeta):
                return own
            return (
                torch.empty(own.shape, device="meta")
                if own.example is None
                else torch.tensor(own.example)
            )

        return {name: value(name) for name in self.needs}

    @hypothesis_files_elsewhere()
    def _fuzz(
        self,
        inputs: dict[str, Any],
        seed: int,
        body: Callable[[Any], None],
        database: ExampleDatabase | None,
        name: str,
    ) -> None:
        strategy = self.strategy(**inputs) if inspect.isfunction(self.strategy) else self.strategy
        if not isinstance(strategy, SearchStrategy):
            raise InputError(
                f"the spec of {name} gives {type(strategy).__name__}; return a strategy"
            )

        @settings(
            database=database,
            phases=[Phase.reuse, Phase.shrink],
            deadline=None,
            derandomize=False,
            report_multiple_bugs=False,
            print_blob=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        @given(strategy)
        def test(value: Any) -> None:
            body(value)

        rng = random.Random(int(seed))
        run_on = test.hypothesis.fuzz_one_input  # type: ignore[attr-defined]
        for turn in range(_TRIES):
            try:
                if (
                    run_on(bytes(_BYTES) if seed == turn == 0 else rng.randbytes(_BYTES))
                    is not None
                ):
                    return
            except _Fails:  # its bytes are in the database now
                test()
                return


def _key(inputs: dict[str, Any]) -> str:
    """The repr of a long tensor leaves out its middle."""
    tensors = (v for v in inputs.values() if isinstance(v, torch.Tensor) and not v.is_meta)
    return repr((inputs, [tensor.tolist() for tensor in tensors]))


def _as_parameter(value: Any, name: str) -> Any:
    if isinstance(value, np.ndarray | torch.Tensor):
        tensor = torch.as_tensor(value)
        is_float = tensor.is_floating_point()
        values = (tensor.double() if is_float else tensor).numpy(force=True)
        dtype = None if is_float and tensor.itemsize > 1 else DTYPE_NAMES[tensor.dtype]
        return TensorMeta(values.shape, dtype, repair=partial(_always, values), example=values)
    try:
        plain = json.loads(json.dumps(value))
    except TypeError:
        plain = {}
    if any(
        isinstance(item, dict | list) for item in (plain if isinstance(plain, list) else [plain])
    ):
        raise InputError(
            f"the strategy for {name} gives a {type(value).__name__}, which a case cannot store; "
            "give a tensor, an array, a number, a string, or a flat list of those"
        )
    return tuple(plain) if isinstance(plain, list) else plain


def _always(values: Array, others: Array) -> Array:
    return values.astype(others.dtype)
