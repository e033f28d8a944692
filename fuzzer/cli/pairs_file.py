"""The pairs file of `verify`: a table with the columns problem and solution."""

import csv
import io
import os
from pathlib import Path

from fuzzer.refs.errors import InputError

MOST_PAIRS, _MOST_BYTES = 200_000, 2**26
_COLUMNS = ("problem", "solution")
_DELIMITERS = ",;\t|"


def read_pairs(path: str) -> list[tuple[str, str, str]]:
    """For each row, the two files' paths, and the solution as it is written there."""
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise InputError(f"{file} is over {_MOST_BYTES >> 20} MiB; split it")
        rows = _rows(file, file.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not in UTF-8; save it as CSV UTF-8") from None
    except csv.Error as error:
        raise InputError(f"{file} is no CSV file: {error}; save it as CSV UTF-8") from None
    if not 0 < len(rows) <= MOST_PAIRS:
        raise InputError(f"{file} has {len(rows):,} pairs; give 1 to {MOST_PAIRS:,}")
    return [
        (_located(file, problem), _located(file, solution), solution) for problem, solution in rows
    ]


def _rows(file: Path, text: str) -> list[tuple[str, str]]:
    """Those below the heading, which may itself stand below a title."""
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        headings = ([cell.strip().lower() for cell in row] for row in reader)
        if not (heading := next((row for row in headings if set(_COLUMNS) <= set(row)), None)):
            continue
        if twice := next((name for name in _COLUMNS if heading.count(name) > 1), None):
            raise InputError(f"{file} has two columns named {twice}; rename one")
        pairs = []
        for row in reader:
            cells = dict(zip(heading, map(str.strip, row), strict=False))
            problem, solution = (cells.get(name, "") for name in _COLUMNS)
            if bool(problem) != bool(solution):
                lacking = "solution" if problem else "problem"
                raise InputError(f"{file}, line {reader.line_num}: no {lacking}; name a file there")
            if problem and (problem.lower(), solution.lower()) != _COLUMNS:
                pairs.append((problem, solution))
        return pairs
    raise InputError(f"{file} has no columns problem and solution; name them in its first row")


def _located(file: Path, cell: str) -> str:
    """From the pairs file's folder, or else from the working one."""
    written = os.path.expanduser(cell.replace("\\", "/").replace("\0", ""))
    places = os.path.join(file.parent, written), written
    return os.path.abspath(next(filter(os.path.exists, places), places[0]))
