"""What the tests of the backends that take arrays have in common."""

import numpy as np
import torch

from fuzzer.execute.backends import backend_kernel
from fuzzer.execute.run import run_case
from fuzzer.generate.draw import express, hypothesis_files_elsewhere
from fuzzer.generate.structure import Space
from fuzzer.generate.values import Draft, filled, fold, legal
from fuzzer.judge.oracle import judge
from fuzzer.model.work import GENOME_BYTES, Settings
from tests.cli.commands import rows, run_command


def verdict_on(backend, case):
    kernel = backend_kernel(backend, case.op)
    return judge(kernel.op, case, run_case(kernel, case, torch.device("cpu")))


def _mild(structure, rng):
    values = dict(next(filled(structure, 0)).values)
    for name, slot in structure.slots.items():
        if slot.dtype == "float32":
            raw = rng.uniform(0.3, 1.7, slot.shape) * rng.choice([-1, 1], slot.shape)
            raw = fold(raw, slot.domain) if slot.domain else raw
            values[name] = legal(raw, slot, structure.layouts[name])
    return Draft(structure, values).case


@hypothesis_files_elsewhere()
def assert_computes_its_op(backend, op, direction, passes, expected="passed"):
    """Drawn shapes and arguments with mild values, where only a wrong table entry would fail."""
    space = Space(backend_kernel(backend, op), direction, Settings(dtypes=("float32",)))
    rng = np.random.default_rng(0)
    for _ in range(400):
        expressed = express(space, rng.bytes(GENOME_BYTES))
        if expressed and 1 < expressed[0].elements < 300:
            verdict = verdict_on(backend, _mild(expressed[0], rng))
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
