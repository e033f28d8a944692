"""How far the plans got, and what a kernel did to its process, in words."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fuzzer.model.case import Direction
from fuzzer.model.work import Progress
from fuzzer.store.campaigns import Source

_SHOWN = 12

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


def changed_state(kernel: str, settings: Iterable[str]) -> str:
    return f"{kernel} changes the state of its process, which was restored: {', '.join(settings)}"


def read_progress(source: Source, campaign: str | None = None) -> dict[Place, Progress]:
    """The latest of each."""
    return {
        (row["accelerator"], (row["kernel"], row["op"], row["direction"])): Progress(
            row["next"], row["steps"], {}, dict(row["skipped"]), tuple(row["ahead"])
        )
        for row in source.read("progress").sort_by("time").to_pylist()
        if campaign in (None, row["campaign"])
    }
