"""The built-in ops. Each module here that has an `ops` family adds to them."""

import importlib
import pkgutil
from functools import cache

from fuzzer.refs.ops import Op, by_name


@cache
def catalogue() -> dict[str, Op]:
    names = (module.name for module in pkgutil.iter_modules(__path__, f"{__name__}."))
    modules = map(importlib.import_module, names)
    return by_name([module.ops for module in modules if hasattr(module, "ops")])
