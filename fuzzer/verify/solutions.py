"""Imports a solution and builds it for a problem's sizes. Reproducers carry a copy of this.

A recipe is plain data that says how:

    file       a Python file, or a FlashInfer-Bench solution in JSON
    entry      its class or function, unless the JSON says
    arguments  for the class
    globals    the problem's that were scaled: each with its own value, and its new one
    training   the module's mode
    held       parameters too large to vary: for each, the arguments of `hold`
    inputs     how many the function takes
    outputs    the shapes and dtypes of its results, for one that fills them
"""

import functools
import importlib.util
import inspect
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch


@functools.cache
def import_solution(file: str) -> tuple[Any, dict[str, Any]]:
    """The module, and the `spec` of a solution in JSON."""
    path, spec = Path(file), dict[str, Any]()
    if path.suffix.lower() == ".json":
        solution, folder = json.loads(path.read_bytes()), Path(tempfile.mkdtemp())
        spec, sources = solution["spec"], [folder / each["path"] for each in solution["sources"]]
        for source, each in zip(sources, solution["sources"], strict=True):
            if not source.resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"its source {each['path']!r} is outside its folder")
            source.parent.mkdir(parents=True, exist_ok=True)
            source.write_text(each["content"], "utf-8")
        if spec["language"].lower() in ("cpp", "cuda"):
            return compile_solution(folder, sources, spec), spec
        path = folder / spec["entry_point"].partition("::")[0]
        sys.path.insert(0, str(folder))
    # As a package, so that its relative imports work.
    sys.path.insert(0, str(path.parent))
    found: Any = importlib.util.spec_from_file_location(
        "solution", path, submodule_search_locations=[str(path.parent)]
    )
    module = sys.modules["solution"] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module, spec


def compile_solution(folder: Path, sources: list[Path], spec: dict[str, Any]) -> Any:
    if spec.get("binding") != "torch":
        raise NotImplementedError("its binding is tvm-ffi, and only torch's can be built")
    units = [str(path) for path in sources if path.suffix in (".c", ".cc", ".cpp", ".cxx", ".cu")]
    extensions = importlib.import_module("torch.utils.cpp_extension")
    return extensions.load("solution", units, build_directory=str(folder))


def hold(module: Any, name: str, shape: list[int], is_swapped: bool, draw: list[float]) -> None:
    """Gives a parameter values that follow from a seed, and that every dtype holds."""
    seed, mean, deviation = draw
    normal = torch.randn(shape, generator=torch.Generator().manual_seed(int(seed)), device="cpu")
    values = normal.mul_(deviation).add_(mean).bfloat16().half()
    own: Any = functools.reduce(getattr, name.split("."), module)
    own.data.copy_((values.transpose(0, 1) if is_swapped else values).reshape(own.shape))


def build_solution(recipe: dict[str, Any]) -> Any:
    module, spec = import_solution(recipe["file"])
    entry = getattr(module, spec["entry_point"].partition("::")[2] if spec else recipe["entry"])
    if "outputs" in recipe:
        return returning(entry, recipe, spec)
    # A solution often repeats its problem's sizes.
    original = vars(module).setdefault("__original__", dict(vars(module)))
    for name in vars(module).pop("__scaled__", ()):
        setattr(module, name, original[name])
    scaled = {
        name: new
        for name, (old, new) in recipe["globals"].items()
        if type(original.get(name)) is type(old) and original[name] == old
    }
    vars(module).update(scaled, __scaled__=list(scaled))
    torch.manual_seed(0)
    model = entry(*recipe["arguments"]).train(recipe.get("training", True))
    for name, arguments in recipe.get("held", {}).items():
        hold(model, name, *arguments)
    return model


def returning(function: Any, recipe: dict[str, Any], spec: dict[str, Any]) -> Any:
    """A function that returns a tuple, whether the solution returns its results or fills them."""
    if spec:
        fills = spec.get("destination_passing_style", True)
    else:
        every = inspect.signature(function).parameters.values()
        fills = sum(each.default is each.empty for each in every) > recipe["inputs"]

    def run(*inputs: Any) -> tuple[Any, ...]:
        if not fills:
            returned = function(*inputs)
            return tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)
        like = next(each for each in inputs if torch.is_tensor(each))
        outputs = [
            like.new_empty(shape, dtype=getattr(torch, dtype, like.dtype))
            for shape, dtype in recipe["outputs"]
        ]
        function(*inputs, *outputs)
        return tuple(outputs)

    run.__wrapped__ = function  # type: ignore[attr-defined]
    return run
