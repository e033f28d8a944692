"""The fork server, which imports torch once so that a new child starts in milliseconds."""

import atexit
import gc
import importlib
import multiprocessing.forkserver
import os
import signal
import sys
from contextlib import suppress
from functools import cache

SEARCH = "fuzzer.supervise.search_template"
REPLAY = "fuzzer.supervise.replay_template"
SURVEY = "fuzzer.supervise.survey_template"

FOR_GRADIENTS = "torch.fx.experimental.symbolic_shapes"
"""A child's first gradient would import this, which takes a third of a second."""

_PRELOAD = "ULPFUZZ_PRELOAD"
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
IMPORT_VARIABLES = ("PYTHONPATH", "PYTHONSAFEPATH", _PRELOAD, "OMP_WAIT_POLICY", *_THREADS)

# Each takes seconds to import, which every fresh child would pay, and survives a fork.
_FORKABLE = {"paddle", "mindspore"}


@cache
def start_server(template: str, backends: tuple[str, ...], may_compile: bool) -> None:
    """A process has one server. A child imports for itself whatever the template lacks."""
    multiprocessing.forkserver.set_forkserver_preload([template])
    before = {name: os.environ.get(name) for name in IMPORT_VARIABLES}
    # The server is `python -c`, which would import a `random.py` or `fuzzer.py` of the user's from
    # the working folder, and would miss what this process has added to its path.
    os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), PYTHONSAFEPATH="1")
    os.environ.update(dict.fromkeys(_THREADS, "1"))  # workers would fight over the cores
    os.environ["OMP_WAIT_POLICY"] = "passive"  # and so would idle threads that spin
    # They run on the host. A build for GPUs may open one on import, and spoil it for the others.
    preload = [f"fuzzer.backends.{name}" for name in backends if _FORKABLE.issuperset(backends)]
    preload += ["torch._dynamo"] * may_compile
    os.environ[_PRELOAD] = " ".join(preload * (template != SURVEY))
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        set_variables(before)


def set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def prepare(*modules: str) -> None:
    """Runs in the server. Nothing may touch a device or start a thread: neither survives a fork."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until it is ready, Ctrl-C ends it quietly
    gc.disable()  # imports leave little garbage, and looking for it takes a sixth of their time
    for name in modules:
        importlib.import_module(name)
    importlib.import_module("fuzzer.refs.catalogue").catalogue()
    for name in os.environ[_PRELOAD].split():
        with suppress(Exception):  # a child imports it again, and names the cause
            importlib.import_module(name)
    gc.freeze()  # or each child's first collection would copy every page
    gc.enable()
    atexit.register(os._exit, 0)  # unloading torch would outlast the command by a second
    # From here on the driver decides when to stop, and the server ends with it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
