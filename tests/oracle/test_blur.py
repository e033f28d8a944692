"""The error that `blurred` adds to a mean, a bias and a variance."""

from dataclasses import replace

import torch

from fuzzer.oracle.noise import Noise, Rounding
from fuzzer.refs.annotations import blurred
from fuzzer.refs.formats import FLOAT32

NOISE = Noise(relative=0, underflow=0, accumulated=1e-7, compute=FLOAT32)
LUCKY = replace(NOISE, accumulated=0, lucky=True)


def blur(value, noise, **options):
    values = torch.full((256,), value, dtype=torch.float64)
    magnitude = torch.full_like(values, 1e7)
    with Rounding(noise, 0, False, {}):
        result = blurred(values, magnitude, **options)
    return float(result.min()), float(result.max())


def test_a_signed_value_moves_as_far_down_as_up():
    for value in (0.0, 0.01, -0.01):
        low, high = blur(value, NOISE)
        assert -1 <= low - value < -0.9 and 0.9 < high - value <= 1


def test_a_sample_with_exact_statistics_leaves_a_signed_value_alone():
    assert blur(-0.01, LUCKY) == (-0.01, -0.01)


def test_a_variance_stays_positive_and_may_be_lost_whole():
    low, high = blur(0.01, NOISE, is_variance=True)
    assert (low, high > 0.9) == (0, True)
    assert blur(0.01, LUCKY, is_variance=True) == (0, 0)
