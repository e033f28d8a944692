"""The files that a problem or a solution is made of."""

import re
from pathlib import Path

MOST_BYTES = 2**24
"""Of one file."""

_IMPORTED = re.compile(
    rb"^[ \t]*(?:from[ \t]+\.?(\w*)[ \t\w.]*?)?import[ \t]+([\w ,]+)", re.MULTILINE
)


def sources_of(path: Path) -> dict[str, bytes]:
    """By name: the file, and the modules beside it that it imports."""
    sources, waiting = {}, [path]
    while waiting:
        file = waiting.pop()
        sources[file.name] = source = file.read_bytes()
        words = re.findall(rb"\w+", b" ".join(map(b" ".join, _IMPORTED.findall(source))))
        beside = {path.with_name(f"{word.decode()[:200]}.py") for word in words}
        waiting += sorted(each for each in beside if each.name not in sources and each.is_file())
    return sources
