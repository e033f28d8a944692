"""Kernels that touch memory that is not theirs, or leave their own untouched.

No access leaves a tensor's buffer, so a stray one does harm only where the buffer has room for it.
"""

import torch
import torch.nn.functional as F
from scaffold import (
    BACKWARD,
    FORWARD,
    load,
    offsets,
    planted,
    right,
    storage,
    with_backward,
    with_values,
)


def _overwrite(x, values):
    """Stores into `x` as a raw pointer does: unseen by autograd, and with aliasing allowed."""
    positions = (offsets(x.shape, x.stride()) + x.storage_offset()).to(x.device)
    storage(x).data[positions.flatten()] = values.detach().to(x.dtype).flatten()


@planted("memory", FORWARD)
def bug_relu__stores_only_positive_lanes(x):
    y = right(F.relu, x)
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    written = ~(x.detach() <= 0)
    out[written] = y.detach()[written]
    return with_values(y, out)


@planted("memory", FORWARD, threshold=257)
def bug_cos__grid_rounds_down(x):
    y = right(torch.cos, x)
    out = x.new_empty(x.shape)
    covered = x.numel() // 256 * 256 or x.numel()
    out.view(-1)[:covered] = y.detach().flatten()[:covered]
    return with_values(y, out)


@planted("memory", BACKWARD)
def bug_hardtanh__clipped_gradient_left_unwritten(x, min_val=-1.0, max_val=1.0):
    def backward(grad):
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        inside = (x.double() > min_val) & (x.double() < max_val)
        out[inside] = grad[inside]
        return out

    return with_backward(right(F.hardtanh, x, min_val, max_val), backward, x)


@planted("memory", FORWARD)
def bug_exp__last_store_is_unmasked(x):
    y = right(torch.exp, x)
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    stored_lanes = -(-x.numel() // 8) * 8
    if out.storage_offset() + stored_lanes <= len(storage(out)):
        out.as_strided((stored_lanes,), (1,)).fill_(1)
    return with_values(y, out.copy_(y.detach()))


@planted("memory", FORWARD, needs=("out",))
def bug_abs__clears_gaps_of_out(x, out=None):
    y = right(torch.abs, x)
    if out is None:
        return y
    if out.numel():
        span = int(offsets(out.shape, out.stride()).max()) + 1
        out.as_strided((span,), (1,)).zero_()
    return out.copy_(y)


@planted("memory", FORWARD)
def bug_mean__masks_gaps_by_multiplying(x, dim=None, keepdim=False):
    """A stepped last axis is loaded densely, and the unwanted lanes are multiplied by 0."""
    y = right(torch.mean, x, dim, keepdim)
    if x.ndim == 0 or x.shape[-1] < 2 or x.stride(-1) < 2:
        return y
    gaps = load(x[..., :-1], offsets(x[..., :-1].shape, x.stride()) + 1)
    return with_values(y, right(torch.mean, x + F.pad(gaps * 0, (0, 1)), dim, keepdim))


@planted("memory", FORWARD)
def bug_sum__loop_runs_one_past_the_end(x):
    y = right(torch.sum, x)
    if x.numel() % 4 != 3 or not x.is_contiguous():
        return y
    beyond = storage(x)[x.storage_offset() + x.numel() :][:1]
    return with_values(y, x.double().sum() + beyond.double().sum())


@planted("memory", FORWARD)
def bug_softmax__shifts_its_input_in_place(x, dim):
    y = right(torch.softmax, x, dim)
    if x.numel():
        _overwrite(x, x - x.amax(dim, keepdim=True))
    return y


@planted("memory", BACKWARD)
def bug_sin__backward_reuses_grad_output(x):
    def backward(grad):
        result = (grad.double() * x.double().cos()).to(x.dtype)
        _overwrite(grad, result)
        return result

    return with_backward(right(torch.sin, x), backward, x)
