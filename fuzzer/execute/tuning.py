"""Tuning configurations. Each is drawn as part of a case, since each is a different program."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from fuzzer.refs.errors import InputError

Keywords = Mapping[str, Any]


@dataclass(frozen=True)
class Knob:
    name: str
    settings: Mapping[str, Any]  # by the label that a case stores
    keywords: frozenset[str] = frozenset()  # those that it passes to the kernel
    turn: Callable[[Any], AbstractContextManager[Keywords]] = nullcontext


def declared_knobs(configs: Any) -> list[Knob]:
    """From `{"BLOCK": [64, 128]}`, or from a list of dicts or of `triton.Config`s."""
    if isinstance(configs, Mapping):
        return [
            Knob(name, {repr(v): {name: v} for v in _several(values)}, frozenset([name]))
            for name, values in configs.items()
        ]
    rows = [_triton_keywords(c) if hasattr(c, "num_warps") else c for c in _several(configs)]
    if not all(isinstance(row, Mapping) for row in rows):
        raise InputError(f"configs={configs!r} has an entry that is no dict and no triton.Config")
    return [Knob("config", {_label(row): row for row in rows}, frozenset().union(*rows))]


def _several(values: Any) -> Sequence[Any]:
    if not isinstance(values, list | tuple | range) or not values:
        raise InputError(
            f'configs has {values!r} where a list belongs; write configs={{"BLOCK": [64, 128]}}'
        )
    return values


def _triton_keywords(config: Any) -> Keywords:
    return {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}


def _label(keywords: Keywords) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items())


def autotuner_knobs(objects: Sequence[Any]) -> list[Knob]:
    """One for each `triton.autotune` among the objects. Left alone it runs only its fastest."""
    module = sys.modules.get("triton.runtime.autotuner")
    tuners = [value for value in objects if module and isinstance(value, module.Autotuner)]
    knobs: dict[str, Knob] = {}
    for tuner in sorted(tuners, key=lambda t: (t.base_fn.__name__, t.base_fn.__module__)):
        name = f"{tuner.base_fn.__name__}'s config"
        name = f"{tuner.base_fn.__module__}.{name}" if name in knobs else name
        settings = {_label(_triton_keywords(config)): config for config in tuner.configs}
        knobs[name] = Knob(name, settings, turn=partial(_forcing, tuner))
    return list(knobs.values())


@contextmanager
def _forcing(tuner: Any, config: Any) -> Iterator[Keywords]:
    offered, run = tuner.configs, tuner.run

    def forced(*args: Any, **kwargs: Any) -> Any:
        named = dict(zip(tuner.arg_names, args, strict=False))
        if tuner.early_config_prune:
            kept = tuner.early_config_prune(offered, named, **kwargs)
            if config not in kept:
                raise NotImplementedError("early_config_prune rules this config out here")
        return run(*args, **kwargs)

    tuner.configs, tuner.run = [config], forced  # with one config it times nothing
    try:
        yield {}
    finally:
        tuner.configs = offered
        del tuner.run


def turn_knobs(stack: ExitStack, knobs: Sequence[Knob], config: Mapping[str, str]) -> Keywords:
    """Sets each knob until `stack` closes, and gives the keywords for the call."""
    keywords: dict[str, Any] = {}
    for knob in knobs:
        label = config.get(knob.name, next(iter(knob.settings)))
        if label not in knob.settings:
            raise NotImplementedError(f"{knob.name} is no longer ever {label}")
        keywords |= stack.enter_context(knob.turn(knob.settings[label]))
    return keywords
