import ctypes

import numpy as np
import pytest
import torch

from fuzzer.execute.buffers import Guarded
from fuzzer.model.case import Layout
from fuzzer.refs.encoding import encode

CPU = torch.device("cpu")


def guarded(shape, strides, offset=0, dtype="float32", poison=0):
    values = np.arange(float(np.prod(shape))).reshape(shape) % 200
    layout = Layout("as_strided", strides, offset)
    return Guarded(encode(values, dtype), shape, dtype, layout, poison, CPU), values


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32"])
@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [((23, 1, 13, 1), (520, 260, 20, 1), 0), ((2, 3), (1, 2), 5), ((), (), 1), ((0, 4), (4, 1), 0)],
)
def test_the_kernel_gets_the_very_layout_and_values(shape, strides, offset, dtype):
    buffer, values = guarded(shape, strides, offset, dtype)
    tensor = buffer.tensor
    assert (tensor.shape, tensor.stride(), tensor.storage_offset()) == (shape, strides, offset)
    assert np.array_equal(tensor.double().numpy(), values)
    assert buffer.damage() is None


def test_a_plain_tensor_is_aligned_as_torch_aligns_it():
    assert guarded((3,), (1,), dtype="float16")[0].tensor.data_ptr() % 64 == 0


def test_the_gaps_hold_nan_or_a_large_number():
    first, second = (guarded((2,), (2,), poison=p)[0].tensor.as_strided((3,), (1,)) for p in (0, 1))
    assert first[1].isnan()
    assert 1e4 < second[1] < 1e5


def test_a_write_before_the_storage_is_seen():
    buffer, _ = guarded((2,), (1,))
    ctypes.memset(buffer.tensor.data_ptr() - 4, 0, 4)
    assert buffer.damage() == "outside"


def test_an_offset_past_two_to_the_31_touches_little_memory():
    buffer, values = guarded((3,), (2**30 + 1,), dtype="float16")
    assert buffer.tensor.tolist() == values.tolist()
    assert buffer.damage() is None
    buffer.tensor[2] = 9
    assert buffer.damage() == "inside"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_an_unmasked_load_and_store_are_seen_though_they_only_move_poison(dtype):
    def one_too_long(buffer):
        return buffer.tensor.as_strided((3,), (1,))

    layout = Layout("contiguous", (1,))
    x, y = (Guarded(0, (2,), dtype, layout, 0, CPU, serial) for serial in (0, 1))
    assert one_too_long(x)[2].isnan()
    one_too_long(y).copy_(one_too_long(x))
    one_too_long(x).mul_(2)
    assert (x.damage(), y.damage()) == ("outside", "outside")
