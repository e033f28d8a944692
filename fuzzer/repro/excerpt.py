"""Copies ulpfuzz's own functions into a script, with all that they need, less the annotations."""

import ast
import copy
import importlib.util
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

from fuzzer.repro.literals import literal

_PUBLIC = """torch torch.nn.functional torch.special torch.linalg jax.numpy jax.nn jax.scipy.special
jax.lax jax.scipy.stats.norm paddle paddle.nn.functional mindspore.ops"""
_Definition = ast.FunctionDef | ast.Lambda


class Excerpt:
    def __init__(self, library: str) -> None:
        self._pieces = [f"fuzzer.repro.pieces.{name}" for name in (f"with_{library}", "common")]
        self._pieces += ["fuzzer.kernels.flat_call", "fuzzer.execute.interpreter.launches"]
        self._pieces += ["fuzzer.verify.solutions"]
        self.environment: dict[str, None] = {}  # statements that must come before the imports
        self.imports: set[str] = set()
        self.blocks: dict[str, str] = {}  # by the name that each defines

    def piece(self, name: str) -> str:
        self._take(next(module for module in self._pieces if name in _statements(module)), name)
        return name

    def module(self, name: str) -> str:
        self.imports.add(f"import {name}")
        return name

    def take_environment(self, module: str) -> None:
        """A backend sets variables that keep its library off the network."""
        self.environment |= dict.fromkeys(_settings(module))

    def expression(self, value: Any) -> str:
        """For one of a built-in backend's functions, or for anything that it has captured."""
        if isinstance(value, partial):
            given = [*map(self.expression, (value.func, *value.args))]
            given += [f"{name}={self.expression(v)}" for name, v in value.keywords.items()]
            return f"{self.module('functools')}.partial({', '.join(given)})"
        if isinstance(value, FunctionType) and value.__module__.startswith("fuzzer."):
            return self._function(value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{k!r}: {self.expression(v)}" for k, v in value.items()) + "}"
        if callable(value) or type(value).__module__ == "torch":
            home, name = _public_name(value)
            return f"{self.module(home)}.{name}"
        return literal(value)

    def _function(self, function: FunctionType) -> str:
        code, module = function.__code__, function.__module__
        if function.__qualname__ in _statements(module):
            self._take(module, function.__name__)
            return function.__name__
        node = _bare(_definition_of(function))
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        captured = {name: self.expression(cell.cell_contents) for name, cell in cells}
        self._take_all(module, _free_names(node) - captured.keys())
        node = _Substitution(captured).visit(node)
        if isinstance(node, ast.Lambda):
            return f"({ast.unparse(node)})"
        node.name = f"{node.name}_{len(self.blocks)}"
        self.blocks[node.name] = ast.unparse(node)
        return str(node.name)

    def _take_all(self, module: str, names: set[str]) -> None:
        for name in sorted(names & _statements(module).keys()):
            if module in self._pieces and name in _statements(self._pieces[0]):
                self._take(self._pieces[0], name)  # the library's own comes before the common one
            else:
                self._take(module, name)

    def _take(self, module: str, name: str) -> None:
        if name in self.blocks:
            return
        self.take_environment(module)
        node = _statements(module)[name]
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("fuzzer."):
            self._take(str(node.module), name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.imports.add(ast.unparse(node))
        else:
            self.blocks[name] = ""  # it may name itself
            text, names = _copied(node)
            self._take_all(module, names)
            del self.blocks[name]
            self.blocks[name] = text


@cache
def _settings(module: str) -> list[str]:
    texts = map(ast.unparse, _top_level(_tree(module)))
    return [text for text in texts if text.startswith("os.environ")]


@cache
def _copied(node: ast.stmt) -> tuple[str, set[str]]:
    """Its text, and the names that it needs."""
    return ast.unparse(bare := _bare(node)), _free_names(bare)


@cache
def _tree(module: str) -> ast.Module:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    return ast.parse(Path(spec.origin).read_bytes())


def _top_level(block: ast.Module | ast.With) -> Iterator[ast.stmt]:
    for node in block.body:
        yield from _top_level(node) if isinstance(node, ast.With) else (node,)


@cache
def _statements(module: str) -> dict[str, ast.stmt]:
    """By the name that each binds."""
    found: dict[str, ast.stmt] = {}
    for node in _top_level(_tree(module)):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name):
                found[name] = node
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                found[name] = node
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                for alias in aliases:
                    found[alias.asname or alias.name.partition(".")[0]] = single = copy.copy(node)
                    single.names = [alias]
    return found


def _definition_of(function: FunctionType) -> _Definition:
    code = function.__code__
    return next(
        node
        for node in ast.walk(_tree(function.__module__))
        if isinstance(node, _Definition)
        and node.lineno == code.co_firstlineno
        and getattr(node, "name", "<lambda>") == code.co_name
        and tuple(arg.arg for arg in node.args.args) == code.co_varnames[: code.co_argcount]
    )


def _bare(node: Any) -> Any:
    """A copy with no annotations."""
    node = copy.deepcopy(node)
    if isinstance(node, ast.AnnAssign) and node.value:
        return ast.Assign([node.target], node.value, lineno=0)
    for inner in ast.walk(node):
        if isinstance(inner, ast.arg):
            inner.annotation = None
        elif isinstance(inner, ast.FunctionDef):
            inner.returns = None
        if isinstance(body := getattr(inner, "body", None), list):
            body[:] = [_bare(each) if isinstance(each, ast.AnnAssign) else each for each in body]
    return node


def _free_names(node: ast.AST) -> set[str]:
    names = [inner for inner in ast.walk(node) if isinstance(inner, ast.Name)]
    bound = {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg)}
    bound |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return {name.id for name in names} - bound


class _Substitution(ast.NodeTransformer):
    def __init__(self, texts: dict[str, str]) -> None:
        self._texts = texts

    def visit_Name(self, node: ast.Name) -> ast.expr:
        text = self._texts.get(node.id)
        return ast.parse(text, mode="eval").body if text else node


def _public_name(value: Callable[..., Any]) -> tuple[str, str]:
    """The module to import, and the way from there to a library's function or constant."""
    spaces = [(home, "", sys.modules[home]) for home in _PUBLIC.split() if home in sys.modules]
    spaces += [(home, "Tensor.", m.Tensor) for home, _, m in spaces if home in ("torch", "paddle")]
    own = str(getattr(value, "__name__", value)).rpartition(".")[2]
    for names in (lambda _: [own], lambda space: sorted(vars(space))):
        for home, prefix, space in spaces:
            for name in names(space):  # type: ignore[no-untyped-call]
                if not name.startswith("_") and getattr(space, name, None) is value:
                    return home, prefix + name
    return value.__module__, value.__qualname__
