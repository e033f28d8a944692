"""In each of docs/examples, `buggy` fails as its README says, and `fixed` passes."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from tests.cli.commands import require, require_library, run_command

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2].resolve()
PROBES = (sys.executable, "-B", Path(__file__).with_name("probes.py"))
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]


@pytest.fixture
def probe(tmp_path):
    # `make gpu-check` runs in a checkout that need not be installed, and the examples import this.
    (tmp_path / "ulpfuzz").symlink_to(ROOT / "fuzzer" / "ulpfuzz")

    def run(library, *arguments, interpret=False):
        require_library(library)
        env = {
            "TRITON_INTERPRET": str(int(interpret)),
            "TRITON_HOME": str(tmp_path),
            "JAX_PLATFORMS": "cpu",
            "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT, *sys.path))),
        }
        result = run_command(*arguments, program=PROBES, cwd=tmp_path, env=env)
        assert result.status == 0, result.stderr
        return json.loads(result.stdout)

    return run


def assert_outcomes(outcomes, words, directions):
    assert isinstance(outcomes["buggy"], str), "the bug was missed"
    for word in words:
        assert word in outcomes["buggy"]
    assert isinstance(outcomes["fixed"], dict), outcomes["fixed"]
    assert outcomes["fixed"]["directions"].keys() == directions


@pytest.mark.parametrize("device", DEVICES)
def test_triton_softmax(probe, device):
    outcomes = probe("triton", "outcomes", "triton_softmax", device, 80, interpret=device == "cpu")
    assert_outcomes(outcomes, ["softmax: wrong values", "config is BLOCK="], {"forward"})
    assert "bfloat16" in outcomes["fixed"]["dtypes"]


@pytest.mark.parametrize("device", DEVICES)
def test_triton_rms_norm(probe, device):
    outcomes = probe("triton", "outcomes", "triton_rms_norm", device, 40, interpret=device == "cpu")
    assert_outcomes(outcomes, ["buggy, backward", "is contiguous"], {"forward", "backward"})


def test_the_triton_examples_compile_for_a_gpu(probe):
    assert [".target sm_90" in ptx for ptx in probe("triton", "compiled")] == [True] * 3


def test_c(probe):
    require("cc")
    outcomes = probe("ctypes", "outcomes", "c_silu", "cpu", 200)
    assert_outcomes(outcomes, ["silu: writes outside out"], {"forward"})


def test_jax(probe):
    outcomes = probe("jax", "outcomes", "jax_softplus", "cpu", 200)
    assert_outcomes(outcomes, ["softplus: NaN in grad_input"], {"forward", "backward"})


@pytest.mark.parametrize(
    ("name", "cases", "words"),
    [("fp8_quantizer", 40, "wrong values"), ("paged_decode", 200, "does not read")],
)
def test_inference(probe, name, cases, words):
    assert_outcomes(probe("torch", "outcomes", name, "cpu", cases), [words], {"forward"})
