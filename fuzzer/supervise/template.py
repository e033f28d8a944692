"""What the fork server does before its first fork."""

import atexit
import gc
import importlib
import os
import signal
from contextlib import suppress

from fuzzer.refs.errors import InputError
from fuzzer.supervise.private_names import require_private_names

SEARCH = "fuzzer.supervise.search_template"
REPLAY = "fuzzer.supervise.replay_template"
SURVEY = "fuzzer.supervise.survey_template"

FOR_GRADIENTS = "torch.fx.experimental.symbolic_shapes"
"""A child's first gradient would import this, which takes a third of a second."""

PRELOAD = "ULPFUZZ_PRELOAD"
"""The variable that names further modules to import."""


def prepare(*modules: str) -> None:
    """Runs in the server. Nothing may touch a device or start a thread: neither survives a fork."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until it is ready, Ctrl-C ends it quietly
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    gc.disable()  # imports leave little garbage, and looking for it takes a sixth of their time
    with suppress(InputError):  # a child says so
        require_private_names()
        for name in modules:
            importlib.import_module(name)
        importlib.import_module("fuzzer.refs.catalogue").catalogue()
    for name in os.environ[PRELOAD].split():
        with suppress(Exception):  # a child imports it again, and names the cause
            importlib.import_module(name)
    gc.freeze()  # or each child's first collection would copy every page
    gc.enable()
    atexit.register(os._exit, 0)  # unloading torch would outlast the command by a second
    # From here on the driver decides when to stop, and the server ends with it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
