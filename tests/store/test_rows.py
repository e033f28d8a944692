"""A failure comes back from its Parquet file bit for bit."""

import math
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest

from fuzzer.model.case import Layout, Operand
from fuzzer.model.verdict import Mismatch, Verdict
from fuzzer.refs.encoding import bits_dtype, decode
from fuzzer.refs.formats import FORMATS
from fuzzer.store.folder import Folder
from fuzzer.store.rows import failure_row, row_failure
from tests.store.made import case_of, failure, operand

DTYPES = [*FORMATS, "int64", "int32", "bool"]


def exactly(value):
    """Equal only where NaN payloads, signs of zero and types are."""
    if is_dataclass(value):
        return {field.name: exactly(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return [(key, exactly(item)) for key, item in value.items()]
    if isinstance(value, tuple):
        return tuple(map(exactly, value))
    return repr(value) if isinstance(value, bool | float) else value


@pytest.fixture
def round_trip(tmp_path):
    def round_trip(original):
        Folder.create(str(tmp_path)).append("failures", [failure_row(original)])
        (row,) = Folder.open(str(tmp_path)).read("failures").to_pylist()
        return row_failure(row)

    return round_trip


def patterns(dtype):
    """All of a narrow type's values, or a sample with both zeros and NaNs that have payloads."""
    width = bits_dtype(dtype)
    top = 2 if dtype == "bool" else 2 ** (8 * width.itemsize)
    if top <= 2**16:
        return decode(np.arange(top).astype(width), dtype)
    ends = np.array([0, 1, top // 2 - 2, top // 2, top - 2, top - 1], width)
    sample = np.random.default_rng(0).integers(top, size=4090, dtype=width)
    return decode(np.concatenate([ends, sample]), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_value_of_every_dtype(round_trip, dtype):
    values = patterns(dtype)
    wide = np.resize(patterns("float64"), values.shape)
    mismatch = Mismatch(dtype, values, wide, wide, (1,), math.inf, 1.5, math.nan, 0.0, math.nan)
    original = replace(
        failure(case=case_of(Operand(dtype, values, Layout("contiguous", (1,))))),
        verdict=Verdict("failed", "nan", "edge", "output", mismatch=mismatch),
    )
    assert exactly(round_trip(original)) == exactly(original)


@pytest.mark.parametrize(
    "x",
    [
        operand(-0.0),
        operand(2.5, "bfloat16", as_scalar=True),
        operand(np.empty((3, 0, 2)), "float16"),
        operand([-np.inf, np.nan], grad=True, masks=True),
        replace(operand(np.ones((23, 1, 13, 1))), layout=Layout("padded", (520, 260, 20, 1), 7)),
        replace(operand(np.arange(6).reshape(2, 3).T), layout=Layout("huge", (1, 2**33))),
        replace(operand(np.ones((2, 2))), layout=Layout("expanded", (0, 0))),
    ],
    ids=["0-dim", "scalar", "empty", "flags", "as_strided", "transposed", "expanded"],
)
def test_shapes_and_layouts(round_trip, x):
    original = failure(case=case_of(x))
    assert exactly(round_trip(original)) == exactly(original)


def test_arguments_and_earlier_calls(round_trip):
    arguments = {"dim": (0, -1), "none": None, "keep": True, "p": -math.inf, "eps": 1e-5}
    arguments |= {"zero": -0.0, "one": 1, "whole": 1.0, "dtype": "float16", "no_axes": ()}
    earlier = case_of(operand([1], "float16"), "float16", poison=1), case_of(operand([[2], [3]]))
    case = case_of(operand([4]), arguments=arguments, inplace=True, earlier=earlier)
    assert exactly(round_trip(failure(case=case))) == exactly(failure(case=case))


def test_a_failure_without_values_and_a_message_that_is_not_utf_8(round_trip):
    verdict = Verdict("failed", "exception", "error", "OSError", message="é \0 \udc80")
    back = round_trip(replace(failure(), verdict=verdict))
    assert back.verdict.mismatch is None
    assert back.verdict.message == "é \0 ?"
    assert back.finding == replace(failure(), verdict=verdict).finding
