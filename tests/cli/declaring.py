"""A file that declares an op and two kernels."""

from ulpfuzz import check, floats, kernel, op, tensor


@op(x=tensor("... d"), w=tensor("d"), shift=floats(-1, 1))
def scale_shift(x, w, shift):
    return x * w + shift


@kernel(scale_shift, dtypes="float32")
def forgets_a_stride(x, w, shift):
    return x * w.as_strided(w.shape, (min(w.stride(0), 1),)) + shift


def relu(x):
    assert x.ndim == 2
    return x.relu()


check(relu, "relu", rank=2)
