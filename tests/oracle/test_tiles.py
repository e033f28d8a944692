"""A model-sized case is judged by its worst tiles, and one wrong element is found among them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fuzzer.backends.eager import torch_kernel
from fuzzer.execute.buffers import TORCH_DTYPES
from fuzzer.execute.run import run_case
from fuzzer.kernels.binding import find_op
from fuzzer.model.contract import NO_CONTRACT
from fuzzer.model.work import Batch, Settings
from fuzzer.oracle.judge import Judge
from fuzzer.oracle.sample_budget import QUICK
from fuzzer.oracle.tiles import tiles_of
from fuzzer.supervise.supervisor import Supervisor
from tests.cli.sample import target
from tests.oracle.cases import gaussian, make_case, verdict_on

ATTENTION = {"query": (2, 70, 8), "key": (2, 90, 8), "value": (2, 90, 4)}
CALLS = [
    ("mm", {"input": (70, 33), "mat2": (33, 50)}, (70, 50), {}),
    ("matmul", {"input": (3, 1, 40, 9), "other": (2, 9, 20)}, (3, 2, 40, 20), {}),
    ("linear", {"input": (2, 40, 19), "weight": (35, 19), "bias": (35,)}, (2, 40, 35), {}),
    ("scaled_dot_product_attention", ATTENTION, (2, 70, 4), {"is_causal": True}),
    ("scaled_dot_product_attention", ATTENTION | {"attn_mask": (1, 90)}, (2, 70, 4), {}),
]


@pytest.mark.parametrize(("name", "shapes", "output", "arguments"), CALLS)
@pytest.mark.parametrize("backward", [False, True])
def test_one_wrong_element_is_found_wherever_it_is(name, shapes, output, arguments, backward):
    shapes = shapes | {"grad_output": output} if backward else shapes
    given = {n: gaussian(*shape, seed=i) for i, (n, shape) in enumerate(shapes.items())}
    op, case = find_op(name), make_case(name, **given, **arguments)
    tiles, rng = tiles_of(op, case, least=1), np.random.default_rng(0)
    tensors = {name: torch.from_numpy(t.values) for name, t in case.tensors.items()}
    outcome = run_case(torch_kernel(op), case, torch.device("cpu"))
    right = {
        n: torch.from_numpy(r.bits).view(TORCH_DTYPES[r.dtype]) for n, r in outcome.results.items()
    }

    def judged(results):
        return Judge(op, QUICK, NO_CONTRACT).of_tiles(tiles, tensors, results, memory=2**18)

    assert judged(right)[0].status == "passed"
    for result in set(tiles.results) & op.facts.tiling.cuts.keys():
        for _ in range(3):
            wrong = right[result].clone()
            at = tuple(int(rng.integers(n)) for n in wrong.shape)
            wrong[at] += 0.01
            verdict, cuts = judged(right | {result: wrong})
            corner = [cut.start or 0 for cut in tiles.index(result, wrong.shape, cuts)]
            assert (verdict.output, tuple(np.add(corner, verdict.mismatch.worst))) == (result, at)


def test_a_huge_case_on_the_host_is_tiled_too():
    def spoiled(a, b):
        product = a @ b
        product[1400, 1499] = 0
        return product

    case = make_case("mm", input=gaussian(1500, 3), mat2=gaussian(3, 1500, seed=1))
    assert tiles_of(find_op("mm"), case)
    assert verdict_on(None, case).status == "passed"
    verdict = verdict_on(spoiled, case)
    assert (verdict.severity, verdict.mismatch.worst) == ("error", (1400, 1499))


@pytest.mark.slow
def test_a_fault_that_needs_a_model_s_size_is_found_only_when_asked_for(tmp_path):
    (tmp_path / "k.py").write_text(
        "def f(a, b):\n    return a @ b * (1 if a.shape[0] <= 1000 or b.shape[1] <= 600 else 2)\n"
    )
    settings = Settings(dtypes=("float32",), shrink_s=10, timeout_s=60)
    found = []
    for model_sizes in (False, True):
        supervisor = Supervisor(replace(settings, model_sizes=model_sizes))
        report = supervisor.run(Batch(target("f", tmp_path / "k.py", "mm"), (0, 2), 20))
        supervisor.close()
        assert not report.health.own_faults
        found.append(
            [
                [t.shape for t in f.case.inputs.values()]
                for f in report.failures
                if f.verdict.severity == "error"
            ]
        )
    assert found == [[], [[(1001, 1), (1, 601)]]]
