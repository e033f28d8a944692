"""What the tests of the backends that take arrays have in common."""

import numpy as np
import torch

from fuzzer.execute.run import run_case
from fuzzer.generate.draw import decode_structure, hypothesis_files_elsewhere
from fuzzer.generate.structure import Space
from fuzzer.generate.values import Draft, filled, fold, legal
from fuzzer.kernels.backends import backend_kernel
from fuzzer.model.work import CHOICE_BYTES, Settings
from fuzzer.oracle.judge import judge
from tests.cli.commands import rows, run_command


def verdict_on(backend, case):
    kernel = backend_kernel(backend, case.op)
    return judge(kernel.op, case, run_case(kernel, case, torch.device("cpu")))


def _mild(structure, rng):
    values = dict(next(filled(structure, 0)).values)
    for name, meta in structure.metas.items():
        if meta.dtype == "float32":
            raw = rng.uniform(0.3, 1.7, meta.shape) * rng.choice([-1, 1], meta.shape)
            raw = fold(raw, meta.domain) if meta.domain else raw
            values[name] = legal(raw, meta, structure.layouts[name])
    return Draft(structure, values).case


@hypothesis_files_elsewhere()
def assert_computes_its_op(backend, op, direction, passes, expected="passed"):
    """Drawn shapes and arguments with mild values, where only a wrong table entry would fail."""
    space = Space(backend_kernel(backend, op), direction, Settings(dtypes=("float32",)))
    rng = np.random.default_rng(0)
    for _ in range(400):
        decoded = decode_structure(space, rng.bytes(CHOICE_BYTES))
        if decoded and 1 < decoded[0].elements < 300:
            verdict = verdict_on(backend, _mild(decoded[0], rng))
            assert not (verdict.failed and verdict.severity == "error"), verdict.message
            passes -= verdict.status == expected or verdict.failed
            if not passes:
                return
    raise AssertionError(f"{op} was hardly ever judged")


def judged_in_a_campaign(backend, ops, cases, cwd):
    result = run_command(
        *("run", "--backend", backend, "--ops", ",".join(ops), "--dtypes", "float32"),
        *("--no-ray", "--workers", 1, "--seed", 0, "--cases", cases, "--out", "out"),
        cwd=cwd,
    )
    assert result.status == 0, result.stdout + result.stderr
    coverage = rows(cwd / "out", "coverage")
    assert {row["backend"] for row in coverage} == {backend}
    return {(row["op"], row["direction"]) for row in coverage if row["passed"]}
