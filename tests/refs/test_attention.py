"""Attention against a loop over queries, and rotary embedding against complex products."""

import numpy as np
import pytest
import torch

from fuzzer.refs.catalogue import attention
from tests.refs.drawn import calls

SDPA, ROTARY = attention.ops.ops


def arrays(call):
    return {name: v.numpy(force=True) if torch.is_tensor(v) else v for name, v in call.items()}


def attend(query, key, value, attn_mask, is_causal, scale, **_):
    out = np.zeros((*query.shape[:-1], value.shape[-1]))
    for row in np.ndindex(query.shape[:-1]):
        *batch, head, position = row
        shared = (*batch, head * key.shape[-3] // query.shape[-3])
        logits = key[shared] @ query[row] * (scale or 1 / np.sqrt(query.shape[-1]))
        if is_causal:
            logits[position + 1 :] = -np.inf
        if attn_mask is not None:
            mask = np.broadcast_to(attn_mask, (*query.shape[:-1], len(logits)))[row]
            logits += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        if np.exp(logits).any():
            out[row] = np.exp(logits) @ value[shared] / np.exp(logits).sum()
    return out


def with_infinite_masks(count):
    for call in calls(SDPA, count):
        if (mask := call["attn_mask"]) is not None and mask.is_floating_point():
            mask[mask < 0] = -np.inf
        yield call


def test_attention_matches_a_loop():
    for call in with_infinite_masks(100):
        got = SDPA.reference(**call).numpy()
        np.testing.assert_allclose(got, attend(**arrays(call)), atol=1e-12, strict=True)


def test_flash_form_has_the_same_finite_gradients_under_infinite_masks():
    for call in with_infinite_masks(60):
        leaves = [call[name].requires_grad_() for name in ("query", "key", "value")]
        outputs = [form(*call.values()) for form in (SDPA.reference, *SDPA.facts.also)]
        plain, flash = (torch.autograd.grad(y, leaves, outputs[0].detach()) for y in outputs)
        torch.testing.assert_close(flash, plain)


def admitted(filler, mask, **changes):
    """Two batches of two queries and two keys; the results all hold `filler`."""
    ones = np.ones((2, 1, 2, 1))
    inputs = SDPA.defaults | {"query": ones, "key": ones, "value": ones, "attn_mask": mask}
    names = ("output", "grad_query", "grad_key", "grad_value")
    got, expected = dict.fromkeys(names, ones * filler), dict.fromkeys(names, ones)
    right = SDPA.facts.excuses(got, expected, inputs | changes)
    return {name: mask.ravel().astype(int).tolist() for name, mask in right.items()}


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_row_may_be_nan_and_nothing_else_may(additive):
    mask = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], bool).reshape(2, 1, 2, 2)
    mask = np.where(mask, 0, -np.inf) if additive else mask
    allowed = {"output": [1, 0, 0, 0], "grad_query": [1, 0, 0, 0]}
    assert admitted(np.nan, mask) == allowed
    assert not np.any(list(admitted(0.5, mask).values()))


@pytest.mark.parametrize("name", ["key", "value"])
def test_only_rows_that_mask_a_nan_may_differ_on_it(name):
    wild = np.array([1, np.nan, 1, 1]).reshape(2, 1, 2, 1)
    assert admitted(np.nan, None, is_causal=True, **{name: wild})["output"] == [1, 0, 0, 0]


def test_rotary_embedding_multiplies_pairs_as_complex_numbers():
    for call in calls(ROTARY, 40):
        x, cos, sin, interleaved = arrays(call).values()
        half = cos.shape[-1]
        re, im = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:half], np.s_[half:])
        turned = (x[..., re] + 1j * x[..., im]) * (cos + 1j * sin)
        expected = np.empty_like(x)
        expected[..., re], expected[..., im] = turned.real, turned.imag
        got = ROTARY.reference(**call).numpy()
        np.testing.assert_allclose(got, expected, atol=1e-14, strict=True)
