"""Tells functions of one name apart, in a way that an edit of their bodies leaves alone."""

import hashlib
import inspect
import linecache
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from fuzzer.execute.introspection import is_librarys

_DEPTH = 4  # of functions that hold functions


def identity_of(function: Any) -> str:
    """`FILE:NAME`, then a hash of what it was made with: its closure, or a partial's arguments."""
    named = inspect.unwrap(function.func if isinstance(function, partial) else function)
    made_with = "\0".join(_parts(function, _DEPTH))
    digest = hashlib.sha256(made_with.encode(errors="replace")).hexdigest()[:8]
    return f"{_file(named)}:{_name(named)}#{digest}"


def _parts(value: Any, depth: int) -> Iterator[str]:
    if value is None or isinstance(value, bool | int | float | str):
        yield repr(value)
    elif depth and isinstance(value, tuple):
        yield from (part for item in value for part in _parts(item, depth - 1))
    elif depth and isinstance(value, partial):
        yield from _parts((value.func, *value.args, *value.keywords.items()), depth + 1)
    elif depth and isinstance(value, FunctionType):
        yield f"{value.__code__.co_qualname} {_ordinal(value)}"
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not bound yet
                held = cell.cell_contents
                if isinstance(held, FunctionType) or not is_librarys(value):
                    yield from _parts(held, depth - 1)
        yield from () if is_librarys(value) else _parts(value.__defaults__, depth - 1)
    elif callable(value):
        yield _name(value)


def _owner(function: Any) -> Any:
    """A method or a callable object goes by its class."""
    function = getattr(function, "__self__", function) if inspect.ismethod(function) else function
    owner = getattr(function, "__self__", None)  # of a Function's `apply`
    function = owner if isinstance(owner, type) else function
    return function if hasattr(function, "__qualname__") else type(function)


def _name(function: Any) -> str:
    return str(_owner(function).__qualname__)


def _file(function: Any) -> str:
    """As much of its path as is the same in every checkout."""
    with suppress(TypeError, OSError):
        if (path := Path(inspect.getfile(_owner(function))).resolve()).is_file():
            is_here = path.is_relative_to(here := Path.cwd().resolve())
            return str(path.relative_to(here if is_here else path.parent.parent))
    return ""


def _ordinal(function: FunctionType) -> int:
    """How many functions of its qualified name come before it in its file."""
    if is_librarys(function):
        return 0
    code = function.__code__
    try:
        source = "".join(linecache.getlines(code.co_filename, function.__globals__))
        module = compile(source, code.co_filename, "exec", dont_inherit=True)
    except SyntaxError:  # the file has changed since
        return code.co_firstlineno
    places = [_place(other) for other in _within(module) if other.co_qualname == code.co_qualname]
    return sum(place < _place(code) for place in places) if places else code.co_firstlineno


def _within(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from (inner, *_within(inner))


def _place(code: CodeType) -> tuple[int, int]:
    """Only lambdas can share a line."""
    columns = (position[2] or 0 for position in code.co_positions())
    return code.co_firstlineno, max(columns) if code.co_name == "<lambda>" else 0
