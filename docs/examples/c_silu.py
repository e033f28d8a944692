"""A C kernel through ctypes. It takes NumPy arrays, and fills the buffer that it is given."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from ulpfuzz import kernel

with tempfile.TemporaryDirectory() as folder:
    source, built = Path(__file__).with_suffix(".c"), f"{folder}/silu.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built, "-lm"], check=True)
    library = ctypes.CDLL(built)

FLOATS = np.ctypeslib.ndpointer(np.float32, flags="C_CONTIGUOUS")
for function in (library.buggy, library.fixed):
    function.argtypes, function.restype = (FLOATS, FLOATS, ctypes.c_size_t), None

silu = kernel("silu", arrays="numpy", dtypes="float32", layout="contiguous", fills="y")


@silu
def buggy(x, y):
    library.buggy(x, y, x.size)


@silu
def fixed(x, y):
    library.fixed(x, y, x.size)
