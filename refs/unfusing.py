"""Shows the oracle the steps inside a user's reference."""

from typing import Any

from torch.overrides import TorchFunctionMode

VARIANTS = 1


class Unfusing(TorchFunctionMode):
    def __init__(self, variant: int) -> None:
        self._variant = variant

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))
