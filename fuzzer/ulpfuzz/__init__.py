"""Fuzzing and differential testing for tensor kernels. `fuzzer` has the same objects."""

from typing import TYPE_CHECKING

import fuzzer

__all__ = ["check", "floats", "integers", "kernel", "load", "one_of", "op", "tensor"]

if TYPE_CHECKING:
    from fuzzer import check, floats, integers, kernel, load, one_of, op, tensor
else:
    __getattr__, __dir__ = fuzzer.__getattr__, fuzzer.__dir__
