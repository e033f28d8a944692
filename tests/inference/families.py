"""For each family of inference kernels, sound ones, and bugs after public reports."""

from typing import Any, NamedTuple

from tests.inference import attention, experts, layers, quantized, scans


class Entry(NamedTuple):
    family: str
    op: str
    kernel: Any
    report: str = ""  # of a bug
    limits: dict = {}  # noqa: RUF012


def _planted(family, op, make, **reports):
    return {
        f"{op}-{flaw}": Entry(family, op, make(flaw=flaw), report)
        for flaw, report in reports.items()
    }


def _sound(family, *kernels):
    return {
        op + "".join(f"-{word}" for word in words): Entry(family, op, kernel)
        for op, kernel, *words in kernels
    }


SOUND = {
    **_sound(
        "attention",
        ("varlen_attention", attention.varlen()),
        ("paged_attention", attention.paged()),
        ("merge_attn_states", attention.merge_states),
        ("reshape_and_cache", attention.write_cache),
    ),
    **_sound(
        "scans",
        ("gated_delta_rule", scans.delta_rule(chunked=False), "recurrent"),
        ("gated_delta_rule", scans.delta_rule(chunked=True), "chunked"),
        ("selective_scan", scans.parallel_scan),
        ("causal_conv1d", scans.convolution()),
    ),
    **_sound(
        "experts",
        ("topk_softmax", experts.router()),
        ("fused_experts", experts.experts()),
        ("grouped_mm", quantized.grouped_product),
    ),
    **_sound(
        "fp4",
        ("mxfp8_quantize", quantized.mx_quantizer(8)),
        ("mxfp4_quantize", quantized.mx_quantizer(4)),
        ("nvfp4_quantize", quantized.nvfp4_quantizer()),
        ("mxfp4_dequantize", quantized.mxfp4_dequantize),
        ("mxfp8_mm", quantized.mx_product),
        ("mxfp4_mm", quantized.mx_product),
        ("nvfp4_mm", quantized.nvfp4_product),
    ),
    **_sound(
        "fp8",
        ("block_scaled_mm", quantized.block_product()),
        ("block_dequantize_fp8", quantized.block_dequantize),
        ("scaled_mm", quantized.scaled_mm),
        ("scaled_int8_mm", quantized.scaled_mm),
        ("weight_int4_mm", quantized.int4_product),
        ("weight_int8_mm", quantized.int8_product),
        ("scaled_fp8_quant", quantized.fp8_quantizer()),
        ("per_token_group_quant_fp8", quantized.group_quantizer),
        ("scaled_int8_quant", quantized.int8_quantizer),
    ),
    "block_scaled_mm-14_bits": Entry(
        "fp8", "block_scaled_mm", quantized.block_product(14), limits={"accumulator_bits": 14}
    ),
    **_sound(
        "norm",
        ("fused_add_rms_norm", layers.add_norm(rounds=True), "rounded"),
        ("fused_add_rms_norm", layers.add_norm(rounds=False), "wide"),
        ("gemma_fused_add_rms_norm", layers.add_norm(rounds=False, offset=1)),
        ("fused_linear_cross_entropy", layers.chunked_loss),
    ),
    **_sound(
        "sampling",
        ("top_k_top_p_sampling", experts.sampler(by_race=True), "race"),
        ("top_k_top_p_sampling", experts.sampler(by_race=False), "inverse"),
    ),
    **_sound(
        "rotary",
        ("apply_rotary_emb", layers.rotary_in_float32),
        ("rotary_embedding_inplace", layers.rotary()),
    ),
}

BUGS = {
    **_planted("attention", "varlen_attention", attention.varlen, padding_in_sum="flashinfer 3716"),
    **_planted(
        "attention",
        "paged_attention",
        attention.paged,
        stale_values="vllm 47305",
        no_window="mistral.rs 2094",
    ),
    **_planted(
        "scans",
        "gated_delta_rule",
        lambda flaw: scans.delta_rule(True, flaw),
        no_tail_decay="flashinfer 4311",
        factored_decay="executorch 21417",
    ),
    **_planted("scans", "causal_conv1d", scans.convolution, no_bias="tilelang-ascend 926"),
    **_planted("experts", "topk_softmax", experts.router, repeated_expert="vllm 39391"),
    **_planted(
        "experts",
        "fused_experts",
        experts.experts,
        wrapped_id="vllm 46408",
        unwritten_slots="vllm 46408",
    ),
    **_planted(
        "fp4",
        "nvfp4_quantize",
        quantized.nvfp4_quantizer,
        subnormal_scale="flashinfer 3932",
        inverted="flashinfer 3932",
    ),
    **_planted(
        "fp4",
        "mxfp8_quantize",
        lambda flaw: quantized.mx_quantizer(8, flaw),
        zero_scale="flashinfer 2441",
    ),
    **_planted(
        "fp8",
        "block_scaled_mm",
        quantized.block_product,
        no_tail="FBGEMM 6159",
        scales_of_first_slice="cutlass 3537",
        transposed_scales="flashinfer 2147",
    ),
    **_planted(
        "norm",
        "fused_add_rms_norm",
        lambda flaw: layers.add_norm(True, 0, flaw),
        stale_residual="flashinfer 2385",
        half_sum="sglang 27540",
        packed_rows="exllamav2 554",
    ),
    **_planted(
        "sampling",
        "top_k_top_p_sampling",
        lambda flaw: experts.sampler(False, flaw),
        unscaled_padding="flashinfer 3624",
        unscaled_last="flashinfer 2438",
        one_draw="TensorRT-Edge-LLM 211",
    ),
    **_planted(
        "rotary",
        "rotary_embedding_inplace",
        layers.rotary,
        packed_rows="vllm 17091",
        whole_head="vllm 43676",
        stride_of_query="sglang 20598",
    ),
    **_planted(
        "fp8", "scaled_fp8_quant", quantized.fp8_quantizer, scale_off="", truncates="", no_clamp=""
    ),
}
