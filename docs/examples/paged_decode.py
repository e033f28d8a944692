"""One decoding step over a paged cache. The buggy one masks the scores of unused slots, but not
their values. A weight of 0 times a stale NaN is NaN."""

import torch

from ulpfuzz import kernel


def _decode(q, k_cache, v_cache, cache_seqlens, block_table, masks_values):
    group = q.shape[2] // k_cache.shape[2]
    k, v = (
        cache[block_table].flatten(1, 2).repeat_interleave(group, 2).float()
        for cache in (k_cache, v_cache)
    )
    unused = torch.arange(k.shape[1], device=k.device) >= cache_seqlens[:, None]
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(unused[:, None, None], -torch.inf).softmax(-1).to(q.dtype)
    if masks_values:
        v = v.masked_fill(unused[..., None, None], 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights.float(), v).to(q.dtype)


@kernel("paged_attention", sizes={"queries": 1})
def buggy(q, k_cache, v_cache, cache_seqlens, block_table):
    return _decode(q, k_cache, v_cache, cache_seqlens, block_table, masks_values=False)


@kernel("paged_attention", sizes={"queries": 1})
def fixed(q, k_cache, v_cache, cache_seqlens, block_table):
    return _decode(q, k_cache, v_cache, cache_seqlens, block_table, masks_values=True)
