"""Bugs that no tolerance bears on."""

import torch

from ulpfuzz import kernel, one_of, op, tensor


@op(x=tensor("b 8"), lengths=tensor("b", dtype="int64", values=(1, 8)))
def ragged_sum(x, lengths):
    return torch.where(torch.arange(8) < lengths[:, None], x, 0).sum(-1)


def weighs_the_padding(x, lengths):
    return (x.float() * (torch.arange(8) < lengths[:, None])).sum(-1).to(x.dtype)


@op(scores=tensor("n 8"), k=one_of(1, 2, 3))
def choose(scores, k):
    return scores.softmax(-1).topk(k).indices.T.int()


def repeats_on_nan(scores, k):
    return choose(scores.float(), k) * scores.isfinite().all(-1)


def strays_on_nan(input, dim):
    index = input.argmax(dim)
    return index + 1000 * input.isnan().any(dim)


@kernel("neg")
def loses_the_remainder(x):
    y = x.neg().contiguous()
    share = x.numel() // torch.get_num_threads()
    y.view(-1)[share * torch.get_num_threads() :] = 0
    return y
