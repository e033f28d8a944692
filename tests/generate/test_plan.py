"""The plan of each built-in op."""

import pytest

from fuzzer.backends.eager import KERNELS
from fuzzer.backends.inference import PRIVATE_KERNELS
from fuzzer.generate.layouts import WRITABLE
from fuzzer.generate.plan import steps_of, structure_of
from fuzzer.generate.structure import Space
from fuzzer.kernels.backends import backend_kernel
from fuzzer.model.work import Settings

FIRST_OF_EACH_FAMILY = list(
    {
        kernel.op.family: name
        for name, kernel in reversed(KERNELS.items())
        if "float32" in kernel.op.dtypes and name not in PRIVATE_KERNELS
    }.values()
)


def structures(name, direction="forward"):
    space = Space(backend_kernel("torch", name), direction, Settings())
    return space, [structure_of(space, step, 0) for step in steps_of(space)]


@pytest.mark.parametrize("name", FIRST_OF_EACH_FAMILY)
def test_it_has_each_dtype_each_optional_argument_and_a_long_axis(name):
    space, built = structures(name)
    assert all(built)
    assert {s.dtype for s in built} == set(space.dtypes)
    drawn = space.op.specs.keys() - {"dtype"}
    assert drawn <= {given for s in built for given in (*s.metas, *s.arguments)}
    longest = [s for s in built if max(max(t.shape, default=0) for t in s.metas.values()) > 65536]
    assert {s.dtype for s in longest} == set(space.usual_dtypes)


def test_each_tensor_has_each_layout_and_each_axis_passes_each_block():
    _, built = structures("bmm", "backward")
    for name in ("input", "mat2", "grad_output"):
        kinds = {s.layouts[name].kind for s in built}
        assert kinds >= set(WRITABLE) - {"unit_strides", "channels_last", "permuted"}
        for axis in range(3):
            lengths = {s.metas[name].shape[axis] for s in built}
            assert lengths >= {2**k + 1 for k in range(4, 17)}
    assert (129, 257) in {s.metas["input"].shape[1:] for s in built}
