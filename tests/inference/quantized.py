"""Quantizers and quantized products. A `flaw` plants a bug."""

import torch

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def to_fp8(x):
    return x.clamp(-448, 448).to(E4M3)


def to_fp4(x):
    size = x.abs()
    code = sum(size > edge for edge in (0.25, 1.25, 2.5, 5))  # ties go to the even code
    code = code + sum(size >= edge for edge in (0.75, 1.75, 3.5)) + 8 * (x < 0)
    return (code[:, ::2] + 16 * code[:, 1::2]).to(torch.uint8)


def from_fp4(packed):
    codes = torch.stack([packed % 16, packed // 16], -1).flatten(1).long()
    return FP4[codes % 8] * (1 - 2 * (codes // 8))


def _blocks(x, size):
    blocks = x.float().reshape(len(x), -1, size)
    return blocks, blocks.abs().amax(-1, True)


def fp8_quantizer(flaw=None):
    def scaled_fp8_quant(input, scale=None, use_per_token_if_dynamic=False):
        x = input.float()
        if scale is None:
            peak = x.abs().amax(1, True) if use_per_token_if_dynamic else x.abs().max().reshape(1)
            scale = (peak / (434.9 if flaw == "scale_off" else 448)).clamp(min=1 / (448 * 512))
        scaled = x * (1 / scale)
        if flaw == "truncates":
            scaled = (scaled.contiguous().view(torch.int32) & -(2**20)).view(torch.float32)
        if flaw == "no_clamp":
            return scaled.masked_fill(scaled.abs() > 464, torch.nan).to(E4M3), scale.clone()
        return to_fp8(scaled), scale.clone()

    return scaled_fp8_quant


def group_quantizer(input, group_size):
    blocks, peak = _blocks(input, group_size)
    scale = peak.clamp(min=1e-10) * (1 / 448)
    return to_fp8(blocks / scale).view(input.shape), scale[..., 0]


def int8_quantizer(input):
    peak = input.float().abs().amax(1, True).clamp(min=1e-10)
    return (input * (127 / peak)).round().to(torch.int8), peak / 127


def mx_quantizer(bits, flaw=None):
    def mx_quantize(input, scale_rounding="floor"):
        blocks, peak = _blocks(input, 32)
        top, top_exponent = (448, 8) if bits == 8 else (6, 2)
        exponent = (peak.view(torch.int32) >> 23) - top_exponent
        if scale_rounding == "ceil":
            exponent = (peak / top).view(torch.int32) + 0x7FFFFF >> 23
        scale = exponent.clamp(0, 254).to(torch.uint8).view(E8M0)
        factor = (exponent << 23).view(torch.float32) if flaw == "zero_scale" else scale.float()
        scaled = (blocks / factor.clamp(min=0)).reshape(input.shape)
        return to_fp8(scaled) if bits == 8 else to_fp4(scaled), scale[..., 0]

    return mx_quantize


def nvfp4_quantizer(flaw=None):
    def nvfp4_quantize(input, global_scale):
        blocks, peak = _blocks(input, 16)
        scale = to_fp8(global_scale * (peak * (1 / 6)))
        value = scale.float()
        if flaw == "subnormal_scale":  # its bits are read with a leading 1
            value = torch.where((value > 0) & (value < 2**-6), 2**-7 + value / 2, value)
        factor = value / global_scale if flaw == "inverted" else global_scale / value
        return to_fp4((blocks * factor.masked_fill(value == 0, 0)).flatten(1)), scale[..., 0]

    return nvfp4_quantize


def _cut(x, bits):
    return (x.view(torch.int32) & -(2 ** (24 - bits))).view(torch.float32)


def block_product(bits=24, flaw=None):
    def block_scaled_mm(a, b, scale_a, scale_b, out_dtype):
        """Within 128, sums keep `bits`. They are then scaled and added in float32."""
        acc, k = torch.zeros(len(a), len(b)), a.shape[1]
        if flaw == "transposed_scales":
            scale_a = scale_a.reshape(scale_a.shape[::-1]).T
        count = max(k // 128, 1) if flaw == "no_tail" else scale_a.shape[1]
        for block in range(count):
            part = torch.zeros_like(acc)
            for start in range(128 * block, min(128 * block + 128, k), 32):
                x, y = (t[:, start : start + 32].float() for t in (a, b))
                part = _cut(part + x @ y.T, bits)
            at = block % 8 if flaw == "scales_of_first_slice" else block
            rows = torch.arange(len(b)) // 128
            acc += part * scale_a[:, at, None] * scale_b[rows, at]
        return acc.to(out_dtype)

    return block_scaled_mm


def scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    acc = a.float() @ b.float() if a.is_floating_point() else (a.long() @ b.long()).float()
    return (scale_a * (scale_b * acc) + (0 if bias is None else bias)).to(out_dtype)


def dequantized(codes, scale):
    values = from_fp4(codes) if codes.dtype == torch.uint8 else codes.float()
    return (values.view(*scale.shape, -1) * scale.float()[..., None]).flatten(1)


def mx_product(a, b, scale_a, scale_b, out_dtype):
    left, right = dequantized(a.contiguous(), scale_a), dequantized(b.contiguous(), scale_b)
    return (left @ right.T).to(out_dtype)


def nvfp4_product(a, b, scale_a, scale_b, alpha, out_dtype):
    return (mx_product(a, b, scale_a, scale_b, torch.float32) * alpha).to(out_dtype)


def mxfp4_dequantize(input, scale, out_dtype):
    return dequantized(input, scale).to(out_dtype)


def block_dequantize(weight, scale, out_dtype):
    rows, columns = (torch.arange(n) // 128 for n in weight.shape)
    return (weight.float() * scale[rows[:, None], columns]).to(out_dtype)


def int4_product(input, weight, group_size, scale, zero_points=None):
    codes = torch.stack([weight % 16, weight // 16], -1).view(*scale.shape, group_size).float()
    zeros = 8 if zero_points is None else zero_points[..., None]
    weights = ((codes - zeros) * scale[..., None]).to(input.dtype).flatten(1)
    return (input.float() @ weights.float().T).to(input.dtype)


def int8_product(input, weight, scale):
    return (input.float() @ weight.float().T * scale).to(input.dtype)


def grouped_product(input, mat2, offs):
    parts = zip(input.tensor_split(offs[:-1].tolist()), mat2, strict=True)
    return torch.cat([rows.float() @ weight.float() for rows, weight in parts]).to(input.dtype)
