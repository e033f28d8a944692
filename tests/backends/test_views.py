from itertools import permutations

import pytest
import torch

from fuzzer.backends.views import as_transpose, flat_storage


@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 1, 2), (2, 2, 2), (1, 1, 5)])
def test_every_permutation_is_rebuilt_with_its_strides(shape):
    for axes in permutations(range(3)):
        tensor = torch.zeros(shape).permute(axes)
        base, found = as_transpose(tuple(tensor.shape), tensor.stride(), 0) or (
            tensor.shape,
            (0, 1, 2),
        )
        rebuilt = torch.zeros(base).permute(found)
        assert (rebuilt.shape, rebuilt.stride()) == (tensor.shape, tensor.stride())


@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [
        ((3, 4), (4, 1), 0),
        ((3, 4), (1, 3), 1),
        ((3, 4), (1, 4), 0),
        ((3, 4), (0, 1), 0),
        ((3, 1), (1, 7), 0),
        ((0, 4), (1, 1), 0),
        ((), (), 0),
    ],
)
def test_other_layouts_are_no_transposes(shape, strides, offset):
    assert as_transpose(shape, strides, offset) is None


def test_the_flat_storage_is_all_of_the_same_memory():
    memory = torch.arange(10.0)
    flat = flat_storage(memory[3:8:2])
    assert (flat.data_ptr(), flat.tolist()) == (memory.data_ptr(), memory.tolist())
