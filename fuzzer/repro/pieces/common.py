"""For any library."""

import array
import base64
import faulthandler
import gc
import importlib.util
import itertools
import math
import operator
import os
import resource
import subprocess
import sys
import traceback
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

Sizes = Sequence[int]
Floats = Sequence[float]


def flat(result: Any) -> list[Any]:
    values = result.reshape(-1).tolist()
    return [part for v in values for part in ((v.real, v.imag) if type(v) is complex else (v,))]


def load(file: str, name: str) -> Any:
    path = Path(file).resolve()
    try:
        if not (module := sys.modules.get(f"kernel_{path.stem}")):
            sys.path.insert(0, str(path.parent))
            spec: Any = importlib.util.spec_from_file_location(f"kernel_{path.stem}", path)
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        return operator.attrgetter(name)(module)
    except Exception:
        traceback.print_exc()
        sys.exit(2)


def ignore_declarations() -> None:
    """The kernel's file uses ulpfuzz's decorators, which this script does without."""
    stub = sys.modules["ulpfuzz"] = sys.modules["fuzzer"] = mock.MagicMock()
    stub.kernel = stub.op = lambda *args, **kwargs: lambda function: function


def force_config(name: str, index: int) -> None:
    """Leaves a Triton autotuner one of its configs."""
    for tuner in gc.get_objects():
        if type(tuner).__name__ == "Autotuner" and tuner.base_fn.__name__ == name:
            tuner.configs = [vars(tuner).setdefault("offered", tuner.configs)[index]]


def unpack(code: str, packed: str) -> list[Any]:
    return list(array.array(code, zlib.decompress(base64.b85decode(packed))))


def packed_beside(name: str) -> list[str]:
    return Path(__file__).with_name(name).read_text().split()


def positions(shape: Sizes, strides: Sizes, offset: int) -> list[int]:
    steps = [[i * stride for i in range(n)] for n, stride in zip(shape, strides, strict=True)]
    return [offset + sum(each) for each in itertools.product(*steps)]


def laid_out(values: Floats, shape: Sizes, strides: Sizes, offset: int, gaps: Floats) -> Floats:
    """Memory with the values at these strides, and `gaps` over and over between and after them."""
    places = positions(shape, strides, offset)
    size = max(places, default=offset) + 2049
    memory = list(itertools.islice(itertools.cycle(gaps), size))
    for place, value in zip(places, values, strict=True):
        memory[place] = value
    return memory


def watch(name: str, memory: Any, spared: Sizes = ()) -> Callable[[], str]:
    """Gives a function that tells of a change anywhere but in the spared places."""
    before = flat(memory)

    def change() -> str:
        after = flat(memory)
        for i in sorted(set(range(len(before))) - set(spared)):
            if repr(before[i]) != repr(after[i]):
                return f"{name} was written: place {i} went from {before[i]} to {after[i]}"
        return ""

    return change


def outputs(returned: Any, count: int) -> list[Any]:
    several = list(returned) if isinstance(returned, (tuple, list)) else [returned]
    return (several + [None] * count)[:count]


def by_name(returned: Any, *orders: list[str]) -> dict[str, Any]:
    """The number of gradients that a backward kernel returns tells whose they are."""
    several = returned if isinstance(returned, (tuple, list)) else [returned]
    names = next((order for order in orders if len(order) == len(several)), orders[1])
    return dict(zip(names, several, strict=False))


def wrong_value(name: str, result: Any, at: Sizes, expected: Floats, allowed: Floats) -> str:
    """`at` counts the elements in row-major order."""
    got = flat(result)
    for i, right, error in zip(at, expected, allowed, strict=True):
        if not (abs(got[i] - right) <= error or repr(float(got[i])) == repr(float(right))):
            return f"element {i} of {name} is {got[i]}, not {right} within {error}"
    return ""


def wrong_total(name: str, result: Any, expected: float, allowed: float) -> str:
    """Equal elements may share their gradient in any way, but the shares must add up."""
    total = sum(flat(result))
    return "" if abs(total - expected) <= allowed else f"{name} adds up to {total}, not {expected}"


def too_large(
    name: str, result: Any, at: Sizes, expected: Floats, allowed: Floats, most: float
) -> str:
    """Each error may be within its allowance, but rounding does not put them all near its edge."""
    got = flat(result)
    shares = [
        (got[i] - right) / error for i, right, error in zip(at, expected, allowed, strict=True)
    ]
    rms = math.hypot(*shares) / math.sqrt(len(shares))
    return "" if rms <= most else f"the errors of {name} are {rms:.2f} of the allowed, in the mean"


def leaning(name: str, result: Any, at: Sizes, expected: Floats, ulps: Floats, most: float) -> str:
    """The errors of rounding to nearest cancel."""
    got = flat(result)
    errors = [(abs(got[i]) - abs(x)) / ulp for i, x, ulp in zip(at, expected, ulps, strict=True)]
    mean = sum(errors) / len(errors)
    return "" if abs(mean) <= most else f"{name} is {mean:+.2f} ULP away from zero, in the mean"


def wrong_shape(name: str, result: Any, shape: list[int]) -> str:
    return "" if list(result.shape) == shape else f"{name} is {list(result.shape)}, not {shape}"


def wrong_dtype(name: str, result: Any, dtype: str) -> str:
    got = str(getattr(result, "dtype", type(result))).rpartition(".")[2].lower()
    if got != dtype:
        return f"{name} is {got}, not {dtype}"
    flat(result)  # raises if it cannot be read
    return ""


def stray_index(name: str, result: Any, last: int) -> str:
    strays = [index for index in flat(result) if not 0 <= index <= last]
    return f"{name} has {strays[0]}, outside 0 to {last}" if strays else ""


def repeated_index(name: str, result: Any, i: int, j: int) -> str:
    got = flat(result)
    return f"{name} has {got[i]} at elements {i} and {j}" if got[i] == got[j] else ""


def limit_time(seconds: float) -> None:
    """Past that, this shows where the kernel hangs and ends the process."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)


def limit_memory(mib: int) -> None:
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    most = pages * resource.getpagesize() + mib * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))


def in_own_process() -> str:
    """Runs this script again, where a crash, and all that the kernel keeps, stay apart."""
    environment = os.environ | {"MALLOC_PERTURB_": "165"}
    command = [sys.executable, "-X", "faulthandler", __file__, "--here"]
    status = subprocess.run(command, env=environment, check=False).returncode
    if status == 2:
        sys.exit(2)
    return f"the kernel's process ended with status {status}" if status else ""
