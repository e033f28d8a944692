"""Attention kernels. A `flaw` plants a bug."""

import math
from itertools import pairwise

import torch

BLOCK = 64


def _scores(q, k, first, length, scale, causal, window, softcap):
    """Of one sequence of `length` keys, against its keys from `first` on."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    row = torch.arange(len(q))[:, None] + length - len(q)
    column = torch.arange(len(k)) + first
    hidden = (column >= length) | (causal & (column > row))
    if window[0] >= 0:
        hidden = hidden | (column < row - window[0])
    if window[1] >= 0 and not causal:
        hidden = hidden | (column > row + window[1])
    return scores.masked_fill(hidden, -math.inf)


def _online(q, k, v, length, *options, flaw=None):
    """As FlashAttention: a running maximum, and weights that are rounded before their product."""
    v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    top = torch.full((q.shape[1], len(q), 1), -1e30)
    total, acc = torch.zeros_like(top), q.transpose(0, 1).float() * 0
    for first in range(0, len(k), BLOCK):
        scores = _scores(q, k[first : first + BLOCK], first, length, *options)
        higher = torch.maximum(top, scores.detach().amax(-1, keepdim=True))
        weights, shrink = torch.exp2((scores - higher) * math.log2(math.e)), (top - higher).exp()
        values = v[first : first + BLOCK].transpose(0, 1).float()
        acc = acc * shrink + weights.to(q.dtype).float() @ values
        top, total = higher, total * shrink + weights.sum(-1, keepdim=True)
    if flaw == "padding_in_sum" and not options[1] and length:
        total = total + -length % 16 * (-top).exp()
    output = acc / total.masked_fill(total == 0, 1)
    return output.transpose(0, 1).to(q.dtype), (top + total.log())[..., 0].detach()


def varlen(flaw=None):
    def flash_varlen(
        q, k, v, cu_q, cu_k, max_q, max_k, softmax_scale=None, causal=False, window_size=(-1, -1),
        softcap=0.0, return_lse=False,
    ):  # fmt: skip
        options, parts = (softmax_scale, causal, window_size, softcap), []
        for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
            if b > a:
                parts.append(_online(q[a:b], k[c:d], v[c:d], d - c, *options, flaw=flaw))
        outputs, sums = zip(*parts, strict=True)
        return (torch.cat(outputs), torch.cat(sums, 1)) if return_lse else torch.cat(outputs)

    return flash_varlen


def paged(flaw=None):
    def split_kv(
        q, k_cache, v_cache, lengths, table, softmax_scale=None, causal=False, window_size=(-1, -1),
        softcap=0.0, return_lse=False,
    ):  # fmt: skip
        """Normalized partial results in the dtype, which a second pass merges."""
        window = (-1, -1) if flaw == "no_window" and q.shape[1] == 1 else window_size
        outputs, sums, size = torch.zeros_like(q), [], k_cache.shape[1]
        for i, length in enumerate(lengths.tolist()):
            loaded = -(-length // size) * size if flaw == "stale_values" else length
            k, v = (cache[table[i].long()].flatten(0, 1)[:loaded] for cache in (k_cache, v_cache))
            v = v.repeat_interleave(q.shape[2] // v.shape[1], 1).transpose(0, 1).float()
            scores = _scores(q[i], k, 0, length, softmax_scale, causal, window, softcap)
            sums.append(scores.logsumexp(-1))
            acc = torch.zeros(q.shape[2], q.shape[1], q.shape[3])
            for part, values in zip(scores.split(512, -1), v.split(512, 1), strict=True):
                weights = part.softmax(-1).nan_to_num(0).to(q.dtype).float()
                share = (part.logsumexp(-1) - sums[-1]).exp().nan_to_num(0)
                acc += (weights @ values).to(q.dtype) * share[..., None]
            outputs[i] = acc.transpose(0, 1)
        return (outputs, torch.stack(sums)) if return_lse else outputs

    return split_kv


def merge_states(prefix_output, prefix_lse, suffix_output, suffix_lse):
    top = torch.maximum(prefix_lse, suffix_lse)
    a, b = (prefix_lse - top).exp(), (suffix_lse - top).exp()
    output = prefix_output * (a / (a + b)).T[..., None] + suffix_output * (b / (a + b)).T[..., None]
    return output.to(prefix_output.dtype), (a + b).log() + top


def write_cache(key, value, key_cache, value_cache, slot_mapping):
    is_real = slot_mapping >= 0
    slots, size = slot_mapping[is_real], key_cache.shape[1]
    key_cache[slots // size, slots % size] = key[is_real]
    value_cache[slots // size, slots % size] = value[is_real]
