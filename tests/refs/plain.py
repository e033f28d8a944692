"""Runs a composite reference on NumPy values, beside a plain version of the same op."""

import numpy as np
import torch

from fuzzer.refs.catalogue import catalogue
from tests.refs.drawn import calls


def reference(name, *arguments, **options):
    """Lists stand for float64 tensors. The results are arrays."""
    tensors = (
        torch.from_numpy(np.array(a, float)) if isinstance(a, list | np.ndarray) else a
        for a in arguments
    )
    results = catalogue()[name].reference(*tensors, **options)
    return tuple(map(_array, results)) if isinstance(results, tuple) else _array(results)


def gradient(name, values, head, *arguments, **options):
    """With respect to the first argument."""
    x = torch.tensor(values, dtype=torch.float64, requires_grad=True)
    y = catalogue()[name].reference(x, *arguments, **options)
    return torch.autograd.grad(y, x, torch.tensor(head, dtype=torch.float64))[0].numpy()


def assert_matches(name, plain, count=25):
    """`plain` takes the op's arguments by name, with arrays for tensors."""
    for call in calls(catalogue()[name], count):
        got = reference(name, *call.values())
        with np.errstate(all="ignore"):
            expected = plain(**{k: _array(v) for k, v in call.items() if k != "dtype"})
        pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
        for a, b in pairs:
            assert (a is None) == (b is None)
            if a is not None:
                assert a.shape == np.shape(b)
                np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9)


def each_row(function, x, dim):
    """`function` of each run of elements along `dim`, as a list. The axis is kept."""
    rows = np.moveaxis(np.atleast_1d(x), dim, -1)
    results = [function(rows[i].tolist()) for i in np.ndindex(rows.shape[:-1])]
    width = len(function([1.0] * rows.shape[-1]))
    result = np.moveaxis(np.reshape(results, (*rows.shape[:-1], width)), -1, dim)
    return result if x.ndim else result.reshape(())


def reducing(function):
    """A plain reduction from a function of one list and the op's other arguments."""

    def plain(input, dim, keepdim, **options):
        every = dim in (None, ()) or input.ndim == 0
        dims = range(input.ndim) if every else np.atleast_1d(dim) % input.ndim
        result = np.empty([1 if i in dims else n for i, n in enumerate(input.shape)])
        for at in np.ndindex(result.shape):
            block = input[tuple(slice(None) if i in dims else j for i, j in enumerate(at))]
            result[at] = function(np.ravel(block).tolist(), **options)
        return result if keepdim else result.squeeze(tuple(dims))

    return plain


def _array(value):
    return value.numpy(force=True) if torch.is_tensor(value) else value
