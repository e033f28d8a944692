"""How far the plans got, and what a kernel did to its process, in words."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fuzzer.model.case import Direction
from fuzzer.model.work import Progress
from fuzzer.store.campaigns import Source
from fuzzer.triage.block import counted, printable

_SHOWN, _SHOWN_EACH = 12, 3

Place = tuple[str, tuple[str, str, str]]
"""An accelerator type, and a target's kernel, op and direction."""


def left_out(by_direction: Mapping[Direction, Progress]) -> Iterator[str]:
    """Of one kernel. What only one of its directions lacks is marked so."""
    lacking = defaultdict(list)
    for direction, progress in by_direction.items():
        for words in ["every step"] if progress.steps is None else progress.left_out:
            lacking[words].append(direction)
    for words, directions in lacking.items():
        yield words if len(directions) == len(by_direction) else f"{directions[0]}: {words}"


def some_of(items: Sequence[str], most: int = _SHOWN) -> str:
    return "; ".join(items[:most]) + f"; and {len(items) - most} more" * (len(items) > most)


def changed_settings(incidents: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """From the places and the messages of `process_state` incidents: the settings, by kernel."""
    settings = defaultdict(list)
    for kernel, setting in sorted(set(incidents)):
        settings[kernel].append(setting)
    return dict(settings)


def changed_state(kernel: str, settings: Iterable[str]) -> str:
    return f"{kernel} changes the state of its process, which was restored: {', '.join(settings)}"


def plan_lines(every: Mapping[Place, Progress], targets: int, most: int | None) -> Iterator[str]:
    """For a campaign. A target counts as far as it has got on its slowest accelerator type."""
    slowest: dict[tuple[str, ...], Progress] = {}
    for (_, key), progress in every.items():
        if progress.steps is not None:
            slowest[key] = min(slowest.get(key, progress), progress, key=lambda each: each.done)
    if not slowest:
        return
    behind = {key: p for key, p in sorted(slowest.items()) if p.done < (p.steps or 0)}
    done, steps = sum(p.done for p in slowest.values()), sum(p.steps or 0 for p in slowest.values())
    finished = f"finished for {len(slowest) - len(behind):,} of {counted(targets, 'target')}"
    yield f"plan: {done:,} of {steps:,} steps; {finished}"
    for (kernel, _, direction), progress in list(behind.items())[:most]:
        lacking = some_of(progress.left_out, _SHOWN_EACH if most else len(progress.left_out))
        yield printable(f"  {kernel} {direction} lacks {lacking or 'its last steps'}")


def read_progress(source: Source, campaign: str | None = None) -> dict[Place, Progress]:
    """The latest of each."""
    return {
        (row["accelerator"], (row["kernel"], row["op"], row["direction"])): Progress(
            row["next"],
            row["steps"],
            tuple(row["deferred"]),
            dict(row["skipped"]),
            tuple(row["ahead"]),
        )
        for row in source.read("progress").sort_by("time").to_pylist()
        if campaign in (None, row["campaign"])
    }
