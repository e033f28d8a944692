"""Kernels with two independent faults, which should give two findings in each direction."""

import torch
import torch.nn.functional as F
from scaffold import BOTH, FORWARD, as_rows, double, load_flat, planted, right, with_values


@planted("layout+argument", FORWARD)
def two_leaky_relu__strides_and_slope_ignored(x, negative_slope=0.01):
    return with_values(right(F.leaky_relu, x, negative_slope), right(F.leaky_relu, load_flat(x)))


@planted("size+values", BOTH)
def two_sum__long_row_cut_and_terms_clamped(x, dim=None, keepdim=False):
    """Only the first 64 terms count, and each passes through a cast that saturates at 65,504."""
    rows, shape = as_rows(double(x), dim, keepdim)
    terms = torch.where(rows.isfinite(), rows.clamp(-65504, 65504), rows)
    return terms[:, :64].sum(1).reshape(shape).to(x.dtype)
