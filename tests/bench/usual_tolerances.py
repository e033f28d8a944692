"""Says which planted inference bugs their family's usual test would catch.

python -m tests.bench.usual_tolerances

A test has contiguous `randn` inputs in bfloat16 and uses the op's options. It compares the faulty
kernel with the sound one, at a round length and at an odd one.
"""

import torch
from torch import randn
from torch.nn import functional

from tests.inference import quantized
from tests.inference.families import BUGS, SOUND

HALF = torch.bfloat16
LENGTHS = (256, 213)


def half(*shape):
    return randn(shape).to(HALF)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def routing(n):
    weights, ids = randn(n, 8).softmax(1).topk(2)
    return weights, ids.int()


def block_scaled(n):
    blocks = -(-8 * n // 128)
    scales = (randn(rows, blocks).abs() / 20 + 0.5 for rows in (64, 2))
    return *(quantized.to_fp8(randn(rows, 8 * n)) for rows in (64, 256)), *scales, HALF


def nvfp4(n):
    x = half(n, 1024)
    return x, (448 * 6 / x.float().abs().max()).reshape(1)


INPUTS = {
    "varlen_attention": lambda n: (*half(3, 2 * n, 4, 64), *[ints(0, n, 2 * n)] * 2, n, n),
    "paged_attention": lambda n: (
        *(half(2, 1, 8, 64), *half(2, 32, 16, 2, 64), ints(n, n), torch.randperm(32).view(2, 16)),
        *(None, True, (63, 0)),
    ),
    "gated_delta_rule": lambda n: (
        *(half(1, n, 4, 64), functional.normalize(half(1, n, 4, 64), dim=-1), half(1, n, 4, 64)),
        *(functional.logsigmoid(randn(1, n, 4)), half(1, n, 4).sigmoid()),
        *(None, randn(1, 4, 64, 64), True),
    ),
    "causal_conv1d": lambda n: (half(2, 64, n), half(64, 4), half(64)),
    "topk_softmax": lambda n: (half(n, 64), 8),
    "fused_experts": lambda n: (half(n, 64), half(8, 256, 64), half(8, 64, 128), *routing(n)),
    "nvfp4_quantize": nvfp4,
    "mxfp8_quantize": lambda n: (half(n, 1024),),
    "scaled_fp8_quant": lambda n: (half(n, 1024),),
    "block_scaled_mm": block_scaled,
    "fused_add_rms_norm": lambda n: (*half(2, 16, 16 * n), half(16 * n), 1e-6),
    "top_k_top_p_sampling": lambda n: (randn(n).softmax(0).expand(100_000, n), n // 2, 0.9),
    "rotary_embedding_inplace": lambda n: (
        *(torch.arange(n), half(n, 8, 64), half(n, 2, 64), 64),
        *(half(n, 32).clamp(-1, 1), True),
    ),
}


def results(kernel, given):
    given = [x.clone() if torch.is_tensor(x) else x for x in given]
    returned = kernel(*given)
    if returned is None:
        return [x.float() for x in given if torch.is_tensor(x)]
    return returned if isinstance(returned, tuple) else (returned,)


def cosine(a, b):
    return functional.cosine_similarity(a.double().flatten(), b.double().flatten(), 0)


def is_accepted(entry, sound, given):
    got, right = results(entry.kernel, given), results(sound, given)
    if entry.op.endswith(("quantize", "quant")):
        whole = entry.op == "scaled_fp8_quant"
        got, right = (
            [codes.float() * scale if whole else quantized.dequantized(codes, scale)]
            for codes, scale in (got, right)
        )
    if entry.family == "sampling":
        return cosine(*(x[0].bincount(minlength=len(given[0][0]) + 1) for x in (got, right))) > 0.99
    pairs = [(a.float(), b.float()) for a, b in zip(got, right, strict=True)]
    if entry.family == "attention":
        wide = [x.float() if getattr(x, "dtype", None) == HALF else x for x in given]
        exact = results(sound, wide)[0]
        return (got[0] - exact).abs().max() <= 2 * (right[0] - exact).abs().max()
    tests = {
        "scans": lambda a, b: (a - b).norm() / b.norm() < 0.005,
        "experts": lambda a, b: torch.isclose(a, b, rtol=0.85, atol=0).float().mean() >= 0.79,
        "fp4": lambda a, b: cosine(a, b) > 0.97,
        "fp8": lambda a, b: (a - b).abs().mean() / b.abs().mean() < 1e-3,
        "norm": lambda a, b: torch.allclose(a, b, rtol=0.01, atol=0.01),
        "rotary": lambda a, b: torch.allclose(a, b, rtol=0.01, atol=0.01),
    }
    return all(tests[entry.family](a, b) for a, b in pairs)


def main():
    for name, entry in BUGS.items():
        sound = next(
            own.kernel
            for label, own in SOUND.items()
            if own.op == entry.op and not label.endswith(("recurrent", "race"))
        )
        torch.manual_seed(0)
        words = (
            "missed" if is_accepted(entry, sound, INPUTS[entry.op](n)) else "caught"
            for n in LENGTHS
        )
        print(f"| {name} | {entry.report} | {' | '.join(words)} |")


if __name__ == "__main__":
    main()
