"""How a command that reads a folder reports its damaged files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from typer import Exit

from fuzzer.cli.output import err, out
from fuzzer.store.campaigns import Source
from fuzzer.store.folder import DAMAGE_ADVICE
from fuzzer.triage.block import printable


@contextmanager
def reporting_damage(*sources: Source, is_text: bool = True, status: int = 2) -> Iterator[None]:
    """Lets the command do what it can. Damage then decides the exit status.

    Unless `is_text`, stdout is for a program to read, and is left as it is.
    """
    for source in sources:
        source.verify()
    try:
        yield
        if is_text:
            list_damage(_damaged(sources))
    finally:  # it may be why the command was refused
        explain_damage(_damaged(sources))
    if _damaged(sources):
        raise Exit(status)


def list_damage(damaged: Mapping[str, str]) -> None:
    for path, reason in damaged.items():
        out.print(printable(f"damaged: {path}: {reason}"), style="bold red")


def explain_damage(damaged: Mapping[str, str]) -> None:
    if damaged:
        problem = f"the results are incomplete because of damage to {', '.join(damaged)}"
        err.print(printable(f"ulpfuzz: {problem}; {DAMAGE_ADVICE}"))


def _damaged(sources: tuple[Source, ...]) -> dict[str, str]:
    return {path: reason for source in sources for path, reason in source.damaged.items()}
