"""The statements that make a function or a module take a case's flat tensors."""

import ast
import re
from collections.abc import Callable
from typing import Any

from fuzzer.repro.excerpt import Excerpt
from fuzzer.repro.literals import literal

_DTYPE = re.compile(r"torch\.(b?float\d+|u?int\d+|bool)")


def building(
    form: dict[str, Any], file: str | None, is_interpreted: bool, excerpt: Excerpt
) -> list[str]:
    """For a solution that `verify` has judged, or for another in `file`."""
    try:
        recipe = ast.literal_eval(form["recipe"]) | ({"file": file} if file else {})
    except (SyntaxError, ValueError):
        raise ValueError("the arguments of its model cannot be written down") from None
    line = f"kernel = {excerpt.piece('build_solution')}({recipe!r})"
    return [f"with {excerpt.piece('interpreting')}():", f"    {line}"] if is_interpreted else [line]


def flattening(form: dict[str, Any], excerpt: Excerpt, loading: Callable[[Any], str]) -> list[str]:
    def constant(text: str) -> str:
        if _DTYPE.fullmatch(text) or text in ("inf", "-inf"):
            return text
        try:
            return repr(ast.literal_eval(text))
        except (SyntaxError, ValueError):
            raise ValueError(f"its argument {text[:80]} cannot be written down") from None

    def written(skeleton: list[Any]) -> str:
        kind, content, *rest = skeleton
        if kind == "value":
            text = constant(content)
        elif kind == "tensor":
            text = literal(content)
        elif kind == "dict":
            text = f"[{', '.join(f'({constant(key)}, {written(each)})' for key, each in content)}]"
        else:
            text = f"[{', '.join(map(written, content))}]"
        return f"({', '.join((literal(kind), text, *map(loading, rest)))})"

    # Whatever JSON can hold is a literal in Python too.
    entries = {key: repr(value) for key, value in form.items() if key != "recipe"}
    entries["calls"] = f"[{', '.join(map(written, form['calls']))}]"
    partial = f"{excerpt.module('functools')}.partial"
    return [
        f"if isinstance(kernel, {excerpt.module('torch')}.nn.Module):",
        f"    {excerpt.piece('switch_dropout_off')}(kernel)",
        "form = {",
        *(f"    {literal(key)}: {text}," for key, text in entries.items()),
        "}",
        f"kernel = {partial}({excerpt.piece('flat_call')}, kernel, form)",
    ]
