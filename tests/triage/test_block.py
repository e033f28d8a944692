import re
from dataclasses import replace

import numpy as np
import pytest

from fuzzer.model.case import Layout
from fuzzer.refs.encoding import bits_dtype, decode
from fuzzer.refs.formats import CASE_DTYPES, FORMATS
from fuzzer.refs.rounding import round_to
from fuzzer.store.rows import failure_row
from fuzzer.triage.block import details, dump, headline, printable
from fuzzer.triage.findings import group
from tests.store.made import case_of, failure, operand


def block(made):
    (finding,) = group([{"id": "1", **failure_row(made)}], {made.finding: 1212})
    return [headline(finding), *details(finding, made)]


def test_the_block():
    x = replace(operand([-1, -2, -3]), layout=Layout("stepped", (2,), 1))
    made = failure("when strided", case=case_of(x, arguments={"dim": -1}))
    assert block(made) == [
        f"ERROR {made.finding}  abs: wrong values when strided  (float32)",
        "  kernel    k.py:f, forward",
        "  smallest  input = float32[3], strides (2,), offset 1: -1, -2, -3",
        "            dim=-1",
        "  worst     output[0] = -1, expected 1 (512 ULP, 128x what rounding explains)",
        "  wrong     everywhere, in all 3 elements",
        "  passes    when input is contiguous",
        "  seen      1,212 times; reproduces 9/10 on cpu",
    ]


@pytest.mark.parametrize(
    ("values", "shown"),
    [([7, 7], "[2]: all 7"), ([0.0, -0.0], "[2]: 0, -0"), (np.nan, "[]: nan"), ([], "[0]")],
)
def test_values_in_brief(values, shown):
    assert block(failure(case=case_of(operand(values))))[2].endswith(f"float32{shown}")


@pytest.mark.parametrize("dtype", CASE_DTYPES)
def test_a_dump_has_every_value_and_each_reads_back_exactly(dtype):
    values = decode(np.frombuffer(np.random.default_rng(0).bytes(9600), bits_dtype(dtype)), dtype)
    text = dump(failure(case=case_of(operand(values.reshape(3, -1), dtype))))[0]
    numbers = np.array(re.findall(r"[^\s\[\],]+", text.partition("\n")[2]), float)
    np.testing.assert_array_equal(round_to(numbers, FORMATS[dtype]), values)


def test_nothing_that_a_terminal_obeys_gets_through():
    assert printable("é \x1b[2J\x9b\r\n\u202e\udc80") == r"é \x1b[2J\x9b\r\n\u202e\udc80"
    assert "\x1b" not in "".join(block(failure("\x1b]0;title\x07")))
