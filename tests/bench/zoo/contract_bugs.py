"""Kernels that return the wrong kind of result, or none. Call the last two only in a child."""

import os
import signal
import time

import torch
from scaffold import BOTH, FORWARD, HALVES, planted, right


@planted("contract", FORWARD)
def bug_amin__ignores_keepdim(x, dim=(), keepdim=False):
    return right(torch.amin, x, dim)


@planted("contract", FORWARD)
def bug_exp2__scalar_becomes_a_vector(x):
    return right(torch.exp2, torch.atleast_1d(x))


@planted("contract", FORWARD)
def bug_mean__half_result_stays_float32(x, dim=None, keepdim=False):
    return right(torch.mean, x.float() if x.dtype in HALVES else x, dim, keepdim)


@planted("contract", FORWARD)
def bug_argmin__int32_indices(x, dim=None, keepdim=False):
    return right(torch.argmin, x, dim, keepdim).int()


@planted("crash", BOTH, threshold=2049)
def bug_softmax__long_row_exceeds_shared_memory(x, dim):
    if x.ndim and x.numel() and x.shape[dim] > 2048:
        raise RuntimeError(f"out of shared memory: {4 * x.shape[dim]} bytes needed, 8192 free")
    return right(torch.softmax, x, dim)


@planted("crash", BOTH, threshold=0)
def bug_log__divides_by_empty_grid(x):
    block = min(x.numel(), 1024)
    launches = -(-x.numel() // block)
    return torch.cat([right(torch.log, part) for part in x.flatten().chunk(launches)]).view(x.shape)


@planted("crash", BOTH, threshold=33)
def bug_cos__segfault_one_past_a_block(x):
    if x.numel() > 1 and x.numel() % 32 == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    return right(torch.cos, x)


@planted("crash", BOTH, threshold=127)
def bug_sin__hangs_one_short_of_a_block(x):
    """The last thread of the block has left, and the others wait for it at a barrier."""
    while x.numel() % 128 == 127:
        time.sleep(1)
    return right(torch.sin, x)
