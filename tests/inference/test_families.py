"""Each inference op against kernels that were written apart from its reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fuzzer import check
from fuzzer.backends.eager import has_kernel
from fuzzer.refs.catalogue import catalogue
from tests.inference import attention
from tests.inference.families import BUGS, SOUND
from tests.oracle.cases import make_case, operand, outcome_of

pytestmark = pytest.mark.filterwarnings("ignore:.*unfinished plan")

QUICKLY = {"direction": "forward", "dtypes": "float32", "cases": 20}
# So that few cases will do. tests/bench/score_inference.py gives a check no such help.
NEEDS = {
    "paged_attention-stale_values": {"cases": 300, "sizes": (1, 3), "layout": "aligned"},
    "paged_attention-no_window": {"sizes": {"queries": 1}, "cases": 60},
    "gated_delta_rule-no_tail_decay": {"fixed": {"output_final_state": True}},
    "gated_delta_rule-factored_decay": {"sizes": {"time": 32}},
    "topk_softmax-repeated_expert": {"cases": 150},
    "nvfp4_quantize-subnormal_scale": {"values": {"input": (0, 0.1), "global_scale": (0.25, 1)}},
    "mxfp8_quantize-zero_scale": {"values": (0, 0)},
    "block_scaled_mm-no_tail": {"sizes": {"k": 130}},
    "block_scaled_mm-scales_of_first_slice": {"sizes": {"k": 1152}},
    "block_scaled_mm-transposed_scales": {"sizes": {"k": 256}},
    "fused_add_rms_norm-half_sum": {"sizes": {"hidden": 16384}, "dtypes": "bfloat16"},
    "top_k_top_p_sampling-unscaled_last": {"sizes": {"batch": 256}, "cases": 60},
    "top_k_top_p_sampling-one_draw": {"sizes": {"batch": 256}},
    "rotary_embedding_inplace-stride_of_query": {"cases": 60},
    "rotary_embedding_inplace-packed_rows": {"cases": 60},
    "fused_add_rms_norm-packed_rows": {"cases": 60},
    "scaled_fp8_quant-no_clamp": {"cases": 60},
}
WORDS = {"fused_experts-wrapped_id": "(?s)topk_ids is -1.*cause +logic"}


def test_every_op_that_torch_lacks_has_a_kernel_here():
    lacking = {name for name, op in catalogue().items() if not has_kernel(op)}
    assert lacking <= {entry.op for entry in SOUND.values()}


@pytest.mark.parametrize("entry", SOUND.values(), ids=list(SOUND))
def test_a_sound_kernel_passes(entry):
    cases = 80 if entry.family == "sampling" else 40  # few rows that keep all tokens prove nothing
    summary = check(entry.kernel, entry.op, cases=cases, seed=0, out=None, **entry.limits)
    assert summary.verdicts["passed"] >= 8


def test_splits_may_be_merged_by_a_logsumexp_that_has_lost_its_last_digits():
    ones = np.ones((1024, 1, 1, 1))
    case = make_case(
        "paged_attention",
        q=[[[[646203.3]]]],
        k_cache=ones,
        v_cache=ones,
        cache_seqlens=operand([1024], "int32"),
        block_table=operand([range(1024)], "int32"),
    )
    kernel = attention.paged()
    got = kernel(
        *(torch.tensor(t.values).to(getattr(torch, t.dtype)) for t in case.tensors.values())
    )
    assert abs(got.item() - 1) > 1e-3
    assert outcome_of(kernel, case) != "error"
    assert (
        outcome_of(kernel, replace(case, tensors=case.tensors | {"q": operand([[[[1]]]])}))
        == "passed"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_fails(name):
    entry = BUGS[name]
    with pytest.raises(AssertionError, match=WORDS.get(name)):
        check(entry.kernel, entry.op, seed=0, out=None, **QUICKLY | NEEDS.get(name, {}))
