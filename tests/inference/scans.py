"""Linear attention and state-space kernels. A `flaw` plants a bug."""

from itertools import pairwise

import torch
from torch.nn import functional

CHUNK = 32


def _steps(q, k, v, g, beta, state, dtype, flaw):
    outputs = []
    for t in range(q.shape[2]):
        state = state * g[:, :, t, None, None].exp()
        update = (v[:, :, t] - (state * k[:, :, t, :, None]).sum(2)) * beta[:, :, t, None]
        state = state + k[:, :, t, :, None] * update[:, :, None]
        outputs.append((state * q[:, :, t, :, None]).sum(2, keepdim=True))
    return outputs, state


def _chunks(q, k, v, g, beta, state, dtype, flaw):
    """The WY form. As in flash-linear-attention, the factors of each product are in the dtype."""

    def dot(a, b):
        return a.to(dtype).float() @ b.to(dtype).float()

    outputs = []
    for first in range(0, q.shape[2], CHUNK):
        qs, ks, vs, gs, bs = (x[:, :, first : first + CHUNK] for x in (q, k, v, g, beta))
        total, count = gs.cumsum(-1)[..., None], gs.shape[-1]
        future = torch.ones(count, count, dtype=torch.bool).triu(1)
        decay = (total - total.mT).masked_fill(future, -torch.inf).exp()
        if flaw == "factored_decay":
            decay = (total.exp() * (-total.mT).exp()).masked_fill(future, 0)
        gram = dot(ks, ks.mT) * bs[..., None]
        system = (gram * decay).tril(-1) + torch.eye(count)
        inverse = torch.linalg.solve_triangular(system, torch.eye(count), upper=False)
        w = dot(inverse, ks * bs[..., None] * total.exp())
        new = dot(inverse, vs * bs[..., None]) - dot(w, state)
        outputs.append(dot(qs, state) * total.exp() + dot(dot(qs, ks.mT) * decay, new))
        end = total[:, :, -1:]
        carried = end * 0 if flaw == "no_tail_decay" and count < CHUNK else end
        state = state * carried.exp() + dot(ks.mT, new * (end - total).exp())
    return outputs, state


def delta_rule(chunked, flaw=None):
    def gated_delta_rule(
        q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None
    ):
        wide = [x.transpose(1, 2).float() for x in (q, k, v, g, beta)]
        ends = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
        outputs, states = [], []
        for i, (start, end) in enumerate(pairwise(ends)):
            state = torch.zeros(len(q), q.shape[2], k.shape[3], v.shape[3])
            if initial_state is not None:
                state = initial_state if cu_seqlens is None else initial_state[i, None]
            own = (x[:, :, start:end] for x in wide)
            parts, state = (_chunks if chunked else _steps)(*own, state, q.dtype, flaw)
            outputs, states = outputs + parts, [*states, state]
        output = (torch.cat(outputs, 2) * (scale or q.shape[3] ** -0.5)).transpose(1, 2).to(q.dtype)
        return (output, torch.cat(states)) if output_final_state else output

    return gated_delta_rule


def parallel_scan(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False,
    return_last_state=False,
):  # fmt: skip
    """Hillis and Steele's scan over pairs of a decay and an input."""
    step = delta.float() + (0 if delta_bias is None else delta_bias[:, None])
    step = functional.softplus(step) if delta_softplus else step
    a = torch.einsum("bdl,dn->bdnl", step, A).exp()
    b = torch.einsum("bdl,bnl->bdnl", step * u, B.float())
    for shift in (2**k for k in range((u.shape[-1] - 1).bit_length())):
        b = b + a * functional.pad(b[..., :-shift], (shift, 0))
        a = a * functional.pad(a[..., :-shift], (shift, 0), value=1)
    y = torch.einsum("bdnl,bnl->bdl", b, C.float()) + (0 if D is None else D[:, None] * u)
    y = (y if z is None else y * functional.silu(z.float())).to(u.dtype)
    return (y, b[..., -1]) if return_last_state else y


def convolution(flaw=None):
    def causal_conv1d(
        x, weight, bias=None, initial_states=None, return_final_states=False, activation=None
    ):
        kept = weight.shape[1] - 1
        padded = functional.pad(x, (kept, 0))
        if initial_states is not None:
            padded = torch.cat([initial_states, x], 2)
        y = functional.conv1d(padded.float(), weight.float()[:, None], groups=len(weight))
        y = y if bias is None or flaw == "no_bias" else y + bias[:, None]
        y = (functional.silu(y) if activation else y).to(x.dtype)
        return (y, padded[..., -kept:].clone()) if return_final_states else y

    return causal_conv1d
