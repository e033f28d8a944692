"""The built-in ops. Each module here that has an `ops` family, or `VARIANTS`, adds to them."""

import importlib
import pkgutil
from dataclasses import replace
from functools import cache

from fuzzer.refs.ops import Op, by_name


@cache
def catalogue() -> dict[str, Op]:
    names = (module.name for module in pkgutil.iter_modules(__path__, f"{__name__}."))
    modules = list(map(importlib.import_module, names))
    ops = by_name([module.ops for module in modules if hasattr(module, "ops")])
    for module in modules:
        for name, variant in getattr(module, "VARIANTS", {}).items():
            variants = {**ops[name].variants, **dict.fromkeys(variant.dtypes, variant)}
            ops[name] = replace(ops[name], variants=variants)
    return ops
