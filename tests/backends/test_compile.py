"""Only two tests have Inductor build anything: that takes a C++ compiler many seconds."""

import numpy as np
import pytest
import torch

from fuzzer.execute.run import run_case
from fuzzer.kernels.backends import backend_kernel
from fuzzer.oracle.judge import judge
from fuzzer.refs.errors import InputError
from tests.cli.commands import require, rows
from tests.oracle.cases import make_case

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")]


@pytest.fixture
def inductor():
    require("g++")
    from fuzzer.backends import inductor

    return inductor


@pytest.fixture
def graphs(inductor, monkeypatch):
    """Those that Dynamo hands to Inductor, each then run as it is."""
    seen = []

    def unbuilt(graph, inputs, **options):
        seen.append(graph)
        return graph.forward

    monkeypatch.setattr(inductor, "compile_fx", unbuilt)
    monkeypatch.setattr(inductor, "_counts", inductor._Counts())
    torch.compiler.reset()
    yield seen
    torch.compiler.reset()


def verdict_on(case, backend="compile"):
    kernel = backend_kernel(backend, case.op)
    return judge(kernel.op, case, run_case(kernel, case, torch.device("cpu")))


def test_the_compiled_expm1_is_seen_to_cancel(inductor):
    """Inductor's vector code computes exp(x) - 1. Both cases share one graph."""
    small = make_case("expm1", input=np.full(64, 1e-8))
    assert verdict_on(make_case("expm1", input=np.linspace(1, 2, 64))).status == "passed"
    assert verdict_on(small, "torch").status == "passed"
    if inductor.call_compiled(torch.expm1, torch.full((64,), 1e-8)).all():
        pytest.skip("this torch, or this processor, does not have the bug")
    verdict = verdict_on(small)
    assert (verdict.kind, verdict.severity) == ("wrong_value", "error")


def test_a_short_campaign_judges_compiled_code(inductor, cli):
    """One batch of one structure, so one graph."""
    options = ("--ops", "neg", "--direction", "forward", "--dtypes", "float32", "--cases", 1)
    result = cli(
        "run",
        "--backend",
        "compile",
        "--no-ray",
        "--workers",
        1,
        "--seed",
        1,
        "--out",
        "out",
        *options,
    )
    assert result.status == 0, result
    assert [(row["backend"], row["passed"]) for row in rows("out", "coverage")] == [("compile", 1)]


def test_every_shape_is_compiled_and_few_graphs_are_held(inductor, graphs, monkeypatch):
    """Left alone, Dynamo stops compiling a function at its ninth shape."""
    monkeypatch.setattr(inductor, "MOST_GRAPHS", 10)
    for size in range(2, 27):
        for _ in range(2):
            assert verdict_on(make_case("neg", input=np.ones(size))).status == "passed"
        assert inductor._counts.graphs <= 10
    assert 25 <= len(graphs) <= 27  # the last shape before a reset is compiled again


def test_a_graph_break_is_no_pass(inductor, graphs):
    def broken(x):
        torch._dynamo.graph_break()
        return -x

    with pytest.raises(NotImplementedError, match="would fall back to eager"):
        inductor.call_compiled(broken, torch.ones(2))


def test_a_compiler_that_is_switched_off_gives_no_pass(graphs):
    with torch.compiler.set_stance("force_eager"):
        verdict = verdict_on(make_case("neg", input=[1.0, 2.0]))
    assert verdict.status == "unsupported"
    assert "eager" in verdict.message


def test_a_failure_of_the_compiler_is_a_finding(inductor, graphs, monkeypatch):
    monkeypatch.setattr(inductor, "compile_fx", lambda *_, **__: 1 / 0)
    verdict = verdict_on(make_case("neg", input=[1.0, 2.0]))
    assert (verdict.kind, verdict.severity) == ("exception", "error")


def test_a_missing_cpp_compiler_is_named(inductor):
    absent = torch._inductor.config.patch({"cpp.cxx": ("no-such-c++",)})
    with absent, pytest.raises(InputError, match="install g"):
        inductor._require_toolchain()
