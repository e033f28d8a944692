"""Integers, bools and complex numbers, and the width of an accumulator."""

import inspect
import json
import sys
from functools import partial

import numpy as np
import pytest
import torch

from fuzzer import check
from fuzzer.backends.eager import KERNELS
from fuzzer.execute.run import run_case
from fuzzer.generate.draw import decode_structure
from fuzzer.generate.structure import Space
from fuzzer.generate.values import filled
from fuzzer.generate.variant_values import variant_values
from fuzzer.model.work import CHOICE_BYTES, Settings
from fuzzer.oracle.judge import judge
from fuzzer.oracle.sample_budget import QUICK
from fuzzer.refs.signature import TensorMeta
from tests.cli.commands import run_command
from tests.inference.quantized import block_product

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WITH_VARIANTS = {name: kernel for name, kernel in KERNELS.items() if kernel.op.variants}


@pytest.mark.parametrize("kernel", WITH_VARIANTS.values(), ids=list(WITH_VARIANTS))
def test_torch_agrees_with_numpy_in_every_dtype(kernel):
    rng = np.random.default_rng(0)
    for dtype in kernel.op.variants:
        space = Space(kernel, "forward", Settings(dtypes=(dtype,), case_memory_bytes=2**17))
        verdicts = []
        for seed in range(6 if len(kernel.op.variants) > 1 else 30):
            case = next(filled(decode_structure(space, rng.bytes(CHOICE_BYTES))[0], seed)).case
            outcome = run_case(kernel, case, torch.device("cpu"))
            is_strided = any(t.layout.kind != "contiguous" for t in case.tensors.values())
            if not (kernel.op.name == "int_mm" and is_strided):  # a bug in torch
                verdicts.append(judge(kernel.op, case, outcome, QUICK))
        assert not any(verdict.is_error for verdict in verdicts), dtype
        assert any(verdict.status == "passed" for verdict in verdicts), dtype


def through_float32(input):
    return input.float().sum().long()


def padded_with_zeros(input):
    return torch.cat([input.flatten(), input.new_zeros(int(input.numel() > 15))]).amin()


def truncating(input, other):
    return input.div(other, rounding_mode="trunc")


def saturating(input, other):
    return (input.int() + other).clamp(-128, 127).to(torch.int8)


def one_quadrant(input):
    return torch.complex(input.abs().log(), (input.imag / input.real).atan())


def other_sign(input):
    return torch.fft.fft(input.conj()).conj()


BUGS = [
    (through_float32, "sum", "int32", "when input is 16777217"),
    (padded_with_zeros, "amin", "uint8", "> 15"),
    (truncating, "floor_divide", "int64", "expected -1"),
    (saturating, "add", "int8", "int8"),
    (one_quadrant, "log", "complex64", "complex64"),
    (other_sign, "fft", "complex128", "complex128[3]"),
]


@pytest.mark.parametrize(("kernel", "op", "dtype", "words"), BUGS, ids=[bug[1] for bug in BUGS])
def test_a_bug_at_an_edge_is_found_and_shrunk(kernel, op, dtype, words):
    with pytest.raises(AssertionError) as raised:
        check(kernel, op, dtypes=dtype, cases=100, seed=0, out=None)
    assert words in str(raised.value)


def test_the_wrong_side_of_a_cut_at_minus_zero_is_an_edge():
    def root(input):
        return torch.complex(input.real, input.imag + 0.0).sqrt()

    check(root, "sqrt", dtypes="complex64", cases=200, seed=0, out=None)
    with pytest.raises(AssertionError, match="branch cut"):
        check(root, "sqrt", dtypes="complex64", cases=200, seed=0, out=None, fail_on="edge")


def test_a_dtype_that_the_op_lacks_is_refused():
    with pytest.raises(ValueError, match="softmax is not tested in int8"):
        check(torch.softmax, "softmax", dtypes="int8", out=None)


def test_a_narrow_accumulator_fails_unless_it_is_declared():
    options = {"dtypes": "float32", "cases": 60, "seed": 0, "out": None}
    check(block_product(12), "block_scaled_mm", accumulator_bits=12, **options)
    with pytest.raises(AssertionError):
        check(block_product(12), "block_scaled_mm", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "op", "dtype"),
    [(through_float32, "sum", "int32"), (one_quadrant, "log", "complex64")],
)
def test_a_finding_is_stored_replayed_and_reproduced(kernel, op, dtype, tmp_path):
    cli = partial(run_command, cwd=tmp_path)
    (tmp_path / "k.py").write_text(f"import torch\n{inspect.getsource(kernel)}")
    options = "--dtypes", dtype, "--cases", 100, "--seed", 0, "--no-ray", "--workers", 1
    ran = cli("run", "--kernel", f"{op}=k.py:{kernel.__name__}", *options, "--out", "out")
    assert (ran.status, cli("replay", "out").status) == (1, 1), ran.stderr
    assert cli("report", "out", "--html", "report.html").status == 0
    finding = json.loads(cli("triage", "out", "--json").stdout)[0]["finding"]
    (tmp_path / "bug.py").write_text(cli("repro", "out", finding).stdout)
    script = cli("bug.py", program=(sys.executable,))
    assert script.status == 1
    assert script.stderr.startswith("element ")


@pytest.mark.parametrize("dtype", ["complex64", "int8", "bool"])
def test_an_empty_tensor_has_every_fill(dtype):
    rng, meta = np.random.default_rng(0), TensorMeta((0, 3), dtype)
    assert {variant_values(meta, rng, turn).shape for turn in range(400)} == {(0, 3)}
