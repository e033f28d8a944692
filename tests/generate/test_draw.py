"""The search can only find what it draws."""

from itertools import islice

import numpy as np
import pytest

from fuzzer.backends.eager import torch_kernel
from fuzzer.generate.draw import decode_structure
from fuzzer.generate.layouts import ALIASING, WRITABLE, make_layout
from fuzzer.generate.structure import Space
from fuzzer.generate.values import filled
from fuzzer.kernels.binding import Declared, bind, find_op
from fuzzer.model.work import CHOICE_BYTES, Settings
from fuzzer.refs.dtypes import ANY_CASE_DTYPE
from fuzzer.refs.formats import CASE_DTYPES, FORMATS
from fuzzer.refs.rounding import round_to


def structures(op, count, direction="forward", function=None, **settings):
    found = find_op(op)
    kernel = bind(Declared(function, found, {}), "test") if function else torch_kernel(found)
    space, rng = Space(kernel, direction, Settings(**settings)), np.random.default_rng(0)
    return [decode_structure(space, rng.bytes(CHOICE_BYTES))[0] for _ in range(count)]


def cases(drawn, fills=4):
    small = [(seed, s) for seed, s in enumerate(drawn) if s.elements < 5000]
    return [draft.case for seed, s in small for draft in islice(filled(s, seed), fills)]


@pytest.fixture(scope="module")
def unary():
    return structures("sin", 800, dtypes=CASE_DTYPES)


def test_every_size_class_is_drawn(unary):
    shapes = [s.metas["input"].shape for s in unary]
    sizes = {size for shape in shapes for size in shape}
    assert {len(shape) for shape in shapes} == set(range(7))
    assert {0, 1, 13, 63, 64, 65} <= sizes
    assert any(shape[-1:] > (65535,) for shape in shapes)
    assert any(len(shape) > 1 and shape[0] > 65535 for shape in shapes)


def test_every_layout_dtype_and_form_is_drawn(unary):
    assert {s.layout_kind for s in unary} == {*WRITABLE, *ALIASING, "0-dim", "empty"}
    assert {s.dtype for s in unary} == set(CASE_DTYPES)
    assert any(s.inplace for s in unary)
    assert {s.layouts["out"].kind for s in unary if "out" in s.metas} == set(WRITABLE)


def test_most_cases_are_ordinary_and_the_rest_reach_the_specials(unary):
    drawn = cases(unary)
    values = np.concatenate([case.tensors["input"].values.ravel() for case in drawn])
    assert 0.8 < np.mean([case.is_ordinary for case in drawn]) < 0.95
    assert np.isnan(values).any()
    assert {np.inf, -np.inf, FORMATS["float32"].smallest_subnormal} <= set(
        values[~np.isnan(values)]
    )


def test_values_are_exact_in_their_dtype_and_agree_where_they_alias(unary):
    for case in cases(unary[:300], fills=2):
        x = case.tensors["input"]
        assert np.array_equal(x.values, round_to(x.values, FORMATS[x.dtype]), equal_nan=True)
        places = sum(i * s for i, s in zip(np.indices(x.shape), x.layout.strides, strict=True))
        storage = np.zeros(x.layout.span(x.shape))
        storage[places] = x.values
        assert np.array_equal(storage[places], x.values, equal_nan=True) or not x.values.size


@pytest.mark.parametrize("kind", WRITABLE)
def test_a_writable_layout_gives_each_element_a_place_of_its_own(kind):
    for shape in [(5,), (3, 1, 4), (2, 3, 4, 5)]:
        for twist in range(24):
            strides = make_layout(kind, twist, shape).strides
            places = sum(i * s for i, s in zip(np.indices(shape), strides, strict=True))
            assert len(np.unique(places)) == places.size


def test_torch_gets_its_other_dtypes_now_and_then():
    dtypes = [s.dtype for s in structures("add", 600)]
    assert set(dtypes) == set(ANY_CASE_DTYPE)
    assert 0.7 < np.isin(dtypes, CASE_DTYPES).mean() < 0.9


def test_each_tensor_has_a_layout_of_its_own():
    drawn = structures("mul", 200, "backward")
    plain = {tuple(layout.kind == "contiguous" for layout in s.layouts.values()) for s in drawn}
    assert len(plain) == 8


def test_a_backend_gets_broadcasting_scalars_and_promotion():
    pairs = [(s.metas["input"], s.metas["other"], s) for s in structures("add", 300)]
    assert any(b.as_scalar for _, b, _ in pairs)
    assert any(a.shape != b.shape and not b.as_scalar for a, b, _ in pairs)
    assert any(
        s.result_dtype == "float32" and {a.dtype, b.dtype} == {"float16", "bfloat16"}
        for a, b, s in pairs
    )


def test_a_users_kernel_gets_only_what_its_signature_takes():
    drawn = structures("layer_norm", 100, function=lambda x, shape, eps, bias=None: None)
    assert {tuple(s.metas) for s in drawn} == {("input",), ("input", "bias")}
    assert all("eps" in s.arguments and s.dtype != "float64" for s in drawn)


def test_dependent_inputs_share_their_dimension():
    drawn = [s.metas for s in structures("square_root_divide", 60, "backward")]
    assert all(metas["scale"].shape == metas["data"].shape[:1] for metas in drawn)
    assert {metas["scale"].dtype for metas in drawn} == {"float32", "int32", "int64"}
    assert all(metas["data"].grad and not metas["scale"].grad for metas in drawn)


def test_the_memory_limit_bounds_every_case():
    assert max(s.elements for s in structures("matmul", 200, case_memory_bytes=2**20)) <= 2048


def test_offsets_pass_two_to_the_31_only_on_request(unary):
    def spans(drawn):
        return [s.layouts["input"].span(s.metas["input"].shape) for s in drawn]

    assert max(spans(unary)) < 2**24
    assert max(spans(structures("sin", 200, huge_offsets=True))) > 2**31


@pytest.mark.parametrize("op", ["group_norm", "conv2d", "max_pool2d"])
def test_images_are_often_channels_last(op):
    images = [s for s in structures(op, 600) if s.metas["input"].ndim == 4]
    kinds = [s.layouts["input"].kind for s in images]
    assert kinds.count("channels_last") > 2 * kinds.count("stepped") > 0


def test_an_op_that_subtracts_the_mean_often_gets_a_large_one():
    def share(op):
        inputs = [case.tensors["input"].values for case in cases(structures(op, 200))]
        with np.errstate(all="ignore"):
            return np.mean([abs(x.mean()) > 4 * x.std() > 0 for x in inputs if x.size > 8])

    assert share("var") > 1.5 * share("sum") > 0
