import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from fuzzer.refs.catalogue import indexing
from tests.refs.plain import assert_matches


def moved(at, dim, position):
    at = list(at)
    at[dim] = position
    return tuple(at)


def gather(input, dim, index):
    picked = [input[moved(at, dim, i)] for at, i in np.ndenumerate(index)]
    return np.reshape(picked, index.shape)


def index_select(input, dim, index):
    return np.take(input, index, dim)


def scatter_add(input, dim, index, src):
    result = input.copy()
    for at, i in np.ndenumerate(index):
        result[moved(at, dim, i)] += src[at]
    return result


def index_add(input, dim, index, source, alpha):
    result = input.copy()
    for at, value in np.ndenumerate(source):
        result[moved(at, dim, index[at[dim]])] += alpha * value
    return result


def embedding(input, weight, padding_idx):
    return np.take(weight, input, 0)


@pytest.mark.parametrize("plain", [gather, index_select, scatter_add, index_add, embedding])
def test_reference_matches_a_python_loop(plain):
    assert_matches(plain.__name__, plain)


def test_embedding_adds_up_repeated_rows_and_skips_the_padding():
    weight = torch.zeros(3, 1, dtype=torch.float64, requires_grad=True)
    indexing.embedding(torch.tensor([0, 2, 0, 1]), weight, padding_idx=-1).sum().backward()
    assert_array_equal(weight.grad.ravel(), [2, 1, 0])
