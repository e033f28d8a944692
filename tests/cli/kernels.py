"""Kernels for `abs`, each with one plain fault. Tests copy this file to where they run."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

NASTY = "[bold red]markup[/] [/oops] \x1b[2J\x07 {braces} :smile: \udc80"


def correct(x):
    return x.abs()


def wrong(x):
    """From two elements on."""
    return x.abs() * (2 if x.numel() > 1 else 1)


def wrong_on_nan(x):
    return x.abs().masked_fill(x.isnan(), 0)


def raises(x):
    if x.numel() > 1:
        raise IndexError(NASTY)
    return x.abs()


def segfaults(x):
    if x.numel() > 1:
        ctypes.string_at(0)
    return x.abs()


def exits(x):
    if x.numel() > 1:
        os._exit(3)
    return x.abs()


def hangs(x):
    while x.numel() > 1:
        time.sleep(1)
    return x.abs()


def hangs_on_request(x):
    """As `wrong` until a file named `hang` appears. Then it waits on a process that it starts."""
    if Path(__file__).with_name("hang").exists():
        sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3600)"])
        Path(__file__).with_name("hanging").touch()
        sleeper.wait()
    return wrong(x)


def prints(x):
    print("chatter from the kernel", flush=True)
    return x.abs()


def refuses(x):
    raise NotImplementedError("no such kernel here")


def flaky(x):
    """It is wrong on two calls in every five, counted over all processes. Luck has no say."""
    with Path(__file__).with_name("calls").open("ab", 0) as calls:
        calls.write(b".")
        is_due = calls.tell() % 5 in (0, 2)
    return wrong(x) if is_due and (x.abs() < 4).all() else x.abs()


def always_aborts(x):
    os.abort()


def eats_memory(x):
    if x.numel() > 1:
        held = [bytearray(b"x") * 2**26 for _ in range(12)]
        time.sleep(len(held))
    return x.abs()


def asks_too_much(x):
    if x.numel() > 1:
        x.new_zeros(2**60)
    return x.abs()
