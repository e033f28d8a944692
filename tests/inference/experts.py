"""Routing, experts and sampling. A `flaw` plants a bug."""

import torch
from torch.nn import functional


def router(flaw=None):
    def topk_softmax(gating_output, topk, renormalize=False):
        left, weights, ids = gating_output.float().softmax(-1).nan_to_num(0), [], []
        for _ in range(topk):
            weight, chosen = left.max(-1, keepdim=True)
            left = left.scatter(1, chosen, 0.0 if flaw == "repeated_expert" else -1.0)
            weights, ids = [*weights, weight], [*ids, chosen]
        weights = torch.cat(weights, 1)
        return weights / weights.sum(1, True) if renormalize else weights, torch.cat(ids, 1).int()

    return topk_softmax


def experts(flaw=None):
    def fused_experts(hidden_states, w1, w2, topk_weights, topk_ids):
        """As vLLM: tokens are grouped by expert, and each stage is stored in the dtype."""
        dtype = hidden_states.dtype
        make = torch.empty if flaw == "unwritten_slots" else torch.zeros
        slots = make(*topk_ids.shape, hidden_states.shape[1], dtype=dtype)
        ids = topk_ids % len(w1) if flaw == "wrapped_id" else topk_ids
        for expert in ids[ids >= 0].unique().tolist():
            tokens, places = (ids == expert).nonzero(as_tuple=True)
            both = (hidden_states[tokens].float() @ w1[expert].float().T).to(dtype).float()
            gate, up = both.split(w2.shape[2], 1)
            inner = (functional.silu(gate) * up).to(dtype).float()
            down = inner @ w2[expert].float().T * topk_weights[tokens, places, None]
            slots[tokens, places] = down.to(dtype)
        return slots.float().sum(1).to(dtype)

    return fused_experts


def sampler(by_race, flaw=None):
    def top_k_top_p_sampling(probs, top_k=None, top_p=None):
        generator = torch.Generator().manual_seed(probs.numel())
        ordered, order = probs.float().sort(dim=1, descending=True)
        ordered[:, (top_k or probs.shape[1]) :] = 0
        total = ordered.sum(1, True)
        if top_p is not None and top_p < 1:
            ordered[ordered.cumsum(1) - ordered >= top_p * total] = 0
        if by_race:
            noise = torch.empty(probs.shape).exponential_(generator=generator).clamp(min=1e-20)
            return order.gather(1, (ordered / noise).argmax(1, True))[:, 0].int()
        kept = torch.zeros(probs.shape).scatter(1, order, ordered)
        sums = kept.cumsum(1)
        draws = torch.rand(len(probs), 1, generator=generator)
        if flaw == "one_draw":
            draws = draws[:1]
        chosen = (sums <= draws * (1 if "unscaled" in (flaw or "") else sums[:, -1:])).sum(1)
        last = (sums < sums[:, -1:]).sum(1)
        if flaw == "unscaled_padding":
            return chosen.int()
        return torch.minimum(chosen, last).int()

    return top_k_top_p_sampling
