"""A script needs only the library of its kernel, whichever that is."""

import subprocess
import sys

import pytest

from fuzzer.repro.script import script_for
from tests.cli.commands import require_library, run_command
from tests.repro.standalone import clearest_failures, without_ulpfuzz

RUN = ("run", "--no-ray", "--workers", 1, "--seed", 1, "--dtypes", "float32", "--out", "out")
SOURCES = {
    "numpy": "import numpy as np\ndef f(x: np.ndarray): return np.array(abs(x) + (x.size > 2))",
    "jax": "import jax.numpy as jnp\ndef f(x): return jnp.abs(x) + (x.size > 2)",
}


def statuses(home, failures, hidden=()):
    environment = without_ulpfuzz(home)
    for name in hidden:
        (home / "blocker" / f"{name}.py").write_text("raise ImportError")
    for failure in failures:
        (home / "bug.py").write_text(script_for(failure).text)
        ended = subprocess.run(
            [sys.executable, "bug.py"], cwd=home, env=environment, capture_output=True, text=True
        )
        assert "Traceback" not in ended.stderr, ended.stderr
        yield ended.returncode


@pytest.mark.parametrize("library", ["numpy", pytest.param("jax", marks=pytest.mark.slow)])
def test_a_kernel_of_another_library_needs_no_torch(tmp_path, library):
    require_library(library)
    (tmp_path / "k.py").write_text(SOURCES[library])
    run_command(
        *RUN, "--kernel", "abs=k.py:f", "--direction", "forward", "--cases", 30, cwd=tmp_path
    )
    failures = clearest_failures(tmp_path / "out")[:1]
    assert list(statuses(tmp_path, failures, ["torch"])) == [1]
    (tmp_path / "k.py").write_text(SOURCES[library].replace(" + (x.size > 2)", ""))
    assert list(statuses(tmp_path, failures, ["torch"])) == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "op"),
    [("torch", "sinh"), ("jax", "softplus"), ("onnxruntime", "sigmoid"), ("paddle", "erf")],
)
def test_a_backend_s_findings_show_without_ulpfuzz(tmp_path, backend, op):
    require_library(backend)
    sweep = ("sweep", "--no-ray", "--workers", 1, "--out", "out", "--backend", backend, "--ops", op)
    run_command(*sweep, "--dtypes", "fp16,bf16", cwd=tmp_path)
    failures = clearest_failures(tmp_path / "out")[:2]
    assert set(statuses(tmp_path, failures)) == {1}


@pytest.mark.slow
def test_any_fair_way_to_share_a_gradient_among_ties_mends_it(tmp_path):
    (tmp_path / "k.py").write_text(
        "def f(x, dim):\n"
        "    top = x.detach().amax(dim, True)\n"
        "    return top.squeeze(dim) + ((x - x.detach()).nan_to_num() * (x == top)).sum(dim)\n"
    )
    words = ("--kernel", "amax=k.py:f", "--direction", "backward", "--cases", 40)
    run_command(*RUN, *words, cwd=tmp_path)
    failures = clearest_failures(tmp_path / "out")[:1]
    assert list(statuses(tmp_path, failures)) == [1]
    for fair in ("x.amax(dim)", "x.max(dim).values"):
        (tmp_path / "k.py").write_text(f"def f(x, dim): return {fair}")
        assert list(statuses(tmp_path, failures)) == [0]
