"""Imported once by the fork server, so that a new child starts in milliseconds.

Nothing here may touch a device or start a thread: neither survives a fork.
"""

import gc

import torch._dynamo  # noqa: F401  (a dispatch mode imports it on first use, which takes seconds)

import fuzzer.supervise.serve  # noqa: F401
from fuzzer.refs.catalogue import catalogue

catalogue()
gc.freeze()  # or each child's first collection would copy every page
