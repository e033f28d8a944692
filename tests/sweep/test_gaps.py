"""What a sweep leaves out around the inputs on which a kernel stops."""

import pytest

from fuzzer.refs.formats import FORMATS
from fuzzer.sweep.queue import next_gap


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_kernel_that_stops_on_every_negative_input_costs_few_gaps_and_no_positive_one(
    dtype, step
):
    fmt, gaps = FORMATS[dtype], []
    negative = range(2 ** (fmt.bits - 1), 2**fmt.bits)
    at = negative[::step][0]
    while at in negative:
        gaps.append(gap := next_gap(fmt, gaps, range(at, at + 1)))
        assert at in gap and gap[0] in negative and gap[-1] in negative
        assert len(gaps) <= 10
        at = gap[::step][-1] + step


def test_inputs_far_apart_are_left_out_alone():
    one, far = range(0x3F800000, 0x3F800001), range(0x44000000, 0x44000001)
    assert next_gap(FORMATS["float32"], [one], far) == far
