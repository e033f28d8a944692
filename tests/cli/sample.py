"""Options that put the sample kernels into a campaign."""

import shutil
from pathlib import Path

from fuzzer.model.failure import USER, KernelRef, Target

KERNELS = Path(__file__).with_name("kernels.py")
NARROW = ("--dtypes", "float32", "--direction", "forward", "--device", "cpu", "--seed", 1)


def copy_kernels(folder):
    return Path(shutil.copy(KERNELS, folder))


def kernel_options(*functions, file=KERNELS):
    return [word for function in functions for word in ("--kernel", f"abs={file}:{function}")]


def target(function, file=KERNELS, op="abs"):
    return Target(KernelRef(op, USER, f"{file.name}:{function}", str(file)), "forward")
