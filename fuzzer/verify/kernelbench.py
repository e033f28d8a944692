"""A KernelBench problem. Its sizes are the whole numbers at the top level of its file."""

import ast
import sys
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from fuzzer.verify.problem import Posed, Sizes, Untestable, cut

FACTORIES = ("get_inputs", "get_init_inputs")
_WRITTEN_OUT_FROM = 33  # a smaller number in a factory is seldom a size


class _Naming(ast.NodeTransformer):
    """Gives a name to each size that is written out, as in `torch.rand(batch_size, 224)`."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if type(node.value) is not int or node.value < _WRITTEN_OUT_FROM:
            return node
        self.sizes[name := f"<{node.value}>"] = node.value
        return ast.copy_location(ast.Name(name, ast.Load()), node)


def assigned(node: ast.stmt) -> set[str]:
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return set()
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _is_literal(node: ast.stmt) -> bool:
    return not any(
        isinstance(getattr(each, "ctx", 0), ast.Load) and isinstance(each, ast.Name)
        for each in ast.walk(node)
    )


def _is_shape(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assign) and isinstance(node.value, ast.Tuple | ast.List)


def _size_of(value: Any) -> int:
    """Of a shape, its longest axis. 0 for anything else."""
    items = value if type(value) in (tuple, list) else [value]
    return max(items, default=0) if all(type(item) is int for item in items) else 0


def _scaled(value: Any, size: int) -> Any:
    if type(value) is int:
        return size
    top = _size_of(value)
    return type(value)(size if n == top else cut(n, size) for n in value) if top else value


def _is_plain(value: Any) -> bool:
    items = value if type(value) in (tuple, list) else [value]
    return all(type(item) in (int, float) for item in items)


class KernelBench:
    keeps_integers = False
    full: Sizes
    mutates: tuple[str, ...] = ()

    def __init__(self, path: Path) -> None:
        self.name, self._path, naming = path.stem, path, _Naming()
        sys.path.insert(0, str(path.parent))
        self._statements: list[tuple[CodeType, set[str]]] = []
        for node in ast.parse(path.read_bytes(), str(path)).body:
            is_literal = _is_literal(node)
            if getattr(node, "name", "") in FACTORIES or (_is_shape(node) and not is_literal):
                node = naming.visit(node)
            code = compile(ast.Module([node], []), str(path), "exec")
            self._statements.append((code, assigned(node) if is_literal else set()))
        self._written = naming.sizes
        with torch.device("meta"):
            self._original = names = self._names({})
            if lacking := [name for name in ("Model", *FACTORIES) if name not in names]:
                raise Untestable("problem", f"{path.name} does not define {' or '.join(lacking)}")
            free = {name for _, own in self._statements for name in own} | set(self._written)
            self.full = {n: size for n in names if n in free and (size := _size_of(names[n])) > 2}
            self.widths = frozenset(filter(self._is_width, self.full))

    def _is_width(self, name: str) -> bool:
        try:
            others = self._names({name: self.full[name] // 2})["get_init_inputs"]()
        except Exception:
            return True
        return repr(others) != repr(self._original["get_init_inputs"]())

    def _names(self, sizes: Sizes) -> dict[str, Any]:
        names: dict[str, Any] = {"__name__": "problem", "__file__": str(self._path)}
        names |= {name: sizes.get(name, size) for name, size in self._written.items()}
        for code, own in self._statements:
            exec(code, names)
            names |= {name: _scaled(names[name], sizes[name]) for name in own & sizes.keys()}
        return names

    def posed(self, sizes: Sizes, seed: int = 0) -> Posed:
        names = self._names(sizes)
        torch.manual_seed(seed)
        arguments = list(names["get_init_inputs"]())
        torch.manual_seed(seed)  # as KernelBench does, before each of the two models
        model = names["Model"](*arguments)
        changed = {
            name: (was, names[name])
            for name, was in self._original.items()
            if _is_plain(was) and was != names[name]
        }
        recipe = {"entry": "ModelNew", "arguments": arguments, "globals": changed}
        return Posed(model, tuple(names["get_inputs"]()), recipe)
