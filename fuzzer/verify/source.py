"""What a solution's source says, read without running it."""

import ast
import re
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any

from fuzzer.verify.kernelbench import FACTORIES, assigned


def literals_in(sources: dict[str, bytes], sizes: Collection[str]) -> set[int]:
    """Its whole numbers, but for those in its copy of the problem's `sizes` and factories."""
    found: set[int] = set()
    for name, source in sources.items():
        if not name.endswith(".py"):
            found.update(_numbers(source.decode(errors="replace")))
            continue
        tree = ast.parse(source)
        tree.body = [
            node
            for node in tree.body
            if getattr(node, "name", "") not in FACTORIES and assigned(node).isdisjoint(sizes)
        ]
        found.update(_constants(compile(tree, name, "exec", optimize=0)))  # with `1 << 10` folded
    return {n for n in found if n > 1}


def _constants(value: Any) -> Iterator[int]:
    if isinstance(value, CodeType | tuple | frozenset):
        for each in value.co_consts if isinstance(value, CodeType) else value:
            yield from _constants(each)
    elif type(value) is int:
        yield value
    elif isinstance(value, str) and ";" in value and "{" in value:  # CUDA, or C++
        yield from _numbers(value)


def _numbers(code: str) -> Iterator[int]:
    return map(int, re.findall(r"(?<![\w.])\d{1,12}(?![\w.])", code))


def mentions(sources: dict[str, bytes], pattern: str) -> bool:
    return any(re.search(pattern.encode(), source) for source in sources.values())
